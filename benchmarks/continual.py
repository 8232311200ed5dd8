"""The UCBound-Net paper's experiments: breast, then thyroid, then fetal head.

    python benchmarks/continual.py DATA RUNS [--setting paper --tn3k FOLDER]

DATA holds busi/, hc18/ and ddti/, which stands in for TN3K unless that is given.
"""

import shutil

import experiment as ex
import numpy as np

import uctk
from uctk.settings import AdaptSettings

PARTS = {"methods": True, "ablation": True, "beyond": True, "third": True, "dropout": False}
METHODS = {name: {"method": name} for name in ("finetune", "lwf", "replay", "ucbound")}
ABLATION = {
    "finetune": METHODS["finetune"],
    "distillation": {"method": "ucbound", "regulariser": "off", "replay": "off"},
    "distillation-regulariser": {"method": "ucbound", "replay": "off"},
    "ucbound": METHODS["ucbound"],
}
BEYOND = {
    "replay-entropy": {"method": "replay", "exemplars": "entropy"},
    "replay-typical": {"method": "replay", "exemplars": "typical"},
    "replay-distilled": {"method": "replay", "replay_distillation": 0.5},
    "replay-frozen": {"method": "replay", "batchnorm": "frozen"},
    "replay-averaged": {"method": "replay", "old_share": 0.25},
}


class Sequence:
    """Runs that follow one first task."""

    def __init__(self, options, name="busi", **first):
        self.options = options
        self.name = name
        self.changes = first
        self.first = ex.busi(options, name, **first)

    def settings(self, changes):
        recipe = {"learning_rate": 5e-5}
        if self.options.reduced:
            recipe = {"learning_rate": 5e-4, "epochs": 8, "passes": 4}
        return AdaptSettings(**recipe | {"mirror_passes": False} | changes)

    def source(self, exemplars):
        """The first task with another buffer. Nothing is trained again."""
        if exemplars == "entropy":
            return self.first
        name = f"{self.name}-{exemplars}"
        if not (self.options.runs / name / "metrics.json").exists():
            skipped = shutil.ignore_patterns("metrics.json", "validation")
            shutil.copytree(self.first, self.options.runs / name, ignore=skipped, dirs_exist_ok=True)
        return ex.busi(self.options, name, **self.changes, exemplars=exemplars)

    def thyroid(self, name, changes):
        """The run, and the folder with its results on thyroid."""
        tn3k = self.options.tn3k
        settings = self.settings(changes | {"validation": 0.15} if tn3k else changes)
        data = tn3k / "trainval-image" if tn3k else self.options.data / "ddti"
        source = self.source(settings.selection)
        run = ex.once(
            self.options.runs / f"{self.name}+{name}",
            lambda out: uctk.adapt_model(source, data, out, settings),
        )
        return run, self.on_thyroid(run, "validation")

    def on_thyroid(self, run, held_out):
        tn3k = self.options.tn3k
        return ex.evaluate(run / "test", tn3k / "test-image", run / "model.onnx") if tn3k else run / held_out

    def line(self, name, changes):
        before = ex.column(self.first / "validation", "dice")
        run, new = self.thyroid(name, changes)
        plain, plain_new = self.thyroid("finetune", METHODS["finetune"])
        change, plain_change = (ex.column(r / "validation-task-1", "dice") - before for r in (run, plain))
        dice = ex.column(new, "dice")
        return {
            "Run": name,
            "BUSI Dice": f"{(before + change).mean():.3f}",
            "BUSI ECE": f"{ex.metrics(run / 'validation-task-1')['ece']:.3f}",
            "Backward transfer": ex.mean(change, "+.3f"),
            "Less forgetting": ex.estimate(
                lambda i: 1 - change[i].mean() / plain_change[i].mean(), len(change), ".0%"
            ),
            "Thyroid Dice": f"{dice.mean():.3f}",
            "Against fine-tuning": ex.mean(dice - ex.column(plain_new, "dice"), "+.3f"),
        }

    def third(self, name, changes):
        second, on_thyroid = self.thyroid(name, changes)
        run = ex.once(
            second.with_name(f"{second.name}+hc18"),
            lambda out: uctk.adapt_model(second, self.options.data / "hc18", out, self.settings(changes)),
        )
        learned = ex.column(self.first / "validation", "dice"), ex.column(on_thyroid, "dice")
        folders = run / "validation-task-1", self.on_thyroid(run, "validation-task-2"), run / "validation"
        now = [ex.column(folder, "dice") for folder in folders]
        change = np.concatenate(now[:2]) - np.concatenate(learned)
        weights = np.concatenate([np.full(len(dice), 1 / len(dice)) for dice in learned])
        return {
            "Run": name,
            **dict(zip(("BUSI", "Thyroid", "HC18"), map(ex.mean, now), strict=True)),
            "Backward transfer": ex.estimate(
                lambda i: np.average(change[i], weights=weights[i]), len(change), "+.3f"
            ),
        }


def main():
    options = ex.arguments(__doc__, PARTS, tn3k="TN3K, with trainval-image/, test-image/ and their masks.")
    sequence = Sequence(options)
    first = ex.metrics(sequence.first)
    print(f"The first task: Dice {ex.reported(first, 'dice')}, ECE {ex.reported(first, 'ece')}")
    for part, runs in (("methods", METHODS), ("ablation", ABLATION), ("beyond", BEYOND)):
        if part in options.parts:
            ex.show(part, [sequence.line(*run) for run in runs.items()])
    if "third" in options.parts:
        ex.show(
            "third", [sequence.third(name, {"method": name}) for name in ("finetune", AdaptSettings().method)]
        )
    if "dropout" in options.parts:
        for rate in (0.1, 0.2, 0.3, 0.4):
            sequence = Sequence(options, f"busi-dropout-{rate}", dropout=rate)
            ex.show(f"dropout {rate}", [sequence.line("ucbound", METHODS["ucbound"])])


if __name__ == "__main__":
    main()

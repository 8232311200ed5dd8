"""The UCBound-Net paper's experiments: breast, then thyroid, then fetal head.

    python benchmarks/continual.py DATA RUNS [--setting paper --tn3k FOLDER]

DATA holds busi/, hc18/ and ddti/, which stands in for TN3K unless that is given.
"""

import shutil

import experiment as ex
import numpy as np

import uctk
from uctk.settings import AdaptSettings
from uctk.settings.base import DEFAULT_DROPOUT

PARTS = ("methods", "seeds", "dropout", "ablation", "beyond", "third")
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

    def __init__(self, options, name="busi", thyroid_split=None, **first):
        self.options = options
        self.name = name
        self.thyroid_split = thyroid_split
        self.changes = first
        self.first = ex.busi(options, name, **first)

    def settings(self, changes):
        recipe = {"learning_rate": 5e-5}
        if self.options.reduced:
            recipe = {"learning_rate": 5e-4, "epochs": 8, "passes": 4}
        seed = self.changes.get("seed", ex.SEEDS[0])
        return AdaptSettings(**recipe | {"mirror_passes": False, "seed": seed} | changes)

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
        changes = changes | {"split": self.thyroid_split}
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

    def transfer(self, run):
        """The change in each held-out BUSI image's Dice."""
        return ex.column(run / "validation-task-1", "dice") - ex.column(self.first / "validation", "dice")

    def line(self, name, changes):
        before = ex.column(self.first / "validation", "dice")
        run, new = self.thyroid(name, changes)
        plain, plain_new = self.thyroid("finetune", METHODS["finetune"])
        change, plain_change = self.transfer(run), self.transfer(plain)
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


def seeds(base):
    """Both tasks are learned again with each seed, on the same splits."""
    options = base.options
    thyroid_split = str(base.thyroid("finetune", METHODS["finetune"])[0] / "split.csv")
    sequences = [base]
    for seed in ex.SEEDS[1:]:
        name, changes = ex.another_seed(options, seed)
        sequences.append(Sequence(options, name, thyroid_split, **changes))
    print("The first task's Dice:", *(f"{ex.metrics(each.first)['dice']:.3f}" for each in sequences))
    transfers = {}
    lines = []
    for name in ("finetune", "ucbound", "replay"):
        runs = [each.thyroid(name, METHODS[name]) for each in sequences]
        transfers[name] = np.array(
            [each.transfer(run) for each, (run, _) in zip(sequences, runs, strict=True)]
        )
        by_seed = transfers[name].mean(1)
        kept = 1 - by_seed / transfers["finetune"].mean(1)
        lines.append(
            {
                "Run": name,
                "Backward transfer by seed": ", ".join(f"{value:+.3f}" for value in by_seed),
                "Mean": ex.mean(transfers[name].mean(0), "+.3f"),
                "Less forgetting by seed": ", ".join(f"{value:.0%}" for value in kept),
                "Thyroid Dice by seed": ", ".join(f"{ex.metrics(new)['dice']:.3f}" for _, new in runs),
            }
        )
    ex.show("seeds", lines)


def dropout(base):
    """UCBound-Net, with both tasks learned at each rate."""
    lines = []
    for rate in (0.1, 0.2, 0.3, 0.4):
        sequence = base
        if rate != DEFAULT_DROPOUT:
            sequence = Sequence(base.options, f"busi-dropout-{rate}", dropout=rate)
        run, new = sequence.thyroid("ucbound", METHODS["ucbound"])
        lines.append(
            {
                "Rate": rate,
                "BUSI Dice before": f"{ex.metrics(sequence.first)['dice']:.3f}",
                "Backward transfer": ex.mean(sequence.transfer(run), "+.3f"),
                "BUSI ECE": f"{ex.metrics(run / 'validation-task-1')['ece']:.3f}",
                "Thyroid Dice": f"{ex.metrics(new)['dice']:.3f}",
            }
        )
    ex.show("dropout", lines)


def main():
    options = ex.arguments(__doc__, PARTS, tn3k="TN3K, with trainval-image/, test-image/ and their masks.")
    sequence = Sequence(options)
    first = ex.metrics(sequence.first)
    print(f"The first task: Dice {ex.reported(first, 'dice')}, ECE {ex.reported(first, 'ece')}")
    tables = {"methods": METHODS, "ablation": ABLATION, "beyond": BEYOND}
    for part in options.parts:
        if part in tables:
            ex.show(part, [sequence.line(*run) for run in tables[part].items()])
        elif part == "third":
            ex.show(part, [sequence.third(name, METHODS[name]) for name in ("finetune", "replay")])
        else:
            {"seeds": seeds, "dropout": dropout}[part](sequence)


if __name__ == "__main__":
    main()

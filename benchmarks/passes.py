"""Which source of passes flags bad masks best for its cost.

    python benchmarks/passes.py DATA RUNS [--setting paper]

DATA holds busi/ and breast/. The `cost` part needs a machine that is doing nothing else.
"""

import experiment as ex
import numpy as np

import uctk
from uctk.core.parallel import Timer
from uctk.metrics.ranking import DIRECTIONS, auroc, excess_aurc

MIN_DICE = 0.7
ROUNDS = 100


def models(options):
    first = ex.busi(options)
    others = {"split": str(first / "split.csv"), "buffer_size": 0}
    members = [first]
    for seed in ex.SEEDS[1:]:
        name, changes = ex.another_seed(options, seed)
        members.append(ex.busi(options, name, **changes))
    skips = ex.busi(options, "busi-skips", dropout_sites="skips", **others)
    segnet = ex.busi(options, "busi-segnet", dropout_sites="segnet", dropout=0.5, **others)
    return {
        "bottleneck x10": first / "model.onnx",
        "one pass": ex.export(first / "one.onnx", first, dropout=0),
        "skips x10": skips / "model.onnx",
        "segnet x10": segnet / "model.onnx",
        "flips": ex.export(first / "flips.onnx", first, dropout=0, flips=True),
        "flips, bottleneck x5": ex.export(first / "flips-5.onnx", first, passes=10, flips=True),
        "ensemble of 3": ex.export(first / "three.onnx", members, dropout=0),
    }


def confidence(folder, score):
    """An empty mask is never accepted, so it ranks last."""
    values = DIRECTIONS[score] * ex.column(folder, score)
    return np.where(np.isnan(ex.column(folder, "segment_entropy")), -np.inf, values)


def line(name, folder, one_pass):
    dice = ex.column(folder, "dice")
    entropy = confidence(folder, "segment_entropy")
    pairwise = confidence(folder, "pairwise_dice")
    plain_dice = ex.column(one_pass, "dice")
    plain_entropy = confidence(one_pass, "segment_entropy")
    return {
        "Passes": name,
        "Dice": ex.mean(dice),
        "Dice against one pass": ex.mean(dice - plain_dice, "+.3f"),
        "AUROC": ex.estimate(lambda i: auroc(-entropy[i], dice[i] < MIN_DICE), len(dice), ".2f"),
        "Excess AURC": ex.estimate(lambda i: excess_aurc(entropy[i], dice[i]), len(dice)),
        "Excess AURC against one pass": ex.estimate(
            lambda i: excess_aurc(entropy[i], dice[i]) - excess_aurc(plain_entropy[i], plain_dice[i]),
            len(dice),
            "+.3f",
        ),
        "By pairwise Dice": "" if np.isnan(pairwise).any() else f"{excess_aurc(pairwise, dice):.3f}",
    }


def cost(paths):
    loaded = {name: uctk.load(path) for name, path in paths.items()}
    timer = Timer()
    image = np.zeros(loaded["one pass"].spec.size, np.uint8)
    for _ in range(ROUNDS):
        for name, model in loaded.items():
            with timer(name):
                model.predict(image)
    ex.show("Cost", [{"Passes": n, "ms": f"{1000 * s / ROUNDS:.1f}"} for n, s in timer.seconds.items()])


def main():
    options = ex.arguments(__doc__, ("flags", "cost"))
    paths = models(options)
    held_out = ex.busi(options) / "validation" / "scores.csv"
    sets = {"busi": held_out, "breast": None} if "flags" in options.parts else {}
    for data, files in sets.items():
        folders = {
            name: ex.evaluate(options.runs / "passes" / data / name, options.data / data, path, files=files)
            for name, path in paths.items()
        }
        ex.show(data, [line(*entry, folders["one pass"]) for entry in folders.items()])
    if "cost" in options.parts:
        cost(paths)


if __name__ == "__main__":
    main()

"""What the papers' experiments share: two sizes, steps that are done once, and Markdown tables."""

import argparse
import csv
import json
import logging
from pathlib import Path

import numpy as np

import uctk
from uctk.metrics.ranking import bootstrap
from uctk.settings import ExportSettings, InputSettings, OutputSettings, TrainSettings

SEEDS = (42, 43, 44)
REDUCED = {
    "encoder": "tu-mobilenetv3_large_100",
    "decoder_channels": (64, 32, 16, 16, 8),
    "size": (128,),
    "learning_rate": 1e-3,
}


def arguments(doc, parts, **folders):
    parser = argparse.ArgumentParser(description=doc, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("runs", type=Path, help="Finished steps in it are not repeated.")
    parser.add_argument("--setting", choices=("reduced", "paper"), default="reduced")
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    for name, text in folders.items():
        parser.add_argument(f"--{name}", type=Path, help=text)
    options = parser.parse_args()
    options.reduced = options.setting == "reduced"
    options.runs = options.runs / options.setting
    logging.basicConfig(format="%(asctime)s %(message)s")
    logging.getLogger("uctk").setLevel(logging.INFO)
    return options


def once(folder, step):
    """The folder, after `step(folder)` has written its metrics.json."""
    if not (folder / "metrics.json").exists():
        logging.getLogger("uctk").info("%s", folder)
        step(folder)
    return folder


def metrics(folder):
    return json.loads((folder / "metrics.json").read_bytes())


def rows(table):
    with table.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def column(folder, name):
    """From the compared rows of scores.csv, in the order of the paths. What does not exist is NaN."""
    ordered = sorted(rows(folder / "scores.csv"), key=lambda row: (row["path"], row["class"]))
    return np.array([float(row[name] or "nan") for row in ordered if row["dice"]])


def evaluate(folder, source, model, masks=None, files=None):
    options = {"inputs": InputSettings(files=files and str(files)), "outputs": OutputSettings(report=False)}
    return once(folder, lambda out: uctk.evaluate_folder(source, out, model, masks=masks, **options))


def export(path, checkpoints, **settings):
    if not path.exists():
        uctk.export_model(checkpoints, path, ExportSettings(**settings))
    return path


def lesions(options):
    return [options.data / "busi" / kind for kind in ("benign", "malignant")]


def paper_1(options, **changes):
    """The settings of the UCBound-Net paper's first task."""
    recipe = REDUCED | {"epochs": 15} if options.reduced else {"learning_rate": 1e-4}
    return TrainSettings(**recipe | {"mirror_passes": False, "exemplars": "entropy"} | changes)


def busi(options, name="busi", **changes):
    settings = paper_1(options, **changes)
    return once(options.runs / name, lambda out: uctk.train_model(lesions(options), out, settings))


def another_seed(options, seed):
    """The name and the settings of the first task with another seed and the same split."""
    return f"busi-seed-{seed}", {"seed": seed, "split": str(busi(options) / "split.csv")}


def figure(value, interval, form=".3f"):
    if value is None:
        return ""
    return f"{value:{form}}" + (f" ({interval[0]:{form}} to {interval[1]:{form}})" if interval else "")


def estimate(statistic, count, form=".3f"):
    """A statistic of some of `count` cases, with its 95% bootstrap interval."""
    cases = np.arange(count)
    return figure(statistic(cases), bootstrap(statistic, cases), form)


def mean(values, form=".3f"):
    return estimate(lambda i: values[i].mean(), len(values), form)


def reported(measured, name, form=".3f"):
    return figure(measured[name], measured["intervals"][name], form)


def show(title, lines):
    print(f"\n{title}\n\n| {' | '.join(lines[0])} |\n{'|---' * len(lines[0])}|")
    for line in lines:
        print(f"| {' | '.join(map(str, line.values()))} |", flush=True)

"""Five rounds of the labelling loop, with published labels standing in for the reviewer.

    python benchmarks/labelling.py DATA RUNS [--setting paper]

DATA holds tn5000/ and ddti-tirads/. A fifth of each is a fixed test set.
"""

import dataclasses
import math

import experiment as ex
import numpy as np

import uctk
from uctk.data.annotations.write import write_labels
from uctk.data.datasets.item import Item
from uctk.data.datasets.patients import independent_groups
from uctk.settings import GroupSettings, ImportSettings, ProposeSettings, RetrainSettings

ROUNDS = 5
PLAIN = {"augment": ("scanner",), "balance": False}
# The data set, the pre-annotator, the selection, and changes to training.
RUNS = {
    "tn5000-segmenter": ("tn5000", "segmenter", "random", {}),
    "tn5000-yolo": ("tn5000", "yolo", "random", {}),
    "tirads-segmenter": ("ddti-tirads", "segmenter", "random", {}),
    "tirads-segmenter-plain": ("ddti-tirads", "segmenter", "random", PLAIN),
    "tirads-segmenter-uncertainty": ("ddti-tirads", "segmenter", "uncertainty", {}),
    "tirads-yolo": ("ddti-tirads", "yolo", "random", {}),
    "tirads-yolo-plain": ("ddti-tirads", "yolo", "random", PLAIN),
}


def training(options, data, annotator):
    if not options.reduced:
        return {"epochs": 80, "size": (640,) if annotator == "yolo" else (256,)}
    reduced = {"size": (160,), "epochs": 6} if data == "tn5000" else {"size": (128,), "epochs": 10}
    if annotator == "yolo":
        return reduced | {"learning_rate": 2e-3}
    return ex.REDUCED | {"encoder": "tu-convnext_atto", "encoder_rate": 0.3, "dropout": 0.1} | reduced


def write_part(labels, names, path):
    if not path.exists():
        write_labels(
            dataclasses.replace(labels, images=[i for i in labels.images if i.name in names]), path, "coco"
        )
    return path


def simulate(options, name):
    data, annotator, select, changes = RUNS[name]
    labels = uctk.read_labels(options.data / data)
    runs = options.runs / "labelling" / name
    project = runs / "project"
    folder = next(iter(labels.files.values())).parent
    patients = GroupSettings(group_pattern=r"^(\d+)_" if data == "ddti-tirads" else None)
    names = [image.name for image in labels.images]
    groups = independent_groups([Item(folder, file) for file in names], patients)
    order = np.random.default_rng(0).permutation(groups.max() + 1)
    tested = order[np.cumsum(np.bincount(groups)[order]) <= len(names) // 5]
    test = {file for file, group in zip(names, groups, strict=True) if group in tested}
    if not project.exists():
        uctk.start_project(
            project,
            folder,
            labels.classes,
            test=write_part(labels, test, runs / "test.json"),
            groups=patients,
        )
    size = math.ceil((len(names) - len(test)) / ROUNDS)
    settings = RetrainSettings(annotator=annotator, **training(options, data, annotator) | changes)
    for number in range(len(uctk.project_status(project).models) + 1, ROUNDS + 1):
        batch = project / "rounds" / f"{number:03d}" / "batch"
        if not batch.exists():  # The last batch takes all that is left.
            last = {"near_duplicates": True, "per_clip": size} if number == ROUNDS else {}
            uctk.propose_batch(project, ProposeSettings(size, "coco", select=select, **last))
        proposed = {image.name for image in uctk.read_labels(batch).images}
        reviewed = write_part(labels, proposed, runs / f"reviewed-{number}.json")
        uctk.import_labels(project, reviewed, ImportSettings(accept=True))
        uctk.retrain(project, settings)
    status = uctk.project_status(project)
    lines = []
    for model, following in zip(status.models, [*status.rounds[1:], {}], strict=True):
        metrics = ex.metrics(project / "models" / f"{model['model']:03d}" / "test")
        lines.append(
            {
                "Images": model["learned_from"],
                "Saved": ex.figure(metrics["saved"], metrics["saved_interval"], ".0%"),
                "Found": f"{metrics['found']:.0%}",
                "Deleted": f"{metrics['deleted'] / metrics['shapes']:.0%}",
                "mAP50": f"{metrics['map50']:.3f}",
                "mAP50-95": f"{metrics['map50_95']:.3f}",
                "Quality AUROC": ex.figure(metrics["quality_auroc"], None, ".2f"),
                "Saved in the next batch": ex.figure(following.get("saved"), None, ".0%"),
            }
        )
    ex.show(f"{name}, on {len(test)} test images", lines)


if __name__ == "__main__":
    arguments = ex.arguments(__doc__, RUNS)
    for part in arguments.parts:
        simulate(arguments, part)

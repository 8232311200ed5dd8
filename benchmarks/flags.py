"""Measures how well `uctk calibrate` does its job, on BUSI, BrEaST, DDTI and HC18.

    python benchmarks/flags.py MODEL.onnx DATA SPLIT.csv

DATA holds busi/, breast/, ddti/ and hc18/. SPLIT.csv says which BUSI images the model was trained on.
"""

import argparse
import copy
import csv
import pickle
from pathlib import Path

import numpy as np

from uctk.calibrate import fit, guarantee
from uctk.calibrate.folds import out_of_fold
from uctk.calibrate.measure import labelled_items, measure
from uctk.calibrate.run import uncalibrated
from uctk.core.calibration import Calibration
from uctk.core.model_file import ModelFile
from uctk.data.datasets.discover import discover
from uctk.inference.model import Model
from uctk.inference.quality import OOD_GRAPH_OUTPUT, OodDetector, predict_dice
from uctk.inference.status import ReviewRule
from uctk.metrics import ranking
from uctk.settings import CalibrateSettings, InputSettings, ReviewSettings, RuntimeSettings

SETS = ("busi", "breast", "ddti", "hc18")
SPLITS = 200


def measured(model, folder, cache):
    """Cases and groups. The cache is this script's own file."""
    path = cache and cache / f"{folder.name}.pickle"
    if path and path.exists():
        return pickle.loads(path.read_bytes())
    loaded = uncalibrated(ModelFile.read(model), RuntimeSettings())
    items = labelled_items(folder, None, InputSettings(), loaded.spec.channels, loaded.spec.classes)
    # The training images stay in, as an OOD reference. The split table tells them apart.
    measurement = measure(loaded, items)
    grouped_cases = measurement.cases, measurement.groups
    if path:
        path.write_bytes(pickle.dumps(grouped_cases))
    return grouped_cases


def calibrated(cases, groups, settings):
    """The fits of `uctk calibrate`, without the temperature, which no decision uses."""
    cases, everything = copy.deepcopy(cases), np.ones(len(cases), bool)
    reference, is_ood = fit.score_ood(cases, groups, everything, settings)
    class_report = fit.fit_class(0, cases, groups, everything, is_ood, settings)
    return Calibration(
        "",
        0,
        1,
        settings.min_dice,
        settings.risk,
        0.95,
        {cases[0].scores[0].class_name: class_report.fit},
        reference,
    )


def decided(calibration, cases):
    detector, rule = OodDetector.stored(calibration.ood), ReviewRule(ReviewSettings(), calibration)
    for case in cases:
        scores = copy.copy(case.scores[0])
        scores.ood_score = detector.score(case.descriptors[detector.method][0])
        if scores.area_fraction:
            predict_dice(scores, calibration.quality[scores.class_name])
        rule.apply(scores)
        yield scores


def predicted_dice(model, cases, groups):
    report = fit.fit_all(
        fit.Subject(model.spec.classes, "", model.draws), copy.deepcopy(cases), groups, CalibrateSettings()
    )
    print(
        f"temperature {report.calibration.temperature:.2f}, "
        f"held-out NLL {report.nll[0]:.4f} -> {report.nll[1]:.4f}"
    )
    (class_report,) = report.classes.values()
    for row in class_report.table:
        print(f"  {row.score:20} excess AURC {row.excess_aurc:.4f}  AUROC {row.auroc:.3f}  MAE {row.mae:.3f}")
    print("  chosen:", class_report.fit.score)
    dice, bounds = np.array([case.dice[0] for case in cases]), np.empty((len(cases), 2))

    def refit(fitted, held):
        scores = list(
            decided(
                calibrated([cases[i] for i in fitted], groups[fitted], CalibrateSettings()),
                [cases[i] for i in held],
            )
        )
        bounds[held] = [(s.predicted_dice_low or 0, s.predicted_dice_high or 0) for s in scores]
        return [s.predicted_dice or 0 for s in scores]

    predicted = out_of_fold(groups, refit, seed=1)
    covered = (bounds[:, 0] <= dice) & (dice <= bounds[:, 1])
    print(
        f"  with the choice cross-validated too: excess AURC {ranking.excess_aurc(predicted, dice):.4f}, "
        f"MAE {np.abs(predicted - dice).mean():.3f}, the interval covers {covered.mean():.1%}"
    )


def risk_control(name, cases, groups):
    """Calibrate on a random two thirds of the groups, and judge the `ok` masks of the rest."""
    dice = np.array([case.dice[0] for case in cases])
    options = [CalibrateSettings(d, r) for d, r in ((0.7, 0.1), (0.7, 0.2), (0.7, 0.3), (0.5, 0.2))]
    outcomes = {settings: [] for settings in options}
    for seed in range(SPLITS):
        distinct = np.random.default_rng(seed).permutation(np.unique(groups))
        held = np.isin(groups, distinct[: len(distinct) // 3])
        fitted = copy.deepcopy([cases[i] for i in np.flatnonzero(~held)])
        reference, is_ood = fit.score_ood(fitted, groups[~held], np.ones(len(fitted), bool), options[0])
        detector, rest = OodDetector.stored(reference), [cases[i] for i in np.flatnonzero(held)]
        familiar = np.array(
            [detector.score(c.descriptors[detector.method][0]) <= reference.threshold for c in rest]
        )
        entropy = np.array([case.scores[0].segment_entropy for case in rest], float)
        for settings in options:
            tested = fit.certifying_cases(
                0, fitted, groups[~held], np.ones(len(fitted), bool), is_ood, settings.min_dice
            )
            confidence = np.array([-fitted[i].scores[0].segment_entropy for i in tested])
            certificate = guarantee.certify(
                confidence, dice[~held][tested] < settings.min_dice, settings.risk
            )
            ok = familiar & (-entropy > (np.inf if certificate.threshold is None else certificate.threshold))
            broken = ok.any() and (dice[held][ok] < settings.min_dice).mean() > settings.risk
            outcomes[settings].append((certificate.threshold is not None, broken, ok.mean()))
    for settings, rows in outcomes.items():
        certified, broken, accepted = np.mean(rows, 0)
        print(
            f"  {name}, Dice {settings.min_dice}, risk {settings.risk}: "
            f"certified in {certified:.1%} of splits, broken in {broken:.1%}, accepts {accepted:.1%}"
        )


def out_of_distribution(sets, side):
    """The reference is BUSI's training images, and the negatives its validation images."""
    cases, groups = sets["busi"]
    fitted, held = np.flatnonzero(side == "train"), np.flatnonzero(side == "val")
    for method in OOD_GRAPH_OUTPUT:
        frames = [cases[i].descriptors[method] for i in fitted]
        reference = fit.fit_ood(method, frames, groups[fitted], np.ones(len(fitted), bool))[0]
        detector = OodDetector.stored(reference)
        in_distribution = np.array([detector.score(cases[i].descriptors[method][0]) for i in held])
        line = (
            f"  {method}: flags {np.mean(in_distribution > reference.threshold):.1%} of held-out BUSI; AUROC"
        )
        for name in SETS[1:]:
            other = np.array([detector.score(case.descriptors[method][0]) for case in sets[name][0]])
            both = np.hstack([in_distribution, other])
            line += f" {name} {ranking.auroc(both, np.arange(len(both)) >= len(in_distribution)):.3f}"
        print(line)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("model", "data", "split", "--cache"):
        parser.add_argument(name, type=Path)
    arguments = parser.parse_args()
    sets = {name: measured(arguments.model, arguments.data / name, arguments.cache) for name in SETS}
    with arguments.split.open() as file:
        sides = {row["path"]: row["split"] for row in csv.DictReader(file)}
    items = discover(arguments.data / "busi", InputSettings()).items
    side = np.array([sides.get(items[case.item].name, "") for case in sets["busi"][0]])
    print("Out of distribution")
    out_of_distribution(sets, side)
    print("Predicted Dice on BrEaST")
    predicted_dice(Model(ModelFile.read(arguments.model)), *sets["breast"])
    print(f"The guarantee over {SPLITS} splits")
    held = np.flatnonzero(side == "val")
    risk_control("BrEaST", *sets["breast"])
    risk_control("BUSI validation", [sets["busi"][0][i] for i in held], sets["busi"][1][held])


if __name__ == "__main__":
    main()

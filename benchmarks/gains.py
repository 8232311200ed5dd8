"""Compares two `uctk evaluate` outputs of the same images: gains.py BEFORE AFTER [PATIENT_PATTERN]

Each gain has a 95% interval from resampling patients, who are named by the pattern's first group or are
else one to an image.
"""

import re
import sys
from pathlib import Path

import numpy as np
from experiment import rows

MIN_DICE, RISK, RESAMPLES = 0.7, 0.1, 2000


def read(folder):
    """The paths, and for each: true pixels, Dice, segment entropy (inf for no mask), whether it is ok."""
    ordered = sorted(
        (row for row in rows(Path(folder, "scores.csv")) if row["true_px"]), key=lambda r: r["path"]
    )
    values = [
        (row["true_px"], row["dice"] or 0, row["segment_entropy"] or "inf", int(row["status"] == "ok"))
        for row in ordered
    ]
    return [row["path"] for row in ordered], np.array(values, float)


def measures(table):
    true_px, dice, entropy, is_ok = table.T
    has_lesion, has_mask, is_bad = true_px > 0, np.isfinite(entropy), dice < MIN_DICE
    ranked = is_bad[np.argsort(entropy, kind="stable")[: has_mask.sum()]]
    lengths = np.arange(1, len(ranked) + 1)
    return {
        "Dice on lesions": dice[has_lesion].mean() if has_lesion.any() else np.nan,
        "Lesions missed": (has_lesion & ~has_mask).sum(),
        "Normal images with a mask": (~has_lesion & has_mask).sum(),
        "Acceptable masks": lengths[ranked.cumsum() <= RISK * lengths].max(initial=0),
        "`ok` masks": is_ok.sum(),
        "Bad `ok` masks": is_ok[is_bad].sum(),
    }


def main(before_folder, after_folder, pattern="(.*)"):
    paths, before = read(before_folder)
    other_paths, after = read(after_folder)
    if paths != other_paths:
        sys.exit("The two runs are of different images.")
    patients = np.array([re.search(pattern, path)[1] for path in paths])
    by_patient = [np.flatnonzero(patients == patient) for patient in np.unique(patients)]
    gains = []
    for drawn in np.random.default_rng(0).integers(len(by_patient), size=(RESAMPLES, len(by_patient))):
        sample = np.concatenate([by_patient[index] for index in drawn])
        gains.append(np.subtract(*(list(measures(table[sample]).values()) for table in (after, before))))
    lesions = int((before[:, 0] > 0).sum())
    print(f"{lesions} lesion and {len(paths) - lesions} normal images of {len(by_patient)} patients\n")
    print("| | Before | After | Difference, 95% interval |\n|---|---|---|---|")
    intervals = np.nanquantile(gains, (0.025, 0.975), axis=0).T
    for (name, old), new, (low, high) in zip(
        measures(before).items(), measures(after).values(), intervals, strict=True
    ):
        digits = 3 if name.startswith("Dice") else 0
        print(f"| {name} | {old:.{digits}f} | {new:.{digits}f} | {low:+.{digits}f} to {high:+.{digits}f} |")


if __name__ == "__main__":
    main(*sys.argv[1:])

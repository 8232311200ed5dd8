"""Fills in how a prediction compares with the truth. Ignored pixels count for nothing."""

from collections.abc import Sequence

import numpy as np

from uctk.core.records import IGNORE, Row, UInt8Array
from uctk.data.readers.scan import Geometry
from uctk.inference.prediction import Prediction
from uctk.metrics.calibration import BOX_MARGIN, Reliability
from uctk.metrics.overlap import Confusion, bounds, hd95


def compare_masks(rows: Sequence[Row], mask: UInt8Array, truth: UInt8Array, geometry: Geometry) -> None:
    """One row for each class, of a frame or of a whole volume."""
    steps = None
    if geometry.spacing:
        steps = (geometry.thickness, *geometry.spacing) if geometry.thickness else geometry.spacing
    if truth.max() == IGNORE:
        mask = np.where(truth == IGNORE, np.uint8(IGNORE), mask)
    for label, row in enumerate(rows, start=1):
        predicted = mask == label
        true = truth == label
        counts = Confusion.of(predicted, true)
        row.true_px = counts.true
        row.dice = counts.dice
        row.iou = counts.iou
        row.precision = counts.precision
        row.recall = counts.recall
        row.hd95_px = hd95(predicted, true, (1, 1)) if mask.ndim == 2 else None
        row.hd95_mm = hd95(predicted, true, steps) if steps else None


def count_pixels(prediction: Prediction, truth: UInt8Array) -> dict[str, Reliability]:
    """Over a whole frame, and inside the box around its true foreground."""
    if not prediction.assessor.has_confidence:
        return {}
    probabilities = prediction.probabilities
    counts = {"image": Reliability(), "box": Reliability()}
    counts["image"].update(probabilities, truth)
    foreground = truth if truth.max() < IGNORE else (truth > 0) & (truth < IGNORE)
    if box := bounds(foreground, BOX_MARGIN):
        counts["box"].update(probabilities[:, *box], truth[box])
    return counts

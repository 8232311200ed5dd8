"""Fills in how a prediction compares with the truth."""

from collections.abc import Sequence

from uctk.core.records import Array, Row, UInt8Array
from uctk.data.readers.scan import Geometry
from uctk.metrics.calibration import BOX_MARGIN, Reliability
from uctk.metrics.overlap import Confusion, bounds, hd95


def compare_masks(rows: Sequence[Row], mask: UInt8Array, truth: UInt8Array, geometry: Geometry) -> None:
    """One row for each class, of a frame or of a whole volume."""
    steps = None
    if geometry.spacing:
        steps = (geometry.thickness, *geometry.spacing) if geometry.thickness else geometry.spacing
    for label, row in enumerate(rows, start=1):
        predicted, true = mask == label, truth == label
        counts = Confusion.of(predicted, true)
        row.true_px, row.dice, row.iou = counts.true, counts.dice, counts.iou
        row.precision, row.recall = counts.precision, counts.recall
        row.hd95_px = hd95(predicted, true, (1, 1)) if mask.ndim == 2 else None
        row.hd95_mm = hd95(predicted, true, steps) if steps else None


def count_pixels(probabilities: Array, truth: UInt8Array) -> dict[str, Reliability]:
    """Over a whole frame, and inside the box around its true foreground."""
    counts = {"image": Reliability(), "box": Reliability()}
    counts["image"].update(probabilities, truth)
    if box := bounds(truth, BOX_MARGIN):
        counts["box"].update(probabilities[:, *box], truth[box])
    return counts

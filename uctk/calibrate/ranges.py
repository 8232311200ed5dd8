"""Ranges for a segment's size, by split conformal prediction on the log of true over measured."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from uctk.core.calibration import RangeFit
from uctk.core.records import IGNORE, SIZES, Array, UInt8Array, Unit
from uctk.inference.prediction import Prediction, is_minor, label_parts, measure_parts, range_unit

COVERAGE = 0.9
FEWEST_GROUPS = 10
_MOST_PER_FRAME = 20


@dataclass(frozen=True)
class SizeError:
    """How far one segment's measurements are from those of the true segment that it overlaps most."""

    class_name: str
    is_minor: bool
    errors: tuple[float, ...]
    """For each of SIZES: |ln(true / measured)|, in the segment's `range_unit`."""


def _of_class(prediction: Prediction, label: int, truth: UInt8Array) -> list[SizeError]:
    class_name = prediction.assessor.classes[label - 1]
    segments = [segment for segment in prediction.segments if segment.class_name == class_name]
    true_parts = label_parts(truth == label)
    parts = label_parts(prediction.class_masks[label - 1])
    if parts is None or true_parts is None:
        return []
    spacing = prediction.transform.geometry.spacing
    unit: Unit = "mm" if spacing else "px"
    true_segments = measure_parts(class_name, true_parts, spacing)
    true_numbers = np.zeros(truth.shape, np.int32)
    true_numbers[true_parts.box] = true_parts.numbers
    largest = max(segment.area_px for segment in segments)
    size_errors = []
    by_size = np.argsort(-parts.stats[:, cv2.CC_STAT_AREA], kind="stable")
    for index in by_size[:_MOST_PER_FRAME]:
        inside = parts.numbers == index + 1
        overlaps = np.bincount(true_numbers[parts.box][inside])[1:]
        if not overlaps.any() or (truth[parts.box][inside] == IGNORE).any():
            continue  # It has no true size.
        segment = segments[index]
        true_segment = true_segments[overlaps.argmax()]
        errors = [
            abs(math.log(true_segment.size(name, unit) / segment.size(name, unit))) / range_unit(segment)
            for name in SIZES
        ]
        size_errors.append(SizeError(class_name, is_minor(segment, largest), tuple(errors)))
    return size_errors


def size_errors(prediction: Prediction, truth: UInt8Array) -> list[SizeError]:
    labels = range(1, len(prediction.assessor.classes) + 1)
    return [error for label in labels for error in _of_class(prediction, label, truth)]


def _limits(errors: Array, groups: Array) -> dict[str, float]:
    """The k-th smallest of n errors is above a new one with chance k / (n + 1). Each group counts once."""
    _, group, counts = np.unique(groups, return_inverse=True, return_counts=True)
    if len(counts) < FEWEST_GROUPS:
        return {}
    limits = {}
    for name, column in zip(SIZES, errors.T, strict=True):
        order = np.argsort(column)
        coverages = np.cumsum(1 / counts[group][order]) / (len(counts) + 1)
        limits[name] = float(np.interp(COVERAGE, coverages, column[order]))
    return limits


def fit_ranges(
    classes: Sequence[str], errors_of_cases: Sequence[Sequence[SizeError]], groups: Array
) -> dict[str, RangeFit]:
    """`groups` has a number for each case. A kind of segment that too few groups show gets no range."""
    pairs = [
        (error, group) for errors, group in zip(errors_of_cases, groups, strict=True) for error in errors
    ]

    def limits(class_name: str, minor: bool) -> dict[str, float]:
        chosen = [pair for pair in pairs if pair[0].class_name == class_name and pair[0].is_minor == minor]
        return _limits(
            np.array([error.errors for error, _ in chosen]), np.array([group for _, group in chosen])
        )

    fits = {name: RangeFit(limits(name, minor=False), limits(name, minor=True)) for name in classes}
    return {name: fit for name, fit in fits.items() if fit.main}

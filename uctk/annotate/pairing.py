"""Which shape of one set became which of another."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from uctk.core.errors import InputError
from uctk.core.records import Array
from uctk.data.shapes import Shape, area

SAVED_IOU = 0.5
MAX_OVERLAPS = 25_000
MAX_OVERLAP_PIXELS = 1_000_000_000
_SAME_OBJECT_IOU = 0.1
_BOXES_AT_ONCE = 128


class Pair(NamedTuple):
    """A shape of the first set, its match in the second, and their IoU."""

    before: Shape | None
    after: Shape | None
    iou: float = 0


def _boxes(shapes: Sequence[Shape]) -> Array:
    return np.array([shape.box for shape in shapes]).reshape(-1, 4)


def overlaps(first: Sequence[Shape], second: Sequence[Shape]) -> list[tuple[int, int, float]]:
    """The indices of every two shapes whose boxes overlap, with the IoU of the boxes."""
    first_boxes, second_boxes = _boxes(first), _boxes(second)
    order = np.argsort(first_boxes[:, 0])
    pairs: list[tuple[int, int, float]] = []
    for start in range(0, len(first), _BOXES_AT_ONCE):
        rows = order[start : start + _BOXES_AT_ONCE]
        a = first_boxes[rows, None]
        near = np.flatnonzero((second_boxes[:, 2] > a[..., 0].min()) & (second_boxes[:, 0] < a[..., 2].max()))
        b = second_boxes[near]
        row, column = np.nonzero(
            (a[..., 0] < b[:, 2]) & (b[:, 0] < a[..., 2]) & (a[..., 1] < b[:, 3]) & (b[:, 1] < a[..., 3])
        )
        if len(pairs) + len(row) > MAX_OVERLAPS:
            raise InputError(f"its shapes overlap in more than the limit of {MAX_OVERLAPS:,} pairs")
        a, b = a[row, 0], b[column]
        shared = (np.minimum(a[:, 2:], b[:, 2:]) - np.maximum(a[:, :2], b[:, :2])).prod(1)
        union = (a[:, 2:] - a[:, :2]).prod(1) + (b[:, 2:] - b[:, :2]).prod(1) - shared
        ious = shared / union.clip(1e-12)
        pairs += zip(rows[row].tolist(), near[column].tolist(), ious.tolist(), strict=True)
    return pairs


class _MaskIou:
    """For the shapes of one image. It decodes no mask where the areas settle that two are not one object."""

    def __init__(self) -> None:
        self._areas: dict[int, int] = {}
        self._decoded = 0.0

    def _pixels(self, shape: Shape) -> int:
        if id(shape) not in self._areas:  # To hash a shape would be to read all of it.
            pixels = sum(shape.runs[1::2]) if shape.runs else np.count_nonzero(shape.mask(shape.bounds))
            self._areas[id(shape)] = int(pixels)
        return self._areas[id(shape)]

    def __call__(self, a: Shape, b: Shape) -> float:
        if (a.box, a.runs, a.polygons) == (b.box, b.runs, b.polygons):
            return 1
        smaller, larger = sorted((self._pixels(a), self._pixels(b)))
        if smaller < _SAME_OBJECT_IOU * larger:
            return 0
        self._decoded += area(a.box) + area(b.box)
        if self._decoded > MAX_OVERLAP_PIXELS:
            limit = MAX_OVERLAP_PIXELS // 10**6
            raise InputError(f"its pairs of overlapping outlines pass the limit of {limit:,} megapixels")
        left, top, right, bottom = zip(a.bounds, b.bounds, strict=True)
        window = max(left), max(top), min(right), min(bottom)
        shared = int(np.count_nonzero(a.mask(window) & b.mask(window)))
        return shared / max(smaller + larger - shared, 1)


def pair_up(first: Sequence[Shape], second: Sequence[Shape]) -> list[Pair]:
    """One to one. IoU is of the masks where both shapes have one, and otherwise of the boxes."""
    mask_iou = _MaskIou()
    candidates = []
    for i, j, box_iou in overlaps(first, second):
        a, b = first[i], second[j]
        iou = box_iou if a.is_box or b.is_box else mask_iou(a, b)
        if iou >= _SAME_OBJECT_IOU:
            is_saved = a.name == b.name and iou >= SAVED_IOU
            candidates.append((is_saved, iou, i, j))
    unpaired_first, unpaired_second = dict(enumerate(first)), dict(enumerate(second))
    pairs = []
    for _, iou, i, j in sorted(candidates, reverse=True):
        if i in unpaired_first and j in unpaired_second:
            pairs.append(Pair(unpaired_first.pop(i), unpaired_second.pop(j), iou))
    pairs += [Pair(shape, None) for shape in unpaired_first.values()]
    pairs += [Pair(None, shape) for shape in unpaired_second.values()]
    return pairs

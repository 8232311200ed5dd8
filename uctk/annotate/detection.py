"""Compares two sets of shapes: COCO's mean average precision, and which shape became which."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from uctk.core.records import Array
from uctk.data.shapes import Shape

SAVED_IOU = 0.5
_SAME_OBJECT_IOU = 0.1
_THRESHOLDS, _RECALLS, _MOST_FOUND = np.linspace(0.5, 0.95, 10), np.linspace(0, 1, 101), 100

Pair = tuple[Shape | None, Shape | None, float]
"""A shape of the first set, its match in the second, and their IoU."""


def box_iou(first: Sequence[Shape], second: Sequence[Shape]) -> Array:
    a, b = (np.array([shape.box for shape in shapes]).reshape(-1, 4) for shapes in (first, second))
    a = a[:, None]
    shared = (np.minimum(a[..., 2:], b[:, 2:]) - np.maximum(a[..., :2], b[:, :2])).clip(0).prod(2)
    union = (a[..., 2:] - a[..., :2]).prod(2) + (b[:, 2:] - b[:, :2]).prod(1) - shared
    return np.asarray(shared / union.clip(1e-12))


def _mask_iou(a: Shape, b: Shape) -> float:
    left, top, right, bottom = zip(a.bounds, b.bounds, strict=True)
    first, second = (shape.mask((min(left), min(top), max(right), max(bottom))) for shape in (a, b))
    return np.count_nonzero(first & second) / max(int(np.count_nonzero(first | second)), 1)


def pair_up(first: Sequence[Shape], second: Sequence[Shape]) -> list[Pair]:
    """One to one. IoU is of the masks where both shapes have one, and otherwise of the boxes."""
    boxes, options = box_iou(first, second), []
    for i, j in np.argwhere(boxes > 0).tolist():
        a, b = first[i], second[j]
        iou = float(boxes[i, j]) if a.is_box or b.is_box else _mask_iou(a, b)
        if iou >= _SAME_OBJECT_IOU:
            options.append((a.name == b.name and iou >= SAVED_IOU, iou, i, j))
    left, right, pairs = dict(enumerate(first)), dict(enumerate(second)), list[Pair]()
    for _, iou, i, j in sorted(options, reverse=True):
        if i in left and j in right:
            pairs.append((left.pop(i), right.pop(j), iou))
    return [*pairs, *((a, None, 0) for a in left.values()), *((None, b, 0) for b in right.values())]


def hits(found: Sequence[Shape], true: Sequence[Shape]) -> Array:
    """(found, thresholds): whether each box, in turn, takes a true one that is still free."""
    hit, free = np.zeros((len(found), len(_THRESHOLDS)), bool), np.ones((len(_THRESHOLDS), len(true)), bool)
    for row, iou in enumerate(box_iou(found, true[::-1]) if true else ()):  # COCO's ties go to the last.
        best = (iou * free).argmax(1)
        hit[row] = (iou * free).max(1) >= _THRESHOLDS
        free[hit[row], best[hit[row]]] = False
    return hit


def confidence(shape: Shape) -> float:
    return 1 if shape.score is None else shape.score


def average_precisions(images: Iterable[tuple[Sequence[Shape], Sequence[Shape]]]) -> dict[str, Array]:
    """For each class that the truth has, the boxes' AP at IoU 0.5, 0.55, ..., 0.95."""
    scores, taken = defaultdict[str, list[float]](list), defaultdict(list)
    counts = defaultdict[str, int](int)
    for all_found, all_true in images:
        for name in {shape.name for shape in (*all_found, *all_true)}:
            found, true = (
                [shape for shape in shapes if shape.name == name] for shapes in (all_found, all_true)
            )
            found = sorted(found, key=confidence, reverse=True)[:_MOST_FOUND]
            scores[name] += map(confidence, found)
            taken[name].append(hits(found, true))
            counts[name] += len(true)
    precisions = {}
    for name in sorted(name for name, count in counts.items() if count):
        right = np.vstack(taken[name])[np.argsort(-np.array(scores[name]), kind="stable")].cumsum(0).T
        best = np.maximum.accumulate((right / np.arange(1, right.shape[1] + 1))[:, ::-1], 1)[:, ::-1]
        precisions[name] = np.array(
            [
                np.append(p, 0)[np.searchsorted(r / counts[name], _RECALLS)].mean()
                for p, r in zip(best, right, strict=True)
            ]
        )
    return precisions

"""How well one binary mask, in two or three dimensions, matches the true one."""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from uctk.core.records import Array
from uctk.core.uncertainty import argmax


@dataclass(frozen=True)
class Confusion:
    shared: int
    predicted: int
    true: int

    @staticmethod
    def of(predicted: Array, true: Array) -> "Confusion":
        return Confusion(*(int(np.count_nonzero(mask)) for mask in (predicted & true, predicted, true)))

    @property
    def dice(self) -> float:
        """Two empty masks agree."""
        total = self.predicted + self.true
        return 2 * self.shared / total if total else 1.0

    @property
    def iou(self) -> float:
        return self.dice / (2 - self.dice)

    @property
    def precision(self) -> float | None:
        return self.shared / self.predicted if self.predicted else None

    @property
    def recall(self) -> float | None:
        return self.shared / self.true if self.true else None


def bounds(mask: Array, margin: int = 0) -> tuple[slice, ...] | None:
    """The box around a mask, widened in the last two axes. None if the mask is empty."""
    box = []
    for axis in range(mask.ndim):
        along = np.flatnonzero(mask.any(tuple(a for a in range(mask.ndim) if a != axis)))
        if not len(along):
            return None
        extra = margin if axis >= mask.ndim - 2 else 0
        box.append(slice(max(along[0] - extra, 0), along[-1] + 1 + extra))
    return tuple(box)


def _surface(mask: Array) -> Array:
    """Coordinates of the pixels that have a face on the outside."""
    cross = cv2.getStructuringElement(cv2.MORPH_CROSS, (3, 3))
    planes = np.ascontiguousarray(mask).reshape(-1, *mask.shape[-2:]).view(np.uint8)
    inner: Array = np.stack(
        [cv2.erode(p, cross, borderType=cv2.BORDER_CONSTANT, borderValue=0) for p in planes]
    )
    if mask.ndim == 3:
        padded = np.pad(planes, ((1, 1), (0, 0), (0, 0)))
        inner &= padded[2:] & padded[:-2]
    return np.argwhere((planes > inner).reshape(mask.shape))


def hd95(predicted: Array, true: Array, spacing: Sequence[float]) -> float | None:
    """The 95th percentile of the distances from each surface to the other, both ways pooled."""
    from scipy.spatial import KDTree  # 0.2 s to import, which scoring should not pay

    box = bounds(predicted | true)
    if box is None or not (predicted.any() and true.any()):
        return None
    a, b = (_surface(mask[box]) * np.asarray(spacing) for mask in (predicted, true))
    return float(np.percentile(np.hstack([KDTree(b).query(a)[0], KDTree(a).query(b)[0]]), 95))


def mask_agreement(a: Array, b: Array) -> list[float]:
    """Dice between the masks of two (K, h, w) probability maps, for each class that either has."""
    first, second = argmax(a), argmax(b)
    counts = (Confusion.of(first == k, second == k) for k in range(1, len(a)))
    return [c.dice for c in counts if c.predicted or c.true]

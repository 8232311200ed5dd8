"""ECE, NLL and Brier score from pooled counts. No pixel is kept."""

from dataclasses import dataclass, field

import numpy as np

from uctk.core.records import IGNORE, Array, UInt8Array
from uctk.core.uncertainty import argmax, log

BINS = 15
BOX_MARGIN = 10
"""Pixels added on each side of the box around the true foreground."""
_CHUNK = 1 << 16


@dataclass
class Reliability:
    """Counts by the confidence of the predicted label. Two of them add up."""

    pixels: Array = field(default_factory=lambda: np.zeros(BINS, np.int64))
    correct: Array = field(default_factory=lambda: np.zeros(BINS, np.int64))
    confidence: Array = field(default_factory=lambda: np.zeros(BINS))
    losses: Array = field(default_factory=lambda: np.zeros(2))
    """Summed negative log-likelihood and squared error."""

    def update(self, probabilities: Array, truth: UInt8Array) -> None:
        """`probabilities` is (K, H, W) and `truth` is (H, W). Ignored pixels are left out."""
        rows = max(_CHUNK // truth.shape[1], 1)
        for start in range(0, len(truth), rows):
            labels = truth[start : start + rows].ravel()
            p = probabilities[:, start : start + rows].reshape(len(probabilities), -1)
            if labels.max() == IGNORE:
                p = p[:, labels != IGNORE]
                labels = labels[labels != IGNORE]
            top = p.max(0)
            likelihood = p[0].copy()
            for label in range(1, len(p)):
                np.copyto(likelihood, p[label], where=labels == label)
            # Most pixels are in the last bin, which a confidence of exactly 1 belongs to.
            unsure = top * BINS < BINS - 1
            wrong = argmax(p) != labels
            bins = (top[unsure] * BINS).astype(np.intp)
            pixels = np.bincount(bins, minlength=BINS)
            confidence = np.bincount(bins, top[unsure], BINS)
            errors = np.bincount(bins[wrong[unsure]], minlength=BINS)
            self.pixels[:-1] += pixels[:-1]
            self.pixels[-1] += top.size - pixels.sum()
            self.correct[:-1] += (pixels - errors)[:-1]
            self.correct[-1] += top.size - pixels.sum() - (np.count_nonzero(wrong) - errors.sum())
            self.confidence[:-1] += confidence[:-1]
            self.confidence[-1] += top.sum(dtype=np.float64) - confidence.sum()
            squares = np.square(p).sum(dtype=np.float64) - 2 * likelihood.sum(dtype=np.float64) + labels.size
            self.losses += (-log(likelihood).sum(dtype=np.float64), squares / len(p))

    def __add__(self, other: "Reliability") -> "Reliability":
        return Reliability(*(getattr(self, name) + getattr(other, name) for name in vars(self)))

    def to_lists(self) -> list[list[float]]:
        return [values.tolist() for values in vars(self).values()]

    @staticmethod
    def from_lists(lists: list[list[float]]) -> "Reliability":
        return Reliability(*map(np.array, lists))

    def summary(self) -> dict[str, float | None]:
        total = int(self.pixels.sum())
        sums = {
            "ece": np.abs(self.correct - self.confidence).sum(),
            "nll": self.losses[0],
            "brier": self.losses[1],
        }
        return {name: float(value / total) if total else None for name, value in sums.items()}

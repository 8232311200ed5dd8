"""The maths of uncertainty, in nats. The entropies take numpy arrays and torch tensors alike."""

import functools
import itertools
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import cv2
import numpy as np

from uctk.core.records import Array, ModelOutputs, Scores, UInt8Array

Tensor = TypeVar("Tensor", bound=Any)

TINY = 1e-12


def log(p: Tensor) -> Tensor:
    """A logarithm that stays finite at 0."""
    floored = p.clip(min=TINY)
    return np.log(floored) if isinstance(floored, np.ndarray | np.generic) else floored.log()  # type: ignore[return-value]


def entropy(classes: Iterable[Tensor]) -> Tensor:
    """Entropy at each pixel, from each class's map of probabilities."""
    return -functools.reduce(operator.add, (p * log(p) for p in classes))


def binary_entropy(p: Tensor) -> Tensor:
    return entropy((p, 1 - p))


def temper(probabilities: Array, temperature: float) -> Array:
    """Temperature scaling of pooled probabilities, classes first. The argmax stays."""
    if temperature == 1:
        return probabilities
    scaled = np.exp(log(probabilities) * np.float32(1 / temperature))
    return np.asarray(scaled / scaled.sum(0))


def argmax(probabilities: Sequence[Array] | Array) -> UInt8Array:
    """Labels from maps with classes first. Ten times as fast as numpy's argmax along that axis."""
    labels = (probabilities[1] > probabilities[0]).view(np.uint8)
    if len(probabilities) > 2:
        best = np.maximum(probabilities[0], probabilities[1])
        for label in range(2, len(probabilities)):
            np.putmask(labels, probabilities[label] > best, label)
            np.maximum(best, probabilities[label], out=best)
    return labels


def dropout_masks(rate: float, width: int, passes: int, seed: int) -> Array:
    """(passes, width) channel multipliers. More passes extend the same sequence."""
    # RandomState is the one generator whose stream numpy promises never to change.
    draws = np.random.RandomState(seed).random_sample((passes, width))
    return ((draws >= rate) / (1 - rate)).astype(np.float32)


def pairwise_dice(overlap: Array) -> float | None:
    """Mean Dice over pairs of passes, from their Gram matrix. Two empty masks agree."""
    passes = len(overlap)
    if passes < 2:
        return None
    sizes = np.diagonal(overlap)
    total = sizes[:, None] + sizes
    dice = np.where(total > 0, 2 * overlap / np.maximum(total, 1), 1.0)
    return float((dice.sum() - passes) / (passes * (passes - 1)))


def pool(passes: Sequence[Array]) -> ModelOutputs:
    """What a model's graph does with its passes, for (K, h, w) probabilities that come from elsewhere."""
    mean = np.asarray(functools.reduce(operator.add, passes) / np.float32(len(passes)))
    total = entropy(mean)
    information = np.float32(0)
    if len(passes) > 1:
        information = total.mean() - np.mean([entropy(maps).mean() for maps in passes])
    labels = [argmax(maps) for maps in passes]
    overlap = np.zeros((len(mean) - 1, len(passes), len(passes)))
    for label, counts in enumerate(overlap, start=1):
        masks = [each == label for each in labels]
        for i, j in itertools.combinations_with_replacement(range(len(masks)), 2):
            counts[i, j] = counts[j, i] = np.count_nonzero(masks[i] & masks[j])
    return ModelOutputs(mean, total, np.asarray(information), overlap)


def _parts(mask: Array) -> tuple[Array, Array]:
    """The area and the mean column of each connected component."""
    left, top, width, height = cv2.boundingRect(mask.view(np.uint8))
    if not width:
        return np.zeros(0), np.zeros(0)
    inside = mask[top : top + height, left : left + width].view(np.uint8)
    _, _, stats, centres = cv2.connectedComponentsWithStats(inside)
    return stats[1:, cv2.CC_STAT_AREA], left + centres[1:, 0]


@dataclass
class UncertaintySums:
    """The sums behind the scores. Those of a volume's slices add up to the volume's."""

    pixels: int
    entropy: float
    information: float
    per_class: Array
    """(K - 1, 6): predicted pixels, binary entropy and p on them, p everywhere, the pixels of the
    largest part, and the pixels' sideways offset from the middle."""
    overlap: Array

    @staticmethod
    def of(outputs: ModelOutputs) -> "UncertaintySums":
        labels = argmax(outputs.probabilities)
        rows = []
        for label, p in enumerate(outputs.probabilities[1:], start=1):
            mask = labels == label
            inside = p[mask]
            parts, columns = _parts(mask)
            offset = (parts * ((columns + 0.5) / mask.shape[1] - 0.5)).sum()
            spread = binary_entropy(inside).sum()
            rows.append((inside.size, spread, inside.sum(), p.sum(), parts.max(initial=0), offset))
        return UncertaintySums(
            labels.size,
            float(outputs.entropy.sum()),
            max(float(outputs.mutual_information), 0.0) * labels.size,
            np.array(rows, np.float64),
            outputs.overlap.astype(np.float64),
        )

    def __add__(self, other: "UncertaintySums") -> "UncertaintySums":
        return UncertaintySums(
            *(a + b for a, b in zip(vars(self).values(), vars(other).values(), strict=True))
        )

    def scores(self, classes: Sequence[str]) -> list[Scores]:
        several_passes = self.overlap.shape[1] > 1
        all_scores = []
        for name, sums, overlap in zip(classes, self.per_class.tolist(), self.overlap, strict=True):
            area, entropy_inside, p_inside, p_everywhere, largest_part, offset = sums
            scores = Scores(name, image_entropy=self.entropy / self.pixels, area_fraction=area / self.pixels)
            if several_passes:
                scores.mutual_information = self.information / self.pixels
            if area:
                scores.segment_entropy = entropy_inside / area
                scores.soft_dice = 2 * p_inside / (p_everywhere + area)
                scores.pairwise_dice = pairwise_dice(overlap)
                scores.main_part = largest_part / area
                scores.off_centre = (offset / area) ** 2
            all_scores.append(scores)
        return all_scores

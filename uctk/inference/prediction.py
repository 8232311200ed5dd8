"""What a model says about one frame, at the frame's own size."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import cv2
import numpy as np

from uctk.core.records import Array, ModelOutputs, Scores, Segment, Status, UInt8Array
from uctk.core.uncertainty import UncertaintySums, argmax, binary_entropy, entropy, temper
from uctk.data.preprocess import ResizeTransform
from uctk.inference.quality import Assessor


class EntropySamples(NamedTuple):
    """The pixels of the model's input that have a class. Their mean is the class's segment entropy."""

    positions: Array
    """(axes, n): where each lies in the mask."""
    entropies: Array | None
    """None for a hard mask."""


def mean_entropies(parts: Array, count: int, samples: EntropySamples) -> Sequence[float | None]:
    """For each of `count` parts, which `parts` numbers from 1."""
    if samples.entropies is None:
        return [None] * count
    overall = float(samples.entropies.mean()) if len(samples.entropies) else math.log(2)
    if count == 1:
        return [overall]
    positions = np.clip(samples.positions, 0, np.array(parts.shape)[:, None] - 1)
    part_of_sample = parts[tuple(positions)]
    sizes = np.bincount(part_of_sample, minlength=count + 1)[1:]
    sums = np.bincount(part_of_sample, samples.entropies, count + 1)[1:]
    return list(np.where(sizes > 0, sums / sizes.clip(1), overall).tolist())


def _segments(
    class_name: str, mask: Array, samples: EntropySamples, spacing: tuple[float, float] | None
) -> list[Segment]:
    """`mask` is one class's, as booleans."""
    left, top, width, height = cv2.boundingRect(mask.view(np.uint8))
    if not width:
        return []
    inside = mask[top : top + height, left : left + width].view(np.uint8)
    count, parts, boxes, _ = cv2.connectedComponentsWithStats(inside)
    in_box = samples._replace(positions=samples.positions - [[top], [left]])
    entropies = mean_entropies(parts, count - 1, in_box)
    segments = []
    for (x, y, part_width, part_height, area), doubt in zip(boxes[1:].tolist(), entropies, strict=True):
        area_mm2 = area * math.prod(spacing) if spacing else None
        segments.append(
            Segment(class_name, left + x, top + y, part_width, part_height, area, doubt, area_mm2)
        )
    return segments


@dataclass
class Prediction:
    """Maps are at the input's own size, and are worked out when first read."""

    outputs: ModelOutputs
    transform: ResizeTransform
    assessor: Assessor

    @cached_property
    def mask(self) -> UInt8Array:
        """(H, W) labels: 0 for background, k for the model's k-th class."""
        return self.transform.restore_labels(self.outputs.probabilities)

    @cached_property
    def _tempered(self) -> Array:
        calibration = self.assessor.calibration
        return temper(self.outputs.probabilities, calibration.temperature if calibration else 1)

    @cached_property
    def _tempered_entropy(self) -> Array:
        return entropy(self._tempered) if self.assessor.calibration else self.outputs.entropy

    @cached_property
    def probabilities(self) -> Array:
        """(K, H, W), background first."""
        maps = np.empty((len(self._tempered), *self.transform.geometry.shape), np.float32)
        for label in range(1, len(maps)):
            maps[label] = self.transform.restore_map(self._tempered[label])
        maps[0] = 1 - maps[1:].sum(0)
        return maps.clip(0, 1, out=maps)

    @cached_property
    def entropy(self) -> Array:
        """(H, W), in nats."""
        return self.transform.restore_map(self._tempered_entropy)

    @property
    def nats_per_level(self) -> float:
        return math.log(len(self.outputs.probabilities)) / 255

    @cached_property
    def entropy_levels(self) -> UInt8Array:
        """(H, W) as written to disk: 255 is the most that K classes allow, ln K."""
        levels = self._tempered_entropy / self.nats_per_level + 0.5
        return self.transform.restore_map(levels.astype(np.uint8))

    @cached_property
    def sums(self) -> UncertaintySums:
        return UncertaintySums.of(self.outputs)

    @cached_property
    def measures(self) -> list[Scores]:
        """One for each foreground class, before the rule has given it a status."""
        return self.assessor.scores(self.sums, [self.assessor.ood_score(self.outputs)])

    @cached_property
    def scores(self) -> list[Scores]:
        """One for each foreground class, with its status."""
        return [self.assessor.rule.apply(class_scores) for class_scores in self.measures]

    @cached_property
    def class_masks(self) -> list[Array]:
        """(H, W) booleans for each foreground class."""
        if len(self.assessor.classes) == 1:
            return [self.mask.view(bool)]
        return [self.mask == label for label in range(1, len(self.assessor.classes) + 1)]

    @cached_property
    def entropy_samples(self) -> list[EntropySamples]:
        """For each foreground class."""
        labels = argmax(self.outputs.probabilities)
        left, top, right, bottom = self.transform.box
        padding_left, padding_top, width, height = self.transform.content
        scale = np.array([[(bottom - top) / height], [(right - left) / width]])
        origin = np.array([[top], [left]]) - scale * [[padding_top], [padding_left]]
        step = scale / np.array(labels.shape)[:, None]
        samples = []
        for label, p in enumerate(self.outputs.probabilities[1:], start=1):
            inside = np.flatnonzero(labels == label)
            centres = (np.array(np.divmod(inside, labels.shape[1])) + 0.5) * step + origin
            entropies = binary_entropy(p.ravel()[inside]) if self.assessor.has_confidence else None
            samples.append(EntropySamples(centres.astype(np.intp), entropies))
        return samples

    @cached_property
    def segments(self) -> list[Segment]:
        """The connected components. Pixels that touch at a corner are connected."""
        spacing = self.transform.geometry.spacing
        by_class = zip(self.assessor.classes, self.class_masks, self.entropy_samples, strict=True)
        return [segment for each in by_class for segment in _segments(*each, spacing)]

    @property
    def worst(self) -> Scores:
        return max(
            self.scores, key=lambda s: (s.status == "review", s.status == "empty", s.segment_entropy or 0)
        )

    @property
    def status(self) -> Status:
        return self.worst.status

    def __getattr__(self, name: str) -> Any:
        """Any field of Scores, such as `segment_entropy`, is that of the most doubtful class."""
        if name in Scores.__dataclass_fields__:
            return getattr(self.worst, name)
        raise AttributeError(name)

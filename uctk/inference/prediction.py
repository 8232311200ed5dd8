"""What a model says about one frame, at the frame's own size: its maps, its segments and their sizes."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, TypeVar

import cv2
import numpy as np

from uctk.core.calibration import RangeFit
from uctk.core.errors import InputError
from uctk.core.records import Array, ModelOutputs, Scores, Segment, Status, UInt8Array
from uctk.core.uncertainty import UncertaintySums, argmax, binary_entropy, entropy, temper
from uctk.data.preprocess import ResizeTransform
from uctk.inference.quality import Assessor

if TYPE_CHECKING:
    from PIL import Image

_LENGTHS_PX = ("long_axis_px", "short_axis_px", "perimeter_px")
_LENGTHS_MM = ("long_axis_mm", "short_axis_mm", "perimeter_mm")
_SMOOTHING_PARTS = 16
"""An outline is smoothed over this fraction of its length, to either side."""
_MOST_SMOOTHING = 40
_DIRECTIONS = np.exp(1j * np.pi * np.arange(24) / 24).view(float).reshape(-1, 2)
"""The longest diameter is sought among the pairs of points that lie farthest apart along these."""
_MINOR_SHARE = 0.25
_RANGE_FLOOR = 0.02

T = TypeVar("T")


def _cached(method: Callable[[Any], T]) -> "cached_property[T]":
    """Python 3.11's property has one lock for all instances, so frames would be measured one at a time."""
    cached = cached_property(method)
    vars(cached)["lock"] = nullcontext()
    return cached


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


class Parts(NamedTuple):
    """A mask's connected components. Pixels that touch at a corner are connected."""

    box: tuple[slice, slice]
    """Around them all."""
    numbers: Array
    """Inside the box: each pixel's part, from 1."""
    stats: Array
    """(parts, 5): left and top in the box, width, height and area."""
    outlines: list[Array]
    """Each part's outer pixels in order, as OpenCV gives them."""


def label_parts(mask: Array) -> Parts | None:
    """`mask` holds booleans. None if it is empty."""
    left, top, width, height = cv2.boundingRect(mask.view(np.uint8))
    if not width:
        return None
    box = slice(top, top + height), slice(left, left + width)
    inside = mask[box].view(np.uint8)
    count, numbers, stats, _ = cv2.connectedComponentsWithStats(inside)
    outlines = {
        numbers[outline[0, 0, 1], outline[0, 0, 0]]: outline
        for outline in cv2.findContours(inside, cv2.RETR_LIST, cv2.CHAIN_APPROX_NONE)[0]
        if cv2.contourArea(outline, oriented=True) <= 0  # A hole's outline runs the other way round.
    }
    return Parts(box, numbers, stats[1:], [outlines[number] for number in range(1, count)])


@lru_cache(256)
def _smoothing_kernel(radius: int) -> Array:
    """A local fit of a parabola. Unlike a mean, it does not shrink a curve."""
    squares = (np.arange(-radius, radius + 1) / (radius + 1)) ** 2
    weights = 1 - squares
    kernel = weights * (weights @ squares**2 - weights @ squares * squares)
    return np.asarray(kernel / kernel.sum())


def _without_steps(outline: Array) -> Array:
    """Points as x + iy, off the pixel lattice. None leaves its pixel, so corners and spikes stay."""
    points = outline.astype(float).view(complex).ravel()
    radius = min(len(points) // _SMOOTHING_PARTS, _MOST_SMOOTHING)
    if radius < 2:
        return points
    closed = np.concatenate([points[-radius:], points, points[:radius]])
    moves = np.convolve(closed, _smoothing_kernel(radius), "valid") - points
    return np.asarray(points + np.minimum(np.maximum(moves.view(float), -0.5), 0.5).view(complex))


def _lengths(points: Array, pixel_height: float, pixel_width: float) -> tuple[float, float, float]:
    """The long axis, the short axis and the perimeter.

    The points are pixels' centres. The edge lies outside them by a diamond as high and wide as a pixel.
    """
    step = 2 if len(points) > _SMOOTHING_PARTS else 1
    chords = np.concatenate([points[step:], points[:step]]) - points
    perimeter = float(np.abs(chords).sum()) / step + 2 * math.hypot(pixel_height, pixel_width)
    along = _DIRECTIONS @ points.view(float).reshape(-1, 2).T
    diameters = points[along.argmax(1)] - points[along.argmin(1)]
    longest = complex(diameters[np.abs(diameters).argmax()])
    direction = longest / abs(longest) if longest else 1 + 0j
    across = (points * direction.conjugate()).imag
    cosine = abs(direction.real)
    sine = abs(direction.imag)
    long_axis = abs(longest) + max(cosine * pixel_width, sine * pixel_height)
    short_axis = float(across.max() - across.min()) + max(sine * pixel_width, cosine * pixel_height)
    return max(long_axis, short_axis), min(long_axis, short_axis), perimeter


def measure_outline(outline: Array, spacing: tuple[float, float] | None) -> dict[str, Any]:
    """The lengths that a Segment has, by name."""
    points = _without_steps(outline)
    in_pixels = _lengths(points, 1, 1)
    lengths = dict(zip(_LENGTHS_PX, in_pixels, strict=True))
    if spacing and spacing[0] == spacing[1]:
        lengths.update(zip(_LENGTHS_MM, [length * spacing[0] for length in in_pixels], strict=True))
    elif spacing:
        stretched = points.real * spacing[1] + 1j * spacing[0] * points.imag
        lengths.update(zip(_LENGTHS_MM, _lengths(stretched, *spacing), strict=True))
    return lengths


def measure_parts(
    class_name: str, parts: Parts, spacing: tuple[float, float] | None, samples: EntropySamples | None = None
) -> list[Segment]:
    top, left = (side.start for side in parts.box)
    entropies: Sequence[float | None] = [None] * len(parts.stats)
    if samples:
        in_box = samples._replace(positions=samples.positions - [[top], [left]])
        entropies = mean_entropies(parts.numbers, len(parts.stats), in_box)
    segments = []
    for stats, outline, doubt in zip(parts.stats.tolist(), parts.outlines, entropies, strict=True):
        x, y, width, height, area = stats
        area_mm2 = area * math.prod(spacing) if spacing else None
        lengths = measure_outline(outline, spacing)
        segments.append(
            Segment(class_name, left + x, top + y, width, height, area, doubt, area_mm2, **lengths)
        )
    return segments


def is_minor(segment: Segment, largest_area: int) -> bool:
    return segment.area_px < _MINOR_SHARE * largest_area


def range_unit(segment: Segment) -> float:
    """A doubtful segment gets a wider range."""
    return (segment.mean_entropy or 0) + _RANGE_FLOOR


def _with_ranges(segments: list[Segment], fit: RangeFit) -> Iterator[Segment]:
    largest_area = max(segment.area_px for segment in segments)
    for segment in segments:
        limits = fit.minor if is_minor(segment, largest_area) else fit.main
        factors = {name: math.exp(limit * range_unit(segment)) for name, limit in limits.items()}
        yield replace(segment, range_factors=factors or None)


@dataclass(repr=False)
class Prediction:
    """Maps are at the input's own size, and are worked out when first read."""

    outputs: ModelOutputs
    transform: ResizeTransform
    assessor: Assessor
    pixels: UInt8Array | None = None
    """The image, where `Model.predict` was given it."""

    @_cached
    def mask(self) -> UInt8Array:
        """(H, W) labels: 0 for background, k for the model's k-th class."""
        return self.transform.restore_labels(self.outputs.probabilities)

    @_cached
    def _tempered(self) -> Array:
        calibration = self.assessor.calibration
        return temper(self.outputs.probabilities, calibration.temperature if calibration else 1)

    @_cached
    def _tempered_entropy(self) -> Array:
        return entropy(self._tempered) if self.assessor.calibration else self.outputs.entropy

    @_cached
    def probabilities(self) -> Array:
        """(K, H, W), background first."""
        maps = np.empty((len(self._tempered), *self.transform.geometry.shape), np.float32)
        for label in range(1, len(maps)):
            maps[label] = self.transform.restore_map(self._tempered[label])
        maps[0] = 1 - maps[1:].sum(0)
        return maps.clip(0, 1, out=maps)

    @_cached
    def entropy(self) -> Array:
        """(H, W), in nats."""
        return self.transform.restore_map(self._tempered_entropy)

    @property
    def nats_per_level(self) -> float:
        return math.log(len(self.outputs.probabilities)) / 255

    @_cached
    def entropy_levels(self) -> UInt8Array:
        """(H, W) as written to disk: 255 is the most that K classes allow, ln K."""
        levels = self._tempered_entropy / self.nats_per_level + 0.5
        return self.transform.restore_map(levels.astype(np.uint8))

    @_cached
    def sums(self) -> UncertaintySums:
        return UncertaintySums.of(self.outputs)

    @_cached
    def measures(self) -> list[Scores]:
        """One for each foreground class, before the rule has given it a status."""
        return self.assessor.scores(self.sums, [self.assessor.ood_score(self.outputs)])

    @_cached
    def scores(self) -> list[Scores]:
        """One for each foreground class, with its status."""
        return [self.assessor.rule.apply(class_scores) for class_scores in self.measures]

    @_cached
    def class_masks(self) -> list[Array]:
        """(H, W) booleans for each foreground class."""
        if len(self.assessor.classes) == 1:
            return [self.mask.view(bool)]
        return [self.mask == label for label in range(1, len(self.assessor.classes) + 1)]

    @_cached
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

    @_cached
    def segments(self) -> list[Segment]:
        """The connected components, with their sizes."""
        spacing = self.transform.geometry.spacing
        fits = self.assessor.calibration.ranges if self.assessor.calibration else {}
        segments: list[Segment] = []
        for name, mask, samples in zip(
            self.assessor.classes, self.class_masks, self.entropy_samples, strict=True
        ):
            if parts := label_parts(mask):
                of_class = measure_parts(name, parts, spacing, samples)
                segments += _with_ranges(of_class, fits[name]) if name in fits else of_class
        return segments

    @property
    def worst(self) -> Scores:
        return max(
            self.scores, key=lambda s: (s.status == "review", s.status == "empty", s.segment_entropy or 0)
        )

    @property
    def status(self) -> Status:
        return self.worst.status

    def to_dict(self) -> dict[str, Any]:
        """Plain values for JSON or a row of a table: the most doubtful class's scores, and all segments."""
        segments = [segment.to_dict() for segment in self.segments]
        area = sum(each["area_px"] for each in segments if each["class"] == self.class_name)
        return self.worst.to_dict() | {"area_px": area, "segments": segments}

    def overlay(self, *, doubt: bool = True, truth: Any = None) -> "Image.Image":
        """The image with each class's outline, its entropy in orange, and a true mask's outline in pink."""
        from uctk.inference.overlay import draw_overlay
        from uctk.metrics.arrays import as_labels

        pixels = np.zeros_like(self.mask) if self.pixels is None else self.pixels
        labels = None if truth is None else as_labels(truth, "The true mask")
        if labels is not None and labels.shape != self.mask.shape:
            raise InputError(f"The true mask has the shape {labels.shape}, and the image {self.mask.shape}.")
        return draw_overlay(pixels, self.mask, self.entropy_levels if doubt else None, labels)

    def _repr_png_(self) -> bytes | None:
        """A notebook shows the overlay."""
        return self.overlay()._repr_png_()

    def __repr__(self) -> str:
        return (
            f"Prediction(status={self.status!r}, segment_entropy={self.segment_entropy}, "
            f"{len(self.segments)} segment(s), shape={self.mask.shape})"
        )

    # Those of the most doubtful class. Editors complete only the names that are written out.
    class_name: ClassVar[str]
    reason: ClassVar[str]
    segment_entropy: ClassVar[float | None]
    image_entropy: ClassVar[float | None]
    mutual_information: ClassVar[float | None]
    soft_dice: ClassVar[float | None]
    pairwise_dice: ClassVar[float | None]
    predicted_dice: ClassVar[float | None]
    predicted_dice_low: ClassVar[float | None]
    predicted_dice_high: ClassVar[float | None]
    ood_score: ClassVar[float | None]
    passes: ClassVar[int | None]

    def __getattr__(self, name: str) -> Any:
        if name in Scores.__dataclass_fields__:
            return getattr(self.worst, name)
        raise AttributeError(name)

    def __dir__(self) -> list[str]:
        return sorted({*super().__dir__(), *Scores.__dataclass_fields__})

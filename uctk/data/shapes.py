"""A labelled object as a box, polygons or a mask, and the ways between them.

Coordinates lie on pixel edges: the first pixel spans 0 to 1, and is inside if its centre is.
"""

import itertools
import math
from collections.abc import Iterable, Sequence

import cv2
import msgspec
import numpy as np
from msgspec.structs import replace
from pycocotools import mask as coco_mask

from uctk.core.errors import InputError
from uctk.core.records import Array, Box, UInt8Array
from uctk.data.preprocess import reframe
from uctk.data.readers.limits import check_size

Corners = tuple[float, float, float, float]
"""Left, top, right, bottom."""
MAX_SHAPES = 20_000
"""In one image."""
_FARTHEST = 100_000
_ELLIPSE_CORNERS = 64
_EDITING_TOLERANCE = 1.0


def to_runs(values: Array) -> list[int]:
    """Lengths of the runs of a flat mask. The first run is of zeros, and may be empty."""
    changes = (values[1:] != values[:-1]).nonzero()[0] + 1
    edges = np.concatenate([[0, 0] if values[:1].any() else [0], changes, [len(values)]])
    return list((edges[1:] - edges[:-1]).tolist())


def _check_runs(runs: Sequence[int], shape: tuple[int, int]) -> None:
    check_size(*shape)
    if sum(runs) != math.prod(shape) or min(runs) < 0:
        raise InputError(f"a mask's runs cover {sum(runs)} pixels, and its size is {math.prod(shape)}")


def from_runs(runs: Sequence[int], shape: tuple[int, int]) -> Array:
    _check_runs(runs, shape)
    return np.repeat(np.arange(len(runs)) % 2 == 1, runs).reshape(shape)


def band_from_runs(runs: Sequence[int], shape: tuple[int, int]) -> tuple[Array, int]:
    """Only the rows from the mask's first to its last, and the number of the first."""
    _check_runs(runs, shape)
    width = shape[1]
    ends = np.cumsum(runs)
    top = min(runs[0] // width, shape[0] - 1)
    bottom = max(-(-int(ends[len(runs) // 2 * 2 - 1]) // width), top + 1)
    in_band = np.diff(ends.clip(top * width, bottom * width), prepend=top * width)
    return np.repeat(np.arange(len(runs)) % 2 == 1, in_band).reshape(-1, width), top


def band_to_runs(band: Array, top: int, height: int) -> list[int]:
    """The reverse of `band_from_runs`."""
    rows, width = band.shape
    runs = to_runs(band.ravel())
    runs[0] += top * width
    if below := (height - top - rows) * width:
        runs += [runs.pop() + below] if len(runs) % 2 else [below]
    return runs


def _checked(corners: Iterable[float]) -> Corners:
    left, top, right, bottom = values = [float(value) + 0 for value in corners]  # never -0.0
    if not all(abs(value) <= _FARTHEST for value in values):
        raise InputError(f"a shape has the corners {values}; none may pass {_FARTHEST}")
    return min(left, right), min(top, bottom), max(left, right), max(top, bottom)


class Shape(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True, gc=False):
    """With neither polygons nor runs, it is only a box."""

    name: str
    """Its class."""
    box: Corners
    polygons: tuple[tuple[float, ...], ...] = ()
    """x, y, x, y, ... of each part."""
    runs: tuple[int, ...] = ()
    """The mask inside the box, row by row."""
    score: float | None = None
    """Its predicted quality. Only a shape that a model made has one."""

    @staticmethod
    def of_box(name: str, corners: Iterable[float], score: float | None = None) -> "Shape":
        return Shape(name, _checked(corners), score=score)

    @staticmethod
    def of_polygons(
        name: str, parts: Iterable[Sequence[float] | Array], score: float | None = None
    ) -> "Shape":
        polygons = tuple(tuple(np.asarray(part, float).ravel().tolist()) for part in parts)
        if any(len(part) % 2 or len(part) < 4 or not math.isfinite(sum(part)) for part in polygons):
            raise InputError("a polygon is not a list of points with an x and a y")
        x, y = ([value for part in polygons for value in part[axis::2]] for axis in (0, 1))
        return Shape(name, _checked((min(x), min(y), max(x), max(y))), polygons, score=score)

    @staticmethod
    def of_mask(name: str, mask: Array, left: int = 0, top: int = 0, score: float | None = None) -> "Shape":
        """`mask` is boolean and lies at `left` and `top`. An empty one gives a box with no area."""
        x, y, width, height = cv2.boundingRect(np.ascontiguousarray(mask).view(np.uint8))
        runs = to_runs(mask[y : y + height, x : x + width].ravel()) if width else ()
        return Shape(
            name, _checked((left + x, top + y, left + x + width, top + y + height)), (), tuple(runs), score
        )

    @property
    def is_box(self) -> bool:
        return not (self.polygons or self.runs)

    @property
    def bounds(self) -> Box:
        """The whole pixels that the box touches."""
        left, top, right, bottom = self.box
        return math.floor(left), math.floor(top), math.ceil(right), math.ceil(bottom)

    def bounds_within(self, width: int, height: int) -> Box:
        left, top, right, bottom = self.bounds
        return (
            min(max(left, 0), width),
            min(max(top, 0), height),
            max(min(right, width), 0),
            max(min(bottom, height), 0),
        )

    def mask(self, window: Box) -> Array:
        """Its pixels inside a window of the image."""
        left, top, right, bottom = window
        if self.runs:
            x, y, x_end, y_end = self.bounds
            if x_end <= left or y_end <= top or x >= right or y >= bottom:
                return np.zeros((bottom - top, right - left), bool)
            whole = from_runs(self.runs, (y_end - y, x_end - x))
            return (
                whole
                if window == (x, y, x_end, y_end)
                else reframe(whole, (left - x, top - y, right - x, bottom - y))
            )
        if right <= left or bottom <= top:
            return np.zeros((max(bottom - top, 0), max(right - left, 0)), bool)
        check_size(bottom - top, right - left)
        parts = [
            (np.reshape(part, (-1, 2)) - (left, top)).ravel()
            for part in self.polygons or [rectangle(self.box)]
        ]
        # pycocotools takes four numbers for a box, so each part gets its first corner again.
        coded = coco_mask.frPyObjects([[*part, *part[:2]] for part in parts], bottom - top, right - left)
        return np.asarray(coco_mask.decode(coco_mask.merge(coded))).view(bool)

    def named(self, name: str) -> "Shape":
        return replace(self, name=name)

    def as_box(self) -> "Shape":
        return replace(self, polygons=(), runs=())

    def as_mask(self) -> "Shape":
        return Shape.of_mask(self.name, self.mask(self.bounds), *self.bounds[:2], self.score)

    def as_polygons(self, tolerance: float = _EDITING_TOLERANCE) -> "Shape":
        """A mask's outline to within `tolerance` pixels. A hole hangs on its part by a line of no width."""
        if not self.runs:
            return self
        # At twice the size, each pixel on a contour tells which corner of the original it lies at.
        doubled = self.mask(self.bounds).view(np.uint8).repeat(2, 0).repeat(2, 1)
        contours, tree = cv2.findContours(doubled, cv2.RETR_CCOMP, cv2.CHAIN_APPROX_SIMPLE)
        parts: dict[int, list[Array]] = {}
        for index, (contour, parent) in enumerate(zip(contours, tree[0, :, 3].tolist(), strict=True)):
            exact = (contour + 1) // 2
            ring = cv2.approxPolyDP(exact, tolerance, True) if tolerance else exact
            ring = (ring if len(ring) > 2 else exact)[:, 0] + self.bounds[:2]
            parts.setdefault(index if parent < 0 else parent, []).append(
                ring[(ring != np.roll(ring, 1, 0)).any(1)]
            )
        return Shape.of_polygons(self.name, map(bridged, parts.values()), self.score)


def bridged(rings: Sequence[Array]) -> Array:
    """Rings of (n, 2) corners as one, each reached from the one before and left the same way."""
    there = [corners for ring in rings for corners in (ring, ring[:1])]
    return np.vstack([*there, *(ring[:1] for ring in rings[-2:0:-1])]) if len(rings) > 1 else rings[0]


def rectangle(box: Corners) -> Array:
    left, top, right, bottom = box
    return np.array([(left, top), (right, top), (right, bottom), (left, bottom)])


def ellipse(box: Corners) -> Array:
    """The corners of the ellipse that a box holds."""
    low, high = np.array(box[:2]), np.array(box[2:])
    angles = np.linspace(0, 2 * np.pi, _ELLIPSE_CORNERS, endpoint=False)
    return np.asarray((low + high + (high - low) * np.column_stack([np.cos(angles), np.sin(angles)])) / 2)


def turned(corners: Array, degrees: float, about: Sequence[float]) -> Array:
    """Clockwise on the screen."""
    return np.asarray(cv2.transform(corners[None], cv2.getRotationMatrix2D(tuple(about), -degrees, 1))[0])


def paint(
    shapes: Sequence[Shape], labels: Sequence[int], size: tuple[int, int], window: Box | None = None
) -> UInt8Array:
    """An (H, W) map of labels, or a window of it. Of shapes that overlap, that with the smaller box shows."""
    check_size(*size)
    x, y, x_end, y_end = window or (0, 0, size[1], size[0])
    canvas = np.zeros((y_end - y, x_end - x), np.uint8)
    for shape, label in sorted(zip(shapes, labels, strict=True), key=lambda pair: -area(pair[0].box)):
        left, top, right, bottom = shape.bounds
        left, top, right, bottom = max(left, x), max(top, y), min(right, x_end), min(bottom, y_end)
        if left < right and top < bottom:
            canvas[top - y : bottom - y, left - x : right - x][shape.mask((left, top, right, bottom))] = label
    return canvas


def area(box: Corners) -> float:
    return (box[2] - box[0]) * (box[3] - box[1])


def parts_of(mask: Array) -> Iterable[tuple[Array, tuple[slice, slice]]]:
    """Each connected part of a boolean mask, cut to its box, and where that box lies."""
    _, numbered, stats, _ = cv2.connectedComponentsWithStats(np.ascontiguousarray(mask).view(np.uint8))
    for number in range(1, len(stats)):
        x, y, width, height, _ = stats[number].tolist()
        window = np.s_[y : y + height, x : x + width]
        yield numbered[window] == number, window


def shapes_of(labels: UInt8Array, classes: Sequence[str]) -> list[Shape]:
    """A shape for each connected part of each class."""
    shapes = (
        Shape.of_mask(name, part, window[1].start, window[0].start)
        for label, name in enumerate(classes[: labels.max()], start=1)
        for part, window in parts_of(labels == label)
    )
    first = list(itertools.islice(shapes, MAX_SHAPES + 1))
    if len(first) > MAX_SHAPES:
        raise InputError(f"its mask has over the limit of {MAX_SHAPES:,} separate parts")
    return first

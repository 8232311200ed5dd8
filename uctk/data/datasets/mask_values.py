"""The values that a mask stores, before anything is known of what they mean.

A value is written as users type it: `255` for a grey level or a palette index, `#ff0000` for a colour.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import cv2
import numpy as np
from PIL import Image, ImageColor, ImageOps

from uctk.core.errors import InputError
from uctk.core.records import Array
from uctk.data.readers import image
from uctk.data.readers.pixels import to_uint8

MAX_LABEL = 32
"""Higher values are grey levels. A mask with more values than this has soft edges."""
SEGMENT = "segment:"
"""In front of a value that the file itself names, as 3D Slicer's do."""
_SAME_SHADE = 16
_JPEG_SHADES = np.array([0, 64, 128, 192, 255], np.uint8)
_NEAREST_SHADE = _JPEG_SHADES[(np.arange(256) + 32) // 64]
_BORDER_SHARE = 0.75

Colour = tuple[int, int, int]


def value_of(colour: Iterable[int]) -> str:
    red, green, blue = colour
    return str(red) if red == green == blue else f"#{red:02x}{green:02x}{blue:02x}"


def colour_of(value: str) -> Colour:
    """Raises ValueError for text that is neither a number nor a colour."""
    if value.removeprefix("-").isdecimal():
        return int(value), int(value), int(value)
    red, green, blue = ImageColor.getrgb(value)[:3]
    return red, green, blue


def _distance(first: Colour, second: Colour) -> int:
    return max(abs(a - b) for a, b in zip(first, second, strict=True))


def interior(region: Array, side: int = 4) -> Array:
    """Where a boolean map holds a whole square, which the blur along an edge does not."""
    square = np.ones((side, side), np.uint8)
    eroded = cv2.erode(region.view(np.uint8), square, borderType=cv2.BORDER_CONSTANT, borderValue=(0,))
    return eroded.view(bool)


def distinct(values: Array) -> Array:
    if values.dtype != np.uint8 or not values.size:
        return np.unique(values)
    return np.flatnonzero(cv2.calcHist([values.reshape(-1, values.shape[-1])], [0], None, [256], [0, 256]))


def _whole_numbers(values: Array) -> Array:
    """Rounding cuts probabilities at a half."""
    if values.dtype.kind == "f":
        values = np.rint(np.nan_to_num(values, posinf=0, neginf=0))
    fits_a_byte = values.dtype in (np.uint8, bool) or 0 <= values.min() <= values.max() <= 255
    return np.ascontiguousarray(values.astype(np.uint8 if fits_a_byte else np.int32, copy=False))


@dataclass(frozen=True)
class StoredMask:
    """One frame, or all the slices of a volume."""

    levels: Array
    """(H, W) or (slices, H, W): grey levels, palette indices, or each colour's brightest channel."""
    planes: tuple[Array, ...] = ()
    """Red, green and blue, unless they are all the same."""
    lossy: bool = False
    segments: tuple[str, ...] = ()
    """The names of the levels from 1 on, where the file gives them."""

    def __post_init__(self) -> None:
        if self.lossy and 0 < (top := self.levels.max()) < MAX_LABEL:
            raise InputError(
                f"the mask is a JPEG whose values reach only {top}, so its labels are lost. Use PNG"
            )

    @staticmethod
    def of(values: Array, lossy: bool = False) -> "StoredMask":
        return StoredMask(_whole_numbers(values), (), lossy)

    @staticmethod
    def of_planes(planes: Iterable[Array], lossy: bool = False) -> "StoredMask":
        red, *others = planes
        if all(np.array_equal(red, other) for other in others):
            return StoredMask.of(red, lossy)
        green, blue = others
        return StoredMask(np.maximum(np.maximum(red, green), blue), (red, green, blue), lossy)

    @staticmethod
    def of_picture(picture: Image.Image, by_colour: bool = False) -> "StoredMask":
        """A palette of colours holds labels as its indices, unless the labels are listed `by_colour`."""
        if picture.mode == "P" and not by_colour:
            palette = np.reshape(picture.getpalette() or (0, 0, 0), (-1, 3))
            if (palette != palette[:, :1]).any() and not palette[0].any():
                return StoredMask(np.asarray(ImageOps.exif_transpose(picture)))
        lossy = image.is_lossy(picture)
        pixels = image.stored_pixels(picture)
        if pixels.ndim == 2:
            return StoredMask.of(pixels, lossy)
        planes = list(cv2.split(to_uint8(pixels)))
        if len(planes) in (2, 4) and (alpha := planes.pop()).min() < 255:
            painted = StoredMask(alpha).marked().view(np.uint8)
            planes = [plane * painted for plane in planes]
            if not painted.all() and not any(
                plane.any() for plane in planes
            ):  # Black paint on a clear sheet.
                return StoredMask(painted * np.uint8(255))
        return StoredMask.of_planes(planes, lossy)

    def frame(self, index: int) -> "StoredMask":
        planes = tuple(plane[index] for plane in self.planes)
        return StoredMask(self.levels[index], planes, self.lossy, self.segments)

    def _codes(self, where: tuple[Any, ...]) -> Array:
        """One number for each pixel's value."""
        if not self.planes:
            return np.asarray(self.levels[where])
        red, green, blue = (plane[where].astype(np.int32) for plane in self.planes)
        return np.asarray(red << 16 | green << 8 | blue)

    def _colour(self, code: int) -> Colour:
        return (code >> 16, code >> 8 & 255, code & 255) if self.planes else (code, code, code)

    def _value(self, colour: Colour) -> str:
        if self.segments:
            return SEGMENT + self.segments[colour[0] - 1]
        return value_of(_NEAREST_SHADE[np.clip(colour, 0, 255)].tolist() if self.lossy else colour)

    @cached_property
    def _painted(self) -> tuple[list[Colour], bool]:
        """The colours that were painted, and whether blends of them lie along the edges."""
        rows = self.levels.reshape(-1, self.levels.shape[-1])
        x, y, width, height = cv2.boundingRect(rows if rows.dtype == np.uint8 else (rows != 0).view(np.uint8))
        if not width:
            return [], False
        window = np.s_[y : y + height, x : x + width] if self.levels.ndim == 2 else np.s_[..., x : x + width]
        codes = self._codes(window).reshape(-1, width)
        used = [code for code in distinct(codes).tolist() if code]
        if not self.lossy and (len(used) == 1 or self.segments or self._are_labels(used, codes)):
            return list(map(self._colour, used)), False
        corner = codes[1:, 1:]
        is_flat = (corner == codes[:-1, 1:]) & (corner == codes[1:, :-1]) & (corner == codes[:-1, :-1])
        solid = (
            [code for code in np.unique(corner[interior(is_flat, 3)]).tolist() if code] if corner.size else []
        )
        colours = sorted(map(self._colour, solid), key=max, reverse=True)
        if self.lossy or len(used) > MAX_LABEL:
            return _without_near_shades(colours, 2 * _SAME_SHADE if self.lossy else _SAME_SHADE), True
        return colours, len(solid) < len(used)

    def _are_labels(self, used: list[int], codes: Array) -> bool:
        """Low numbers, perhaps with 255 for pixels to ignore."""
        if self.planes:
            return False
        if used[-1] < 128:
            return True
        if used[-1] != 255 or used[-2] > MAX_LABEL:
            return False
        return bool(interior((codes != 0) & (codes != 255)).any())

    @property
    def values(self) -> set[str]:
        """Those that mark something: not 0, and not the blends along a soft edge."""
        return {self._value(colour) for colour in self._painted[0]}

    @property
    def is_soft(self) -> bool:
        return self._painted[1]

    def marked(self) -> Array:
        """Where it is not black. A soft edge is cut halfway up."""
        marked = self.levels != 0
        top = self.levels.max()
        if not self.lossy and np.count_nonzero(self.levels == top) == np.count_nonzero(marked):
            return np.asarray(marked)
        colours, is_soft = self._painted
        if not is_soft:
            return np.asarray(marked)
        return np.asarray(self.levels > min(map(max, colours), default=int(top)) // 2)

    def border_value(self) -> str | None:
        """A value other than 0 that runs along most of the border, as a background does."""
        sides = (np.s_[..., 0, :], np.s_[..., -1, :], np.s_[..., :, 0], np.s_[..., :, -1])
        border = np.concatenate([self._codes(side).ravel() for side in sides])
        if np.count_nonzero(border) < _BORDER_SHARE * border.size:
            return None
        usual = self._colour(int(np.sort(border)[border.size // 2]))
        codes, counts = np.unique(border, return_counts=True)
        tolerance = _SAME_SHADE if self.lossy else 0
        alike = [_distance(self._colour(code), usual) <= tolerance for code in codes.tolist()]
        value = self._value(usual)
        return value if counts[alike].sum() >= _BORDER_SHARE * border.size and value != "0" else None

    def nearest(self, labels: dict[str, int]) -> Array:
        """Each pixel gets the label of the listed value that is nearest to its own."""
        if self.segments:
            table = [0, *(labels.get(SEGMENT + name, 0) for name in self.segments)]
            return np.asarray(np.array(table, np.uint8)[self.levels])
        colours = {
            colour_of(value): label for value, label in labels.items() if not value.startswith(SEGMENT)
        }
        if self.planes or self.levels.dtype != np.uint8:
            return _nearest(self.planes or (self.levels,), colours)
        return np.asarray(cv2.LUT(self.levels, _nearest((np.arange(256),) * 3, colours)))


def _without_near_shades(brightest_first: list[Colour], tolerance: int) -> list[Colour]:
    kept: list[Colour] = []
    for colour in brightest_first:
        if all(_distance(colour, other) >= tolerance for other in [(0, 0, 0), *kept]):
            kept.append(colour)
    return kept


def _nearest(planes: tuple[Array, ...], colours: dict[Colour, int]) -> Array:
    planes = tuple(plane.astype(np.int32) for plane in planes)
    labels = np.zeros(planes[0].shape, np.uint8)
    least = np.full(labels.shape, np.iinfo(np.int32).max, np.int32)
    for colour, label in colours.items():
        distance = np.maximum.reduce(
            [np.abs(plane - part) for plane, part in zip(planes, colour, strict=False)]
        )
        labels[distance < least] = label
        np.minimum(least, distance, out=least)
    return labels

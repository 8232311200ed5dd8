"""Between a scan's own pixels and the model's grid. Training and scoring share all of it."""

from dataclasses import dataclass

import cv2
import numpy as np

from uctk.errors import InputError
from uctk.records import Array, Box, Bytes, Geometry
from uctk.uncertainty import argmax

MAX_PIXELS = 100_000_000
BIT_DEPTHS = (8, 10, 12, 16)


def check_size(height: int, width: int) -> None:
    if height < 1 or width < 1:
        raise InputError(f"the image is {width}x{height}: it has no pixels")
    if height * width > MAX_PIXELS:
        raise InputError(f"the image is {width}x{height}, over the limit of {MAX_PIXELS // 10**6} megapixels")


def to_uint8(pixels: Array, bits: int | None = None) -> Bytes:
    """Floats span 0 to 1. Other values have `bits`, or the least usual depth that holds them."""
    if pixels.dtype == np.uint8:
        return pixels
    if pixels.dtype == bool:
        return pixels.astype(np.uint8) * np.uint8(255)
    low, high = pixels.min(), pixels.max()
    if not 0 <= low <= high < 2**16:
        raise InputError(f"pixel values run from {low} to {high}; expected 0 to 1, or 8 to 16 unsigned bits")
    if pixels.dtype.kind == "f" and high <= 1:
        return np.asarray(np.rint(pixels * 255), np.uint8)
    bits = bits or next(depth for depth in BIT_DEPTHS if high < 2**depth)
    return (pixels.astype(np.uint16, copy=False) >> (bits - 8)).astype(np.uint8)


def normalise(values: Array) -> Bytes:
    """For intensities with no fixed scale: the 0.5th to 99.5th percentile become 0 to 255."""
    values = np.nan_to_num(values.astype(np.float32), copy=False, posinf=0, neginf=0)
    low, high = np.percentile(values, (0.5, 99.5))
    values -= low
    values *= 255 / (high - low) if high > low else 255
    return np.asarray(np.rint(values.clip(0, 255, out=values), out=values), np.uint8)


def drop_alpha(pixels: Bytes) -> Bytes:
    """Lay grey-alpha or RGBA pixels over black, the background of a scan."""
    colour, alpha = pixels[..., :-1], pixels[..., -1:]
    if alpha.min() < 255:
        colour = ((colour * alpha.astype(np.uint16) + 127) // 255).astype(np.uint8)
    return np.ascontiguousarray(colour)


def match_channels(pixels: Bytes, channels: int, is_picture: bool) -> Bytes:
    """(H, W, channels), or (H, W, 1) that is yet to be repeated."""
    pixels = pixels.reshape(*pixels.shape[:2], -1)
    found = pixels.shape[2]
    if found == channels or (found, channels) == (1, 3):
        return pixels
    if is_picture and (found, channels) == (3, 1):
        return np.asarray(cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY), np.uint8)[..., None]
    raise InputError(f"the input has {found} channel(s) and the model takes {channels}")


def reframe(pixels: Array, box: Box) -> Array:
    """The part of an image inside a box. Where the box juts out, zeros."""
    left, top, right, bottom = box
    height, width = pixels.shape[:2]
    inside = pixels[max(top, 0) : bottom, max(left, 0) : right]
    margins = [(max(-top, 0), max(bottom - height, 0)), (max(-left, 0), max(right - width, 0))]
    if not any(map(any, margins)):
        return inside
    return np.pad(inside, margins + [(0, 0)] * (pixels.ndim - 2))


@dataclass(frozen=True)
class Placement:
    """Which box of a frame the model's grid covers."""

    geometry: Geometry
    size: tuple[int, int]
    box: Box

    @staticmethod
    def of(geometry: Geometry, size: tuple[int, int], spacing: float | None) -> "Placement":
        left, top, right, bottom = geometry.region or (0, 0, geometry.shape[1], geometry.shape[0])
        if spacing and geometry.spacing:
            height, width = (
                max(round(side * spacing / own), 1) for side, own in zip(size, geometry.spacing, strict=True)
            )
            check_size(height, width)
            left, top = (left + right - width) // 2, (top + bottom - height) // 2
            right, bottom = left + width, top + height
        return Placement(geometry, size, (left, top, right, bottom))

    def image_to_grid(self, pixels: Bytes, channels: int) -> Bytes:
        """(channels, h, w): the graph's input."""
        if pixels.shape[:2] != self.geometry.shape:
            raise InputError(f"a frame has shape {pixels.shape[:2]}, not {self.geometry.shape}")
        part = match_channels(reframe(pixels, self.box), channels, self.geometry.thickness is None)
        small = cv2.resize(part, self.size[::-1], interpolation=cv2.INTER_AREA)
        grid = np.empty((channels, *self.size), np.uint8)
        grid[:] = small.reshape(*self.size, -1).transpose(2, 0, 1)
        return grid

    def labels_to_grid(self, labels: Bytes) -> Bytes:
        part = reframe(labels, self.box)
        small = cv2.resize(part, self.size[::-1], interpolation=cv2.INTER_NEAREST_EXACT)
        return np.asarray(small, np.uint8)

    def to_frame(self, grid: Array) -> Array:
        """An (h, w) map at the frame's own size. It is zero where the model did not look."""
        left, top, right, bottom = self.box
        height, width = self.geometry.shape
        large = cv2.resize(grid, (right - left, bottom - top), interpolation=cv2.INTER_LINEAR)
        return reframe(large, (-left, -top, width - left, height - top))

    def labels_to_frame(self, probabilities: Array) -> Bytes:
        """Resize, then pick labels, so that outlines are smooth."""
        # Margins over the background need one resize fewer, and a class that never beats the
        # background on the grid cannot do so between its pixels.
        margins = probabilities[1:] - probabilities[0]
        present = [k for k, margin in enumerate(margins, start=1) if margin.max() > 0]
        if not present:
            return np.zeros(self.geometry.shape, np.uint8)
        labels = argmax([np.zeros((), np.float32), *(self.to_frame(margins[k - 1]) for k in present)])
        if present[-1] == len(present):
            return labels
        return np.array([0, *present], np.uint8)[labels]

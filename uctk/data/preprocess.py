"""Between a scan's own pixels and the model's grid. Training and scoring share all of it."""

from dataclasses import dataclass

import cv2
import numpy as np

from uctk.core.errors import InputError
from uctk.core.records import Array, Box, UInt8Array
from uctk.core.uncertainty import argmax
from uctk.data.readers.pixels import check_size
from uctk.data.readers.scan import Geometry


def match_channels(pixels: UInt8Array, channels: int, is_picture: bool) -> UInt8Array:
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
class ResizeTransform:
    """Which box of a frame the model's grid covers."""

    geometry: Geometry
    size: tuple[int, int]
    box: Box

    @staticmethod
    def of(geometry: Geometry, size: tuple[int, int], spacing: float | None) -> "ResizeTransform":
        left, top, right, bottom = geometry.region or (0, 0, geometry.shape[1], geometry.shape[0])
        if spacing and geometry.spacing:
            height, width = (
                max(round(side * spacing / own), 1) for side, own in zip(size, geometry.spacing, strict=True)
            )
            check_size(height, width)
            left, top = (left + right - width) // 2, (top + bottom - height) // 2
            right, bottom = left + width, top + height
        return ResizeTransform(geometry, size, (left, top, right, bottom))

    def resize_image(self, pixels: UInt8Array, channels: int) -> UInt8Array:
        """(channels, h, w): the graph's input."""
        if pixels.shape[:2] != self.geometry.shape:
            raise InputError(f"a frame has shape {pixels.shape[:2]}, not {self.geometry.shape}")
        part = match_channels(reframe(pixels, self.box), channels, self.geometry.thickness is None)
        small = cv2.resize(part, self.size[::-1], interpolation=cv2.INTER_AREA)
        grid = np.empty((channels, *self.size), np.uint8)
        grid[:] = small.reshape(*self.size, -1).transpose(2, 0, 1)
        return grid

    def resize_labels(self, labels: UInt8Array) -> UInt8Array:
        part = reframe(labels, self.box)
        small = cv2.resize(part, self.size[::-1], interpolation=cv2.INTER_NEAREST_EXACT)
        return np.asarray(small, np.uint8)

    def restore_map(self, grid: Array) -> Array:
        """An (h, w) map at the frame's own size. It is zero where the model did not look."""
        left, top, right, bottom = self.box
        height, width = self.geometry.shape
        large = cv2.resize(grid, (right - left, bottom - top), interpolation=cv2.INTER_LINEAR)
        return reframe(large, (-left, -top, width - left, height - top))

    def restore_labels(self, probabilities: Array) -> UInt8Array:
        """Resize, then pick labels, so that outlines are smooth."""
        # Margins over the background need one resize fewer, and a class that never beats the
        # background on the grid cannot do so between its pixels.
        margins = probabilities[1:] - probabilities[0]
        present = [k for k, margin in enumerate(margins, start=1) if margin.max() > 0]
        if not present:
            return np.zeros(self.geometry.shape, np.uint8)
        labels = argmax([np.zeros((), np.float32), *(self.restore_map(margins[k - 1]) for k in present)])
        if present[-1] == len(present):
            return labels
        return np.array([0, *present], np.uint8)[labels]

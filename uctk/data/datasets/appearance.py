"""Tells a mask from a scan, and from a bare outline, by how it looks."""

import os
import struct
from pathlib import Path

import cv2
import numpy as np

from uctk.core.errors import InputError
from uctk.core.records import Array
from uctk.data.datasets.item import Item
from uctk.data.datasets.mask_values import MAX_LABEL, distinct, interior
from uctk.data.readers.scans import open_scan

_FEWEST_SCAN_LEVELS = 5
_TEXTURED_SHARE = 0.001
_SPECKLE_WIDTH = 6
_SHADED_SHARE = 0.5
_OUTLINE_RATIO = 4
"""A closed line is an outline if, filled, it covers this many times its own area."""
_PIXELS_PER_MASK_BYTE = 50
"""PNG cannot code speckle in so little room."""


def looks_like_scan(levels: Array) -> bool:
    """A mask is flat but for its edges, even as a JPEG. A scan has speckle or shading over whole areas."""
    count = len(distinct(levels))
    if count <= _FEWEST_SCAN_LEVELS:
        return False
    grey = cv2.normalize(levels, levels.astype(np.uint8), 0, 255, cv2.NORM_MINMAX, cv2.CV_8U)
    smooth = cv2.blur(grey, (5, 5))
    mid_tones = interior((smooth > 8) & (smooth < 240), 7)
    if _has_speckle(grey, mid_tones):
        return True
    is_shaded = count > 2 * MAX_LABEL and bool(mid_tones.mean() > _SHADED_SHARE)
    return is_shaded and not _has_plateau(grey[mid_tones])


def _has_speckle(grey: Array, where: Array) -> bool:
    """Whether the level goes up and down across an area that is wider than JPEG's ringing."""
    slopes = np.sign(np.diff(grey.astype(np.int16), prepend=0))
    is_busy = cv2.blur((slopes != 0).astype(np.float32), (5, 5)) > 1 / 6
    places = np.flatnonzero(interior(is_busy & where, 9) & (slopes != 0))
    steps = slopes.ravel()[places]
    turns = int(np.count_nonzero((steps[1:] != steps[:-1]) & (np.diff(places) <= _SPECKLE_WIDTH)))
    return turns > max(_TEXTURED_SHARE * grey.size, steps.size / 12)


def _has_plateau(grey: Array) -> bool:
    """Whether three levels make up most of some pixels, as in a JPEG of grey labels."""
    return bool(np.sort(np.bincount(grey))[-3:].sum() > grey.size / 2)


def is_too_small_for_a_scan(path: str | Path) -> bool:
    """By its size and header alone, so that a folder's masks need not be decoded."""
    try:
        with open(path, "rb", buffering=0) as file:
            header = file.read(25)
            size = file.seek(0, os.SEEK_END)
    except OSError:
        return False
    if len(header) < 25 or not header.startswith(b"\x89PNG"):
        return size == 0
    width, height, depth = struct.unpack(">IIB", header[16:])
    return bool(depth <= 2 or size * _PIXELS_PER_MASK_BYTE < width * height)


def is_scan_file(path: Path) -> bool | None:
    """For a file that is named like a mask. None if it cannot be read."""
    if is_too_small_for_a_scan(path):
        return False
    try:
        scan = open_scan(Item(path.parent, path.name))
        frames = scan.frames(1)
        if scan.kind == "volume":
            slices = list(frames)
            pixels = slices[len(slices) // 2].load()
        else:
            pixels = next(frames).load()
    except (InputError, StopIteration):
        return None
    return looks_like_scan(np.maximum.reduce(cv2.split(pixels)))


def _enclosed(marked: Array) -> Array:
    contours, _ = cv2.findContours(marked.view(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    return cv2.drawContours(np.zeros(marked.shape, np.uint8), contours, -1, (1,), cv2.FILLED)


def looks_like_outline(marked: Array) -> bool:
    area = np.count_nonzero(marked)
    _, _, width, height = cv2.boundingRect(marked.view(np.uint8))
    if not 0 < area * _OUTLINE_RATIO <= width * height:
        return False
    return bool(area * _OUTLINE_RATIO <= np.count_nonzero(_enclosed(marked)))


def filled(line: Array) -> Array:
    """All that cannot be reached from a corner, so that the image's edge may close an outline."""
    canvas = line.astype(np.uint8)
    height, width = line.shape
    for x, y in ((0, 0), (width - 1, 0), (0, height - 1), (width - 1, height - 1)):
        if not canvas[y, x]:
            cv2.floodFill(canvas, np.zeros((height + 2, width + 2), np.uint8), (x, y), (2,))
    inside = np.asarray(canvas != 2)
    _, _, box_width, box_height = cv2.boundingRect(line.view(np.uint8))
    if np.count_nonzero(inside) * _OUTLINE_RATIO <= box_width * box_height and not interior(inside, 8).any():
        raise InputError("its outline is not closed, so it cannot be filled. Close the gap")
    return inside

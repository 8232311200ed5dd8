"""The largest annotations that are read. Each limit is checked before the memory or time is spent."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from uctk.core.errors import InputError
from uctk.data.shapes import MAX_SHAPES, Shape, area

MEGA = 10**6
MAX_FILE_BYTES = 128 * MEGA
MAX_YAML_BYTES = MEGA // 4
MAX_NODES = 5 * MEGA
"""Lists and objects in a JSON file, or tags in an XML file."""
MAX_VALUES = 10 * MEGA
"""In a JSON file, counted by its commas."""
MAX_BOX_PIXELS = 250 * MEGA
MAX_OUTLINE_PIXELS = 5 * MEGA
"""The boxes' areas and the polygons' lengths, summed over one image."""


def check_file(path: Path, limit: int = MAX_FILE_BYTES) -> None:
    if (size := path.stat().st_size) > limit:
        raise InputError(f"it has {size / MEGA:.4g} MB, over the limit of {limit / MEGA:g} MB. Split it")


def check_xml(content: bytes) -> None:
    if content.count(b"<") > MAX_NODES:
        raise InputError(f"it has over the limit of {MAX_NODES:,} tags. Split it")


def check_json(content: bytes) -> None:
    if content.count(b"[") + content.count(b"{") > MAX_NODES:
        raise InputError(f"it has over the limit of {MAX_NODES:,} lists and objects. Split it")
    if content.count(b",") > MAX_VALUES:
        raise InputError(f"it has over the limit of {MAX_VALUES:,} values. Split it")


def _outline_length(shape: Shape) -> float:
    corners = (np.reshape(part, (-1, 2)) for part in shape.polygons)
    return sum(float(np.abs(part - np.roll(part, 1, 0)).max(1).sum()) for part in corners)


def within_limits(shapes: Iterable[Shape], image: str) -> Iterator[Shape]:
    """The shapes of one image. Given a generator, it decodes none after a limit is passed."""
    box_pixels = outline_pixels = 0.0
    unmeasured: list[Shape] = []
    longest_possible = 0.0
    for count, shape in enumerate(shapes, start=1):
        left, top, right, bottom = shape.box
        box_pixels += area(shape.box)
        unmeasured.append(shape)
        longest_possible += sum(map(len, shape.polygons)) / 2 * max(right - left, bottom - top)
        if outline_pixels + longest_possible > MAX_OUTLINE_PIXELS:  # Few images need measuring.
            outline_pixels += sum(map(_outline_length, unmeasured))
            unmeasured.clear()
            longest_possible = 0
        if count > MAX_SHAPES:
            raise InputError(f"{image} has over the limit of {MAX_SHAPES:,} shapes")
        if box_pixels > MAX_BOX_PIXELS:
            raise InputError(
                f"the shapes of {image} span over the limit of {MAX_BOX_PIXELS // MEGA} megapixels"
            )
        if outline_pixels > MAX_OUTLINE_PIXELS:
            raise InputError(
                f"the polygons of {image} are over the limit of {MAX_OUTLINE_PIXELS:,} pixels long"
            )
        yield shape

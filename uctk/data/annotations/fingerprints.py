"""Tells whether an image's shapes have been changed, in whatever format they have been meanwhile."""

import hashlib
import re
import zlib
from collections.abc import Collection, Iterable
from typing import NamedTuple

import numpy as np

from uctk.core.records import Box
from uctk.data.annotations.records import Labelled
from uctk.data.names import tidy
from uctk.data.shapes import paint

_TEXT = re.compile(r"px([0-9a-f]{16})((?:-[0-9a-f]{6})*)")


def _class_code(name: str) -> str:
    return f"{zlib.crc32(tidy(name).casefold().encode(errors='replace')) >> 8:06x}"


def class_codes(classes: Iterable[str]) -> set[str]:
    return set(map(_class_code, classes))


def extent(image: Labelled) -> Box:
    """The whole pixels of the image that hold all of its shapes."""
    corners = np.array([shape.bounds for shape in image.shapes] or [(0, 0, 0, 0)])
    around = (*corners[:, :2].min(0), *corners[:, 2:].max(0))
    left, top, right, bottom = np.clip(around, 0, (image.width, image.height) * 2).tolist()
    return left, top, right, bottom


class Fingerprint(NamedTuple):
    pixels: str
    """A hash of the region of each class, which leaves out what the classes are called."""
    classes: tuple[str, ...]
    """A hash of each region's class."""

    @staticmethod
    def of(image: Labelled) -> "Fingerprint":
        names = list(dict.fromkeys(shape.name for shape in image.shapes))
        numbers = {name: index % 255 + 1 for index, name in enumerate(names)}
        left, top, right, bottom = window = extent(image)
        regions = []
        if left < right and top < bottom:
            values = [numbers[shape.name] for shape in image.shapes]
            canvas = paint(image.shapes, values, (image.height, image.width), window).ravel()
            # Runs, by where they start and end in the whole image, do not depend on the window.
            is_edge = np.diff(canvas, prepend=np.uint8(0)) != 0
            is_edge[:: right - left] = True
            starts = np.flatnonzero(is_edge)
            rows, columns = np.divmod(starts, right - left)
            runs = np.column_stack([rows + top, columns + left, np.diff(starts, append=len(canvas))])
            labels = canvas[starts]
            regions = [(runs[labels == label], names[label - 1]) for label in np.unique(labels[labels > 0])]
        regions.sort(key=lambda region: region[0][0].tolist())
        digest = hashlib.blake2b(f"{image.width}x{image.height}".encode(), digest_size=8)
        for region_runs, _ in regions:
            digest.update(b"region" + region_runs.astype("<u4").tobytes())
        return Fingerprint(digest.hexdigest(), tuple(_class_code(name) for _, name in regions))

    @staticmethod
    def parse(text: str) -> "Fingerprint | None":
        match = _TEXT.fullmatch(text)
        return Fingerprint(match[1], tuple(match[2].split("-")[1:])) if match else None

    def __str__(self) -> str:
        return "-".join([f"px{self.pixels}", *self.classes])

    def is_still(self, now: "Fingerprint", declared: Collection[str]) -> bool:
        """`declared` has the `class_codes` of the set. A class that is not there was only renamed."""
        return self.pixels == now.pixels and all(
            before == after or before not in declared
            for before, after in zip(self.classes, now.classes, strict=False)
        )

"""The connected components of a mask. Pixels that touch at a corner are connected."""

import math
from collections.abc import Sequence

import cv2
import numpy as np

from uctk.core.records import Segment, UInt8Array


def segments_2d(
    mask: UInt8Array,
    levels: UInt8Array,
    nats: float,
    classes: Sequence[str],
    spacing: tuple[float, float] | None,
) -> list[Segment]:
    """`levels` is the entropy map, in steps of `nats`."""
    left, top, width, height = cv2.boundingRect(mask)
    box, found = np.s_[top : top + height, left : left + width], []
    for label, name in enumerate(classes if width else (), start=1):
        inside = mask[box] == label
        _, parts, stats, _ = cv2.connectedComponentsWithStats(inside.view(np.uint8))
        sums = np.bincount(parts[inside], levels[box][inside])
        for (x, y, w, h, area), total in zip(stats[1:].tolist(), sums[1:].tolist(), strict=True):
            area_mm2 = area * math.prod(spacing) if spacing else None
            found.append(Segment(name, left + x, top + y, w, h, area, total * nats / area, area_mm2))
    return found


def segments_3d(
    mask: UInt8Array, levels: UInt8Array, nats: float, classes: Sequence[str], voxel_mm3: float
) -> list[Segment]:
    """The arrays' axes are x, y and z."""
    from scipy import ndimage

    found = []
    for label, name in enumerate(classes, start=1):
        inside = mask == label
        parts, _ = ndimage.label(inside, np.ones((3, 3, 3)))
        areas, sums = np.bincount(parts[inside]).tolist(), np.bincount(parts[inside], levels[inside]).tolist()
        for box, area, total in zip(ndimage.find_objects(parts), areas[1:], sums[1:], strict=True):
            (x, w), (y, h), (z, depth) = ((axis.start, axis.stop - axis.start) for axis in box)
            found.append(
                Segment(name, x, y, w, h, area, total * nats / area, None, z, depth, area * voxel_mm3)
            )
    return found

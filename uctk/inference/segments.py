"""The connected components of a mask. Pixels that touch at a corner are connected."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import cv2
import numpy as np

from uctk.core.records import Array, Segment

if TYPE_CHECKING:
    from uctk.data.readers.voxel_grid import VoxelGrid


class EntropySamples(NamedTuple):
    """The pixels of the model's input that have a class. Their mean is the class's segment entropy."""

    positions: Array
    """(axes, n): where each lies in the mask."""
    entropies: Array | None
    """None for a hard mask."""


def _mean_entropies(parts: Array, count: int, samples: EntropySamples) -> Sequence[float | None]:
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


def segments_2d(
    class_name: str, mask: Array, samples: EntropySamples, spacing: tuple[float, float] | None
) -> list[Segment]:
    """`mask` is one class's, as booleans."""
    left, top, width, height = cv2.boundingRect(mask.view(np.uint8))
    if not width:
        return []
    inside = mask[top : top + height, left : left + width].view(np.uint8)
    count, parts, boxes, _ = cv2.connectedComponentsWithStats(inside)
    in_box = samples._replace(positions=samples.positions - [[top], [left]])
    entropies = _mean_entropies(parts, count - 1, in_box)
    segments = []
    for (x, y, *sides, area), entropy in zip(boxes[1:].tolist(), entropies, strict=True):
        area_mm2 = area * math.prod(spacing) if spacing else None
        segments.append(Segment(class_name, left + x, top + y, sides[0], sides[1], area, entropy, area_mm2))
    return segments


def segments_3d(class_name: str, mask: Array, samples: EntropySamples, grid: "VoxelGrid") -> list[Segment]:
    """`mask` is one class's slices. The boxes are in the file's own voxel order."""
    from scipy import ndimage  # slow to import

    parts, count = ndimage.label(mask, np.ones((3, 3, 3)))
    areas = np.bincount(parts[mask])[1:].tolist()
    boxes = ndimage.find_objects(grid.as_stored(parts))
    segments = []
    for (x, y, z), area, entropy in zip(boxes, areas, _mean_entropies(parts, count, samples), strict=True):
        segments.append(
            Segment(
                class_name,
                x=x.start,
                y=y.start,
                z=z.start,
                width=x.stop - x.start,
                height=y.stop - y.start,
                depth=z.stop - z.start,
                area_px=area,
                mean_entropy=entropy,
                volume_mm3=area * grid.voxel_mm3,
            )
        )
    return segments

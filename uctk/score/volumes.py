"""A volume is segmented slice by slice, and scored whole."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from operator import add
from typing import TYPE_CHECKING, Any

import numpy as np

from uctk.core.pictures import mask_hash
from uctk.core.records import Array, Row, Segment, UInt8Array
from uctk.core.uncertainty import UncertaintySums
from uctk.data.datasets.item import Item
from uctk.data.readers.scan import Scan
from uctk.inference.frames import PredictedFrame
from uctk.inference.prediction import EntropySamples, label_parts, mean_entropies, measure_outline
from uctk.inference.quality import Assessor
from uctk.metrics.calibration import Reliability
from uctk.score.journal import Result
from uctk.score.truth import compare_masks, count_pixels

if TYPE_CHECKING:
    from uctk.data.readers.voxel_grid import VoxelGrid


@dataclass
class Slice:
    """What a volume needs of each slice."""

    pixels: UInt8Array
    mask: UInt8Array
    entropy_levels: UInt8Array
    truth: UInt8Array | None
    sums: UncertaintySums
    samples: list[EntropySamples]
    ood_score: float | None
    counts: dict[str, Reliability]

    @staticmethod
    def of(frame: PredictedFrame) -> "Slice":
        prediction = frame.prediction
        return Slice(
            np.atleast_3d(frame.pixels)[..., 0],
            prediction.mask,
            prediction.entropy_levels,
            frame.truth,
            prediction.sums,
            prediction.entropy_samples,
            prediction.assessor.ood_score(prediction.outputs),
            {} if frame.truth is None else count_pixels(prediction, frame.truth),
        )


def _largest_section(part: Array, spacing: tuple[float, float] | None) -> dict[str, Any]:
    """The lengths of one component, given as slices, where its area is largest."""
    pieces = label_parts(part[part.sum((1, 2)).argmax()])
    assert pieces is not None
    return measure_outline(pieces.outlines[pieces.stats[:, -1].argmax()], spacing)


def _segments(class_name: str, mask: Array, samples: EntropySamples, grid: "VoxelGrid") -> list[Segment]:
    """`mask` is one class's slices. The boxes are in the file's own voxel order."""
    from scipy import ndimage  # slow to import

    parts, count = ndimage.label(mask, np.ones((3, 3, 3)))
    areas = np.bincount(parts[mask])[1:].tolist()
    boxes = ndimage.find_objects(grid.as_stored(parts))
    entropies = mean_entropies(parts, count, samples)
    sections = [
        _largest_section(parts[box] == number, grid.geometry.spacing)
        for number, box in enumerate(ndimage.find_objects(parts), start=1)
    ]
    segments = []
    for (x, y, z), area, entropy, lengths in zip(boxes, areas, entropies, sections, strict=True):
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
                **lengths,
            )
        )
    return segments


def _stacked(samples: Sequence[EntropySamples]) -> EntropySamples:
    positions = [np.insert(each.positions, 0, index, axis=0) for index, each in enumerate(samples)]
    entropies = [each.entropies for each in samples if each.entropies is not None]
    return EntropySamples(np.hstack(positions), np.hstack(entropies) if entropies else None)


def measure_volume(
    assessor: Assessor, item: Item, scan: Scan, slices: list[Slice], mask: UInt8Array
) -> Result:
    """`mask` is the slices' masks, stacked."""
    grid = scan.grid
    assert grid is not None
    result = Result(item.name, [])
    shown = max(range(len(slices)), key=lambda index: (slices[index].mask.any(), slices[index].sums.entropy))
    all_scores = assessor.scores(reduce(add, (s.sums for s in slices)), [s.ood_score for s in slices])
    for label, scores in enumerate(all_scores, start=1):
        class_mask = mask == label
        area = int(np.count_nonzero(class_mask))
        result.rows.append(
            Row(
                **vars(scores),
                path=item.name,
                area_px=area,
                volume_mm3=area * grid.voxel_mm3,
                mask=f"masks/{item.name}{grid.suffix}",
                entropy=f"entropy/{item.name}{grid.suffix}",
                mask_hash=mask_hash(grid.as_stored(class_mask)),
                slices=len(slices),
                preview_slice=shown,
            )
        )
        samples = _stacked([s.samples[label - 1] for s in slices])
        result.segments += _segments(scores.class_name, class_mask, samples, grid)
    if truths := [s.truth for s in slices if s.truth is not None]:
        compare_masks(result.rows, mask, np.stack(truths), scan.geometry)
        result.counts = {key: reduce(add, (s.counts[key] for s in slices)) for key in slices[0].counts}
    return result

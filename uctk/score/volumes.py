"""A volume is segmented slice by slice, and scored whole."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial, reduce
from operator import add

import numpy as np

from uctk.core.errors import InputError
from uctk.core.parallel import Timer
from uctk.core.records import Row, UInt8Array
from uctk.core.uncertainty import UncertaintySums
from uctk.data.datasets.item import Item
from uctk.data.model_masks import volume_mark
from uctk.data.readers.scan import Scan
from uctk.inference.frames import PredictedFrame
from uctk.inference.quality import Assessor
from uctk.inference.segments import EntropySamples, segments_3d
from uctk.metrics.calibration import Reliability
from uctk.score.fingerprints import mask_hash
from uctk.score.job import Job
from uctk.score.journal import Result
from uctk.score.pictures import Pictures
from uctk.score.truth import compare_masks, count_pixels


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


def _stacked(samples: Sequence[EntropySamples]) -> EntropySamples:
    positions = [np.insert(each.positions, 0, index, axis=0) for index, each in enumerate(samples)]
    entropies = [each.entropies for each in samples if each.entropies is not None]
    return EntropySamples(np.hstack(positions), np.hstack(entropies) if entropies else None)


def _measure(assessor: Assessor, item: Item, scan: Scan, slices: list[Slice], mask: UInt8Array) -> Result:
    grid = scan.grid
    assert grid is not None
    result = Result(item.name, [])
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
            )
        )
        samples = _stacked([s.samples[label - 1] for s in slices])
        result.segments += segments_3d(scores.class_name, class_mask, samples, grid)
    if truths := [s.truth for s in slices if s.truth is not None]:
        compare_masks(result.rows, mask, np.stack(truths), scan.geometry)
        result.counts = {key: reduce(add, (s.counts[key] for s in slices)) for key in slices[0].counts}
    return result


def score_volume(
    job: Job, assessor: Assessor, item: Item, scan: Scan, outcomes: Sequence[object], timer: Timer
) -> Result:
    """`outcomes` has a Slice or an InputError for each slice."""
    for outcome in outcomes:
        if isinstance(outcome, InputError):
            raise outcome
    slices = [outcome for outcome in outcomes if isinstance(outcome, Slice)]
    grid = scan.grid
    assert grid is not None
    with timer("measure"):
        mask = np.stack([s.mask for s in slices])
        result = _measure(assessor, item, scan, slices, mask)
    with timer("write"):
        pictures = Pictures(job)
        entropy_levels = np.stack([s.entropy_levels for s in slices])
        pictures.add_written(
            str(result.rows[0].mask), partial(grid.write, mask, description=volume_mark(mask))
        )
        pictures.add_written(str(result.rows[0].entropy), partial(grid.write, entropy_levels))
        shown = max(range(len(slices)), key=lambda i: (slices[i].mask.any(), slices[i].sums.entropy))
        for row in result.rows:
            row.preview_slice = shown
        if job.outputs.report:
            pictures.add_preview(item.name, slices[shown].pixels, slices[shown].truth)
            pictures.add_mask(f"previews/{item.name}.mask.png", slices[shown].mask)
            pictures.add(f"previews/{item.name}.entropy.png", slices[shown].entropy_levels)
        if job.outputs.dicom_seg and scan.format == "dicom":
            pictures.add_segmentation(item, scan, None, mask)
    result.files = pictures.files
    return result

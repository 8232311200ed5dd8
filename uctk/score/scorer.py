"""Turns each input into its rows and its staged files. Local runs and Ray actors both call this."""

import itertools
import math
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np

from uctk.core.errors import InputError, NoImageError
from uctk.core.ownership import StagedFile, stage_bytes, stage_written
from uctk.core.parallel import Timer
from uctk.core.pictures import encode_png, encode_preview, mask_hash
from uctk.core.records import IGNORE, Row, UInt8Array
from uctk.data.datasets.duplicates import scan_signature
from uctk.data.datasets.item import Item
from uctk.data.datasets.masks import LabelDecoder
from uctk.data.model_masks import volume_mark
from uctk.data.readers.scan import Scan
from uctk.inference.frames import PredictedFrame, Predictor, Step, run_frames
from uctk.inference.model import Model
from uctk.inference.quality import Assessor
from uctk.inference.utilisation import measure_utilisation
from uctk.score.job import Job
from uctk.score.journal import Result, hashed
from uctk.score.layout import stem
from uctk.score.truth import compare_masks, count_pixels
from uctk.score.volumes import Slice, measure_volume

PREVIEW_SIDE = 1280


@dataclass
class RunStats:
    """What did the work and how long it took."""

    runtimes: list[dict[str, str]] = field(default_factory=list)
    timer: Timer = field(default_factory=lambda: Timer(time.thread_time))

    def add_runtime(self, runtime: dict[str, str]) -> None:
        if runtime not in self.runtimes:
            self.runtimes.append(runtime)


Executor = Callable[[Job, Predictor, Sequence[Item], RunStats], Generator[Result, None, None]]


def label_decoder(job: Job) -> LabelDecoder | None:
    if not job.labelled:
        return None
    return LabelDecoder.of(job.classes, job.inputs)


def _measure(frame: PredictedFrame, number: int | None, file: str) -> Result:
    prediction = frame.prediction
    spacing = frame.scan.geometry.spacing
    rows = []
    for scores, mask in zip(prediction.measures, prediction.class_masks, strict=True):
        area = sum(
            segment.area_px for segment in prediction.segments if segment.class_name == scores.class_name
        )
        rows.append(
            Row(
                **vars(scores),
                path=frame.item.name,
                frame=number,
                area_px=area,
                area_mm2=area * math.prod(spacing) if spacing else None,
                mask=f"masks/{file}",
                entropy=f"entropy/{file}",
                mask_hash=mask_hash(mask),
            )
        )
    result = Result(frame.item.name, rows, prediction.segments)
    if frame.truth is not None:
        result.counts = count_pixels(prediction, frame.truth)
        compare_masks(rows, prediction.mask, frame.truth, frame.scan.geometry)
    return result


def _visible(labels: UInt8Array, job: Job) -> UInt8Array:
    return labels * np.uint8(255) if len(job.classes) == 1 else labels


def _previews(job: Job, name: str, pixels: UInt8Array, truth: UInt8Array | None) -> dict[str, bytes]:
    if not job.outputs.report:
        return {}
    files = {f"previews/{name}.jpg": encode_preview(pixels, PREVIEW_SIDE)}
    if truth is not None:
        files[f"previews/{name}.truth.png"] = encode_png(_visible(truth * (truth != IGNORE), job))
    return files


def _stage_segmentation(
    job: Job, item: Item, scan: Scan, frame: int | None, labels: UInt8Array
) -> StagedFile:
    from uctk.score.seg import write_segmentation  # It needs the seg extra.

    def write(path: Path) -> None:
        keep_patient = job.outputs.seg_keep_patient
        write_segmentation(item, scan, frame, labels, job.classes, job.model_hash, path, keep_patient)

    return stage_written(job.output, f"seg/{stem(item.name, frame)}.dcm", write)


def _score_frame(job: Job, timer: Timer, frame: PredictedFrame) -> Result | Slice:
    item, scan = frame.item, frame.scan
    if scan.kind == "volume":
        with timer("measure"):
            return Slice.of(frame)
    number = frame.index if scan.kind == "clip" else None
    name = item.name if number is None else stem(item.name, number)
    with timer("measure"):
        result = _measure(frame, number, f"{name}.png")
        if job.labelled and frame.index == 0:
            result.signature = scan_signature(scan, frame.pixels).astype(np.float16)
    with timer("write"):
        mask = frame.prediction.mask
        files = {
            f"masks/{name}.png": encode_png(_visible(mask, job), by_model=True),
            f"entropy/{name}.png": encode_png(frame.prediction.entropy_levels),
            **_previews(job, name, frame.pixels, frame.truth),
        }
        result.files = [stage_bytes(job.output, *file) for file in files.items()]
        if job.outputs.dicom_seg and scan.format == "dicom":
            result.files.append(_stage_segmentation(job, item, scan, number, mask))
    return result


def _score_volume(
    job: Job, assessor: Assessor, steps: Sequence[Step[Result | Slice]], timer: Timer
) -> Result:
    item, scan = steps[0].item, steps[0].scan
    assert scan is not None and scan.grid is not None
    for step in steps:
        if isinstance(step.outcome, InputError):
            raise step.outcome
    slices = [step.outcome for step in steps if isinstance(step.outcome, Slice)]
    with timer("measure"):
        mask = np.stack([each.mask for each in slices])
        result = measure_volume(assessor, item, scan, slices, mask)
    with timer("write"):
        row = result.rows[0]
        write_mask = partial(scan.grid.write, mask, description=volume_mark(mask))
        write_entropy = partial(scan.grid.write, np.stack([each.entropy_levels for each in slices]))
        result.files.append(stage_written(job.output, str(row.mask), write_mask))
        result.files.append(stage_written(job.output, str(row.entropy), write_entropy))
        shown = slices[row.preview_slice or 0]
        if files := _previews(job, item.name, shown.pixels, shown.truth):
            files[f"previews/{item.name}.mask.png"] = encode_png(_visible(shown.mask, job), by_model=True)
            files[f"previews/{item.name}.entropy.png"] = encode_png(shown.entropy_levels)
        result.files += [stage_bytes(job.output, *file) for file in files.items()]
        if job.outputs.dicom_seg and scan.format == "dicom":
            result.files.append(_stage_segmentation(job, item, scan, None, mask))
    return result


def error_rows(classes: Sequence[str], path: str, frame: int | None, reason: str) -> list[Row]:
    return [Row(name, status="error", reason=reason, path=path, frame=frame) for name in classes]


def _failure(job: Job, item: Item, frame: int | None, error: InputError) -> Result:
    if isinstance(error, NoImageError):
        return Result(item.name, [])
    return Result(item.name, error_rows(job.classes, item.name, frame, str(error)))


def _results_of(
    job: Job, predictor: Predictor, steps: Iterator[Step[Result | Slice]], timer: Timer
) -> Iterator[Result]:
    """Of one input."""
    first = next(steps)
    item, scan = first.item, first.scan
    all_steps = itertools.chain([first], steps)
    if scan and scan.kind == "volume":
        try:
            yield _score_volume(job, predictor.assessor, list(all_steps), timer)
        except InputError as error:
            yield _failure(job, item, None, error)
        return
    for step in all_steps:
        if isinstance(step.outcome, InputError):
            yield _failure(job, item, step.index if scan and scan.kind == "clip" else None, step.outcome)
        elif isinstance(step.outcome, Result):
            yield step.outcome


def _start(predictor: Predictor, timer: Timer) -> dict[str, str]:
    """Gives what will do the work."""
    if not isinstance(predictor, Model):
        return {"backend": "numpy", "device": "cpu", "version": np.__version__}
    with timer("compile", time.perf_counter):
        predictor.start()
    runtime = predictor.runtime
    return {"backend": runtime.backend, "device": runtime.device, "version": runtime.version}


def score_items(
    job: Job, predictor: Predictor, items: Sequence[Item], stats: RunStats
) -> Generator[Result, None, None]:
    """In this process. An input's last result carries its fingerprint."""
    stats.add_runtime(_start(predictor, stats.timer))
    score_frame = partial(_score_frame, job, stats.timer)
    steps = run_frames(predictor, items, job.inputs.stride, label_decoder(job), score_frame, stats.timer)
    with measure_utilisation(predictor, stats.timer) if isinstance(predictor, Model) else nullcontext():
        for item, steps_of_item in itertools.groupby(steps, lambda step: step.item):
            results = _results_of(job, predictor, steps_of_item, stats.timer)
            last = next(results)
            for result in results:
                yield last
                last = result
            with stats.timer("open"):
                last.fingerprint = hashed(item)
            yield last

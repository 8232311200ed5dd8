"""Turns each input into its rows and its staged files. Local runs and Ray actors both call this."""

import itertools
import math
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from uctk.core.errors import InputError, NoImageError
from uctk.core.parallel import Timer
from uctk.core.records import Row
from uctk.data.datasets.duplicates import scan_signature
from uctk.data.datasets.item import Item
from uctk.data.datasets.masks import LabelDecoder
from uctk.inference.frames import PredictedFrame, Predictor, Step, run_frames
from uctk.inference.model import Model
from uctk.score.fingerprints import hashed, mask_hash
from uctk.score.job import Job
from uctk.score.journal import Result
from uctk.score.layout import stem
from uctk.score.pictures import Pictures
from uctk.score.truth import compare_masks, count_pixels
from uctk.score.volumes import Slice, score_volume


@dataclass
class RunStats:
    """What did the work and how long it took."""

    runtimes: list[dict[str, str]] = field(default_factory=list)
    timer: Timer = field(default_factory=Timer)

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


def _score_frame(job: Job, timer: Timer, frame: PredictedFrame) -> Result | Slice:
    if frame.scan.kind == "volume":
        with timer("measure"):
            return Slice.of(frame)
    number = frame.index if frame.scan.kind == "clip" else None
    name = stem(frame.item.name, number)
    with timer("measure"):
        result = _measure(frame, number, f"{name}.png")
        if job.labelled and frame.index == 0:
            result.signature = scan_signature(frame.scan, frame.pixels).astype(np.float16)
    with timer("write"):
        mask = frame.prediction.mask
        pictures = Pictures(job)
        pictures.add_mask(f"masks/{name}.png", mask)
        pictures.add(f"entropy/{name}.png", frame.prediction.entropy_levels)
        if job.outputs.report:
            pictures.add_preview(name, frame.pixels, frame.truth)
        if job.outputs.dicom_seg and frame.scan.format == "dicom":
            pictures.add_segmentation(frame.item, frame.scan, number, mask)
    result.files = pictures.files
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
            yield score_volume(
                job, predictor.assessor, item, scan, [step.outcome for step in all_steps], timer
            )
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
    with timer("compile"):
        predictor.start().timer = timer
    runtime = predictor.runtime
    return {"backend": runtime.backend, "device": runtime.device, "version": runtime.version}


def score_items(
    job: Job, predictor: Predictor, items: Sequence[Item], stats: RunStats
) -> Generator[Result, None, None]:
    """In this process. An input's last result carries its fingerprint."""
    stats.add_runtime(_start(predictor, stats.timer))
    score_frame = partial(_score_frame, job, stats.timer)
    steps = run_frames(predictor, items, job.inputs.stride, label_decoder(job), score_frame, stats.timer)
    for item, steps_of_item in itertools.groupby(steps, lambda step: step.item):
        results = _results_of(job, predictor, steps_of_item, stats.timer)
        last = next(results)
        for result in results:
            yield last
            last = result
        last.fingerprint = hashed(item)
        yield last

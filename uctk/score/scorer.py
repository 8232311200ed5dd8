"""Turns each input into its files and rows. Local runs and Ray actors both call this."""

import errno
import itertools
import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import reduce
from operator import add

import cv2
import numpy as np

from uctk.core.errors import InputError, NoImageError
from uctk.core.files import atomic, write_image
from uctk.core.parallel import Timer
from uctk.core.records import Row, Scores, UInt8Array
from uctk.core.uncertainty import UncertaintySums
from uctk.data.datasets.item import Item
from uctk.data.datasets.masks import LabelDecoder, parse_values
from uctk.data.readers.scans import format_of
from uctk.inference.frames import PredictedFrame, Step, run_frames
from uctk.inference.model import Model
from uctk.inference.segments import segments_3d
from uctk.metrics.calibration import Reliability
from uctk.score.compare import compare_masks, count_pixels
from uctk.score.journal import Result
from uctk.score.layout import Layout, stem
from uctk.settings import InputSettings, OutputSettings

PREVIEW_SIDE = 1280


@dataclass
class Slice:
    """What a volume needs of each slice."""

    pixels: UInt8Array
    mask: UInt8Array
    levels: UInt8Array
    truth: UInt8Array | None
    sums: UncertaintySums
    ood_score: float | None
    counts: dict[str, Reliability]


@contextmanager
def _writing() -> Iterator[None]:
    """A name that the file system refuses fails one input. A full disk stops the run."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENAMETOOLONG, errno.EISDIR, errno.ENOTDIR, errno.EEXIST, errno.EINVAL):
            raise InputError(f"its results cannot be written: {error.strerror}") from error
        raise


class Scorer:
    def __init__(
        self, model: Model, layout: Layout, inputs: InputSettings, outputs: OutputSettings, labelled: bool
    ) -> None:
        self._model, self._layout, self._stride, self._outputs = model, layout, inputs.stride, outputs
        self._classes = model.spec.classes
        self._decoder = (
            LabelDecoder(len(self._classes), parse_values(inputs.mask_values), self._classes)
            if labelled
            else None
        )
        self.timer = Timer()

    def _write(self, name: str, pixels: UInt8Array) -> None:
        write_image(self._layout.root / name, pixels, self._layout.scratch)

    def _write_mask(self, name: str, mask: UInt8Array) -> None:
        self._write(name, mask * np.uint8(255) if len(self._classes) == 1 else mask)

    def _write_preview(self, name: str, pixels: UInt8Array) -> None:
        if self._outputs.report:
            if (scale := PREVIEW_SIDE / max(pixels.shape[:2])) < 1:
                size = [math.ceil(side * scale) for side in pixels.shape[1::-1]]
                pixels = np.asarray(cv2.resize(pixels, size, interpolation=cv2.INTER_AREA))
            self._write(f"previews/{name}.jpg", pixels)

    @staticmethod
    def _rows(scores: list[Scores], item: Item, frame: int | None, file: str, mask: UInt8Array) -> list[Row]:
        return [
            Row(
                **vars(own),
                path=item.name,
                frame=frame,
                mask=f"masks/{file}",
                entropy=f"entropy/{file}",
                area_px=int(np.count_nonzero(mask == label)),
            )
            for label, own in enumerate(scores, start=1)
        ]

    def _frame(self, predicted: PredictedFrame) -> Result | Slice:
        found, geometry, counts = predicted.prediction, predicted.scan.geometry, {}
        with self.timer("measure"):
            mask, levels, sums = found.mask, found.entropy_levels, found.sums
            if predicted.truth is not None:
                counts = count_pixels(found.probabilities, predicted.truth)
            if predicted.scan.kind == "volume":
                return Slice(
                    predicted.pixels[..., 0],
                    mask,
                    levels,
                    predicted.truth,
                    sums,
                    self._model.assessor.ood_score(found.outputs),
                    counts,
                )
            frame = predicted.index if predicted.scan.kind == "clip" else None
            name = stem(predicted.item.name, frame)
            rows, segments = (
                self._rows(found.scores, predicted.item, frame, f"{name}.png", mask),
                found.segments,
            )
            for row in rows if geometry.spacing else ():
                row.area_mm2 = (row.area_px or 0) * math.prod(geometry.spacing or ())
            if predicted.truth is not None:
                compare_masks(rows, mask, predicted.truth, geometry)
        with self.timer("write"), _writing():
            self._write_mask(f"masks/{name}.png", mask)
            self._write(f"entropy/{name}.png", levels)
            self._write_preview(name, predicted.pixels)
            if self._outputs.dicom_seg and format_of(predicted.item.name) == "dicom":
                from uctk.score.seg import write_seg

                with atomic(self._layout.root / f"seg/{name}.dcm", self._layout.scratch) as partial:
                    write_seg(predicted.item.path, frame, mask, self._classes, self._model.file.hash, partial)
        return Result(predicted.item.name, rows, segments, counts)

    def _volume(self, steps: list[Step[Result | Slice]]) -> Result:
        from uctk.data.readers.nifti import Volume

        item, scan = steps[0].item, steps[0].scan
        slices = [step.outcome for step in steps if isinstance(step.outcome, Slice)]
        for step in steps:
            if isinstance(step.outcome, InputError):
                raise step.outcome
        assert scan is not None
        with self.timer("measure"):
            mask, levels = np.stack([s.mask for s in slices]), np.stack([s.levels for s in slices])
            scores = self._model.assessor.scores(
                reduce(add, (s.sums for s in slices)), [s.ood_score for s in slices]
            )
            rows, volume = self._rows(scores, item, None, item.name, mask), Volume(item.path)
            voxel, nats = float(volume.steps.prod()), math.log(len(self._classes) + 1) / 255
            for row in rows:
                row.volume_mm3 = (row.area_px or 0) * voxel
            segments = segments_3d(
                volume.as_stored(mask), volume.as_stored(levels), nats, self._classes, voxel
            )
            if slices[0].truth is not None:
                compare_masks(
                    rows, mask, np.stack([s.truth for s in slices if s.truth is not None]), scan.geometry
                )
            counts = {key: reduce(add, (s.counts[key] for s in slices)) for key in slices[0].counts}
        with self.timer("write"), _writing():
            for folder, values in (("masks", mask), ("entropy", levels)):
                with atomic(self._layout.root / folder / item.name, self._layout.scratch) as partial:
                    volume.write_like(values, partial)
            if self._outputs.report:
                shown = max(slices, key=lambda s: (s.mask.any(), s.sums.entropy))
                self._write_preview(item.name, shown.pixels)
                self._write_mask(f"previews/{item.name}.mask.png", shown.mask)
                self._write(f"previews/{item.name}.entropy.png", shown.levels)
        return Result(item.name, rows, segments, counts)

    def _failure(self, item: Item, frame: int | None, error: InputError) -> Result:
        if isinstance(error, NoImageError):
            return Result(item.name, [])
        return Result(
            item.name,
            [
                Row(name, status="error", reason=str(error), path=item.name, frame=frame)
                for name in self._classes
            ],
        )

    def _result(self, step: Step[Result | Slice]) -> Result:
        result = step.outcome
        if isinstance(result, InputError):
            in_clip = step.scan and step.scan.kind == "clip"
            result = self._failure(step.item, step.index if in_clip else None, result)
        assert isinstance(result, Result)
        result.last = step.last
        return result

    def score(self, items: Iterable[Item]) -> Iterator[Result]:
        steps = run_frames(self._model, items, self._stride, self._decoder, self._frame, self.timer)
        for item, own in itertools.groupby(steps, lambda step: step.item):
            if format_of(item.name) != "nifti":
                yield from map(self._result, own)
                continue
            try:
                yield self._volume(list(own))
            except InputError as error:
                yield self._failure(item, None, error)

"""Runs a model over inputs. Frames, not files, are the unit of work, so one long clip uses all cores."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Generic, TypeVar

from uctk.core.errors import InputError
from uctk.core.parallel import Timer, ordered_map
from uctk.core.records import UInt8Array
from uctk.data.datasets.item import Item
from uctk.data.datasets.masks import GroundTruth, LabelDecoder
from uctk.data.readers.scan import Frame, Scan
from uctk.data.readers.scans import open_scan
from uctk.inference.model import Model, Prediction

T = TypeVar("T")


@dataclass
class PredictedFrame:
    """One frame, with the model's answer."""

    item: Item
    scan: Scan
    index: int
    pixels: UInt8Array
    prediction: Prediction
    truth: UInt8Array | None


@dataclass
class Step(Generic[T]):
    item: Item
    scan: Scan | None
    index: int | None
    """None where the file as a whole failed."""
    outcome: T | InputError
    last: bool
    """Whether this is its input's last step."""


def _jobs(
    item: Item, stride: int, decoder: LabelDecoder | None
) -> Iterator[tuple[Scan | None, GroundTruth | None, Frame | InputError]]:
    scan = None
    try:
        scan = open_scan(item)
        truth = GroundTruth(item, scan, decoder) if decoder else None
        for frame in scan.frames(stride):
            yield scan, truth, frame
    except InputError as error:
        yield scan, None, error


def run_frames(
    model: Model,
    items: Iterable[Item],
    stride: int,
    decoder: LabelDecoder | None,
    use: Callable[[PredictedFrame], T],
    timer: Timer,
) -> Iterator[Step[T]]:
    """Decode, infer and `use` each frame on worker threads. Steps come in order, at least one an input."""

    def work(
        item: Item, scan: Scan | None, truth: GroundTruth | None, frame: Frame | InputError, last: bool
    ) -> Step[T]:
        if isinstance(frame, InputError):
            return Step(item, scan, None, frame, last)
        assert scan is not None
        try:
            with timer("decode"):
                pixels, transform = frame.load(), model.transform(scan.geometry)
                model_input = transform.resize_image(pixels, model.spec.channels)
                labels = truth.labels(frame.index) if truth else None
            outcome: T | InputError = use(
                PredictedFrame(item, scan, frame.index, pixels, model.infer(model_input, transform), labels)
            )
        except InputError as error:
            outcome = error
        return Step(item, scan, frame.index, outcome, last)

    def tasks() -> Iterator[Callable[[], Step[T]]]:
        for item in items:
            jobs = _jobs(item, stride, decoder)  # It runs one ahead, to know which is the last.
            with timer("open"):
                job = next(jobs, (None, None, InputError("the file has no frames")))
            while True:
                with timer("open"):
                    following = next(jobs, None)
                yield partial(work, item, *job, following is None)
                if following is None:
                    break
                job = following

    return ordered_map(lambda task: task(), tasks(), model.workers)

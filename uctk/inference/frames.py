"""Runs a model over inputs. Frames, not files, are the unit of work, so one long clip uses all cores."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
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
from uctk.inference.model import Model
from uctk.inference.prediction import Prediction
from uctk.inference.saved.predictor import SavedPredictions

T = TypeVar("T")
Predictor = Model | SavedPredictions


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


def _open(
    predictor: Predictor, item: Item, scan: Scan, timer: Timer
) -> Callable[[int, UInt8Array], Prediction]:
    """What gives the prediction for a frame of this input, from its index and its pixels."""
    if isinstance(predictor, SavedPredictions):
        read = predictor.open(item, scan)
        return lambda index, pixels: read(index)
    return lambda index, pixels: predictor.predict_frame(pixels, scan.geometry, timer)


def run_frames(
    predictor: Predictor,
    items: Iterable[Item],
    stride: int,
    decoder: LabelDecoder | None,
    use: Callable[[PredictedFrame], T],
    timer: Timer,
) -> Iterator[Step[T]]:
    """Decode, infer and `use` each frame on worker threads. Steps come in order, at least one an input."""

    def tasks_of(item: Item) -> Iterator[Callable[[], Step[T]]]:
        def work(scan: Scan, frame: Frame) -> Step[T]:
            try:
                with timer("decode"):
                    pixels = frame.load()
                    labels = truth.labels(frame.index) if truth else None
                prediction = predict(frame.index, pixels)
                outcome = use(PredictedFrame(item, scan, frame.index, pixels, prediction, labels))
            except InputError as error:
                return Step(item, scan, frame.index, error)
            return Step(item, scan, frame.index, outcome)

        scan = None
        try:
            with timer("open"):
                scan = open_scan(item)
                truth = GroundTruth(item, scan, decoder) if decoder else None
                predict = _open(predictor, item, scan, timer)
                frames = scan.frames(stride)
                frame = next(frames, None)
            if frame is None:
                raise InputError("the file has no frames")
            while frame is not None:
                yield partial(work, scan, frame)
                with timer("open"):
                    frame = next(frames, None)
        except InputError as error:
            yield partial(Step, item, scan, None, error)

    def run(task: Callable[[], Step[T]]) -> Step[T]:
        with predictor.expecting() if isinstance(predictor, Model) else nullcontext():
            return task()

    tasks = (task for item in items for task in tasks_of(item))
    return ordered_map(run, tasks, predictor.workers)

"""Runs a model over inputs. Frames, not files, are the unit of work, so one long clip uses all cores."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Generic, TypeVar

from uctk.errors import InputError
from uctk.io.masks import Labelling, Truth
from uctk.io.scans import open_scan
from uctk.parallel import Timer, ordered_map
from uctk.predict import Model, Prediction
from uctk.records import Bytes, Frame, Item, Scan

T = TypeVar("T")


@dataclass
class Seen:
    """One frame, with the model's answer."""

    item: Item
    scan: Scan
    index: int
    pixels: Bytes
    prediction: Prediction
    truth: Bytes | None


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
    item: Item, stride: int, labelling: Labelling | None
) -> Iterator[tuple[Scan | None, Truth | None, Frame | InputError]]:
    scan = None
    try:
        scan = open_scan(item)
        truth = Truth(item, scan, labelling) if labelling else None
        for frame in scan.frames(stride):
            yield scan, truth, frame
    except InputError as error:
        yield scan, None, error


def run_frames(
    model: Model,
    items: Iterable[Item],
    stride: int,
    labelling: Labelling | None,
    use: Callable[[Seen], T],
    timer: Timer,
) -> Iterator[Step[T]]:
    """Decode, infer and `use` each frame on worker threads. Steps come in order, at least one an input."""

    def work(
        item: Item, scan: Scan | None, truth: Truth | None, frame: Frame | InputError, last: bool
    ) -> Step[T]:
        if isinstance(frame, InputError):
            return Step(item, scan, None, frame, last)
        assert scan is not None
        try:
            with timer("decode"):
                pixels, place = frame.load(), model.place(scan.geometry)
                grid = place.image_to_grid(pixels, model.spec.channels)
                labels = truth.labels(frame.index) if truth else None
            outcome: T | InputError = use(
                Seen(item, scan, frame.index, pixels, model.infer(grid, place), labels)
            )
        except InputError as error:
            outcome = error
        return Step(item, scan, frame.index, outcome, last)

    def tasks() -> Iterator[Callable[[], Step[T]]]:
        for item in items:
            jobs = _jobs(item, stride, labelling)  # It runs one ahead, to know which is the last.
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

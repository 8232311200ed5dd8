"""Runs a model over labelled inputs and keeps the little that the fits need."""

import itertools
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from operator import add

import numpy as np

from uctk.core.errors import InputError, NoImageError, UctkError, some
from uctk.core.parallel import Progress, Timer
from uctk.core.records import Array, Scores
from uctk.core.uncertainty import UncertaintySums
from uctk.data.datasets.item import Item
from uctk.data.datasets.masks import LabelDecoder
from uctk.inference import ood
from uctk.inference.early_exit import first_pass_entropies
from uctk.inference.frames import PredictedFrame, run_frames
from uctk.inference.model import Model
from uctk.metrics.overlap import Confusion

log = logging.getLogger(__name__)

_PIXELS_PER_FRAME = 2048
_FEWEST_PIXELS, _MOST_PIXELS = 16, 4_000_000


@dataclass
class Case:
    """An image, a labelled frame of a clip, or a volume."""

    item: int
    scores: list[Scores]
    dice: list[float]
    descriptors: dict[str, Array]
    """For each OOD method, a row for each frame."""
    pixels: Array
    """(K + 1, n): a sample of the probabilities, and their true labels."""
    borderline: bool = False
    """More passes might make one of its masks come or go."""


@dataclass
class _Frame:
    sums: UncertaintySums
    counts: Array
    descriptors: dict[str, Array]
    pixels: Array
    borderline: bool


def collect(
    model: Model, items: Sequence[Item], stride: int, decoder: LabelDecoder, progress: Progress
) -> list[Case]:
    classes, rng = model.spec.classes, np.random.default_rng(0)
    sample = rng.permutation(int(np.prod(model.spec.size)))[
        : max(min(_PIXELS_PER_FRAME, _MOST_PIXELS // len(items)), _FEWEST_PIXELS)
    ]

    def use(predicted: PredictedFrame) -> _Frame | None:
        if predicted.truth is None:
            return None
        found, model_outputs = predicted.prediction, predicted.prediction.outputs
        counts = [
            list(vars(Confusion.of(found.mask == k, predicted.truth == k)).values())
            for k in range(1, len(classes) + 1)
        ]
        labels = found.transform.resize_labels(predicted.truth).ravel()[sample]
        pixels = np.vstack(
            [model_outputs.probabilities.reshape(len(classes) + 1, -1)[:, sample], labels], dtype=np.float32
        )
        return _Frame(
            found.sums,
            np.array(counts),
            {m: ood.descriptor(m, model_outputs) for m in ood.GRAPH_OUTPUT},
            pixels,
            first_pass_entropies(model_outputs.probabilities) is None,
        )

    def case(index: int, frames: list[_Frame], all_frames: int) -> Case:
        """An input's frames share one sample of pixels, so that long clips take no more memory."""
        step = min(all_frames, max(len(sample) // _FEWEST_PIXELS, 1))
        return Case(
            index,
            reduce(add, (frame.sums for frame in frames)).scores(classes),
            [Confusion(*counts).dice for counts in np.sum([frame.counts for frame in frames], 0).tolist()],
            {
                method: np.stack([frame.descriptors[method] for frame in frames])
                for method in ood.GRAPH_OUTPUT
            },
            np.hstack([frame.pixels[:, i % step :: step] for i, frame in enumerate(frames)]),
            frames[0].borderline,
        )

    cases, failures = [], []
    steps = run_frames(model, items, stride, decoder, use, Timer())
    for index, (item, own) in enumerate(itertools.groupby(steps, lambda step: step.item)):
        done = list(own)
        frames = [step.outcome for step in done if isinstance(step.outcome, _Frame)]
        if error := next((step.outcome for step in done if isinstance(step.outcome, InputError)), None):
            failures += [] if isinstance(error, NoImageError) else [f"{item.name} ({error})"]
        elif done[0].scan and done[0].scan.kind == "volume":
            cases.append(case(index, frames, len(frames)))
        else:
            cases += [case(index, [frame], len(frames)) for frame in frames]
        progress("measuring", index + 1, len(items))
    if failures and not cases:
        raise UctkError(f"No input could be used: {some(failures, 3)}.")
    if failures:
        log.warning("%d input(s) could not be used and are left out: %s.", len(failures), some(failures, 3))
    return cases

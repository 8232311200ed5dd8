"""Runs a model or its saved predictions over labelled inputs and keeps the little that the fits need."""

import itertools
import logging
from collections.abc import Sequence
from dataclasses import astuple, dataclass, field
from functools import partial, reduce
from operator import add

import numpy as np

from uctk.calibrate.ranges import SizeError, size_errors
from uctk.core.errors import InputError, NoImageError, UctkError, some
from uctk.core.parallel import Progress, Timer
from uctk.core.records import IGNORE, Array, Scores
from uctk.core.uncertainty import UncertaintySums
from uctk.data.datasets.duplicates import scan_signature
from uctk.data.datasets.item import Item
from uctk.data.datasets.masks import LabelDecoder
from uctk.data.datasets.seen import frame_hash
from uctk.inference.early_exit import first_pass_entropies
from uctk.inference.frames import PredictedFrame, Predictor, run_frames
from uctk.inference.quality import OOD_GRAPH_OUTPUT, ood_descriptor
from uctk.metrics.overlap import Confusion

log = logging.getLogger(__name__)

_PIXELS_PER_FRAME = 2048
_FEWEST_PIXELS = 16
_MOST_PIXELS = 4_000_000


@dataclass
class Case:
    """An image, a labelled frame of a clip, or a volume."""

    item: int
    scores: list[Scores]
    dice: list[float]
    descriptors: dict[str, Array]
    """For each OOD method, a row for each frame."""
    pixels: Array
    """(K + 1, n): a sample of the probabilities, and their true labels. None of them is ignored."""
    borderline: bool = False
    """More passes might make one of its masks come or go."""
    size_errors: list[SizeError] = field(default_factory=list)
    """Of its segments. A volume has none."""


@dataclass
class Collected:
    cases: list[Case] = field(default_factory=list)
    signatures: dict[int, Array] = field(default_factory=dict)
    """Of each item that could be read."""
    hashes: dict[int, bytes] = field(default_factory=dict)
    """Of the same items' frames, joined."""


@dataclass
class _Measures:
    sums: UncertaintySums
    counts: Array
    descriptors: dict[str, Array]
    pixels: Array
    borderline: bool
    size_errors: list[SizeError]


@dataclass
class _Frame:
    signature: Array
    hash: bytes
    measures: _Measures | None
    """None where the frame has no truth."""


def _measure(predicted: PredictedFrame, truth: Array, pixel_count: int) -> _Measures:
    prediction = predicted.prediction
    outputs = prediction.outputs
    counted = truth != IGNORE
    mask, true_mask = prediction.mask[counted], truth[counted]
    counts = [astuple(Confusion.of(mask == k, true_mask == k)) for k in range(1, len(outputs.probabilities))]
    labels = prediction.transform.resize_labels(truth).ravel()
    candidates = np.flatnonzero(labels != IGNORE)
    sample = np.random.default_rng(0).choice(candidates, min(pixel_count, len(candidates)), replace=False)
    probabilities = outputs.probabilities.reshape(len(outputs.probabilities), -1)[:, sample]
    descriptors = {
        method: ood_descriptor(method, outputs)
        for method, output in OOD_GRAPH_OUTPUT.items()
        if getattr(outputs, output) is not None
    }
    return _Measures(
        prediction.sums,
        np.array(counts),
        descriptors,
        np.vstack([probabilities, labels[sample]], dtype=np.float32),
        first_pass_entropies(outputs.probabilities) is None,
        [] if predicted.scan.kind == "volume" else size_errors(prediction, truth),
    )


def _describe(pixel_count: int, predicted: PredictedFrame) -> _Frame:
    signature = scan_signature(predicted.scan, predicted.pixels)
    frame = _Frame(
        signature.astype(np.float16), frame_hash(predicted.scan, predicted.pixels, signature), None
    )
    if predicted.truth is not None:
        measures = _measure(predicted, predicted.truth, pixel_count)
        frame.measures = measures if measures.pixels.size else None
    return frame


def _case(item: int, frames: list[_Measures], classes: tuple[str, ...], step: int) -> Case:
    """An input's frames each keep every `step`-th pixel, so that long clips take no more memory."""
    counts = np.sum([frame.counts for frame in frames], 0).tolist()
    return Case(
        item,
        reduce(add, (frame.sums for frame in frames)).scores(classes),
        [Confusion(*of_class).dice for of_class in counts],
        {
            method: np.stack([frame.descriptors[method] for frame in frames])
            for method in frames[0].descriptors
        },
        np.hstack([f.pixels[:, i % min(step, f.pixels.shape[1]) :: step] for i, f in enumerate(frames)]),
        frames[0].borderline,
        frames[0].size_errors,
    )


def collect(
    predictor: Predictor, items: Sequence[Item], stride: int, decoder: LabelDecoder, progress: Progress
) -> Collected:
    pixel_count = max(min(_PIXELS_PER_FRAME, _MOST_PIXELS // len(items)), _FEWEST_PIXELS)
    collected = Collected()
    failures = []
    all_steps = run_frames(predictor, items, stride, decoder, partial(_describe, pixel_count), Timer())
    for index, (item, of_item) in enumerate(itertools.groupby(all_steps, lambda step: step.item)):
        steps = list(of_item)
        progress("measuring", index + 1, len(items))
        if error := next((step.outcome for step in steps if isinstance(step.outcome, InputError)), None):
            if not isinstance(error, NoImageError):
                failures.append(f"{item.name} ({error})")
            continue
        frames = [step.outcome for step in steps if isinstance(step.outcome, _Frame)]
        collected.signatures[index] = frames[0].signature
        collected.hashes[index] = b"".join(frame.hash for frame in frames)
        labelled = [frame.measures for frame in frames if frame.measures]
        is_volume = steps[0].scan is not None and steps[0].scan.kind == "volume"
        parts = [labelled] if is_volume else [[frame] for frame in labelled]
        pixel_step = min(len(labelled), pixel_count // _FEWEST_PIXELS)
        collected.cases += [_case(index, part, decoder.classes, pixel_step) for part in parts if part]
    if not collected.cases:
        raise UctkError(f"No input could be used: {some(failures, 3) or 'every pixel is ignored'}.")
    if failures:
        log.warning("%d input(s) could not be used and are left out: %s.", len(failures), some(failures, 3))
    return collected

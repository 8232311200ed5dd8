"""One pass without dropout for each image, and all passes only where they could change its status."""

import itertools
import logging
import math
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from uctk.core.model_file import ModelFile
from uctk.core.parallel import ordered_map
from uctk.core.records import Array, ModelOutputs
from uctk.core.spec import EarlyExit
from uctk.core.uncertainty import argmax, binary_entropy
from uctk.inference.backends.choose import open_backend
from uctk.inference.backends.session import SessionConfig, Stream
from uctk.metrics.overlap import mask_agreement
from uctk.settings import RuntimeSettings

log = logging.getLogger(__name__)

CALIBRATION_FRAMES = 32
_FEWEST_MASKS = 8
_SURELY_ABSENT, _SURELY_PRESENT = 0.25, 0.75
_STANDARD_DEVIATIONS = 3
_LEAST_MARGIN = 0.01
_WIDEST_BAND = 1.5
_LOWEST_MASK_DICE = 0.97


def first_pass_entropies(probabilities: Array) -> list[float | None] | None:
    """Each class's segment entropy. None where more passes might make a mask come or go."""
    labels = argmax(probabilities)
    entropies: list[float | None] = []
    for label, p in enumerate(probabilities[1:], start=1):
        inside = p[labels == label]
        is_sure = inside.max() >= _SURELY_PRESENT if inside.size else p.max() <= _SURELY_ABSENT
        if not is_sure:
            return None
        entropies.append(float(binary_entropy(inside).mean()) if inside.size else None)
    return entropies


def can_exit_early(early_exit: EarlyExit, limits: Sequence[float], probabilities: Array) -> bool:
    """Whether each class's entropy would stay on its side of its limit."""
    entropies = first_pass_entropies(probabilities)
    return entropies is not None and not any(
        entropy is not None and entropy * early_exit.low <= limit <= entropy * early_exit.high
        for entropy, limit in zip(entropies, limits, strict=True)
    )


def fit_early_exit(
    draws: int, entropies: Iterable[tuple[float, float]], agreement: Sequence[float]
) -> EarlyExit | None:
    """From masks' entropies after one pass and after all, and their Dice. None if there are too few."""
    ratios = np.log([(full + 1e-6) / (one + 1e-6) for one, full in entropies])
    if len(ratios) < _FEWEST_MASKS:
        return None
    margin = _STANDARD_DEVIATIONS * ratios.std(ddof=1)
    low = math.exp(min(ratios.mean() - margin, -_LEAST_MARGIN))
    high = math.exp(max(ratios.mean() + margin, _LEAST_MARGIN))
    return EarlyExit(draws, low, high, float(np.mean(agreement)))


def compare_passes(one: ModelOutputs, full: ModelOutputs) -> tuple[list[tuple[float, float]], list[float]]:
    """What `fit_early_exit` takes, from one frame. Frames that go on in any case do not count."""
    if (first := first_pass_entropies(one.probabilities)) is None:
        return [], []
    labels = argmax(full.probabilities)
    inside = (p[labels == label] for label, p in enumerate(full.probabilities[1:], start=1))
    pairs = [
        (entropy, float(binary_entropy(p).mean()) if p.size else np.log(2))
        for entropy, p in zip(first, inside, strict=True)
        if entropy is not None
    ]
    return pairs, mask_agreement(one.probabilities, full.probabilities)


def measure_early_exit(model: ModelFile, draws: int, model_inputs: Array) -> EarlyExit | None:
    """Run typical frames both ways."""
    first_pass = open_backend(SessionConfig(model, 1, concurrent=True, plain=True), "openvino", "cpu").streams
    all_passes = open_backend(SessionConfig(model, draws, concurrent=True), "openvino", "cpu").streams

    def run(stream: Stream, model_input: Array) -> ModelOutputs:
        return ModelOutputs(**{name: values[0] for name, values in stream(model_input[None]).items()})

    def compare(index: int) -> list[tuple[list[tuple[float, float]], list[float]]]:
        share = np.array_split(model_inputs, len(all_passes))[index]
        return [compare_passes(run(first_pass[index], x), run(all_passes[index], x)) for x in share]

    entropies: list[tuple[float, float]] = []
    agreement: list[float] = []
    for pairs, dice in itertools.chain.from_iterable(ordered_map(compare, range(len(all_passes)))):
        entropies += pairs
        agreement += dice
    return fit_early_exit(draws, entropies, agreement)


def objection(early_exit: EarlyExit | None) -> str:
    """Why an early exit is not safe, or nothing."""
    if early_exit is None:
        return "too few masks were found to compare one pass with all"
    if early_exit.high / early_exit.low > _WIDEST_BAND or early_exit.mask_dice < _LOWEST_MASK_DICE:
        return (
            f"this model's passes are too diverse. Together they have {early_exit.low:.2f} to "
            f"{early_exit.high:.2f} times the segment entropy of one, and a "
            f"mask Dice of {early_exit.mask_dice:.3f} with it"
        )
    return ""


def decide(
    model: ModelFile,
    settings: RuntimeSettings,
    calibrate: Callable[[], EarlyExit | None] | None = None,
    obstacle: str = "",
) -> EarlyExit | None:
    """The early exit, if it was asked for and is safe. `calibrate` measures one that is not stored."""
    spec = model.spec
    draws = spec.draws_for(settings.passes)
    if not settings.adaptive or draws == 1:
        return None
    early_exit = spec.early_exit if spec.early_exit and spec.early_exit.passes == draws else None
    if spec.calibration and spec.calibration.passes == draws and not spec.adaptive_calibration:
        obstacle = (early_exit and objection(early_exit)) or "the model was not calibrated with --adaptive"
    elif not (obstacle or early_exit or calibrate):
        obstacle = (
            "one pass has not been compared with all. Export with --images, or calibrate with --adaptive"
        )
    if not obstacle:
        early_exit = early_exit or (calibrate() if calibrate else None)
        obstacle = objection(early_exit)
    if obstacle:
        log.warning("Every image gets all passes: %s.", obstacle)
    return None if obstacle else early_exit

"""One pass without dropout for each image, and all passes only where they could change its status."""

import logging
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from uctk.io.modelfile import ModelFile
from uctk.metrics.overlap import mask_agreement
from uctk.parallel import ordered_map
from uctk.records import Array, Bytes, Pooled
from uctk.runtime.batcher import Batcher
from uctk.runtime.choose import candidates, open_backend
from uctk.runtime.plan import Plan
from uctk.settings import RuntimeSettings
from uctk.spec import Shortcut
from uctk.uncertainty import argmax, binary_entropy

log = logging.getLogger(__name__)

PILOT_FRAMES = 32
_FEWEST_MASKS = 8
_SURELY_ABSENT, _SURELY_PRESENT = 0.25, 0.75
_SPREADS, _LEAST_MARGIN = 3, 0.01
_WIDEST_BAND, _LOWEST_MASK_DICE = 1.5, 0.97


def glance(probabilities: Array) -> list[float | None] | None:
    """Each class's segment entropy. None where more passes might make a mask come or go."""
    labels, entropies = argmax(probabilities), list[float | None]()
    for label, p in enumerate(probabilities[1:], start=1):
        inside = p[labels == label]
        if inside.max() < _SURELY_PRESENT if inside.size else p.max() > _SURELY_ABSENT:
            return None
        entropies.append(float(binary_entropy(inside).mean()) if inside.size else None)
    return entropies


def is_settled(shortcut: Shortcut, limits: Sequence[float], probabilities: Array) -> bool:
    """Whether each class's entropy would stay on its side of its limit."""
    entropies = glance(probabilities)
    return entropies is not None and not any(
        own is not None and own * shortcut.low <= limit <= own * shortcut.high
        for own, limit in zip(entropies, limits, strict=True)
    )


def fit_shortcut(
    passes: int, entropies: Iterable[tuple[float, float]], agreement: Sequence[float]
) -> Shortcut | None:
    """From masks' entropies after one pass and after all, and their Dice. None if there are too few."""
    ratios = np.log([(full + 1e-6) / (one + 1e-6) for one, full in entropies])
    if len(ratios) < _FEWEST_MASKS:
        return None
    centre, spread = ratios.mean(), _SPREADS * ratios.std(ddof=1)
    low, high = np.exp([min(centre - spread, -_LEAST_MARGIN), max(centre + spread, _LEAST_MARGIN)]).tolist()
    return Shortcut(passes, low, high, float(np.mean(agreement)))


def compare_passes(one: Pooled, full: Pooled) -> tuple[list[tuple[float, float]], list[float]]:
    """What `fit_shortcut` takes, from one frame. Frames that go on in any case do not count."""
    if (first := glance(one.probabilities)) is None:
        return [], []
    labels = argmax(full.probabilities)
    inside = (p[labels == label] for label, p in enumerate(full.probabilities[1:], start=1))
    pairs = [
        (own, float(binary_entropy(p).mean()) if p.size else np.log(2))
        for own, p in zip(first, inside, strict=True)
        if own is not None
    ]
    return pairs, mask_agreement(one.probabilities, full.probabilities)


def measure_shortcut(model: ModelFile, passes: int, grids: Bytes) -> Shortcut | None:
    """Run typical frames both ways."""
    plans = Plan(model, 1, concurrent=True, plain=True), Plan(model, passes, concurrent=True)
    one, full = (Batcher(open_backend(plan, "openvino", "cpu"), 1) for plan in plans)
    found = list(ordered_map(lambda grid: compare_passes(one(grid), full(grid)), grids))
    return fit_shortcut(
        passes, (p for pairs, _ in found for p in pairs), [d for _, dice in found for d in dice]
    )


def objection(shortcut: Shortcut | None) -> str:
    """Why the short cut is not safe, or nothing."""
    if shortcut is None:
        return "too few masks were found to compare one pass with all"
    if shortcut.high / shortcut.low > _WIDEST_BAND or shortcut.mask_dice < _LOWEST_MASK_DICE:
        return (
            f"this model's passes are too diverse. Together they have {shortcut.low:.2f} to "
            f"{shortcut.high:.2f} times the segment entropy of one, and a "
            f"mask Dice of {shortcut.mask_dice:.3f} with it"
        )
    return ""


def decide(
    model: ModelFile,
    settings: RuntimeSettings,
    pilot: Callable[[], Shortcut | None] | None = None,
    obstacle: str = "",
) -> Shortcut | None:
    """The short cut, if it was asked for and is safe. `pilot` measures it where the model has no record."""
    spec, passes = model.spec, settings.passes or model.spec.passes
    if not settings.adaptive or passes == 1:
        return None
    shortcut = spec.shortcut if spec.shortcut and spec.shortcut.passes == passes else None
    if candidates(settings)[0][0] != "openvino" or (settings.batch_size or 1) > 1:
        obstacle = "the short cut runs on openvino, one image at a time"
    elif spec.calibration and spec.calibration.passes == passes and not spec.adaptive_calibration:
        obstacle = (shortcut and objection(shortcut)) or "the model was not calibrated with --adaptive"
    elif not (obstacle or shortcut or pilot):
        obstacle = (
            "one pass has not been compared with all. Export with --images, or calibrate with --adaptive"
        )
    if not obstacle:
        shortcut = shortcut or (pilot() if pilot else None)
        obstacle = objection(shortcut)
    if obstacle:
        log.warning("Every image gets all passes: %s.", obstacle)
    return None if obstacle else shortcut

"""How well a score sorts good masks from bad ones, and bootstrap intervals."""

from collections.abc import Callable

import numpy as np

from uctk.core.records import Array, Scores

DIRECTIONS = {
    "segment_entropy": -1,
    "image_entropy": -1,
    "mutual_information": -1,
    "soft_dice": 1,
    "pairwise_dice": 1,
    "predicted_dice": 1,
}
"""The sign that turns each score into a confidence."""
_RESAMPLES = 1000


def confidence_of(scores: Scores, name: str) -> float:
    return DIRECTIONS[name] * float(getattr(scores, name))


def risk_coverage(confidence: Array, dice: Array) -> Array:
    """Mean risk (1 - Dice) of the k most confident, for each k. Ties share their risk."""
    _, tie, counts = np.unique(-confidence, return_inverse=True, return_counts=True)
    risks = np.repeat(np.bincount(tie, 1 - dice) / counts, counts)
    return np.asarray(np.cumsum(risks) / np.arange(1, len(dice) + 1))


def aurc(confidence: Array, dice: Array) -> float:
    return float(risk_coverage(confidence, dice).mean())


def excess_aurc(confidence: Array, dice: Array) -> float:
    return aurc(confidence, dice) - aurc(dice, dice)


def auroc(score: Array, positive: Array) -> float | None:
    """The chance that a positive scores above a negative."""
    negatives, positives = np.sort(score[~positive]), score[positive]
    if not (len(negatives) and len(positives)):
        return None
    below = np.searchsorted(negatives, positives, "left") + np.searchsorted(negatives, positives, "right")
    return float(below.mean() / 2 / len(negatives))


def logit(dice: Array) -> Array:
    """Dice is first limited to 0.01 to 0.99."""
    limited = dice.clip(0.01, 0.99)
    return np.asarray(np.log(limited / (1 - limited)))


def pearson(a: Array, b: Array) -> float | None:
    return float(np.corrcoef(a, b)[0, 1]) if len(a) > 2 and np.ptp(a) and np.ptp(b) else None


def bootstrap(statistic: Callable[[Array], float | None], cases: Array) -> tuple[float, float] | None:
    """A 95% interval. `statistic` takes row numbers; the rows of one case are drawn together."""
    _, case = np.unique(cases, return_inverse=True)
    count, rng, rows = case.max(initial=0) + 1, np.random.default_rng(0), np.arange(len(case))
    if count < 2:
        return None
    resamples = _RESAMPLES if len(rows) <= 5000 else _RESAMPLES // 5
    draws = (np.bincount(rng.integers(count, size=count), minlength=count) for _ in range(resamples))
    values = [value for times in draws if (value := statistic(np.repeat(rows, times[case]))) is not None]
    if not values:
        return None
    low, high = np.percentile(values, (2.5, 97.5))
    return float(low), float(high)

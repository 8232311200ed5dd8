"""Chooses the score that best ranks a class's masks, and fits a predicted Dice to it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy.optimize import least_squares

from uctk.calibrate.folds import out_of_fold
from uctk.core.records import Array, Scores
from uctk.inference.quality import expected_dice, fit_inputs, input_value, interval_unit
from uctk.metrics import ranking

DEFAULT_SCORE = "segment_entropy"
SINGLE_SCORES = (DEFAULT_SCORE, "image_entropy", "mutual_information", "soft_dice", "pairwise_dice")
COMBINED = (*SINGLE_SCORES, "coverage", "main_part", "off_centre", "ood_score")
INTERVAL = 0.9
_FEWEST_TO_COMBINE = 50
_CLEAR_GAIN = 0.1
_RIDGE = 0.1
_ROBUST_SCALE = 0.1


@dataclass(frozen=True)
class ScoreCandidate:
    """A row of the comparison. Whatever is fitted is judged on groups that it was not fitted on."""

    score: str
    inputs: tuple[str, ...]
    excess_aurc: float
    auroc: float | None
    mae: float
    confidence: Array
    predicted: Array


def fit_weights(inputs: Array, dice: Array) -> Array:
    """A logistic curve. The loss is close to the absolute error, as total misses are common."""
    mean, spread = inputs.mean(0), inputs.std(0) + 1e-9
    standard = (inputs - mean) / spread

    def residuals(weights: Array) -> Array:
        return np.hstack([expected_dice(standard, weights) - dice, _RIDGE * weights[1:]])

    weights = least_squares(residuals, np.zeros(inputs.shape[1] + 1), loss="soft_l1", f_scale=_ROBUST_SCALE).x
    return np.hstack([weights[0] - weights[1:] @ (mean / spread), weights[1:] / spread])


def matrix(scores: Sequence[Scores], names: Sequence[str]) -> Array:
    return np.array([fit_inputs(case, names) for case in scores])


def _refit(inputs: Array, dice: Array, fit: Array, held: Array) -> Array:
    return expected_dice(inputs[held], fit_weights(inputs[fit], dice[fit]))


def compare(scores: Sequence[Scores], dice: Array, groups: Array, min_dice: float) -> list[ScoreCandidate]:
    known = tuple(name for name in COMBINED if all(input_value(case, name) is not None for case in scores))
    options: dict[str, tuple[str, ...]] = {name: (name,) for name in SINGLE_SCORES if name in known}
    if len(set(groups.tolist())) >= _FEWEST_TO_COMBINE:
        options["combination"] = known
    table = []
    for name, inputs in options.items():
        predicted = out_of_fold(groups, partial(_refit, matrix(scores, inputs), dice))
        confidence = (
            predicted if len(inputs) > 1 else np.array([ranking.confidence_of(case, name) for case in scores])
        )
        excess = ranking.excess_aurc(confidence, dice)
        auroc = ranking.auroc(-confidence, dice < min_dice)
        error = float(np.abs(predicted - dice).mean())
        table.append(ScoreCandidate(name, inputs, excess, auroc, error, confidence, predicted))
    return table


def choose(table: Sequence[ScoreCandidate], dice: Array, groups: Array) -> ScoreCandidate:
    """Segment entropy, unless another is a tenth better and a bootstrap over groups agrees."""
    default = table[0]
    for other in sorted(table[1:], key=lambda candidate: candidate.excess_aurc):
        if other.excess_aurc < (1 - _CLEAR_GAIN) * default.excess_aurc:

            def gain(rows: Array, other: ScoreCandidate = other) -> float:
                return ranking.aurc(default.confidence[rows], dice[rows]) - ranking.aurc(
                    other.confidence[rows], dice[rows]
                )

            if (interval := ranking.bootstrap(gain, groups)) and interval[0] > 0:
                return other
    return default


def fit_interval(predicted: Array, dice: Array) -> tuple[float, float] | None:
    """Conformal quantiles of the held-out errors. None where there are too few to have any."""
    errors = np.sort((dice - predicted) / interval_unit(predicted))
    outside = math.floor((len(errors) + 1) * (1 - INTERVAL) / 2 + 1e-9)
    return (min(float(errors[outside - 1]), 0.0), max(float(errors[-outside]), 0.0)) if outside else None

"""From a mask's scores to its predicted Dice and its status."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from uctk.core.calibration import Calibration, QualityFit
from uctk.core.records import Array, ModelOutputs, Scores
from uctk.core.uncertainty import UncertaintySums
from uctk.inference.ood import OodDetector, descriptor
from uctk.settings import ReviewSettings
from uctk.settings.scoring import DEFAULT_REVIEW_ENTROPY

S = TypeVar("S", bound=Scores)

_ON_A_LOG_SCALE = ("coverage", "mutual_information", "image_entropy")
_FIELD_OF_INPUT = {"coverage": "area_fraction"}
"""Inputs that model files store under another name than their field of Scores."""
_MOST_DIGITS = 8
_NEAR_ONE = ("pairwise_dice", "soft_dice")


def input_value(scores: Scores, name: str) -> Any:
    return getattr(scores, _FIELD_OF_INPUT.get(name, name))


def fit_inputs(scores: Scores, names: Sequence[str]) -> list[float]:
    """Scores on scales where the logit of Dice is about linear in them."""

    def scaled(name: str, value: float) -> float:
        if name in _NEAR_ONE:
            return math.log(1.001 - value)
        return math.log(value + 1e-6) if name in _ON_A_LOG_SCALE else value

    return [scaled(name, input_value(scores, name)) for name in names]


def expected_dice(inputs: Array, weights: Sequence[float] | Array) -> Array:
    return np.asarray((1 + np.tanh((weights[0] + inputs @ np.asarray(weights[1:])) / 2)) / 2)


def interval_unit(dice: Array) -> Array:
    """Predictions err most in the middle of the range."""
    return np.asarray(np.sqrt(dice * (1 - dice)) + 0.01)


def predict_dice(scores: Scores, fit: QualityFit) -> None:
    """Fill in the predicted Dice of a mask that is not empty."""
    dice = expected_dice(np.array(fit_inputs(scores, fit.inputs)), fit.weights)
    scores.predicted_dice = float(dice)
    if fit.interval:
        bounds = (dice + np.array(fit.interval) * interval_unit(dice)).clip(0, 1)
        scores.predicted_dice_low, scores.predicted_dice_high = bounds.tolist()


def _compared(value: float, limit: float, digits: int) -> tuple[str, str]:
    """Both as text, with as many decimals as it takes to tell them apart."""
    while digits < _MOST_DIGITS and round(value, digits) == round(limit, digits):
        digits += 1
    return f"{value:.{digits}f}", f"{limit:.{digits}f}"


@dataclass(frozen=True)
class ReviewRule:
    """Decides each row's status, and can say how."""

    settings: ReviewSettings
    calibration: Calibration | None
    share_limits: Mapping[str, float] = field(default_factory=dict)
    """With review_share: the lowest segment entropy that is flagged in each class."""

    def _fit(self, class_name: str) -> QualityFit | None:
        """The model's own threshold, unless the user has set another rule."""
        if self.calibration is None or self.settings.sets_a_rule:
            return None
        fit = self.calibration.quality.get(class_name)
        return fit if fit and fit.threshold is not None else None

    @property
    def _limit(self) -> float:
        return DEFAULT_REVIEW_ENTROPY if self.settings.review_above is None else self.settings.review_above

    def entropy_limit(self, class_name: str) -> float:
        fit = self._fit(class_name)
        return self._limit if fit is None or fit.threshold is None else fit.threshold

    def _doubt(self, scores: Scores, entropy: float) -> str | None:
        """Why a mask is not accepted."""
        fit = self._fit(scores.class_name)
        if fit and fit.threshold is not None:
            whose = "the certified" if fit.is_certified else "the model's"
            dice = scores.predicted_dice or 0
            if fit.accept_on == "predicted_dice" and dice <= fit.threshold:
                value, limit = _compared(dice, fit.threshold, 2)
                return f"predicted Dice {value} is under {whose} {limit}"
            if fit.accept_on == "segment_entropy" and entropy >= fit.threshold:
                value, limit = _compared(entropy, fit.threshold, 3)
                return f"segment entropy {value} is above {whose} {limit}"
        elif self.settings.review_share is not None:
            if entropy >= self.share_limits.get(scores.class_name, math.inf):
                return f"segment entropy {entropy:.3f} is in the highest {self.settings.review_share:.0%}"
        elif entropy > self._limit:
            return f"segment entropy {_compared(entropy, self._limit, 3)[0]} is above {self._limit:g}"
        return None

    def apply(self, scores: S) -> S:
        """Fill in the status and its reason."""
        if scores.status == "error":
            return scores
        ood = self.calibration and self.calibration.ood
        reasons = []
        if ood and scores.ood_score is not None and scores.ood_score > ood.threshold:
            value, limit = _compared(scores.ood_score, ood.threshold, 2)
            reasons.append(f"out of distribution: score {value} is above {limit}")
        if scores.segment_entropy is None and scores.area_fraction:
            scores.status = "review"
            reasons.append("a single hard mask has no confidence to rank it by")
        elif scores.segment_entropy is None:
            scores.status = "review" if reasons else "empty"
            reasons.append("nothing was found, which may be a miss")
        else:
            if doubt := self._doubt(scores, scores.segment_entropy):
                reasons.append(doubt)
            scores.status = "review" if reasons else "ok"
        scores.reason = "; ".join(reasons)
        return scores

    def promised_risk(self, classes: Sequence[str]) -> float | None:
        """The share of bad masks among the `ok` ones that is certified for all these classes, if any is."""
        fits = [self._fit(name) for name in classes]
        is_certified = all(fit and fit.is_certified for fit in fits)
        return self.calibration.risk if self.calibration and is_certified else None

    def describe(self, class_name: str) -> str:
        if (fit := self._fit(class_name)) and (promise := self.calibration):
            side = "predicted Dice over" if fit.accept_on == "predicted_dice" else "segment entropy under"
            rule = f"ok means {side} {fit.threshold:.3f}."
            if fit.is_certified:
                return (
                    f"{rule} Certified on {fit.cases} cases: with {promise.confidence:.0%} confidence, "
                    f"at most {promise.risk:.0%} of ok masks have Dice under {promise.min_dice:g}, "
                    "on data like the calibration set."
                )
            if fit.basis == "audit":
                origin = f"{fit.cases} decisions on another archive"
                return f"{rule} It was learned from {origin}, and is not certified here."
            return f"{rule} This threshold is not certified."
        rule = f"segment entropy above {self._limit:g} nats"
        if self.settings.review_share is not None:
            rule = f"the highest {self.settings.review_share:.0%} in segment entropy"
        return f"review means {rule}. This rule is not certified."


@dataclass(frozen=True)
class Assessor:
    """Turns a model's outputs into each class's scores."""

    classes: tuple[str, ...]
    views: int
    """Passes that each dropout draw yields: members times flips."""
    draws: int
    calibration: Calibration | None
    rule: ReviewRule
    has_confidence: bool = True
    """A single hard mask has none."""
    with_views: bool = False
    """Then `overlap` has a row for each view that was run, and not for each pass."""

    @cached_property
    def _ood_detector(self) -> OodDetector | None:
        reference = self.calibration and self.calibration.ood
        return OodDetector.stored(reference) if reference else None

    def ood_score(self, outputs: ModelOutputs) -> float | None:
        detector = self._ood_detector
        return detector.score(descriptor(detector.method, outputs)) if detector else None

    def _passes(self, pooled: int) -> int:
        if self.with_views:
            return pooled * self.views * self.draws
        return self.views * (self.draws if pooled > 1 else 1)  # An early exit pools one.

    def scores(self, sums: UncertaintySums, ood_scores: Sequence[float | None]) -> list[Scores]:
        """For one frame or for all slices of a volume. The status is left to `rule`."""
        pooled_passes = sums.overlap.shape[1]
        known_ood_scores = [score for score in ood_scores if score is not None]
        fits = self.calibration.quality if self.calibration else {}
        all_scores = sums.scores(self.classes)
        if not self.has_confidence:
            return [Scores(s.class_name, area_fraction=s.area_fraction, passes=1) for s in all_scores]
        for scores in all_scores:
            scores.ood_score = float(np.mean(known_ood_scores)) if known_ood_scores else None
            scores.passes = self._passes(pooled_passes)
            if scores.area_fraction and scores.class_name in fits and fits[scores.class_name].weights:
                predict_dice(scores, fits[scores.class_name])
        return all_scores

"""The one place where a mask's scores become its status."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from uctk.core.calibration import Calibration, QualityFit
from uctk.core.records import Scores
from uctk.settings import ReviewSettings
from uctk.settings.scoring import DEFAULT_REVIEW_ENTROPY

S = TypeVar("S", bound=Scores)

_MOST_DIGITS = 8
_WITHOUT_SCORE = 1e6


def in_words(score: str) -> str:
    return score.replace("_", " ").replace("dice", "Dice").replace("ood", "OOD")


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
    """With review_share: the best score that is flagged in each class."""

    def _fit(self, class_name: str) -> QualityFit | None:
        """The model's own threshold, unless the user has set another rule."""
        if self.calibration is None or self.settings.sets_a_rule:
            return None
        fit = self.calibration.quality.get(class_name)
        return fit if fit and fit.threshold is not None else None

    @property
    def _limit(self) -> float:
        return DEFAULT_REVIEW_ENTROPY if self.settings.limit is None else self.settings.limit

    @property
    def _bad_side(self) -> str:
        return "above" if self.settings.sign > 0 else "under"

    @property
    def _worst_share(self) -> str:
        return f"the {'highest' if self.settings.sign > 0 else 'lowest'} {self.settings.share:.0%}"

    def priority(self, scores: Scores) -> float | None:
        """The score that the user chose to rank by, signed so that the worst is highest."""
        if self.settings.review_on is None:
            return None
        value = getattr(scores, self.settings.score)
        return _WITHOUT_SCORE if value is None else float(self.settings.sign * value)

    def entropy_limit(self, class_name: str) -> float:
        fit = self._fit(class_name)
        return self._limit if fit is None or fit.threshold is None else fit.threshold

    def _past_limit(self, scores: Scores) -> str | None:
        """Why the user's rule, or the default one, flags a row."""
        value = getattr(scores, self.settings.score)
        name = in_words(self.settings.score)
        sign = self.settings.sign
        if value is None:
            return f"it has no {name}" if scores.area_fraction else None
        if self.settings.share is not None:
            if sign * value >= sign * self.share_limits.get(scores.class_name, sign * math.inf):
                return f"{name} {value:#.3g} is in {self._worst_share}"
        elif sign * value > sign * self._limit:
            return f"{name} {_compared(value, self._limit, 3)[0]} is {self._bad_side} {self._limit:g}"
        return None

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
            return None
        return self._past_limit(scores)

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
            if doubt := self._past_limit(scores):  # A score of the whole image needs no mask.
                reasons.append(doubt)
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
        name = in_words(self.settings.score)
        rule = f"{name} {self._bad_side} {self._limit:g}"
        if self.settings.share is not None:
            rule = f"{self._worst_share} in {name}"
        elif self.settings.score in ("segment_entropy", "image_entropy", "mutual_information"):
            rule += " nats"
        return f"review means {rule}. This rule is not certified."

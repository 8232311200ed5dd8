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

"""Which rows an audit asks about: a survey of the ranking, a sample of the empty rows, then the ladder.

Rows go by position: the masks by their rank, best first, and after them the sampled empty rows.
`verdicts` holds GOOD, BAD or UNKNOWN for each position.
"""

import functools
import math

import msgspec
import numpy as np

from uctk.core.records import Array
from uctk.review.ladder import BAD, GOOD, UNKNOWN, Ladder
from uctk.review.risk_curve import RiskCurve

_SURVEY = 12
_FORECASTS = 24
_ladder = functools.lru_cache(maxsize=4)(Ladder)


def empties_to_sample(masks: int, empties: int, budget: int) -> int:
    """Their share of the rows, but at least 10 decisions and at most 15% of the budget."""
    if not masks:
        return min(empties, budget)
    in_proportion = round(budget * empties / (masks + empties))
    return min(empties, max(10, in_proportion), math.ceil(0.15 * budget))


class Draws(msgspec.Struct, forbid_unknown_fields=True):
    masks: int
    empties: int
    risk: float
    seed: int
    survey: int
    """Decisions that find where the ladder should start. They are made before its order is used."""
    horizon: int
    """The sample size that the boundaries are made for. A later change of budget leaves it alone."""
    budget: int
    longest_sample: int
    """It never shrinks, so that a lower budget takes no proof away."""
    first_cut: int | None = None
    drawn: list[int] = []
    passed_over: set[int] = set()
    """Draws that a table left out. They are asked for once more."""
    given_up: set[int] = set()
    """Draws that were left out twice, or that nobody can judge any more."""

    @staticmethod
    def plan(masks: int, empties: int, risk: float, budget: int, seed: int, survey: int = 0) -> "Draws":
        survey = min(masks, max(survey, min(_SURVEY, budget // 8)))
        # The smaller cuts draw more densely than the last one does, which takes about 15% of the decisions.
        horizon = math.ceil(max(0.85 * (budget - survey - empties), 8 / risk))
        return Draws(masks, empties, risk, seed, survey, horizon, budget, longest_sample=budget)

    def set_budget(self, budget: int) -> None:
        self.budget = budget
        self.longest_sample = max(self.longest_sample, budget)

    def _ladder(self, more: int = 0) -> Ladder | None:
        if not self.first_cut:
            return None
        length = self.longest_sample + more
        return _ladder(self.masks, self.first_cut, self.risk, self.horizon, self.seed, length)

    def _open(self, verdicts: Array) -> list[int]:
        return [p for p in self.drawn if verdicts[p] == UNKNOWN and p not in self.given_up]

    def spent(self, verdicts: Array) -> int:
        return len(self.drawn) - len(self._open(verdicts))

    def skipped(self, verdicts: Array) -> list[int]:
        return sorted(p for p in self.passed_over | self.given_up if verdicts[p] == UNKNOWN)

    def pass_over(self, verdicts: Array, answered: set[int]) -> None:
        """After a table: it passed over the draws before its last answer or, with no answer, all of them.

        The draws after its last answer are only where the reviewer stopped.
        """
        last = max((index for index, p in enumerate(self.drawn) if p in answered), default=len(self.drawn))
        left_out = set(self.drawn[:last]).intersection(self.waiting(verdicts))
        self.given_up |= left_out & self.passed_over
        self.passed_over |= left_out

    def _with_given_up_as_bad(self, verdicts: Array) -> Array:
        settled = verdicts.copy()
        settled[[p for p in self.given_up if verdicts[p] == UNKNOWN]] = BAD
        return settled

    def proved(self, verdicts: Array) -> Array:
        ladder = self._ladder()
        return ladder.proved(verdicts) if ladder else np.zeros(0, int)

    def _curve(self, verdicts: Array) -> RiskCurve:
        ranks = np.array([p for p in self.drawn if p < self.masks and verdicts[p] != UNKNOWN], int)
        return RiskCurve(max(self.masks, 1), ranks, verdicts[ranks] == BAD)

    def is_survey_done(self, verdicts: Array) -> bool:
        """Whether the ladder is due to be fixed."""
        return self.first_cut is None and self.spent(verdicts) >= self.survey

    def _survey_round(self, verdicts: Array) -> list[int]:
        """The first half spans the ranking, and the second closes in on its knee."""
        if self.drawn:
            highest = min(1, 1.8 * self._curve(verdicts).knee(0.5))
            places = np.geomspace(highest, 0.4 * highest, self.survey - len(self.drawn))
        else:
            places = np.geomspace(0.9, 0.1, math.ceil(self.survey / 2))
        is_free = np.ones(self.masks, bool)
        is_free[self.drawn] = False
        ranks = []
        for place in np.random.default_rng(self.seed).permutation(places):  # The order tells nothing.
            free = np.flatnonzero(is_free)
            ranks.append(int(free[np.abs(free - place * self.masks).argmin()]))
            is_free[ranks[-1]] = False
        return ranks

    def _ladder_draws(self, verdicts: Array, count: int) -> list[int]:
        """What the next cuts need even if every mask turns out good."""
        ladder = self._ladder()
        if ladder is None:
            return []
        hoped = self._with_given_up_as_bad(verdicts)
        hoped[self._open(verdicts)] = GOOD
        return ladder.climb(hoped, hoped == BAD, self.budget - len(self.drawn), count)[0][:count]

    def draw(self, verdicts: Array, count: int) -> list[int]:
        """Draws more where fewer than `count` wait, and gives all that wait."""
        while self.first_cut is None and self.spent(verdicts) == len(self.drawn) < self.survey:
            self.drawn += self._survey_round(verdicts)
        if self.is_survey_done(verdicts):
            self.first_cut = self._curve(verdicts).first_cut(self.risk) if self.masks else 0
            empties = range(self.masks, self.masks + self.empties)
            self.drawn += [position for position in empties if verdicts[position] == UNKNOWN]
        if (missing := count - len(self.waiting(verdicts))) > 0:
            self.drawn += self._ladder_draws(verdicts, missing)
        return self.waiting(verdicts)

    def waiting(self, verdicts: Array) -> list[int]:
        return self._open(verdicts)[: max(0, self.budget - self.spent(verdicts))]

    def batch_size(self, verdicts: Array) -> int:
        """For a reviewer who answers in tables. Near the end, a long one would waste decisions."""
        return max(5, (self.budget - self.spent(verdicts)) // 4)

    def forecast(self, verdicts: Array, more: int) -> int | None:
        """About how large the proved cut would be after `more` decisions. None during the survey."""
        ladder = self._ladder(more)
        if ladder is None:
            return None
        settled = self._with_given_up_as_bad(verdicts)[: self.masks]
        curve = self._curve(verdicts)
        random = np.random.default_rng(0)
        more -= sum(position >= self.masks for position in self.waiting(verdicts))  # Empty rows come first.
        reached = []
        for _ in range(_FORECASTS):
            is_bad = np.where(settled == UNKNOWN, curve.imagine(random), settled == BAD)
            reached.append(ladder.climb(settled, is_bad, max(more, 0), enough=self.masks + 1)[1])
        return round(float(np.mean(reached)))

"""The audit's proof that at most a share `risk` of the best-ranked masks would be rejected.

Each mask has a verdict, good or bad, that is fixed but unknown. Nothing else is assumed: the masks may
be frames of one clip, and the ranking may be useless. A cut is the c best masks. It is false if more
than `risk * c` of them are bad. The ranking, the cuts and their stopping boundaries are all fixed before
one random order of the masks is drawn, independently of them.

1. A cut's sample is its own masks in that order, so it is drawn uniformly without replacement. The cut
   passes if, for some n, the first n of its sample hold at most `boundary[n]` bad masks.
2. The boundary is computed exactly for a cut with floor(risk * c) + 1 bad masks, the fewest that make it
   false, so that the chance of passing at any n at all is at most ALPHA. More bad masks raise every count
   in every order, so that holds for each false cut.
3. A cut is proved when it and all smaller cuts of the ladder have passed. So a false claim needs the
   smallest false cut to pass. Which cut that is does not depend on the order, so the ladder as a whole
   errs with a chance of at most ALPHA.
4. A mask without a verdict counts as bad, which again only raises counts. Whatever is proved from some
   verdicts would therefore also be proved from all of them.

By 4, the one event of 3 covers every false claim at every moment. It does not matter when the reviewer
stops or comes back, which masks are skipped, or how the next ones are chosen. A verdict that is taken
back takes its part of the proof with it.

The boundary spends ALPHA as in Lan and DeMets's sequential designs: most of it evenly over the sample
that the budget allows, and the rest ever more thinly, for an audit that is carried on.
"""

import functools
import math
from bisect import bisect_left

import numpy as np

from uctk.core.records import Array

CONFIDENCE = 0.95
ALPHA = 0.05
GOOD, BAD, UNKNOWN = 0, 1, 2
_STEP = 1.04
"""Each cut is this much larger than the last. They share their draws, so small steps cost little."""
_KEPT_FOR_LATER = 0.22


def most_bad(cut: Array | int, risk: float) -> Array:
    """How many bad masks a true cut may hold."""
    return np.floor(np.round(np.asarray(cut) * risk, 9)).astype(int)


def _all_cuts(masks: int) -> Array:
    steps = np.arange(math.ceil(math.log(masks, _STEP)) + 1)
    return np.unique(np.ceil(masks / _STEP**steps).astype(int))


def _alpha_spent(draws: int, horizon: int) -> float:
    if draws <= horizon:
        return ALPHA * (1 - _KEPT_FOR_LATER) * draws / horizon
    return ALPHA * (1 - _KEPT_FOR_LATER * horizon / draws)


def boundaries(cuts: Array, risk: float, horizon: int, length: int) -> Array:
    """(cuts, length): the most bad masks with which a cut passes after 1, 2, ... draws, or -1.

    A greater length leaves the earlier columns as they are.
    """
    counts = np.arange(math.ceil(risk * length) + 3)
    bad_left = np.maximum(most_bad(cuts, risk)[:, None] + 1 - counts, 0)
    chances = np.zeros(bad_left.shape)  # Of each count so far, in a false cut that has not passed yet.
    chances[:, 0] = 1
    spent = np.zeros(len(cuts))
    boundary = np.full((len(cuts), length), -1)
    for drawn in range(length):
        draws_bad = chances * np.minimum(bad_left / np.maximum(cuts - drawn, 1)[:, None], 1)
        chances -= draws_bad
        chances[:, 1:] += draws_bad[:, :-1]
        passes = spent[:, None] + chances.cumsum(1) <= _alpha_spent(drawn + 1, horizon)
        passes &= (drawn < cuts)[:, None] & (counts <= risk * (drawn + 1))
        spent += (chances * passes).sum(1)
        chances[passes] = 0
        boundary[:, drawn] = passes.sum(1) - 1
    return boundary


@functools.lru_cache(maxsize=4)
def _cuts_and_boundaries(masks: int, risk: float, horizon: int, length: int) -> tuple[Array, Array]:
    cuts = _all_cuts(masks)
    return cuts, boundaries(cuts, risk, horizon, length)


class Ladder:
    """Masks go by their rank, 0 being the best. `verdicts` holds GOOD, BAD or UNKNOWN for each."""

    def __init__(self, masks: int, first_cut: int, risk: float, horizon: int, seed: int, length: int) -> None:
        cuts, boundary = _cuts_and_boundaries(masks, risk, horizon, length)
        self.cuts = cuts[cuts >= first_cut]
        self._boundary = boundary[cuts >= first_cut]
        # Unlike Generator, RandomState gives the same order in every version of numpy.
        order = np.random.RandomState(seed).permutation(masks)
        self._samples = np.zeros(self._boundary.shape, int)
        for sample, cut in zip(self._samples[::-1], self.cuts[::-1], strict=True):
            order = order[order < cut]
            sample[:cut] = order[:length]

    def _passes(self, is_bad: Array) -> Array:
        return np.asarray(is_bad.cumsum(-1) <= self._boundary)

    def proved(self, verdicts: Array) -> Array:
        """The sizes of the proved cuts, smallest first."""
        passed = self._passes(verdicts[self._samples] != GOOD).any(1)
        return self.cuts[np.logical_and.accumulate(passed)]

    def climb(self, verdicts: Array, is_bad: Array, decisions: int, enough: int) -> tuple[list[int], int]:
        """The masks to judge, in order, if `is_bad` were the truth, and the cut that they would prove.

        It ends before a cut that takes more than `decisions`, or once it has `enough` masks.
        """
        wanted: dict[int, None] = {}
        reached = 0
        passes = self._passes(is_bad[self._samples])
        for cut, sample, passes_at in zip(self.cuts, self._samples, passes, strict=True):
            if len(wanted) >= enough or not passes_at.any():
                break
            needed = sample[: passes_at.argmax() + 1]
            with_cut = wanted | dict.fromkeys(needed[verdicts[needed] == UNKNOWN].tolist())
            if len(with_cut) > decisions:
                break
            wanted = with_cut
            reached = int(cut)
        return list(wanted), reached


def most_bad_of(population: int, sample: int, bad: int) -> int:
    """The exact upper bound, at CONFIDENCE, from a uniform sample whose size was fixed beforehand.

    It grows with `bad`, so it holds at every moment if what is not judged yet counts as bad.
    """

    def is_ruled_out(total: int) -> bool:
        ways = sum(math.comb(total, k) * math.comb(population - total, sample - k) for k in range(bad + 1))
        return ways / math.comb(population, sample) <= ALPHA

    return bisect_left(range(population + 1), True, key=is_ruled_out) - 1

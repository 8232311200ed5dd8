"""A guess at how the share of bad masks rises along the ranking.

It chooses the ladder's first cut, and it forecasts. A wrong guess costs decisions, never validity.
"""

import itertools
import math

import numpy as np

from uctk.core.records import Array

_KNEES = np.geomspace(0.03, 3, 41)
"""Where about 30% of the masks are bad, as a share of the ranking. Beyond 1, that is never reached."""
_STEEPNESS, _FLOOR = np.array(list(itertools.product((1.5, 3, 6), (0.005, 0.02, 0.05, 0.09)))).T
_CEILING = 0.85


def _risk(places: Array, knee: Array, steepness: Array, floor: Array) -> Array:
    return np.asarray(floor + (_CEILING - floor) / (1 + 2 * (knee / places) ** steepness))


class RiskCurve:
    """The posterior over a grid of S-shaped curves."""

    def __init__(self, masks: int, ranks: Array, is_bad: Array) -> None:
        self._masks = masks
        places = (ranks[:, None, None] + 0.5) / masks
        risks = _risk(places, _KNEES[:, None], _STEEPNESS, _FLOOR)
        log_likelihood = np.log(np.where(is_bad[:, None, None], risks, 1 - risks)).sum(0)
        weights = np.exp(log_likelihood - log_likelihood.max())
        self._weights = weights / weights.sum()

    def knee(self, quantile: float) -> float:
        return float(_KNEES[np.searchsorted(self._weights.sum(1).cumsum(), quantile)])

    def first_cut(self, risk: float) -> int:
        """Well short of the knee, since the ladder ends at the first cut that fails.

        Yet not far short, since each doubling of the cut costs decisions.
        """
        share = min(0.5, self.knee(0.2) / 2.4 * math.sqrt(risk / 0.1))
        fewest = math.ceil(3 / risk)  # In a smaller cut, one or two bad masks would end the ladder.
        return min(self._masks, max(fewest, round(share * self._masks)))

    def imagine(self, random: np.random.Generator) -> Array:
        """Which masks are bad, in one archive that fits the verdicts so far."""
        curve = random.choice(self._weights.size, p=self._weights.ravel())
        knee, shape = np.unravel_index(curve, self._weights.shape)
        places = (np.arange(self._masks) + 0.5) / self._masks
        return random.random(self._masks) < _risk(places, _KNEES[knee], _STEEPNESS[shape], _FLOOR[shape])

"""An accept threshold with a finite-sample bound on the share of bad masks (Learn then Test).

Given the score of the (k + 1)-th most confident case, the k before it are independent draws from
the masks that a threshold there would accept. So an exact binomial bound holds for any k that was
fixed before the data was seen. A few such k share the error probability equally.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import betaincinv

from uctk.core.records import Array

CONFIDENCE = 0.95
_MOST_TESTS = 8
_GROWTH = 1.4
_SHARES = (0.1, 0.25, 0.5, 0.75, 1.0)
_FEWEST_TO_ESTIMATE = 10
_MOST_CASES = 10_000
ACCEPT_ALL = -1.0
"""Below any confidence: minus an entropy, or a Dice."""


@dataclass(frozen=True)
class Certificate:
    threshold: float | None
    """Masks with a higher confidence are accepted. None if the risk could not be certified."""
    accepted: int
    cases: int
    lowest_risk: float | None
    """The least that any tested threshold could have promised."""


def fewest_cases(risk: float, error: float = 1 - CONFIDENCE) -> int:
    """Accepted cases needed even if none of them is bad."""
    return math.ceil(math.log(error) / math.log(1 - risk))


def _sizes(cases: int, risk: float) -> Array:
    """How many cases each test accepts. It must depend on nothing but the arguments."""
    for tests in range(_MOST_TESTS, 1, -1):
        smallest = fewest_cases(risk, (1 - CONFIDENCE) / tests)
        if smallest * _GROWTH ** (tests - 1) <= cases:
            return np.rint(np.geomspace(smallest, cases, tests)).astype(int)
    return np.array([cases])


def _upper_bound(failures: int, count: int, tests: int) -> float:
    """Clopper and Pearson's, at one test's share of the error probability."""
    level = 1 - (1 - CONFIDENCE) / tests
    return float(betaincinv(failures + 1, count - failures, level)) if failures < count else 1.0


def _threshold(ranked: Array, size: int) -> float:
    return float(ranked[size]) if size < len(ranked) else ACCEPT_ALL


def certify(confidence: Array, bad: Array, risk: float) -> Certificate:
    """The most lenient threshold that passes, from independent cases."""
    if not len(bad):
        return Certificate(None, 0, 0, None)
    ranked = np.sort(confidence)[::-1]
    sizes = _sizes(len(bad), risk)
    bounds = []
    best_threshold = None
    best_count = 0
    for size in sizes:
        threshold = _threshold(ranked, size)
        accepted = confidence > threshold
        count = int(accepted.sum())
        bounds.append(_upper_bound(int(bad[accepted].sum()), count, len(sizes)))
        if bounds[-1] <= risk:
            best_threshold = threshold
            best_count = count
    return Certificate(best_threshold, best_count, len(bad), min(bounds))


@dataclass(frozen=True)
class OperatingPoint:
    """What a threshold did on the cases at hand. It promises nothing."""

    threshold: float
    accepted_share: float
    bad_share: float
    """Of the accepted."""


def operating_points(confidence: Array, bad: Array, also: Sequence[float] = ()) -> list[OperatingPoint]:
    """At a few shares of the masks and at the thresholds in `also`, from strict to lenient."""
    ranked = np.sort(confidence)[::-1]
    thresholds = {_threshold(ranked, math.ceil(share * len(bad))) for share in _SHARES}
    points = []
    for threshold in sorted(thresholds.union(also), reverse=True):
        accepted = confidence > threshold
        if accepted.any():
            points.append(OperatingPoint(threshold, float(accepted.mean()), float(bad[accepted].mean())))
    return points


def cases_to_certify(confidence: Array, bad: Array, risk: float, tried: int) -> int | None:
    """The fewest cases over `tried` that pass if they fail as often as these masks. None if too many."""
    bad_shares = bad[np.argsort(-confidence, kind="stable")].cumsum() / np.arange(1, len(bad) + 1)
    cases = tried + 1
    while cases <= _MOST_CASES:
        sizes = _sizes(cases, risk)
        for size in sizes:
            # The few most confident cases say too little about a share.
            known = min(max(math.ceil(size * len(bad) / cases), _FEWEST_TO_ESTIMATE), len(bad))
            if _upper_bound(math.ceil(bad_shares[known - 1] * size), size, len(sizes)) <= risk:
                return cases
        cases += 1 + cases // 50
    return None

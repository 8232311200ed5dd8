"""An accept threshold with a finite-sample bound on the share of bad masks (Learn then Test).

Given the score of the (k + 1)-th most confident case, the k before it are independent draws from
the masks that a threshold there would accept. So an exact binomial bound holds for any k that was
fixed before the data was seen. A few such k share the error probability equally.
"""

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import betaincinv

from uctk.core.records import Array

CONFIDENCE = 0.95
_MOST_TESTS = 8
_GROWTH = 1.4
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


def certify(confidence: Array, bad: Array, risk: float) -> Certificate:
    """The most lenient threshold that passes, from independent cases."""
    if not len(bad):
        return Certificate(None, 0, 0, None)
    ranked, sizes = np.sort(confidence)[::-1], _sizes(len(bad), risk)
    level, bounds, best = 1 - (1 - CONFIDENCE) / len(sizes), [], (None, 0)
    for size in sizes:
        threshold = float(ranked[size]) if size < len(bad) else ACCEPT_ALL
        accepted = confidence > threshold
        count, failures = int(accepted.sum()), int(bad[accepted].sum())
        bounds.append(float(betaincinv(failures + 1, count - failures, level)) if failures < count else 1.0)
        if bounds[-1] <= risk:
            best = threshold, count  # type: ignore[assignment]
    return Certificate(*best, len(bad), min(bounds))

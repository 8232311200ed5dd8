"""Which groups are worse than the rest, by more than chance. A case is one patient in one group."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from scipy import special, stats

from uctk.core.records import Array

FALSE_ALARM_RATE = 0.05
"""The chance that any group stands out where none differs."""
FEWEST_CASES = 5
_SMALLEST_SHARE_GAP = 0.05
_SMALLEST_AUROC = 0.6
"""In a large archive every difference is significant. One that stands out must also be of some size."""


@dataclass(frozen=True)
class Finding:
    group: int
    p_value: float
    is_large: bool
    own: float
    others: float
    """The share, or the median score, in the group and in the rest."""


def _testable(groups: Array) -> list[int]:
    sizes = np.bincount(groups)
    return list(np.flatnonzero((sizes >= FEWEST_CASES) & (len(groups) - sizes >= FEWEST_CASES)).tolist())


def of_shares(shares: Array, groups: Array) -> list[Finding]:
    """Fisher's exact test, one-sided. `shares` has each case's share of rows with some status."""
    findings = []
    total = shares.sum()
    sums = np.bincount(groups, shares)
    sizes = np.bincount(groups)
    for group in _testable(groups):
        events = round(sums[group])
        all_events = events + round(total - sums[group])
        p_value = stats.hypergeom.sf(events - 1, len(shares), all_events, sizes[group])
        own = sums[group] / sizes[group]
        others = max(total - sums[group], 0) / (len(shares) - sizes[group])
        findings.append(Finding(group, p_value, own - others >= _SMALLEST_SHARE_GAP, own, others))
    return findings


def of_scores(scores: Array, groups: Array) -> list[Finding]:
    """The Mann-Whitney test, one-sided: higher is worse. A case with no score is NaN."""
    groups = groups[~np.isnan(scores)]
    scores = scores[~np.isnan(scores)]
    rank_sums = np.bincount(groups, stats.rankdata(scores))
    sizes = np.bincount(groups).astype(float)
    findings = []
    for group in _testable(groups):
        pairs = sizes[group] * (len(scores) - sizes[group])
        wins = rank_sums[group] - sizes[group] * (sizes[group] + 1) / 2
        z = (wins - 0.5 - pairs / 2) / np.sqrt(pairs * (len(scores) + 1) / 12)
        own = float(np.median(scores[groups == group]))
        others = float(np.median(scores[groups != group]))
        findings.append(Finding(group, special.ndtr(-z), wins / pairs >= _SMALLEST_AUROC, own, others))
    return findings


def standing_out(findings: Mapping[tuple[str, str], list[Finding]]) -> list[tuple[tuple[str, str], Finding]]:
    """Of all tests, by class and measure, those that pass Bonferroni's correction, the clearest first."""
    tests = [(subject, finding) for subject, of_subject in findings.items() for finding in of_subject]
    passed = [test for test in tests if test[1].is_large and test[1].p_value * len(tests) < FALSE_ALARM_RATE]
    return sorted(passed, key=lambda test: test[1].p_value)

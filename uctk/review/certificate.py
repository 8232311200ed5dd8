"""What an audit has proved so far, of the masks as they are now."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from uctk.core.records import Array
from uctk.review.audit import Audit, Rows
from uctk.review.ladder import BAD, CONFIDENCE, GOOD, UNKNOWN, most_bad, most_bad_of
from uctk.review.store import Decision, now

FORMAT_VERSION = 1
FORECAST_DECISIONS = 50
_LEEWAY = 1.1
"""Masks that lapse or are skipped may all have been good ones, which raises the bound for the rest.
Past this factor on the risk, the cut is given up."""


def _percent(share: float) -> str:
    """Rounded up, since it is a bound."""
    return f"{math.ceil(round(share * 1000, 6)) / 10:g}%"


def _named(key: str) -> dict[str, Any]:
    return dict(zip(("path", "frame", "class", "mask_hash", "image_hash"), json.loads(key), strict=True))


@dataclass(frozen=True)
class Certificate:
    audit: Audit
    verdicts: Array
    lapsed: Array
    cut: int
    covered: Array
    """The ranks in the cut, less those that are rejected, skipped or lapsed."""
    bound: float
    """At most this share of them is bad."""

    @staticmethod
    def of(audit: Audit, rows: Rows) -> "Certificate":
        """All proved cuts hold together, so any of them may be chosen."""
        verdicts = audit.verdicts()
        lapsed = audit.lapsed(rows)
        risk = audit.draws.risk
        is_covered = (verdicts != BAD) & ~lapsed
        is_covered[audit.draws.skipped(verdicts)] = False
        for cut in audit.draws.proved(verdicts)[::-1].tolist():
            covered = np.flatnonzero(is_covered[:cut])
            bad_left = int(most_bad(cut, risk)) - np.count_nonzero(verdicts[:cut] == BAD)
            unseen = np.count_nonzero(verdicts[covered] == UNKNOWN)
            # With more rejections than the claim allows, it has turned out to be false.
            if len(covered) and bad_left >= 0 and min(bad_left, unseen) <= _LEEWAY * risk * len(covered):
                bound = max(risk, min(bad_left, unseen) / len(covered))
                return Certificate(audit, verdicts, lapsed, cut, covered, float(bound))
        return Certificate(audit, verdicts, lapsed, 0, np.zeros(0, int), risk)

    @property
    def keys(self) -> list[str]:
        return [self.audit.keys[rank] for rank in self.covered]

    @property
    def statement(self) -> str:
        if not len(self.covered):
            return f"No masks are certified so far at a risk of {_percent(self.bound)}."
        return (
            f"At {CONFIDENCE:.0%} confidence, at most {_percent(self.bound)} of these "
            f"{len(self.covered):,} masks would be rejected."
        )

    def threshold(self, rows: Rows) -> float | None:
        """The score of the worst-ranked mask that is covered."""
        if not len(self.covered):
            return None
        return getattr(rows[self.audit.keys[self.covered[-1]]], self.audit.population.score)

    def _empty_rows(self) -> dict[str, Any] | None:
        total = self.audit.population.empty_rows
        sample = self.verdicts[self.audit.draws.masks :]
        if not total:
            return None
        most = most_bad_of(total, len(sample), int(np.count_nonzero(sample != GOOD)))
        statement = (
            f"At {CONFIDENCE:.0%} confidence, at most {most:,} of the {total:,} empty rows are misses."
        )
        if np.count_nonzero(sample != UNKNOWN) == total:
            statement = f"All {total:,} empty row(s) were judged, with {most:,} miss(es)."
        return {
            "statement": statement,
            "rows": total,
            "judged": int(np.count_nonzero(sample != UNKNOWN)),
            "misses_seen": int(np.count_nonzero(sample == BAD)),
            "misses_at_most": most,
        }

    def _skipped(self) -> list[int]:
        return [position for position in self.audit.draws.skipped(self.verdicts) if not self.lapsed[position]]

    def progress(self, is_over: bool) -> dict[str, Any]:
        draws = self.audit.draws
        spent = draws.spent(self.verdicts)
        return {
            "statement": self.statement,
            "confidence": CONFIDENCE,
            "risk": draws.risk,
            "bound": self.bound,
            "certified": len(self.covered),
            "audited_masks": draws.masks,
            "decisions": spent,
            "skipped": len(self._skipped()),
            "budget": draws.budget,
            "finished": is_over,
            "empty": self._empty_rows(),
        }

    def forecast(self) -> dict[str, int] | None:
        reach = self.audit.draws.forecast(self.verdicts, FORECAST_DECISIONS)
        if reach is None:
            return None
        gain = max(0, reach - int(self.audit.draws.proved(self.verdicts).max(initial=0)))
        return {"more_decisions": FORECAST_DECISIONS, "more_masks": int(float(f"{gain:.2g}"))}

    def record(
        self, rows: Rows, decisions: Mapping[str, Decision], model: str, is_over: bool
    ) -> dict[str, Any]:
        """The contents of certificate.json."""
        audit = self.audit
        drawn = (decisions.get(audit.keys[position]) for position in audit.draws.drawn)
        marks = np.where(self.verdicts[self.covered] == GOOD, "accepted", "certified").tolist()
        proved = audit.draws.proved(self.verdicts).max(initial=0)
        masks_now = {key for key, row in rows.items() if row.area_px}
        return {
            "format_version": FORMAT_VERSION,
            **self.progress(is_over),
            "forecast": self.forecast(),
            "audit_number": audit.number,
            "seed": audit.draws.seed,
            "model": model,
            "score": audit.population.score,
            "threshold": self.threshold(rows),
            "reviewers": sorted({decision.reviewer for decision in drawn if decision and decision.verdict}),
            "time": now(),
            "masks_outside_the_audit": len(masks_now.difference(audit.keys)),
            "skipped_rows": [_named(audit.keys[position]) for position in self._skipped()],
            "lapsed": [_named(audit.keys[rank]) for rank in np.flatnonzero(self.lapsed[:proved])],
            "masks": [_named(key) | {"mark": mark} for key, mark in zip(self.keys, marks, strict=True)],
        }

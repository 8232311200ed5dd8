"""The tables that sum up a run, streamed from its journal."""

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from uctk.core.records import STATUSES, Row
from uctk.data.tables import write_table
from uctk.inference.model import Model
from uctk.inference.quality import ReviewRule
from uctk.score.journal import Journal
from uctk.score.layout import Layout
from uctk.settings import ReviewSettings

_SHOWN = 5
_SCORES = (
    "rank", "path", "frame", "class", "status", "reason", "segment_entropy", "image_entropy",
    "mutual_information", "soft_dice", "pairwise_dice", "passes", "area_px", "area_mm2",
    "volume_mm3", "mask", "entropy",
)  # fmt: skip
_CALIBRATED = ("predicted_dice", "predicted_dice_low", "predicted_dice_high", "ood_score")
_LABELLED = ("dice", "iou", "precision", "recall", "hd95_px", "hd95_mm", "true_px")
_SEGMENTS = (
    "segment", "path", "frame", "class", "x", "y", "z", "width", "height", "depth",
    "area_px", "area_mm2", "volume_mm3", "mean_entropy",
)  # fmt: skip
_CLIPS = (
    "frames",
    "path",
    "class",
    *STATUSES,
    "mean_segment_entropy",
    "worst_frame",
    "largest_frame",
    "largest_area_px",
)


class RankedRows:
    """A journal's rows with their status. The rule is applied here, so changing it rescores nothing."""

    def __init__(self, journal: Journal, model: Model, settings: ReviewSettings) -> None:
        limits = {}
        if (share := settings.review_share) is not None:
            found = {
                name: journal.entropy_at(name, lambda n: math.ceil(round(share * n, 9)))
                for name in model.spec.classes
            }
            limits = {name: limit for name, limit in found.items() if limit is not None}
        self._journal, self.rule = journal, ReviewRule(settings, model.calibration, limits)

    def _decide(self, row: Row) -> Row:
        self.rule.apply(row)
        return row

    def _place(self, row: Row) -> float:
        doubt = (row.segment_entropy or 0) if row.predicted_dice is None else 1 - row.predicted_dice
        return 2 * STATUSES.index(self._decide(row).status) - doubt

    def by_path(self) -> Iterator[Row]:
        return map(self._decide, self._journal.rows())

    def worst_first(self) -> Iterator[Row]:
        return map(self._decide, self._journal.rows(self._place))


def _clip_rows(rows: Iterable[Row]) -> Iterator[dict[str, Any]]:
    for path, frames in itertools.groupby(
        (row for row in rows if row.frame is not None), lambda row: row.path
    ):
        clips: dict[str, Any] = {}
        for row in frames:
            clip = clips.setdefault(row.class_name, Counter(dict.fromkeys(STATUSES, 0)))
            clip.update(["frames", row.status])
            if row.segment_entropy is not None:
                clip.update(masks=1, entropy=row.segment_entropy)
                if row.segment_entropy >= clip["worst"]:
                    clip["worst"], clip["worst_frame"] = row.segment_entropy, row.frame
                if row.area_px and row.area_px > clip["largest_area_px"]:
                    clip["largest_area_px"], clip["largest_frame"] = row.area_px, row.frame
        for name, clip in clips.items():
            mean = clip["entropy"] / clip["masks"] if clip["masks"] else None
            yield {**clip, "path": path, "class": name, "mean_segment_entropy": mean}


@dataclass
class StatusCounts:
    """Rows of each status, and the first few that need a look."""

    counts: dict[str, int] = field(default_factory=lambda: dict.fromkeys(STATUSES, 0))
    worst: list[Row] = field(default_factory=list)
    errors: list[Row] = field(default_factory=list)
    has_clips: bool = False

    def add(self, row: Row) -> None:
        self.counts[row.status] += 1
        self.has_clips |= row.frame is not None
        if row.status == "review" and len(self.worst) < _SHOWN:
            self.worst.append(row)
        if (
            row.status == "error"
            and len(self.errors) < _SHOWN
            and all(e.path != row.path for e in self.errors)
        ):
            self.errors.append(row)


def write_tables(layout: Layout, journal: Journal, rows: RankedRows, labelled: bool) -> StatusCounts:
    status_counts = StatusCounts()

    def ranked() -> Iterator[dict[str, Any]]:
        for rank, row in enumerate(rows.worst_first(), start=1):
            status_counts.add(row)
            yield {**vars(row), "rank": rank, "class": row.class_name}

    columns = _SCORES + _CALIBRATED * (rows.rule.calibration is not None) + _LABELLED * labelled
    write_table(layout.root / "scores.csv", columns, ranked(), layout.scratch)
    write_table(layout.root / "segments.csv", _SEGMENTS, journal.segments(), layout.scratch)
    if status_counts.has_clips:
        write_table(layout.root / "clips.csv", _CLIPS, _clip_rows(rows.by_path()), layout.scratch)
    return status_counts

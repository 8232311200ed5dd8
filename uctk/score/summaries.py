"""The tables and the page that sum up a run, streamed from its journal."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from uctk.core.files import encode_json
from uctk.core.records import SIZE_COLUMNS, STATUSES, Row
from uctk.data.tables import write_table
from uctk.score.layout import SUMMARIES
from uctk.score.output import Output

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
    "area_px", "area_mm2", "volume_mm3", "mean_entropy", "long_axis_px", "short_axis_px", "perimeter_px",
    "long_axis_mm", "short_axis_mm", "perimeter_mm",
)  # fmt: skip
_RANGES = tuple(f"{column}_{end}" for column in SIZE_COLUMNS for end in ("low", "high"))
_CLIPS = (
    "frames", "path", "class", *STATUSES, "mean_segment_entropy", "worst_frame", "largest_frame",
    "largest_area_px",
)  # fmt: skip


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
            and row.path not in (e.path for e in self.errors)
        ):
            self.errors.append(row)


def _clip_rows(rows: Iterable[Row]) -> Iterator[dict[str, Any]]:
    frames = (row for row in rows if row.frame is not None)
    for path, frames_of_clip in itertools.groupby(frames, lambda row: row.path):
        clips: dict[str, Any] = {}
        for row in frames_of_clip:
            clip = clips.setdefault(row.class_name, Counter(dict.fromkeys(STATUSES, 0)))
            clip.update(["frames", row.status])
            if row.segment_entropy is None:
                continue
            clip.update(masks=1, entropy=row.segment_entropy)
            if row.segment_entropy >= clip["worst"]:
                clip["worst"] = row.segment_entropy
                clip["worst_frame"] = row.frame
            if row.area_px and row.area_px > clip["largest_area_px"]:
                clip["largest_area_px"] = row.area_px
                clip["largest_frame"] = row.frame
        for class_name, clip in clips.items():
            mean = clip["entropy"] / clip["masks"] if clip["masks"] else None
            yield {**clip, "path": path, "class": class_name, "mean_segment_entropy": mean}


def score_columns(calibrated: bool, labelled: bool) -> list[str]:
    return [*_SCORES, *(_CALIBRATED if calibrated else ()), *(_LABELLED if labelled else ())]


def segment_columns(calibrated: bool) -> list[str]:
    return [*_SEGMENTS, *(_RANGES if calibrated else ())]


def _write_tables(output: Output, calibrated: bool, labelled: bool) -> StatusCounts:
    journal = output.journal
    status_counts = StatusCounts()

    def ranked() -> Iterator[dict[str, Any]]:
        for rank, row in enumerate(journal.rows(worst_first=True), start=1):
            status_counts.add(row)
            yield row.to_dict() | {"rank": rank}

    with output.files.writing("scores.csv", SUMMARIES) as partial:
        write_table(partial, score_columns(calibrated, labelled), ranked())
    with output.files.writing("segments.csv", SUMMARIES) as partial:
        write_table(partial, segment_columns(calibrated), journal.segments())
    if status_counts.has_clips:
        with output.files.writing("clips.csv", SUMMARIES) as partial:
            write_table(partial, _CLIPS, _clip_rows(journal.rows()))
    return status_counts


def _with_overrides(run: dict[str, Any], output: Output) -> dict[str, Any]:
    """An audit's sentence stands in for the rules."""
    note = output.journal.note("overrides")
    if not note:
        return run
    if lapsed := output.journal.lapsed_overrides():
        note = f"{lapsed} mask(s) have changed or gone since the audit. Run `uctk audit` again."
    return run | {"rules": dict.fromkeys(run["rules"], note)}


def write_summaries(
    output: Output, run: dict[str, Any], metrics: dict[str, Any] | None
) -> tuple[dict[str, Any], StatusCounts]:
    """All but run.json, whose contents it gives with the counts filled in."""
    from uctk.score.report.page import write_page

    status_counts = _write_tables(output, run["model"]["calibrated"], metrics is not None)
    run = _with_overrides(run, output) | {"counts": status_counts.counts}
    if run["settings"]["report"]:
        figures = sorted(name for name in output.files.names(SUMMARIES) if name.startswith("figures/"))
        with output.files.writing("report.html", SUMMARIES) as partial:
            write_page(partial, output.journal.rows(worst_first=True), run, metrics, figures)
    return run, status_counts


def write_run_record(output: Output, run: dict[str, Any]) -> None:
    output.files.write_bytes("run.json", encode_json(run), SUMMARIES)

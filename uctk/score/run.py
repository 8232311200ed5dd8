"""A whole run: what is left to do, doing it, and summing up."""

import dataclasses
import platform
import time
from collections import Counter
from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from uctk import __version__
from uctk.core.errors import UctkError, require
from uctk.core.files import write_json
from uctk.core.parallel import Progress, silent
from uctk.core.records import Row
from uctk.data.datasets.discover import Listing
from uctk.data.datasets.patients import named_patients
from uctk.data.readers.scans import format_of
from uctk.inference.model import Model
from uctk.score import evaluation
from uctk.score.early_exit import choose_early_exit
from uctk.score.job import Executor, Job, RunStats, score_here
from uctk.score.journal import FORMAT_VERSION, Journal, Result, open_journal
from uctk.score.report.page import write_report
from uctk.score.resume import check_same_job, pending_items
from uctk.score.summaries import RankedRows, write_tables
from uctk.settings import CalibrateSettings


@dataclass(frozen=True)
class Summary:
    output: Path
    run: dict[str, Any]
    """The contents of run.json."""
    worst: list[Row]
    errors: list[Row]
    """The first few."""
    metrics: dict[str, Any] | None

    @property
    def counts(self) -> dict[str, int]:
        """Rows of each status."""
        return dict(self.run["counts"])


def _record(
    results: Generator[Result, None, None],
    journal: Journal,
    stats: RunStats,
    done: int,
    total: int,
    progress: Progress,
) -> None:
    try:
        with closing(results):  # The workers stop before the lock is given up.
            for result in results:
                journal.set_note("runtimes", stats.runtimes)
                journal.add(result)
                done += result.last
                progress("scoring", done, total)
    except KeyboardInterrupt:
        journal.commit()
        raise
    journal.commit()


def _evaluate(
    job: Job, model: Model, journal: Journal, rows: RankedRows, patients: dict[str, str]
) -> dict[str, Any]:
    from uctk.score.figures import evaluation_figures  # matplotlib is slow to import

    table = evaluation.Table.of(rows.by_path(), patients)
    min_dice = (model.calibration or CalibrateSettings()).min_dice
    metrics, pooled = evaluation.summarise(table, journal.counts(), patients, min_dice)
    write_json(job.layout.root / "metrics.json", metrics, job.layout.scratch)
    masks = table.with_masks
    evaluation_figures(job.layout, pooled, masks["dice"], masks.confidences)
    return metrics


def _describe(job: Job, model: Model, rows: RankedRows, stats: RunStats) -> dict[str, Any]:
    spec, parts = model.spec, (job.runtime, job.inputs, job.outputs, job.review)
    return {
        "format_version": FORMAT_VERSION,
        "model": {
            "hash": job.file.hash,
            "precision": spec.precision,
            "classes": spec.classes,
            "passes": model.passes * spec.views,
            "shortcut": msgspec.to_builtins(model.early_exit),
            "calibrated": model.calibration is not None,
        },
        "settings": {key: value for part in parts for key, value in msgspec.to_builtins(part).items()},
        "rules": {name: rows.rule.describe(name) for name in spec.classes},
        "versions": {"uctk": __version__, "python": platform.python_version()}
        | {used["backend"]: used["version"] for used in stats.runtimes},
        **{key: ", ".join(sorted({used[key] for used in stats.runtimes})) for key in ("backend", "device")},
    }


def run_job(
    job: Job, listing: Listing, progress: Progress = silent, execute: Executor = score_here
) -> Summary:
    started, layout, items, stats = time.perf_counter(), job.layout, listing.items, RunStats()
    concurrent = len(items) > 1 or format_of(items[0].name) != "image"
    model = job.model(concurrent)
    names = [item.name for item in items]
    patients = dict(zip(names, named_patients(names, job.groups) or (), strict=False))
    if job.outputs.dicom_seg:
        require("highdicom", "seg", "Writing DICOM SEG")
    job.scorer(model)  # Bad settings stop the run before OUT is touched.
    layout.claim(
        {item.root for item in items} | {(item.root / mask).parent for item in items for mask in item.masks}
    )
    with open_journal(layout) as journal:
        if early_exit := choose_early_exit(job, items):
            job = dataclasses.replace(job, early_exit=early_exit)
            model = job.model(concurrent)
        check_same_job(job, model, items[0].root, journal)
        layout.clear_scratch()
        pending = pending_items(items, job, journal)
        stats.runtimes = (journal.note("runtimes") or []) if len(pending) < len(items) else []
        if pending:
            _record(
                execute(job, model, pending, stats),
                journal,
                stats,
                len(items) - len(pending),
                len(items),
                progress,
            )
        if journal.count("no image") == len(items):
            raise UctkError(f"{items[0].root} holds no images, only DICOM objects without one.")

        with stats.timer("summarise"):
            rows = RankedRows(journal, model, job.review)
            status_counts = write_tables(layout, journal, rows, job.labelled)
            metrics = _evaluate(job, model, journal, rows, patients) if job.labelled else None
            left_out = listing.left_out + Counter({"no image": journal.count("no image")})
            run = _describe(job, model, rows, stats) | {
                "inputs": len(items) - left_out["no image"],
                "counts": status_counts.counts,
                "left_out": dict(sorted(left_out.items())),
            }
            if job.outputs.report:
                write_report(layout, rows.worst_first(), run, metrics)
            if job.outputs.export_review:
                from uctk.score.review_export import export_review

                export_review(job, items, rows.by_path(), job.outputs.export_review)
        run |= {
            "scored_now": len(pending),
            "seconds": {"wall": time.perf_counter() - started, **stats.timer.seconds},
        }
        write_json(layout.root / "run.json", run, layout.scratch)
    return Summary(layout.root, run, status_counts.worst, status_counts.errors, metrics)

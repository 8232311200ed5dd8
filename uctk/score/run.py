"""A whole run: what is left to do, doing it, and summing up."""

import dataclasses
import logging
import platform
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from uctk import __version__
from uctk.core.errors import UctkError, require, some
from uctk.core.model_file import ModelFile
from uctk.core.parallel import Progress, silent
from uctk.core.records import Array, Row
from uctk.data.datasets.discover import Listing
from uctk.data.datasets.item import Item
from uctk.data.datasets.patients import Patients, independent_groups
from uctk.data.readers.scans import format_of
from uctk.inference.frames import Predictor
from uctk.inference.status import ReviewRule
from uctk.score.early_exit import choose_early_exit
from uctk.score.job import Job
from uctk.score.journal import FORMAT_VERSION, Journal
from uctk.score.layout import SUMMARIES
from uctk.score.output import Output, check_usable, open_output
from uctk.score.recorder import record_results
from uctk.score.results import Results
from uctk.score.resume import check_same_job, pending_items
from uctk.score.scorer import Executor, RunStats, label_decoder, score_items
from uctk.score.summaries import write_run_record, write_summaries

log = logging.getLogger(__name__)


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

    def scores(self) -> list[dict[str, Any]]:
        """The rows of scores.csv as numbers, text and None, for `pandas.DataFrame`."""
        return Results(self.output).scores()

    def segments(self) -> list[dict[str, Any]]:
        """The same for segments.csv."""
        return Results(self.output).segments()

    def to_dict(self) -> dict[str, Any]:
        """Plain values for JSON: those of run.json, with `output` and `metrics`."""
        return {"output": str(self.output), **self.run, "metrics": self.metrics}


def _with_share_limits(rule: ReviewRule, classes: tuple[str, ...], journal: Journal) -> ReviewRule:
    settings = rule.settings
    if settings.share is None:
        return rule
    limits = {
        name: journal.score_limit(name, settings.score, settings.sign, settings.share) for name in classes
    }
    return dataclasses.replace(
        rule, share_limits={name: limit for name, limit in limits.items() if limit is not None}
    )


def _decide_statuses(output: Output, rule: ReviewRule) -> None:
    """The one place where a run's rows get their status, so changing the rule rescores nothing."""

    def decided() -> Iterator[tuple[int, Row]]:
        for position, row in output.journal.undecided_rows():
            if row.mask in output.kept:  # What was decided about the model's mask is not about this one.
                row.mask_hash = None
            row.priority = rule.priority(row)
            yield position, rule.apply(row)

    output.journal.set_statuses(decided())


def _describe(job: Job, predictor: Predictor, rule: ReviewRule, stats: RunStats) -> dict[str, Any]:
    assessor = predictor.assessor
    settings = job.runtime, job.inputs, job.outputs, job.review
    versions = {"uctk": __version__, "python": platform.python_version()}
    return {
        "format_version": FORMAT_VERSION,
        "model": {
            "hash": job.model_hash,
            "precision": job.source.spec.precision
            if isinstance(job.source, ModelFile)
            else "saved predictions",
            "classes": job.classes,
            "passes": assessor.draws * assessor.passes_per_draw,
            "shortcut": msgspec.to_builtins(job.early_exit),
            "calibrated": assessor.calibration is not None,
        },
        "settings": {key: value for part in settings for key, value in msgspec.to_builtins(part).items()},
        "rules": {name: rule.describe(name) for name in job.classes},
        "promised_risk": rule.promised_risk(job.classes),
        "versions": versions | {runtime["backend"]: runtime["version"] for runtime in stats.runtimes},
        "backend": ", ".join(sorted({runtime["backend"] for runtime in stats.runtimes})),
        "device": ", ".join(sorted({runtime["device"] for runtime in stats.runtimes})),
    }


def _groups(items: list[Item], patients: Patients, signatures: dict[str, Array]) -> dict[str, int]:
    """Each labelled input's group of one patient's images and near-duplicates."""
    labelled = [item for item in items if item.labelled]
    numbers = independent_groups(labelled, patients, signatures=signatures)
    return dict(zip((item.name for item in labelled), numbers.tolist(), strict=True))


def _sum_up(
    job: Job, predictor: Predictor, listing: Listing, groups: dict[str, int], output: Output, stats: RunStats
) -> Summary:
    journal = output.journal
    rule = _with_share_limits(predictor.assessor.rule, job.classes, journal)
    _decide_statuses(output, rule)
    metrics = None
    if job.labelled:
        from uctk.score.evaluation import write_evaluation  # matplotlib is slow to import

        metrics = write_evaluation(output, groups, predictor.assessor.calibration)
    left_out = listing.left_out + Counter({"no image": journal.count("no image")})
    kept = sorted(output.kept - set(output.files.names(SUMMARIES)))
    run = _describe(job, predictor, rule, stats) | {
        "inputs": len(listing.items) - left_out["no image"],
        "left_out": dict(sorted(left_out.items())),
        "kept": kept,
    }
    journal.set_note("metrics", metrics)
    journal.set_note("run", run)
    run, status_counts = write_summaries(output, run, metrics)
    if job.outputs.export_review:
        from uctk.score.review_export import export_review

        export_review(job, listing.items, output, job.outputs.export_review)
    if kept:
        log.warning("%d file(s) that you changed are kept as they are: %s", len(kept), some(kept))
    return Summary(output.root, run, status_counts.worst, status_counts.errors, metrics)


def _check_before_starting(job: Job, predictor: Predictor, listing: Listing) -> None:
    """Bad settings stop the run before OUT is touched."""
    if job.outputs.dicom_seg:
        require("highdicom", "seg", "Writing DICOM SEG")
    if job.review.review_on and (cause := predictor.assessor.lacks(job.review.review_on)):
        raise UctkError(f"Masks cannot be flagged on {job.review.review_on}: {cause}.")
    label_decoder(job)
    input_folders = {item.root for item in listing.items}
    mask_folders = {(item.root / mask).parent for item in listing.items for mask in item.masks}
    prediction_folders = {Path(path).parent for item in listing.items for path in item.predictions}
    check_usable(job.output, input_folders | mask_folders | prediction_folders)


def run_job(
    job: Job, listing: Listing, progress: Progress = silent, execute: Executor = score_items
) -> Summary:
    started = time.perf_counter()
    items = listing.items
    concurrent = len(items) > 1 or format_of(items[0].name) != "image"
    predictor = job.predictor(concurrent)
    patients = Patients(items, job.groups)
    _check_before_starting(job, predictor, listing)
    stats = RunStats()
    with open_output(job.output, repair=job.outputs.overwrite) as output:
        if early_exit := choose_early_exit(job, items, output.journal):
            job = dataclasses.replace(job, early_exit=early_exit)
            predictor = job.predictor(concurrent)
        check_same_job(job, predictor.assessor.draws, items[0].root, output)
        output.files.clear_scratch()
        pending = pending_items(items, output, job.outputs.overwrite)
        done = len(items) - len(pending)
        if done:
            stats.runtimes = output.journal.note("runtimes") or []
        signatures = {}
        if pending:
            results = execute(job, predictor, pending, stats)
            signatures = record_results(results, output, stats, progress, range(done, len(items)))
        if output.journal.count("no image") == len(items):
            raise UctkError(f"{items[0].root} holds no images, only DICOM objects without one.")
        output.files.clear_scratch()
        with stats.timer("summarise", time.perf_counter):
            groups = _groups(items, patients, signatures) if job.labelled else {}
            summary = _sum_up(job, predictor, listing, groups, output, stats)
        seconds = {"wall": time.perf_counter() - started, **stats.timer.seconds}
        timing = {"scored_now": len(pending), "seconds": seconds}
        output.journal.set_note("run", output.journal.note("run") | timing)
        summary.run.update(timing)
        write_run_record(output, summary.run)
    return summary

"""A whole run: what is left to do, doing it, and summing up."""

import itertools
import json
import logging
import os
import platform
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from uctk import __version__
from uctk.duplicates import named_patients
from uctk.errors import UctkError, require
from uctk.io.discover import Listing
from uctk.io.files import write_json
from uctk.io.layout import Layout
from uctk.io.modelfile import ModelFile
from uctk.io.scans import format_of
from uctk.parallel import Progress, Timer, silent
from uctk.predict import Model
from uctk.records import Item, Row
from uctk.report.page import write_report
from uctk.score import evaluation
from uctk.score.journal import FORMAT_VERSION, Journal, Result, open_journal
from uctk.score.scorer import Scorer
from uctk.score.summaries import Decided, write_tables
from uctk.settings import (
    CalibrateSettings,
    GroupSettings,
    InputSettings,
    OutputSettings,
    ReviewSettings,
    RuntimeSettings,
)

log = logging.getLogger(__name__)

_WORST_SHOWN = 5


@dataclass(frozen=True)
class Job:
    """All that decides a run's results. Ray sends it to its actors."""

    file: ModelFile
    layout: Layout
    labelled: bool
    runtime: RuntimeSettings = RuntimeSettings()
    inputs: InputSettings = InputSettings()
    outputs: OutputSettings = OutputSettings()
    review: ReviewSettings = ReviewSettings()
    groups: GroupSettings = GroupSettings()

    def scorer(self, model: Model) -> Scorer:
        return Scorer(model, self.layout, self.inputs, self.outputs, self.labelled)


@dataclass
class Effort:
    """What did the work and how long it took."""

    runtimes: list[dict[str, str]] = field(default_factory=list)
    timer: Timer = field(default_factory=Timer)

    def include(self, runtime: dict[str, str], seconds: dict[str, float]) -> None:
        if runtime not in self.runtimes:
            self.runtimes.append(runtime)
        for stage, spent in seconds.items():
            self.timer.add(stage, spent)


Executor = Callable[[Job, Model, Sequence[Item], Effort], Iterator[Result]]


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


def score_here(job: Job, model: Model, items: Sequence[Item], effort: Effort) -> Iterator[Result]:
    with effort.timer("compile"):
        batcher, scorer = model.start(), job.scorer(model)
    runtime = {
        "backend": model.runtime.backend,
        "device": model.runtime.device,
        "version": model.runtime.version,
    }
    effort.include(runtime, {})
    batcher.timer = scorer.timer
    yield from scorer.score(items)
    effort.include(runtime, scorer.timer.seconds)


def _stamp(item: Item) -> str:
    """Changes when an input or its masks do."""
    marks: list[object] = [item.problem, item.blank]
    try:
        for name in (item.name, *item.more_channels, *item.masks):
            path = os.path.join(item.root, name)
            is_folder = name in item.masks and os.path.isdir(path)
            for file in sorted(Path(path).iterdir()) if is_folder else [path]:
                status = os.stat(file)
                marks += os.path.basename(file), status.st_size, status.st_mtime_ns, status.st_ctime_ns
    except OSError as error:
        marks.append(error.errno)
    return json.dumps(marks)


def _check_same_job(job: Job, model: Model, root: Path, journal: Journal) -> None:
    identity = {
        "input folder": str(root.resolve()),
        "model": job.file.hash,
        "command": "evaluate" if job.labelled else "score",
        **msgspec.to_builtins(job.runtime),
        **msgspec.to_builtins(job.inputs),
        **msgspec.to_builtins(job.outputs),
        "passes": model.passes,
        "batch_size": None,
        "overwrite": None,
    }
    identity, begun = json.loads(json.dumps(identity)), journal.note("identity")
    if begun is not None and begun.get("command") == "score":  # Evaluating scored inputs loses nothing.
        begun["command"] = identity["command"]
    if begun is not None and (changed := [key for key in identity if identity[key] != begun.get(key)]):
        if not job.outputs.overwrite and (journal.count("scored") or journal.count("failed")):
            raise UctkError(
                f"{job.layout.root} holds results for another {', '.join(changed).replace('_', '-')}. "
                "Choose another OUT, or replace them with --overwrite."
            )
        journal.set_note("identity", {"replaced": True})  # If killed now, nothing old is taken as done.
        journal.commit()
        job.layout.remove_summaries()
        job.layout.remove_all()
        journal.clear()
    journal.set_note("identity", identity)


def _pending(items: Sequence[Item], layout: Layout, journal: Journal) -> list[Item]:
    """The inputs that are new, changed, unfinished or failed. Results that no longer hold are removed."""
    layout.remove_summaries()
    names = {item.name for item in items}
    for gone in [name for name in journal.names() if name not in names]:
        layout.remove(gone)
        journal.forget(gone)
    pending = []
    for item in items:
        stamp, known = _stamp(item), journal.lookup(item.name)
        if (
            known
            and known[0] == stamp
            and known[1] in ("scored", "no image")
            and os.path.exists(f"{layout.root}/{known[2]}")
        ):
            continue
        if known and known[0] != stamp:
            layout.remove(item.name)
        journal.expect(item.name, stamp)
        pending.append(item)
    journal.commit()
    return pending


def _evaluate(
    job: Job, model: Model, journal: Journal, rows: Decided, patients: dict[str, str]
) -> dict[str, Any]:
    from uctk.report.figures import evaluation_figures  # matplotlib is slow to import

    table = evaluation.Table.of(rows.by_path(), patients)
    min_dice = (model.calibration or CalibrateSettings()).min_dice
    metrics, pooled = evaluation.summarise(table, journal.counts(), patients, min_dice)
    write_json(job.layout.root / "metrics.json", metrics, job.layout.scratch)
    masks = table.with_masks
    evaluation_figures(job.layout, pooled, masks["dice"], masks.confidences)
    return metrics


def _describe(job: Job, model: Model, rows: Decided, effort: Effort) -> dict[str, Any]:
    spec, parts = model.spec, (job.runtime, job.inputs, job.outputs, job.review)
    return {
        "format_version": FORMAT_VERSION,
        "model": {
            "hash": job.file.hash,
            "precision": spec.precision,
            "classes": spec.classes,
            "passes": model.passes * spec.views,
            "calibrated": model.calibration is not None,
        },
        "settings": {key: value for part in parts for key, value in msgspec.to_builtins(part).items()},
        "rules": {name: rows.rule.describe(name) for name in spec.classes},
        "versions": {"uctk": __version__, "python": platform.python_version()}
        | {used["backend"]: used["version"] for used in effort.runtimes},
        **{key: ", ".join(sorted({used[key] for used in effort.runtimes})) for key in ("backend", "device")},
    }


def run_job(
    job: Job, listing: Listing, progress: Progress = silent, execute: Executor = score_here
) -> Summary:
    started, layout, items, effort = time.perf_counter(), job.layout, listing.items, Effort()
    model = Model(job.file, job.runtime, concurrent=len(items) > 1 or format_of(items[0].name) != "image")
    names = [item.name for item in items]
    patients = dict(zip(names, named_patients(names, job.groups) or (), strict=False))
    if job.outputs.dicom_seg:
        require("highdicom", "seg", "Writing DICOM SEG")
    job.scorer(model)  # Bad settings stop the run before OUT is touched.
    layout.claim(
        {item.root for item in items} | {(item.root / mask).parent for item in items for mask in item.masks}
    )
    with open_journal(layout) as journal:
        _check_same_job(job, model, items[0].root, journal)
        layout.clear_scratch()
        pending = _pending(items, layout, journal)
        effort.runtimes = (journal.note("runtimes") or []) if len(pending) < len(items) else []
        done = len(items) - len(pending)
        try:
            for result in execute(job, model, pending, effort) if pending else ():
                journal.set_note("runtimes", effort.runtimes)
                journal.add(result)
                done += result.last
                progress("scoring", done, len(items))
        except KeyboardInterrupt:
            journal.commit()
            raise
        journal.commit()
        if journal.count("no image") == len(items):
            raise UctkError(f"{items[0].root} holds no images, only DICOM objects without one.")

        with effort.timer("summarise"):
            rows = Decided(journal, model, job.review)
            counts = write_tables(layout, journal, rows, job.labelled)
            metrics = _evaluate(job, model, journal, rows, patients) if job.labelled else None
            left_out = listing.left_out + Counter({"no image": journal.count("no image")})
            run = _describe(job, model, rows, effort) | {
                "inputs": len(items) - left_out["no image"],
                "counts": counts,
                "left_out": dict(sorted(left_out.items())),
            }
            if job.outputs.report:
                write_report(layout, rows.worst_first(), run, metrics)
            worst = [
                row for row in itertools.islice(rows.worst_first(), _WORST_SHOWN) if row.status == "review"
            ]
            failed = (
                row for row in rows.by_path() if row.status == "error" and row.name == model.spec.classes[0]
            )
            errors = list(itertools.islice(failed, _WORST_SHOWN if counts["error"] else 0))
        run |= {
            "scored_now": len(pending),
            "seconds": {"wall": time.perf_counter() - started, **effort.timer.seconds},
        }
        write_json(layout.root / "run.json", run, layout.scratch)
    return Summary(layout.root, run, worst, errors, metrics)

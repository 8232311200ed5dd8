"""Works out what is left to do in an output folder."""

import json
import logging
import os
import zlib
from collections.abc import Sequence
from pathlib import Path

import msgspec

from uctk.core.errors import UctkError, some
from uctk.data.datasets.item import Item
from uctk.inference.model import Model
from uctk.score.job import Job
from uctk.score.journal import Journal

log = logging.getLogger(__name__)


def _stamp(item: Item) -> str:
    """Changes when an input or its masks do."""
    marks: list[object] = [item.problem, item.blank, item.shapes and zlib.crc32(item.shapes.encode())]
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


def check_same_job(job: Job, model: Model, root: Path, journal: Journal) -> None:
    identity = {
        "input folder": str(root.resolve()),
        "model": job.file.hash,
        "command": "evaluate" if job.labelled else "score",
        **msgspec.to_builtins(job.runtime),
        **msgspec.to_builtins(job.inputs),
        **msgspec.to_builtins(job.outputs),
        "passes": model.passes,
        "adaptive": job.early_exit is not None,
        "review_above": job.early_exit and job.review.review_above,  # It decides which images go on.
        "batch_size": None,
        "overwrite": None,
        "export_review": None,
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


def pending_items(items: Sequence[Item], job: Job, journal: Journal) -> list[Item]:
    """The inputs that are new, changed, unfinished or failed. Results that no longer hold are removed."""
    layout, names = job.layout, {item.name for item in items}
    layout.remove_summaries()
    gone = [name for name in journal.names() if name not in names]
    for name in gone:
        if job.outputs.overwrite:
            layout.remove(name)
            journal.forget(name)
        else:
            journal.hide(name)
    if gone and not job.outputs.overwrite:
        log.warning(
            "%d earlier input(s) are not in this run, so the tables leave them out: %s. Their "
            "results are kept for when they are back; --overwrite removes them.",
            len(gone),
            some(gone, 3),
        )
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

"""Works out what is left to do in an output folder."""

import json
import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec

from uctk.core.errors import UctkError, some
from uctk.data.datasets.item import Item
from uctk.score.job import Job
from uctk.score.journal import Fingerprint, Journal, hashed, stamp
from uctk.score.layout import SUMMARIES
from uctk.score.output import Output

log = logging.getLogger(__name__)

_CHANGE_NO_RESULT = ("batch_size", "overwrite", "export_review")
_LAST_BYTES = {".png": b"IEND\xaeB`\x82", ".jpg": b"\xff\xd9"}


def _settings(*parts: msgspec.Struct) -> dict[str, Any]:
    values = {key: value for part in parts for key, value in msgspec.to_builtins(part).items()}
    return {key: value for key, value in values.items() if key not in _CHANGE_NO_RESULT}


def check_same_job(job: Job, draws: int, input_folder: Path, output: Output) -> None:
    """Results of another job are refused, or with `overwrite` removed."""
    parts = job.runtime, job.inputs, job.outputs
    identity = {
        "input folder": str(input_folder.resolve()),
        "model": job.model_hash,
        "command": "evaluate" if job.labelled else "score",
        **_settings(*parts),
        "passes": draws,
        "adaptive": job.early_exit is not None,
        "review_above": job.early_exit and job.review.review_above,  # It decides which images go on.
    }
    identity = json.loads(json.dumps(identity))
    journal = output.journal
    if (stored := journal.note("identity")) is not None:
        # A setting that came later than the run was at its default.
        begun = json.loads(json.dumps(_settings(*(type(part)() for part in parts)))) | stored
        if begun.get("command") == "score":  # Evaluating scored inputs loses nothing.
            begun["command"] = identity["command"]
        if changed := [key for key in identity if identity[key] != begun.get(key)]:
            if not job.outputs.overwrite and (journal.count("scored") or journal.count("failed")):
                raise UctkError(
                    f"{output.root} holds results for another {', '.join(changed).replace('_', '-')}. "
                    "Choose another OUT, or replace them with --overwrite."
                )
            for name in list(journal.names()):
                output.remove(name)
            journal.clear()
    journal.set_note("identity", identity)


def _set_aside_absent(names: set[str], output: Output, overwrite: bool) -> None:
    absent = [name for name in output.journal.names() if name not in names]
    if overwrite:
        for name in absent:
            output.journal.forget(name)
        for source in output.files.sources():
            if source not in names and not source.startswith("/"):
                output.remove(source)
    elif absent:
        log.warning(
            "%d earlier input(s) are not in this run, so the tables leave them out: %s. Their "
            "results are kept for when they are back; --overwrite removes them.",
            len(absent),
            some(absent, 3),
        )
    output.journal.hide_only(absent)


def _is_unchanged(item: Item, now: Fingerprint, before: Fingerprint, journal: Journal) -> bool:
    """Contents decide. They are read only where a size or a time has moved."""
    if (now.stamp, now.touched) == (before.stamp, before.touched):
        return True
    if not before.image_hash:
        return False
    now = hashed(item)
    if not now.image_hash:  # It cannot be read at the moment.
        return now.stamp == before.stamp
    if (now.image_hash, now.label_hash) != (before.image_hash, before.label_hash):
        return False
    journal.set_fingerprint(item.name, now)
    return True


def _ends_properly(path: Path) -> bool:
    """Whether a picture is whole. Of other files that is known only beside a new copy."""
    ending = _LAST_BYTES.get(path.suffix)
    return ending is not None and (not os.path.isfile(path) or path.read_bytes().endswith(ending))


def _has_its_files(name: str, output: Output) -> bool:
    """Each is as it was written, or is a whole file that the user has edited."""
    names = output.files.names(name)
    for file in names:
        state = output.files.state(file, quick=True)
        if state == "missing" or (state == "changed" and not _ends_properly(output.root / file)):
            return False
        if state == "changed":
            output.kept.add(file)
    return bool(names)


def _stored_item(item: Item) -> str | None:
    if item == Item(item.root, item.name):
        return None
    return json.dumps(msgspec.to_builtins(item, enc_hook=str))


def pending_items(items: Sequence[Item], output: Output, overwrite: bool) -> list[Item]:
    """The inputs that are new, changed, unfinished or failed. Results that no longer hold are removed."""
    journal = output.journal
    journal.set_note("run", None)
    output.remove(SUMMARIES)  # While masks change, tables of the old ones must not lie beside them.
    _set_aside_absent({item.name for item in items}, output, overwrite)
    pending = []
    for item in items:
        now = stamp(item)
        state, before = journal.lookup(item.name) or ("pending", now)
        is_done = state == "no image" or (state == "scored" and _has_its_files(item.name, output))
        if not (is_done and _is_unchanged(item, now, before, journal)):
            journal.expect(item.name, now, _stored_item(item))
            pending.append(item)
    journal.commit()  # If killed from here on, nothing that is removed is taken as done.
    for item in pending:
        output.remove(item.name)
    output.files.commit()
    return pending

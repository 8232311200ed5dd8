"""Brings an OUT of format version 1 up to date. That version kept no record of the files that it wrote."""

import contextlib
import csv
import json
import os
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from uctk.core.files import STATE_FOLDER
from uctk.core.ownership import OwnedFolder
from uctk.core.pictures import mask_hash
from uctk.core.records import Array, Row
from uctk.data.datasets.item import Item
from uctk.data.tables import cell
from uctk.score.journal import SCHEMA, Journal, hashed, stamp
from uctk.score.layout import SUMMARIES, SUMMARY_FILES
from uctk.score.results import read_mask

_RENAMED = {"name": "class_name", "coverage": "area_fraction"}
_FIGURES = tuple(f"figures/{name}.png" for name in ("reliability", "risk-coverage", "entropy-dice"))
_ENDINGS = {
    "masks": (".png",),
    "entropy": (".png",),
    "previews": (".jpg", ".mask.png", ".entropy.png"),
    "seg": (".dcm",),
}
_SECONDS_AFTER_THE_END, _SECONDS_AFTER_A_COMMIT = 1, 5


def _renamed(stored: dict[str, Any]) -> dict[str, Any]:
    return {_RENAMED.get(key, key): value for key, value in stored.items()}


def _files_of(root: Path, name: str) -> Iterator[str]:
    """All that version 1 could have written for an input."""
    for folder, endings in _ENDINGS.items():
        base = f"{folder}/{name}"
        yield from (base + ending for ending in endings)
        if os.path.isdir(root / base):
            frames = (root / base).glob("[0-9]" * 6 + endings[0])
            yield from (f"{base}/{frame.name}" for frame in frames)
        elif name.lower().endswith((".nii", ".nii.gz")):
            yield base


def _record(files: OwnedFolder, names: list[str], source: str, written_until: float) -> None:
    """A file that is later than the run was changed by someone."""
    for name in names:
        if os.path.isfile(files.root / name):
            if os.path.getmtime(files.root / name) <= written_until:
                files.adopt([name], source)
            else:
                files.expect(name, source)


def _stored_mask(path: Path, classes: int) -> Array | None:
    try:
        if path.suffix == ".png":
            return read_mask(path, classes)
        import nibabel

        return np.asarray(nibabel.load(path).dataobj)  # type: ignore[attr-defined]
    except Exception:  # It is missing or damaged, in any of the ways that these libraries report.
        return None


def _fits(mask: Array, row: Row, segments: list[dict[str, Any]]) -> bool:
    """Whether a class's mask has the area and the corner that the journal holds."""
    if np.count_nonzero(mask) != row.area_px or mask.ndim != (2 if row.volume_mm3 is None else 3):
        return False
    axes = "yx" if mask.ndim == 2 else "xyz"
    corner = [min(segment[axis] for segment in segments) for axis in axes] if segments else []
    return not segments or np.argwhere(mask).min(0).tolist() == corner


def _rescaled(segments: list[dict[str, Any]], row: Row) -> list[dict[str, Any]]:
    """Their entropies were taken after the temperature, and now average to the row's own."""
    total = sum(segment["mean_entropy"] * segment["area_px"] for segment in segments)
    scale = (row.segment_entropy or 0) * (row.area_px or 0) / total if total else 1
    return [_renamed(segment) | {"mean_entropy": segment["mean_entropy"] * scale} for segment in segments]


def _migrate_rows(database: sqlite3.Connection, files: OwnedFolder, name: str) -> dict[str, bool]:
    """Gives each mask's file, and whether it is still the model's."""
    query = "SELECT row, segments, counts FROM old_rows WHERE name = ? ORDER BY rowid"
    records = database.execute(query, (os.fsencode(name),)).fetchall()
    rows = [Row(**_renamed(json.loads(text))) for text, _, _ in records]
    classes = list(dict.fromkeys(row.class_name for row in rows))
    untouched: dict[str, bool] = {}
    for row, (_, stored_segments, counts) in zip(rows, records, strict=True):
        segments = json.loads(stored_segments)
        if row.mask:
            labels = _stored_mask(files.root / row.mask, len(classes))
            mask = None if labels is None else labels == classes.index(row.class_name) + 1
            if mask is not None and _fits(mask, row, segments):
                row.mask_hash = mask_hash(mask)
            untouched[row.mask] = untouched.get(row.mask, True) and row.mask_hash is not None
        values = json.dumps(vars(row)), json.dumps(_rescaled(segments, row)), counts
        database.execute(
            "INSERT INTO rows VALUES (?, ?, ?, ?, ?)",
            (os.fsencode(name), row.class_name, *values),
        )
    return untouched


def _migrate_input(
    database: sqlite3.Connection,
    files: OwnedFolder,
    item: Item,
    stored: tuple[str, str],
    written_until: float,
) -> None:
    state, old_stamp = stored
    masks = _migrate_rows(database, files, item.name)
    for mask, untouched in masks.items():
        if untouched:
            files.adopt([mask], item.name)
        else:
            files.expect(mask, item.name)
    others = [name for name in _files_of(files.root, item.name) if name not in masks]
    _record(files, others, item.name, written_until)

    fingerprint = stamp(item)
    sizes_and_times = [json.loads(old_stamp)[4:6]]
    if json.loads(fingerprint.stamp) == sizes_and_times and len(json.loads(old_stamp)) == 7:
        fingerprint = hashed(item)
    else:  # It has changed, or it has labels, which are now read more strictly.
        fingerprint = fingerprint._replace(stamp="")
    values = os.fsencode(item.name), state, *fingerprint
    database.execute("INSERT INTO inputs VALUES (?, ?, ?, ?, ?, ?, NULL, 0)", values)


def _recall_summary(journal: Journal, root: Path) -> None:
    """Version 1 kept a finished run's statuses only in its tables."""
    with (root / "scores.csv").open(encoding="utf-8-sig", newline="") as table:
        lines = {(line["path"], line["frame"], line["class"]): line for line in csv.DictReader(table)}
    decided = []
    for position, row in journal.undecided_rows():
        path = cell("path", row.path).encode(errors="backslashreplace").decode()
        if line := lines.get((path, cell("frame", row.frame), cell("class", row.class_name))):
            row.status, row.reason = line["status"], line["reason"]  # type: ignore[assignment]
            decided.append((position, row))
    metrics = root / "metrics.json"
    is_labelled = journal.note("identity")["command"] == "evaluate"
    journal.set_note("metrics", json.loads(metrics.read_bytes()) if is_labelled else None)
    journal.set_note("run", json.loads((root / "run.json").read_bytes()))
    journal.set_statuses(decided)


def migrate(database: sqlite3.Connection, files: OwnedFolder, last_write: float) -> None:
    """Inside the caller's transaction. `last_write` is the time of the journal's last commit."""
    database.execute("DROP INDEX rows_of_input")
    for table in ("notes", "inputs", "rows"):
        database.execute(f"ALTER TABLE {table} RENAME TO old_{table}")
    for statement in (*SCHEMA, "CREATE INDEX old_rows_of_input ON old_rows (name)"):
        database.execute(statement)
    database.execute("INSERT INTO notes SELECT * FROM old_notes")
    journal = Journal(database)
    identity = journal.note("identity") or {}
    with contextlib.suppress(OSError, ValueError):
        journal.set_note("early exit", json.loads((files.root / STATE_FOLDER / "pilot.json").read_bytes()))

    written_until = last_write + _SECONDS_AFTER_A_COMMIT
    if (files.root / "run.json").exists():
        written_until = (files.root / "run.json").stat().st_mtime + _SECONDS_AFTER_THE_END
    for name, state, old_stamp in database.execute("SELECT name, state, stamp FROM old_inputs"):
        item = Item(Path(identity.get("input folder", "")), os.fsdecode(name))
        _migrate_input(database, files, item, (state, old_stamp), written_until)
    summaries = [*SUMMARY_FILES, *_FIGURES]
    if identity.get("command") != "evaluate":
        summaries = [name for name in SUMMARY_FILES if name != "metrics.json"]
    _record(files, summaries, SUMMARIES, written_until)
    with contextlib.suppress(OSError, KeyError, ValueError):  # The next `score` finishes the run.
        _recall_summary(journal, files.root)
    for table in ("notes", "inputs", "rows"):
        database.execute(f"DROP TABLE old_{table}")

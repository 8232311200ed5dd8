"""The record of a run, in SQLite: each input's fingerprint and rows. It makes runs resumable."""

import dataclasses
import hashlib
import json
import math
import os
import sqlite3
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from uctk.core.ownership import StagedFile
from uctk.core.pictures import HASH_LENGTH
from uctk.core.records import STATUSES, Array, Row, Segment, Status
from uctk.data.datasets.item import Item
from uctk.data.readers.scans import scan_files
from uctk.metrics.calibration import Reliability

FORMAT_VERSION = 2
SCHEMA = (
    "CREATE TABLE notes (key TEXT PRIMARY KEY, value TEXT)",
    """CREATE TABLE inputs (
        name BLOB PRIMARY KEY, state TEXT, stamp TEXT, touched TEXT, image_hash TEXT, label_hash TEXT,
        item TEXT, hidden INTEGER DEFAULT 0
    ) WITHOUT ROWID""",
    "CREATE TABLE rows (name BLOB, class TEXT, row TEXT, segments TEXT, counts TEXT)",
    "CREATE INDEX rows_of_input ON rows (name)",
    """CREATE TABLE statuses (
        position INTEGER PRIMARY KEY, key TEXT, status TEXT, reason TEXT, doubt REAL, priority REAL
    )""",
    "CREATE TABLE overrides (key TEXT PRIMARY KEY, status TEXT, reason TEXT) WITHOUT ROWID",
)
_SHOWN = "rows JOIN inputs USING (name) WHERE NOT hidden"
# An override under the empty key is for each `ok` row that has none of its direct.
_DECIDED = """
SELECT row, image_hash, coalesce(direct.status, other.status, ruled.status) AS final,
    coalesce(direct.reason, other.reason, ruled.reason), ruled.status, priority
FROM rows JOIN inputs USING (name) JOIN statuses AS ruled ON position = rows.rowid
LEFT JOIN overrides AS direct ON direct.key = ruled.key
LEFT JOIN overrides AS other ON other.key = '' AND ruled.status = 'ok'
"""
_STATUS_ORDER = " ".join(f"WHEN '{status}' THEN {place}" for place, status in enumerate(STATUSES))
_ITEM_DEFAULTS = [
    (each.name, each.default) for each in dataclasses.fields(Item) if each.name not in ("root", "name")
]

InputState = Literal["pending", "scored", "failed", "no image"]


class Fingerprint(NamedTuple):
    """What tells whether an input has changed."""

    stamp: str
    """Its files' sizes and times of modification."""
    touched: str
    """Their times of any change, which a change of permissions moves too."""
    image_hash: str = ""
    label_hash: str = ""


def _image_files(item: Item) -> list[str]:
    return [os.path.join(item.root, name) for name in scan_files(item)]


def _other_files(item: Item) -> Iterator[str]:
    """Its true masks and saved predictions."""
    for name in (*item.masks, *item.predictions):
        path = os.path.join(item.root, name)
        if os.path.isdir(path):
            yield from sorted(entry.path for entry in os.scandir(path) if entry.is_file())
        else:
            yield path


def _description(item: Item) -> str:
    """All that is known of an input but its place. A field that a later release adds does not change it."""
    values = [(name, value) for name, default in _ITEM_DEFAULTS if (value := getattr(item, name)) != default]
    return hashlib.sha256(ascii(values).encode()).hexdigest()[:HASH_LENGTH] if values else ""


def _content_hash(paths: Iterable[str]) -> str:
    digest = hashlib.sha256()
    for path in paths:
        with open(path, "rb", buffering=0) as file:
            while chunk := file.read(1 << 20):
                digest.update(chunk)
    return digest.hexdigest()[:HASH_LENGTH]


def stamp(item: Item) -> Fingerprint:
    """Without the hashes, so no file is read."""
    try:
        statuses = [os.stat(path) for path in (*_image_files(item), *_other_files(item))]
    except OSError as error:
        return Fingerprint(json.dumps(error.errno), "")
    marks: list[object] = [(status.st_size, status.st_mtime_ns) for status in statuses]
    if description := _description(item):
        marks.append(description)
    return Fingerprint(json.dumps(marks), json.dumps([status.st_ctime_ns for status in statuses]))


def hashed(item: Item) -> Fingerprint:
    """The hashes are empty where a file cannot be read."""
    try:
        image_hash = _content_hash(_image_files(item))
        label_hash = _description(item) + (
            _content_hash(_other_files(item)) if item.masks or item.predictions else ""
        )
    except OSError:
        return stamp(item)
    return stamp(item)._replace(image_hash=image_hash, label_hash=label_hash)


@dataclass
class Result:
    """The outcome of an image, a volume or one frame of a clip. No rows: the file held no image."""

    name: str
    rows: list[Row]
    segments: list[Segment] = field(default_factory=list)
    counts: dict[str, Reliability] = field(default_factory=dict)
    files: list[StagedFile] = field(default_factory=list)
    signature: Array | None = None
    """Finds a labelled input's near-duplicates. It is a tiny picture, so it is never stored."""
    fingerprint: Fingerprint | None = None
    """Only an input's last result has one."""


class Journal:
    def __init__(self, database: sqlite3.Connection) -> None:
        self._db = database
        self._failed: set[str] = set()

    def commit(self) -> None:
        self._db.commit()

    def note(self, key: str) -> Any:
        record = self._db.execute("SELECT value FROM notes WHERE key = ?", (key,)).fetchone()
        return json.loads(record[0]) if record else None

    def set_note(self, key: str, value: Any) -> None:
        self._db.execute("REPLACE INTO notes VALUES (?, ?)", (key, json.dumps(value)))

    def clear(self) -> None:
        """Overrides stay. Each holds only for the very mask and image that it was made for."""
        for table in ("inputs", "rows", "statuses"):
            self._db.execute(f"DELETE FROM {table}")
        self._db.execute("DELETE FROM notes WHERE key NOT IN ('overrides', 'early exit')")

    # Inputs

    def names(self) -> Iterator[str]:
        return (os.fsdecode(name) for (name,) in self._db.execute("SELECT name FROM inputs"))

    def lookup(self, name: str) -> tuple[InputState, Fingerprint] | None:
        query = "SELECT state, stamp, touched, image_hash, label_hash FROM inputs WHERE name = ?"
        record = self._db.execute(query, (os.fsencode(name),)).fetchone()
        return (record[0], Fingerprint(*record[1:])) if record else None

    def inputs(self) -> dict[str, tuple[Fingerprint, str | None]]:
        """Each one's fingerprint, and its item as JSON where it is more than a name."""
        records = self._db.execute("SELECT name, item, stamp, touched, image_hash, label_hash FROM inputs")
        return {os.fsdecode(name): (Fingerprint(*marks), item) for name, item, *marks in records}

    def count(self, state: InputState) -> int:
        query = "SELECT count(*) FROM inputs WHERE state = ? AND NOT hidden"
        return int(self._db.execute(query, (state,)).fetchone()[0])

    def hide_only(self, names: Iterable[str]) -> None:
        """Leave these inputs out of the tables, and keep their records."""
        self._db.execute("UPDATE inputs SET hidden = 0 WHERE hidden")
        encoded = ((os.fsencode(name),) for name in names)
        self._db.executemany("UPDATE inputs SET hidden = 1 WHERE name = ?", encoded)

    def forget(self, name: str) -> None:
        for table in ("inputs", "rows"):
            self._db.execute(f"DELETE FROM {table} WHERE name = ?", (os.fsencode(name),))

    def expect(self, name: str, fingerprint: Fingerprint, item: str | None) -> None:
        self.forget(name)
        values = os.fsencode(name), *fingerprint, item
        self._db.execute("INSERT INTO inputs VALUES (?, 'pending', ?, ?, ?, ?, ?, 0)", values)

    def set_fingerprint(self, name: str, fingerprint: Fingerprint) -> None:
        query = "UPDATE inputs SET stamp = ?, touched = ?, image_hash = ?, label_hash = ? WHERE name = ?"
        self._db.execute(query, (*fingerprint, os.fsencode(name)))

    def add(self, result: Result) -> None:
        name = os.fsencode(result.name)
        counts = {key: value.to_lists() for key, value in result.counts.items()}
        for row in result.rows:
            values = {key: value for key, value in vars(row).items() if value is not None}
            segments = [
                {key: value for key, value in vars(segment).items() if value is not None}
                for segment in result.segments
                if segment.class_name == row.class_name
            ]
            stored = map(json.dumps, (values, segments, counts))
            self._db.execute("INSERT INTO rows VALUES (?, ?, ?, ?, ?)", (name, row.class_name, *stored))
            counts = {}  # They are the frame's, so only its first row has them.
            if row.status == "error":
                self._failed.add(result.name)
        if result.fingerprint:
            self._finish(result, result.fingerprint)

    def _finish(self, result: Result, after: Fingerprint) -> None:
        state: InputState = "scored" if result.rows else "no image"
        if result.name in self._failed:
            self._failed.remove(result.name)
            state = "failed"
        name = os.fsencode(result.name)
        self._db.execute("UPDATE inputs SET state = ? WHERE name = ?", (state, name))
        # If the file was written to while it was being read, its hash is not that of what was scored.
        self._db.execute(
            "UPDATE inputs SET image_hash = ?, label_hash = ? WHERE name = ? AND stamp = ?",
            (after.image_hash, after.label_hash, name, after.stamp),
        )

    # Rows

    def score_limit(self, class_name: str, score: str, sign: int, share: float) -> float | None:
        """The best score in the worst `share` of the rows that have one. Times `sign`, higher is worse."""
        scored = f"FROM {_SHOWN} AND class = :class AND json_extract(row, :score) IS NOT NULL"
        values = {"class": class_name, "score": f"$.{score}", "sign": sign}
        (count,) = self._db.execute(f"SELECT count(*) {scored}", values).fetchone()
        if not (flagged := math.ceil(round(share * count, 9))):
            return None
        query = f"SELECT row {scored} ORDER BY :sign * json_extract(row, :score) DESC LIMIT 1 OFFSET :before"
        (text,) = self._db.execute(query, values | {"before": flagged - 1}).fetchone()
        return float(json.loads(text)[score])  # SQLite may read a number's last digit otherwise.

    def undecided_rows(self) -> Iterator[tuple[int, Row]]:
        """Each with its position, for `set_statuses`."""
        for position, text, image_hash in self._db.execute(
            f"SELECT rows.rowid, row, image_hash FROM {_SHOWN}"
        ):
            yield position, Row(**json.loads(text) | {"image_hash": image_hash})

    def set_statuses(self, rows: Iterable[tuple[int, Row]]) -> None:
        self._db.execute("DELETE FROM statuses")
        self._db.executemany(
            "INSERT INTO statuses VALUES (?, ?, ?, ?, ?, ?)",
            (
                (position, row.key, row.status, json.dumps(row.reason), row.doubt, row.priority)
                for position, row in rows
            ),
        )

    def set_overrides(self, overrides: Iterable[tuple[str, Status, str]]) -> None:
        """Each is a row's key, its status and the reason."""
        self._db.execute("DELETE FROM overrides")
        records = ((key, status, json.dumps(reason)) for key, status, reason in overrides)
        self._db.executemany("REPLACE INTO overrides VALUES (?, ?, ?)", records)

    def lapsed_overrides(self) -> int:
        query = "SELECT count(*) FROM overrides WHERE key != '' AND key NOT IN (SELECT key FROM statuses)"
        return int(self._db.execute(query).fetchone()[0])

    def rows(self, worst_first: bool = False) -> Iterator[Row]:
        """By path, frame and class, with their statuses. SQLite sorts on disk where it must."""
        order = "name, position"
        if worst_first:
            order = f"CASE final {_STATUS_ORDER} END, doubt DESC, {order}"
        records = self._db.execute(f"{_DECIDED} ORDER BY {order}")
        for text, image_hash, status, reason, rule_status, priority in records:
            row = Row(**json.loads(text))
            row.image_hash = image_hash
            row.status = status
            row.rule_status = rule_status
            row.priority = priority
            row.reason = json.loads(reason)
            yield row

    def segments(self) -> Iterator[dict[str, Any]]:
        columns = "name, json_extract(row, '$.frame'), class, segments"
        records = self._db.execute(f"SELECT {columns} FROM {_SHOWN} ORDER BY name, rows.rowid")
        for name, frame, class_name, segments in records:
            place = {"path": os.fsdecode(name), "frame": frame}
            for number, stored in enumerate(json.loads(segments), start=1):
                segment = Segment(**{"class_name": class_name, "mean_entropy": None} | stored)
                yield {"segment": number, **place, **segment.to_dict()}

    def counts(self) -> Iterator[tuple[str, dict[str, Reliability]]]:
        query = f"SELECT name, counts FROM {_SHOWN} AND counts != '{{}}' ORDER BY name, rows.rowid"
        for name, text in self._db.execute(query):
            counts = {key: Reliability.from_lists(lists) for key, lists in json.loads(text).items()}
            yield os.fsdecode(name), counts

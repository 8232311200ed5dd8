"""The record of a run, in SQLite. It makes runs resumable, keeps memory flat and locks OUT."""

import json
import os
import sqlite3
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from uctk.core.errors import UctkError
from uctk.core.files import STATE_FOLDER
from uctk.core.records import Row, Segment
from uctk.metrics.calibration import Reliability
from uctk.score.layout import Layout

FORMAT_VERSION = 1
_COMMIT_SECONDS = 1.0
_SCHEMA = """
CREATE TABLE IF NOT EXISTS notes (key TEXT PRIMARY KEY, value TEXT);
CREATE TABLE IF NOT EXISTS inputs (name BLOB PRIMARY KEY, stamp TEXT, state TEXT, mask BLOB) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS rows (name BLOB, class TEXT, entropy REAL, row TEXT, segments TEXT, counts TEXT);
CREATE INDEX IF NOT EXISTS rows_of_input ON rows (name);
CREATE TEMP TABLE hidden (name BLOB PRIMARY KEY);
CREATE TEMP VIEW shown AS SELECT rowid AS position, * FROM rows WHERE name NOT IN hidden;
"""


@dataclass
class Result:
    """The outcome of an image, a volume or one frame of a clip. No rows: the file held no image."""

    name: str
    rows: list[Row]
    segments: list[Segment] = field(default_factory=list)
    counts: dict[str, Reliability] = field(default_factory=dict)
    last: bool = True
    """Whether this completes its input."""


def _row(text: str) -> Row:
    stored = {"name": "class_name", "coverage": "area_fraction"}
    return Row(**{stored.get(key, key): value for key, value in json.loads(text).items()})


class Journal:
    def __init__(self, database: sqlite3.Connection) -> None:
        self._db = database
        self._committed = time.monotonic()
        self._failed: set[str] = set()

    def note(self, key: str) -> Any:
        found = self._db.execute("SELECT value FROM notes WHERE key = ?", (key,)).fetchone()
        return json.loads(found[0]) if found else None

    def set_note(self, key: str, value: Any) -> None:
        self._db.execute("REPLACE INTO notes VALUES (?, ?)", (key, json.dumps(value)))

    def commit(self) -> None:
        self._db.commit()
        self._committed = time.monotonic()

    def clear(self) -> None:
        for table in ("notes", "inputs", "rows"):
            self._db.execute(f"DELETE FROM {table}")

    def names(self) -> Iterator[str]:
        return (os.fsdecode(name) for (name,) in self._db.execute("SELECT name FROM inputs"))

    def lookup(self, name: str) -> tuple[str, str, str] | None:
        """An input's stamp, its state (pending, scored, failed or no image) and its last mask."""
        found = self._db.execute(
            "SELECT stamp, state, mask FROM inputs WHERE name = ?", (os.fsencode(name),)
        ).fetchone()
        return (found[0], found[1], os.fsdecode(found[2])) if found else None

    def count(self, state: str) -> int:
        query = "SELECT count(*) FROM inputs WHERE state = ? AND name NOT IN hidden"
        return int(self._db.execute(query, (state,)).fetchone()[0])

    def hide(self, name: str) -> None:
        """Leave an input out of what this run reads, and keep its record."""
        self._db.execute("INSERT INTO hidden VALUES (?)", (os.fsencode(name),))

    def forget(self, name: str) -> None:
        for table in ("inputs", "rows"):
            self._db.execute(f"DELETE FROM {table} WHERE name = ?", (os.fsencode(name),))

    def expect(self, name: str, stamp: str) -> None:
        self.forget(name)
        self._db.execute("INSERT INTO inputs VALUES (?, ?, 'pending', x'')", (os.fsencode(name), stamp))

    def add(self, result: Result) -> None:
        name = os.fsencode(result.name)
        counts = json.dumps({key: value.to_lists() for key, value in result.counts.items()})
        for row in result.rows:
            values = json.dumps({key: value for key, value in vars(row).items() if value is not None})
            segments = json.dumps(
                [vars(segment) for segment in result.segments if segment.class_name == row.class_name]
            )
            own = counts if row is result.rows[0] else "{}"
            self._db.execute(
                "INSERT INTO rows VALUES (?, ?, ?, ?, ?, ?)",
                (name, row.class_name, row.segment_entropy, values, segments, own),
            )
            if row.status == "error":
                self._failed.add(result.name)
        if result.last:
            state = "failed" if result.name in self._failed else "scored" if result.rows else "no image"
            self._failed.discard(result.name)
            mask = os.fsencode(result.rows[0].mask or "") if result.rows else b""
            self._db.execute("UPDATE inputs SET state = ?, mask = ? WHERE name = ?", (state, mask, name))
        if time.monotonic() - self._committed > _COMMIT_SECONDS:
            self.commit()

    def entropy_at(self, name: str, rank: Callable[[int], int]) -> float | None:
        """A class's segment entropy at `rank(number of masks)`, counted from 1 and from the highest."""
        where = "FROM shown WHERE class = ? AND entropy IS NOT NULL"
        place = rank(self._db.execute(f"SELECT count(*) {where}", (name,)).fetchone()[0])
        found = self._db.execute(
            f"SELECT entropy {where} ORDER BY entropy DESC LIMIT 1 OFFSET ?", (name, place - 1)
        )
        return float(found.fetchone()[0]) if place else None

    def rows(self, key: Callable[[Row], float] | None = None) -> Iterator[Row]:
        """Sorted by `key`, then by path, frame and class. SQLite sorts on disk where it must."""
        self._db.create_function("sort_key", 1, lambda text: key(_row(text)) if key else 0)
        order = "sort_key(row), name, position" if key else "name, position"
        return (_row(text) for (text,) in self._db.execute(f"SELECT row FROM shown ORDER BY {order}"))

    def segments(self) -> Iterator[dict[str, Any]]:
        query = (
            "SELECT name, json_extract(row, '$.frame'), class, segments FROM shown ORDER BY name, position"
        )
        for name, frame, kind, segments in self._db.execute(query):
            for number, segment in enumerate(json.loads(segments), start=1):
                yield {"segment": number, "path": os.fsdecode(name), "frame": frame, "class": kind, **segment}

    def counts(self) -> Iterator[tuple[str, dict[str, Reliability]]]:
        for name, text in self._db.execute(
            "SELECT name, counts FROM shown WHERE counts != '{}' ORDER BY name, position"
        ):
            yield (
                os.fsdecode(name),
                {key: Reliability.from_lists(lists) for key, lists in json.loads(text).items()},
            )


@contextmanager
def open_journal(layout: Layout) -> Iterator[Journal]:
    """The lock is the operating system's, so it ends with the process, however that ends."""
    database = sqlite3.connect(layout.root / STATE_FOLDER / "journal.sqlite", timeout=0)
    try:
        database.executescript("PRAGMA locking_mode = EXCLUSIVE; BEGIN EXCLUSIVE; COMMIT;")
        version = database.execute("PRAGMA user_version").fetchone()[0]
        if version > FORMAT_VERSION:
            raise UctkError(f"{layout.root} has results of format version {version}. Upgrade uctk.")
        database.executescript(f"BEGIN; {_SCHEMA} PRAGMA user_version = {FORMAT_VERSION}; COMMIT;")
        yield Journal(database)
        database.commit()
    except sqlite3.Error as error:
        if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_BUSY:
            raise UctkError(
                f"Another run is using {layout.root}. Wait for it, or choose another OUT."
            ) from error
        raise UctkError(
            f"The record of the run in {layout.root} cannot be used: {error}. "
            "If the disk is full, make room and run the same command again."
        ) from error
    finally:
        database.close()

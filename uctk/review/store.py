"""decisions.sqlite: people's decisions, their corrections and the audits. Nothing in it is ever deleted."""

import getpass
import io
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal

import msgspec
import numpy as np
from PIL import Image

from uctk.core.errors import UctkError
from uctk.core.pictures import encode_image
from uctk.core.records import UInt8Array
from uctk.core.versions import Record, check_version

FORMAT_VERSION = 1
STORE = "decisions.sqlite"
_APPLICATION_ID = int.from_bytes(b"uctk")
_PUBLISHED = "published"
_SCHEMA = """
CREATE TABLE IF NOT EXISTS decisions (line INTEGER PRIMARY KEY, key TEXT, decision TEXT);
CREATE TABLE IF NOT EXISTS corrections (id INTEGER PRIMARY KEY, png BLOB);
CREATE TABLE IF NOT EXISTS audits (number INTEGER PRIMARY KEY, draws TEXT);
CREATE TABLE IF NOT EXISTS populations (number INTEGER PRIMARY KEY, population TEXT);
CREATE TABLE IF NOT EXISTS notes (key TEXT PRIMARY KEY, value TEXT);
"""

Verdict = Literal["accept", "reject", "fix", "corrected"]


class Decision(Record, frozen=True):
    """All that people have said of one row."""

    verdict: Verdict | None = None
    reviewer: str = ""
    time: str = ""
    slices: dict[int, Verdict] = {}
    """Where a volume was decided slice by slice."""
    corrections: dict[int, int] = {}
    """The stored mask of each corrected slice. A still image or a frame is slice 0."""

    def with_verdicts(self, verdicts: dict[int, Verdict | None], slices: int) -> "Decision":
        """A row is rejected with any of its slices, and accepted with all of them."""
        before = self.slices or dict.fromkeys(range(slices), self.verdict)
        after: dict[int, Verdict] = {}
        for index, verdict in {**before, **verdicts}.items():
            if verdict == "accept" and before.get(index) == "corrected":
                verdict = "corrected"  # The page shows the correction, so that is what was accepted.
            if verdict:
                after[index] = verdict
        corrections = {
            index: png for index, png in self.corrections.items() if after.get(index) == "corrected"
        }
        return Decision(_overall(after, slices), slices=after if slices > 1 else {}, corrections=corrections)

    def signed(self, reviewer: str, time: str | None = None) -> "Decision":
        return msgspec.structs.replace(self, reviewer=reviewer, time=time or now())


def _overall(verdicts: dict[int, Verdict], slices: int) -> Verdict | None:
    given = set(verdicts.values())
    is_complete = len(verdicts) == slices
    if "reject" in given:
        return "reject"
    if "fix" in given:
        return "fix"
    if "corrected" in given:
        return "corrected" if is_complete else "fix"
    return "accept" if is_complete else None


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds")


def login_name() -> str:
    with suppress(OSError, KeyError):  # A container's user may have no name.
        return getpass.getuser()
    return "unknown"


class Store:
    """Decisions are a log, in which the last line for a `Row.key` counts.

    Threads may share one, and processes may each open their own. Use it in a `with` block.
    """

    def __init__(self, folder: Path) -> None:
        self.path = folder / STORE
        self._lock = threading.RLock()
        self._latest: dict[str, Decision] = {}
        self.last_line = 0
        """Of the log, as of the last call of `decisions`."""
        with self._errors():
            self._db = sqlite3.connect(self.path, timeout=60, isolation_level=None, check_same_thread=False)
            version, application = (
                self._one(f"PRAGMA {name}") for name in ("user_version", "application_id")
            )
            if application == _APPLICATION_ID:
                check_version(version, FORMAT_VERSION, self.path)
            elif self._one("SELECT count(*) FROM sqlite_master"):
                raise UctkError(f"{self.path} was not written by uctk, which keeps decisions there. Move it.")
            else:
                marks = f"PRAGMA user_version = {FORMAT_VERSION}; PRAGMA application_id = {_APPLICATION_ID};"
                self._db.executescript(f"BEGIN IMMEDIATE; {_SCHEMA} {marks} COMMIT;")
            self._db.execute("PRAGMA synchronous = EXTRA")

    def __enter__(self) -> "Store":
        return self

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._db.close()

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            raise UctkError(
                f"{self.path} cannot be used: {error}. It holds people's decisions, so do not delete it. "
                "Make room or allow writing there or, if it is damaged, restore it from a backup."
            ) from error

    def _execute(self, statement: str, *values: object) -> list[Any]:
        with self._lock, self._errors():
            return self._db.execute(statement, values).fetchall()

    def _one(self, statement: str, *values: object) -> Any:
        records = self._execute(statement, *values)
        return records[0][0] if records else None

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """No other thread or process writes meanwhile, and all is on disk when it ends."""
        with self._lock:
            self._execute("BEGIN IMMEDIATE")
            try:
                yield
                self._execute("COMMIT")
            except BaseException:
                self._db.rollback()
                self._latest = {}
                self.last_line = 0
                raise

    def log(self, after: int) -> list[tuple[int, str, Decision]]:
        records = self._execute(
            "SELECT line, key, decision FROM decisions WHERE line > ? ORDER BY line", after
        )
        return [(line, key, msgspec.json.decode(text, type=Decision)) for line, key, text in records]

    def decisions(self) -> dict[str, Decision]:
        """The latest for each key that has ever had one."""
        with self._lock:
            for line, key, decision in self.log(self.last_line):
                self._latest[key] = decision
                self.last_line = line
            return dict(self._latest)

    def decision_at(self, line: int, key: str) -> Decision:
        text = self._one("SELECT decision FROM decisions WHERE line = ? AND key = ?", line, key)
        return msgspec.json.decode(text, type=Decision) if text else Decision()

    def add(self, key: str, decision: Decision) -> None:
        text = msgspec.json.encode(decision).decode()
        self._execute("INSERT INTO decisions (key, decision) VALUES (?, ?)", key, text)

    def add_correction(self, labels: UInt8Array) -> int:
        png = encode_image(labels, ".png")
        return int(self._one("INSERT INTO corrections (png) VALUES (?) RETURNING id", png))

    def correction(self, number: int) -> UInt8Array:
        """(H, W) labels."""
        if (png := self._one("SELECT png FROM corrections WHERE id = ?", number)) is None:
            raise UctkError(f"{self.path} has no correction {number}.")
        with Image.open(io.BytesIO(png)) as picture:
            return np.asarray(picture)

    def note(self, key: str) -> Any:
        return self._one("SELECT value FROM notes WHERE key = ?", key)

    def set_note(self, key: str, value: object) -> None:
        self._execute("REPLACE INTO notes VALUES (?, ?)", key, str(value))

    def published_line(self) -> int:
        """The last line that OUT's tables show."""
        return int(self.note(_PUBLISHED) or 0)

    def mark_published(self, line: int) -> None:
        self.set_note(_PUBLISHED, line)

    def mark_unpublished(self) -> None:
        self.mark_published(-1)

    def audits(self) -> dict[int, str]:
        """Each audit's draws, as JSON."""
        return dict(self._execute("SELECT number, draws FROM audits ORDER BY number"))

    def population(self, number: int) -> str:
        return str(self._one("SELECT population FROM populations WHERE number = ?", number))

    def save_audit(self, number: int, draws: str, population: str | None = None) -> None:
        """The population is megabytes long and seldom changes, so it has a table of its own."""
        self._execute("REPLACE INTO audits VALUES (?, ?)", number, draws)
        if population is not None:
            self._execute("REPLACE INTO populations VALUES (?, ?)", number, population)

"""Takes in a decisions table, from the page of any release or from a spreadsheet."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from uctk.core.errors import UctkError, some
from uctk.core.ownership import Ledger
from uctk.core.records import Row
from uctk.data.classes import find_class
from uctk.data.names import Finder
from uctk.data.tables import read_table
from uctk.review.audit import Audit
from uctk.review.store import Decision, Store, Verdict
from uctk.score.report.page import mask_id
from uctk.score.results import Results

_VERDICTS: dict[str, Verdict] = {
    "accept": "accept",
    "accepted": "accept",
    "reject": "reject",
    "rejected": "reject",
    "fix": "fix",
}
_WHOLE_NUMBER = re.compile(r"(\d{1,9})(?:[.,]0*)?")

Place = tuple[str, int | None, str]
"""Path, frame and class."""


class Line(NamedTuple):
    number: int
    path: str
    decision: str
    frame: str
    class_name: str
    mask_id: str
    reviewer: str
    time: str

    def __str__(self) -> str:
        frame = f", frame {self.frame}" if self.frame else ""
        return f"line {self.number}, {self.path}{frame}"


@dataclass
class Intake:
    taken: list[str] = field(default_factory=list)
    """The keys of the decisions that are new, or differ from the stored ones."""
    left_out: list[str] = field(default_factory=list)
    """Each names its line and says why."""


class _LeftOut(Exception):
    pass


def _time(text: str) -> str | None:
    """As the store writes it. A spreadsheet may have made it something else."""
    with suppress(ValueError, OverflowError):
        if (time := datetime.fromisoformat(text)).tzinfo:
            return time.astimezone(UTC).isoformat(timespec="milliseconds")
    return None


def _replaced(keys: Iterable[str], rows: dict[Place, Row]) -> set[Place]:
    """Where one of the keys names another mask than the one that is there now."""
    current = {row.key for row in rows.values()}
    return {tuple(json.loads(key)[:3]) for key in keys if key not in current}


class _Matcher:
    """Finds the row that a line is about."""

    def __init__(self, table: Path, results: Results, store: Store, ledger: Ledger) -> None:
        self._results = results
        self._ledger = ledger
        self._saved_at = table.stat().st_mtime_ns
        self._rows = {(row.path, row.frame, row.class_name): row for row in results.rows}
        self._finder = Finder({row.path for row in results.rows}, results.input_folder)
        audit = Audit.current(store)
        self._asked_for = {audit.keys[position] for position in audit.draws.drawn} if audit else set()
        self._replaced = _replaced([*store.decisions(), *(audit.keys if audit else ())], self._rows)

    def _place(self, line: Line) -> Place:
        paths = self._finder.find(line.path)
        if len(paths) != 1:
            raise _LeftOut(f"it could be {some(sorted(paths))}" if paths else "it is not among the results")
        frame = _WHOLE_NUMBER.fullmatch(line.frame)
        if line.frame and not frame:
            raise _LeftOut("its frame is not a whole number")
        classes = self._results.classes
        class_name = find_class(line.class_name, classes) if line.class_name or classes[1:] else classes[0]
        if class_name is None:
            raise _LeftOut(f"its class is {line.class_name!r}, where the model has {some(list(classes))}")
        return min(paths), int(frame[1]) if frame else None, class_name

    def _is_about_another_mask(self, line: Line, place: Place, row: Row) -> bool:
        if line.mask_id:
            return line.mask_id.lower() != mask_id(row)
        if place in self._replaced and row.key not in self._asked_for:
            return True
        return (self._ledger.written_at(str(row.mask)) or 0) > self._saved_at

    def row(self, line: Line) -> Row:
        place = self._place(line)
        if (row := self._rows.get(place)) is None:
            raise _LeftOut("no such frame was scored" if line.frame else "it is a clip, and needs a frame")
        if not row.mask:
            raise _LeftOut("it could not be scored, so it has no mask")
        if self._is_about_another_mask(line, place, row):
            raise _LeftOut("it was scored again, and the decision may be about its earlier mask")
        return row


def _is_news(stored: Decision, verdict: Verdict, time: str | None) -> bool:
    is_older = time is not None and time <= stored.time
    is_fixed = verdict != "accept" and stored.verdict == "corrected"
    return stored.verdict != verdict and not is_older and not is_fixed


def take_in(table: Path, results: Results, store: Store, reviewer: str) -> Intake:
    """A line that cannot be used is named and left out. One with no decision is passed over."""
    if not table.is_file():
        raise UctkError(f"The decisions table {table} is not a file.")
    cells = read_table(table, ("path", "decision"), ("frame", "class", "mask_id", "reviewer", "time"))
    problems: dict[Line, str] = {}
    rows: dict[str, Row] = {}
    lines_of: dict[str, list[Line]] = defaultdict(list)
    with Ledger(results.root) as ledger:
        matcher = _Matcher(table, results, store, ledger)
        for line in (Line(number, *values) for number, values in cells if values[1]):
            try:
                if line.decision.lower() not in _VERDICTS:
                    raise _LeftOut(f"{line.decision!r} is not accept, reject or fix")
                row = matcher.row(line)
                rows[row.key] = row
                lines_of[row.key].append(line)
            except _LeftOut as reason:
                problems[line] = str(reason)
    changes = results.changes(rows.values())
    intake = Intake()
    with store.transaction():
        stored = store.decisions()
        for key, lines in lines_of.items():
            verdict, *others = {_VERDICTS[line.decision.lower()] for line in lines}
            time = _time(lines[-1].time)
            if others or key in changes:
                problems |= dict.fromkeys(lines, changes.get(key, "another line decides it otherwise"))
            elif _is_news(stored.get(key, Decision()), verdict, time):
                store.add(key, Decision(verdict).signed(lines[-1].reviewer or reviewer, time))
                intake.taken.append(key)
    intake.left_out = [f"{line}: {problems[line]}" for line in sorted(problems)]
    return intake

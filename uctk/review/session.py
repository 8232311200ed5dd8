"""What the page's requests do, apart from HTTP."""

import json
import logging
import os
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from uctk.core.errors import InputError, UctkError
from uctk.core.records import Row, UInt8Array
from uctk.review.audit import Audit, Rows
from uctk.review.certificate import Certificate
from uctk.review.publish import is_published, publish, unchanged_rows
from uctk.review.sources import ALL_CLASSES, ScoredRun, Source
from uctk.review.store import Decision, Store, Verdict
from uctk.review.tables import Intake, take_in
from uctk.score.results import Results
from uctk.settings import AuditSettings

log = logging.getLogger(__name__)

_DRAWN_AHEAD = 3
"""So that the page can load their pictures while the reviewer looks at this one."""
_KEPT_FOR_A_TAB = 2
"""The mask on show and the next, so that the page need not ask before it moves on."""
_KEPT_FOR_A_TAB_SECONDS = 120
_ROWS_PER_QUIET_SECOND = 2000


class Session:
    """The decisions on one source. Threads may share it."""

    def __init__(self, source: Source, store: Store) -> None:
        self.store = store
        self._use(source)

    def _use(self, source: Source) -> None:
        self._rows = {row.key: row for row in source.rows if row.mask}
        self.source = source

    def row(self, key: str) -> Row:
        """`key` is any JSON spelling of a `Row.key`."""
        with suppress(ValueError, KeyError, RecursionError):
            return self._rows[json.dumps(json.loads(key))]
        raise InputError("this mask is not among the results any more. Reload this page")

    def refresh(self) -> None:
        """Before the page is loaded."""

    def decided(self) -> None:
        """After a decision."""

    def close(self) -> None:
        pass

    def news(self, after: int) -> dict[str, Any]:
        """The decisions since a line of the log, from any tab or command."""
        lines = self.store.log(after)
        return {
            "line": lines[-1][0] if lines else after,
            "decisions": [(line, json.loads(key), decision) for line, key, decision in lines],
        }

    def _check(self, rows: Iterable[Row]) -> None:
        for row in rows:
            self.source.check(row)

    def decide(
        self, targets: Sequence[tuple[str, int | None]], verdict: Verdict | None, reviewer: str
    ) -> None:
        """Each target is a key and, for one slice of a volume, its index."""
        verdicts: dict[str, dict[int, Verdict | None]] = defaultdict(dict)
        for key, index in targets:
            row = self.row(key)
            indices = range(row.slices or 1) if index is None else [slice_of(row, index)]
            verdicts[row.key] |= dict.fromkeys(indices, verdict)
        self._check(self._rows[key] for key in verdicts)
        with self.store.transaction():
            stored = self.store.decisions()
            for key, of_slices in verdicts.items():
                decision = stored.get(key, Decision()).with_verdicts(of_slices, self._rows[key].slices or 1)
                self.store.add(key, decision.signed(reviewer))
        self.decided()

    def restore(self, lines: Sequence[tuple[str, int]]) -> None:
        """Makes each key's decision what it was at a line of the log. Line 0 is no decision."""
        with self.store.transaction():
            for key, line in lines:
                key = self.row(key).key
                self.store.add(key, self.store.decision_at(line, key))
        self.decided()

    def labels(self, row: Row, index: int, correction: int = 0) -> UInt8Array:
        """What the page draws and edits: a correction, or the model's mask of the row's class."""
        labels = self.store.correction(correction) if correction else self.source.mask(row, index)
        if row.class_name == ALL_CLASSES:
            return labels
        label = self.source.classes.index(row.class_name) + 1
        return (labels == label) * np.uint8(label)

    def correct(self, row: Row, index: int, pixels: bytes, reviewer: str) -> None:
        self._check([row])
        original = self.labels(row, index)
        if len(pixels) != original.size:
            raise InputError(f"the correction has {len(pixels)} pixels, and the mask {original.size}")
        labels = np.frombuffer(pixels, np.uint8).reshape(original.shape)
        if labels.max() > len(self.source.classes):
            raise InputError("the correction has a label that is no class")
        with self.store.transaction():
            before = self.store.decisions().get(row.key, Decision())
            decision = before.with_verdicts({index: None}, row.slices or 1)
            if np.array_equal(labels, original):
                decision = decision.with_verdicts({index: "accept"}, row.slices or 1)
            else:
                decision = decision.with_verdicts({index: "corrected"}, row.slices or 1)
                corrections = decision.corrections | {index: self.store.add_correction(labels)}
                decision = msgspec.structs.replace(decision, corrections=corrections)
            self.store.add(row.key, decision.signed(reviewer))
        self.decided()


def slice_of(row: Row, index: int) -> int:
    if not 0 <= index < (row.slices or 1):
        raise InputError(f"it has no slice {index}")
    return index


class RunSession(Session):
    """A scored OUT also has an audit, and tables that must follow the decisions."""

    source: ScoredRun

    def __init__(self, source: ScoredRun, store: Store) -> None:
        super().__init__(source, store)
        self._loaded_at = self._stamp()
        self._publishing = threading.RLock()
        self._timer: threading.Timer | None = None
        self._audit: Audit | None = None
        self._unchanged: Rows | None = None
        self._shown: dict[str, tuple[list[str], float]] = {}
        """The keys that are kept for each auditing tab, and until when."""
        if not is_published(store):  # The last server was killed.
            self.decided()

    def _stamp(self) -> int | None:
        with suppress(OSError):
            return (self.source.folder / "run.json").stat().st_mtime_ns
        return None

    def refresh(self) -> None:
        # While `score` runs, the rows stay as they were. Each is checked before it is shown.
        with self._publishing, suppress(UctkError):
            if (stamp := self._stamp()) != self._loaded_at:
                self._use(ScoredRun(Results(self.source.folder)))
                self._loaded_at = stamp
                self._unchanged = None

    def decided(self) -> None:
        """Rewriting the tables takes seconds in a large run, so it waits for a pause."""
        if self._timer:
            self._timer.cancel()
        self._timer = threading.Timer(2 + len(self._rows) / _ROWS_PER_QUIET_SECOND, self._publish_or_warn)
        self._timer.daemon = True
        self._timer.start()

    def _publish_or_warn(self) -> None:
        try:
            self.publish()
        except (UctkError, OSError) as error:
            log.warning("The decisions are saved, but scores.csv does not show them yet: %s", error)

    def publish(self) -> None:
        with self._publishing:
            if not is_published(self.store):
                results = Results(self.source.folder)
                self._unchanged = unchanged_rows(results)
                publish(results, self.store, self._unchanged)

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._publish_or_warn()

    def take_in(self, table: bytes, saved_at_seconds: int, reviewer: str) -> Intake:
        with self._publishing, tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / "table.csv"
            path.write_bytes(table)
            os.utime(path, (saved_at_seconds + 1,) * 2)
            try:
                intake = take_in(path, Results(self.source.folder), self.store, reviewer)
            except UctkError as error:
                raise UctkError(str(error).replace(str(path), "The table")) from error
        self.decided()
        return intake

    def _auditable(self) -> Rows:
        if self._unchanged is None:
            self._unchanged = unchanged_rows(self.source.results)
        return self._unchanged

    def open_audit(self, settings: AuditSettings) -> None:
        self._unchanged = None
        rows = self._auditable()
        with self._publishing, self.store.transaction():
            Audit.open(self.store, rows, settings)
            self.store.mark_unpublished()
        self.decided()

    def leave_audit(self, tab: str) -> None:
        with self.store.transaction():
            self._shown.pop(tab, None)

    def _to_judge(self, audit: Audit, count: int) -> list[str]:
        """What a table skipped comes first, since it counts as bad until somebody judges it."""
        rows = self._auditable()
        waiting = audit.draw(rows, count)
        if changed := self.source.results.changes(waiting[:count]):
            self._unchanged = {key: row for key, row in rows.items() if key not in changed}
            return self._to_judge(audit, count)
        skipped = [audit.keys[position] for position in audit.draws.skipped(audit.verdicts())]
        return [key for key in dict.fromkeys(skipped + [row.key for row in waiting]) if key in rows]

    def audit_step(self, tab: str) -> dict[str, Any] | None:
        """The progress, and the rows that this tab should judge next. None before an audit is begun."""
        with self.store.transaction():
            self._audit = Audit.current(self.store, self._audit)
            if self._audit is None:
                return None
            kept, _ = self._shown.pop(tab, ([], 0))
            taken = {key for keys, until in self._shown.values() if time.monotonic() < until for key in keys}
            to_judge = self._to_judge(self._audit, 1 + _DRAWN_AHEAD + len(taken))
            free = [key for key in to_judge if key not in taken] or to_judge
            free.sort(key=lambda key: key not in kept)
            self._shown[tab] = free[:_KEPT_FOR_A_TAB], time.monotonic() + _KEPT_FOR_A_TAB_SECONDS
            progress = Certificate.of(self._audit, self._auditable()).progress(is_over=not free)
        return progress | {"next": [json.loads(key) for key in free[: 1 + _DRAWN_AHEAD]]}

    def forecast(self) -> dict[str, int] | None:
        return Certificate.of(self._audit, self._auditable()).forecast() if self._audit else None

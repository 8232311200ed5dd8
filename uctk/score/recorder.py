"""Moves results into view and into the journal, about once a second."""

import errno
import time

from uctk.core.records import Array
from uctk.score.journal import Result
from uctk.score.output import Output
from uctk.score.scorer import RunStats, error_rows

_COMMIT_SECONDS = 1.0
_REFUSED_NAME = (errno.ENAMETOOLONG, errno.EISDIR, errno.ENOTDIR, errno.EEXIST, errno.EINVAL)


class Recorder:
    def __init__(self, output: Output, stats: RunStats) -> None:
        self._output = output
        self._stats = stats
        self.signatures: dict[str, Array] = {}
        self._waiting: list[Result] = []
        self._flushed = time.monotonic()

    def add(self, result: Result) -> None:
        self._waiting.append(result)
        if result.signature is not None:
            self.signatures[result.name] = result.signature
        if time.monotonic() - self._flushed > _COMMIT_SECONDS:
            self.flush()

    def _note_outcome(self, result: Result, name: str, outcome: str | OSError | None) -> None:
        if isinstance(outcome, OSError):
            if outcome.errno not in _REFUSED_NAME:  # Such a name fails one input. A full disk stops the run.
                raise outcome
            classes = [row.class_name for row in result.rows]
            reason = f"its results cannot be written: {outcome.strerror}"
            result.rows = error_rows(classes, result.name, result.rows[0].frame, reason)
            result.segments = []
            result.counts = {}
        elif outcome == name:
            self._output.kept.discard(name)  # It was only cut short.
        else:
            self._output.kept.add(name)
            for row in result.rows:
                if outcome and row.mask == name:
                    row.mask = outcome
                if outcome and row.entropy == name:
                    row.entropy = outcome

    def flush(self) -> None:
        results, self._waiting = self._waiting, []
        files = [(staged, result.name) for result in results for staged in result.files]
        outcomes = iter(self._output.files.place(files))
        journal = self._output.journal
        for result in results:
            for staged in result.files:
                self._note_outcome(result, staged.name, next(outcomes))
            journal.add(result)
        journal.set_note("runtimes", self._stats.runtimes)
        journal.commit()
        self._flushed = time.monotonic()

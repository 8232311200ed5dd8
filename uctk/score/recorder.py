"""Moves results into view and into the journal, in a batch about once a second."""

import errno
import time
from collections.abc import Generator
from contextlib import closing

from uctk.core.parallel import Progress
from uctk.core.records import Array
from uctk.score.journal import Result
from uctk.score.output import Output
from uctk.score.scorer import RunStats, error_rows

_COMMIT_SECONDS = 1.0
_REFUSED_NAME = (errno.ENAMETOOLONG, errno.EISDIR, errno.ENOTDIR, errno.EEXIST, errno.EINVAL)


def _fail(result: Result, error: OSError) -> None:
    """A name that the file system refuses fails one input. A full disk stops the run."""
    if error.errno not in _REFUSED_NAME:
        raise error
    classes = [row.class_name for row in result.rows]
    reason = f"its results cannot be written: {error.strerror}"
    result.rows = error_rows(classes, result.name, result.rows[0].frame, reason)
    result.segments = []
    result.counts = {}


def _redirect(result: Result, name: str, beside: str) -> None:
    """A file of the user's has the name, so the rows point to the one beside it."""
    for row in result.rows:
        if row.mask == name:
            row.mask = beside
        if row.entropy == name:
            row.entropy = beside


def _store(results: list[Result], output: Output, stats: RunStats) -> None:
    files = [(staged, result.name) for result in results for staged in result.files]
    outcomes = iter(output.files.place(files))
    for result in results:
        for staged, outcome in zip(result.files, outcomes, strict=False):
            if isinstance(outcome, OSError):
                _fail(result, outcome)
            elif outcome == staged.name:
                output.kept.discard(staged.name)  # It may only have been cut short.
            else:
                output.kept.add(staged.name)
                _redirect(result, staged.name, outcome or staged.name)
        output.journal.add(result)
    output.journal.set_note("runtimes", stats.runtimes)
    output.journal.commit()


def record_results(
    results: Generator[Result, None, None], output: Output, stats: RunStats, progress: Progress, span: range
) -> dict[str, Array]:
    """Gives the signatures of the labelled inputs. `span` runs from the inputs done before to all."""
    signatures = {}
    waiting: list[Result] = []
    done = span.start
    stored_at = time.monotonic()
    try:
        with closing(results):  # The workers stop before the lock is given up.
            for result in results:
                waiting.append(result)
                if time.monotonic() - stored_at > _COMMIT_SECONDS:
                    batch, waiting = waiting, []
                    _store(batch, output, stats)
                    stored_at = time.monotonic()
                if result.signature is not None:
                    signatures[result.name] = result.signature
                if result.fingerprint:
                    done += 1
                progress("scoring", done, span.stop)
    except KeyboardInterrupt:
        _store(waiting, output, stats)
        raise
    _store(waiting, output, stats)
    return signatures

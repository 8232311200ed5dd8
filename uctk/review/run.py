"""One call of `uctk audit`."""

import itertools
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from uctk.core.errors import UctkError
from uctk.core.files import PathLike
from uctk.core.ownership import Ledger
from uctk.review.audit import Audit
from uctk.review.publish import QUEUE, publish, unchanged_rows
from uctk.review.store import Store, login_name
from uctk.review.tables import Intake, take_in
from uctk.score.results import Results
from uctk.settings import AuditSettings

log = logging.getLogger(__name__)

_MOST_NAMED = 50
_LAST_TABLE = "last table"


@dataclass(frozen=True)
class AuditSummary:
    certificate: dict[str, Any]
    """The contents of certificate.json."""
    intake: Intake
    counts: dict[str, int]
    """Rows of each status."""


def _is_an_answer(table: Path, intake: Intake, store: Store) -> bool:
    """A table that is given again, or that could not be read, skips nothing."""
    saved_at = str(table.stat().st_mtime_ns)
    is_new = store.note(_LAST_TABLE) != saved_at
    store.set_note(_LAST_TABLE, saved_at)
    return bool(intake.taken) or (is_new and not intake.left_out)


def _set_aside_if_filled_in(table: Path, out: Path) -> None:
    """An audit.csv that was filled in where it lies makes way for the next."""
    with Ledger(out) as ledger:
        is_filled_in = ledger.state(QUEUE) == "changed" and table.samefile(out / QUEUE)
    if is_filled_in:
        numbered = (out / f"audit.judged-{number}.csv" for number in itertools.count(1))
        kept = (out / QUEUE).rename(next(path for path in numbered if not path.exists()))
        log.info("Your table is kept as %s.", kept)


def _save_threshold(certificate: dict[str, Any], model: PathLike | None, output: Path) -> None:
    from uctk.calibrate.audit import store_audit_threshold

    if certificate["threshold"] is None:
        raise UctkError(
            f"No masks are certified by a score so far, so there is no threshold to store in {output}."
        )
    learned = (certificate[name] for name in ("model", "score", "threshold", "risk", "decisions"))
    store_audit_threshold(None if model is None else Path(model), output, *learned)


def audit_results(
    out: PathLike,
    decisions: PathLike | None = None,
    settings: AuditSettings = AuditSettings(),
    model: PathLike | None = None,
    save_model: PathLike | None = None,
) -> AuditSummary:
    """Take in `decisions`, then write audit.csv, certificate.json and the statuses.

    `save_model` is a copy of `model`, which scored OUT, that has the audit's threshold.
    """
    if model is not None and save_model is None:
        raise UctkError("An audit runs no model. Give --model only with --save-model.")
    results = Results(out)
    with Store(results.root) as store:
        intake = Intake() if decisions is None else take_in(Path(decisions), results, store, login_name())
        for problem in intake.left_out[:_MOST_NAMED]:
            log.warning("Left out of %s: %s.", decisions, problem)
        if intake.left_out[_MOST_NAMED:]:
            log.warning("%d more lines were left out.", len(intake.left_out) - _MOST_NAMED)
        rows = unchanged_rows(results)
        with store.transaction():
            audit = Audit.open(store, rows, settings)
            if decisions is not None and _is_an_answer(Path(decisions), intake, store):
                audit.after_table(intake.taken)
        if decisions is not None:
            _set_aside_if_filled_in(Path(decisions), results.root)
        certificate = publish(results, store, rows, in_tables=True)
    assert certificate
    if save_model is not None:
        _save_threshold(certificate, model, Path(save_model))
    return AuditSummary(certificate, intake, results.run["counts"])

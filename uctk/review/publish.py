"""Brings OUT in line with its store: the statuses, corrections/, audit.csv and certificate.json."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from uctk.core.files import encode_json
from uctk.core.ownership import OwnedFolder
from uctk.core.pictures import encode_image
from uctk.core.records import Row, Status
from uctk.data.tables import write_table
from uctk.review.audit import Audit, Rows
from uctk.review.certificate import Certificate
from uctk.review.store import Decision, Store
from uctk.score.layout import stem
from uctk.score.report.page import CERTIFIED, DECIDED_BY, NOT_CERTIFIED
from uctk.score.results import Results

QUEUE = "audit.csv"
CERTIFICATE = "certificate.json"
_AUDIT_FILES = "/audit"
_CORRECTIONS = "/corrections"


def unchanged_rows(results: Results) -> dict[str, Row]:
    changes = results.changes(results.rows)
    return {key: row for row in results.rows if row.mask and (key := row.key) not in changes}


def is_published(store: Store) -> bool:
    store.decisions()
    return store.last_line == store.published_line()


def _status(decision: Decision) -> tuple[Status, str]:
    """scores.csv describes the model's masks, so one that was corrected is not `ok`."""
    assert decision.verdict
    return "ok" if decision.verdict == "accept" else "review", DECIDED_BY[
        decision.verdict
    ] + decision.reviewer


def _write_corrections(
    folder: OwnedFolder, store: Store, rows: Rows, decisions: Mapping[str, Decision], classes: tuple[str, ...]
) -> None:
    wanted = {}
    for key, decision in decisions.items():
        for index, number in decision.corrections.items():
            row = rows[key]
            name = stem(row.path, index if row.slices else row.frame)
            label = f".{classes.index(row.class_name) + 1}" if len(classes) > 1 else ""
            wanted[f"corrections/{name}{label}.png"] = number
    for name in set(folder.names(_CORRECTIONS)).difference(wanted):
        folder.remove(name)
    for name, number in wanted.items():
        pixels = (store.correction(number) > 0) * np.uint8(255)
        folder.write_bytes(name, encode_image(pixels, ".png"), _CORRECTIONS)


def publish(results: Results, store: Store, rows: Rows, in_tables: bool = False) -> dict[str, Any] | None:
    """Gives the certificate, if there is an audit. `in_tables` draws a table's worth for audit.csv."""
    with store.transaction():
        decisions = {key: value for key, value in store.decisions().items() if value.verdict and key in rows}
        last_line = store.last_line
        audit = Audit.current(store)
        waiting = audit.draw(rows, None if in_tables else 1) if audit else []
        certificate = audit and Certificate.of(audit, rows)
    statuses = {key: _status(decision) for key, decision in decisions.items()}
    record = None
    if certificate:
        record = certificate.record(rows, decisions, results.run["model"]["hash"], is_over=not waiting)
        certified: dict[str, tuple[Status, str]] = dict.fromkeys(certificate.keys, ("ok", CERTIFIED))
        note = f"ok means certified by the audit, or accepted by a person. {certificate.statement}"
        results.set_statuses(certified | statuses, NOT_CERTIFIED, note)
    else:
        results.set_statuses(statuses)
    with OwnedFolder(results.root) as folder:
        _write_corrections(folder, store, rows, decisions, results.classes)
        if record:
            folder.write_bytes(CERTIFICATE, encode_json(record), _AUDIT_FILES)
            lines = ({"path": row.path, "frame": row.frame, "class": row.class_name} for row in waiting)
            with folder.writing(QUEUE, _AUDIT_FILES) as partial:
                write_table(partial, ("path", "frame", "class", "decision"), lines)
    store.mark_published(last_line)
    return record

"""report.html: one file that opens from disk, with the images beside it loaded as they are shown."""

import json
import os
from collections.abc import Iterable, Iterator
from typing import Any
from urllib.parse import quote

import jinja2
from markupsafe import Markup

from uctk.core.files import atomic
from uctk.core.records import Row
from uctk.data.tables import cell
from uctk.score.layout import Layout, stem

_NUMBERS = (
    "segment_entropy", "predicted_dice", "predicted_dice_low", "predicted_dice_high", "ood_score", "dice",
    "area_px", "area_mm2", "volume_mm3",
)  # fmt: skip
_FIELDS = ("path", "csv_path", "frame", "name", "status", "reason", "url", *_NUMBERS)


def _script_safe(value: Any) -> Markup:
    """JSON that cannot end its script element, whatever a file is called."""
    return Markup(json.dumps(value, separators=(",", ":")).replace("<", "\\u003c"))


def _records(rows: Iterable[Row]) -> Iterator[Markup]:
    for row in rows:
        url = quote(os.fsencode(stem(row.path, row.frame))) if row.mask else None
        typed = cell("path", row.path)
        numbers = (value and round(value, 4) for value in (getattr(row, name) for name in _NUMBERS))
        yield _script_safe(
            [
                row.path,
                typed if typed != row.path else None,
                row.frame,
                row.class_name,
                row.status,
                row.reason,
                url,
                *numbers,
            ]
        )


def write_report(
    layout: Layout, rows: Iterable[Row], run: dict[str, Any], metrics: dict[str, Any] | None
) -> None:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("uctk.score.report", "assets"), autoescape=True
    )
    classes = run["model"]["classes"]
    facts = {
        "fields": _FIELDS,
        "classes": classes,
        "csv_classes": [cell("class", name) for name in classes],
        "model": run["model"]["hash"],
    }
    parts = environment.get_template("report.html").generate(
        run=run,
        metrics=metrics,
        figures=sorted(path.name for path in (layout.root / "figures").glob("*.png")),
        facts=_script_safe(facts),
        records=_records(rows),
    )
    with (
        atomic(layout.root / "report.html", layout.scratch) as partial,
        partial.open("w", encoding="utf-8", errors="backslashreplace") as file,
    ):
        file.writelines(parts)

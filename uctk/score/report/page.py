"""The review page. As report.html it opens from disk, beside its pictures. `uctk review` serves it."""

import functools
import json
import os
from collections.abc import Iterable, Iterator, Sequence
from operator import attrgetter
from pathlib import Path
from typing import Any
from urllib.parse import quote

import jinja2
from markupsafe import Markup

from uctk.core.records import Row
from uctk.data.tables import cell
from uctk.score.layout import stem

CERTIFIED = "certified by the audit"
NOT_CERTIFIED = "the audit has not certified it"
DECIDED_BY = {
    "accept": "accepted by ",
    "reject": "rejected by ",
    "fix": "marked for fixing by ",
    "corrected": "corrected by ",
}
"""The reasons that a review gives to rows. The page on disk reads its decisions back from them."""

_AS_THEY_ARE = (
    "path", "frame", "class_name", "mask_hash", "image_hash", "status", "rule_status", "reason", "area_px",
    "slices", "preview_slice", "priority",
)  # fmt: skip
_ROUNDED = (
    "segment_entropy", "predicted_dice", "predicted_dice_low", "predicted_dice_high", "ood_score", "dice",
    "area_mm2", "volume_mm3",
)  # fmt: skip
_ON_DISK = ("csv_path", "preview", "mask", "entropy")
_ROWS_PER_LINE = 1000


def mask_id(row: Row) -> str:
    """Names a row's exact mask and image in a table. The letter keeps spreadsheets from reading a number."""
    return f"m{row.mask_hash}-{row.image_hash}"


def _script_safe(value: Any) -> Markup:
    """JSON that cannot end its script element, whatever a file is called."""
    return Markup(json.dumps(value, separators=(",", ":")).replace("<", "\\u003c"))


def _on_disk(row: Row) -> list[str | None]:
    """None stands for what the page can work out: the path as it is, or a file at its usual place."""
    typed = cell("path", row.path)
    values = [None if typed == row.path else typed]
    if row.mask and row.entropy:
        name = stem(row.path, row.frame)
        files = (row.mask, f"masks/{name}.png"), (row.entropy, f"entropy/{name}.png")
        values.append(quote(os.fsencode(name)))
        values += [None if file == usual else quote(os.fsencode(file)) for file, usual in files]
    return values


def _records(rows: Iterable[Row], is_served: bool) -> Iterator[Markup]:
    as_they_are = attrgetter(*_AS_THEY_ARE)
    rounded = attrgetter(*_ROUNDED)
    records = []
    for row in rows:
        numbers = [value and round(value, 4) for value in rounded(row)]
        records.append([*as_they_are(row), *numbers, *(() if is_served else _on_disk(row))])
        if len(records) == _ROWS_PER_LINE:
            yield _script_safe(records)
            records = []
    yield _script_safe(records)


@functools.cache
def _template() -> jinja2.Template:
    loader = jinja2.PackageLoader("uctk.score.report", "assets")
    return jinja2.Environment(loader=loader, autoescape=True).get_template("page.html")


def _asset(name: str) -> Markup:
    return Markup((Path(__file__).with_name("assets") / name).read_text(encoding="utf-8"))


def render(
    rows: Iterable[Row],
    run: dict[str, Any],
    metrics: dict[str, Any] | None,
    figures: Sequence[str],
    served: dict[str, Any] | None = None,
) -> Iterator[str]:
    """`rows` come worst first. `served` holds what the page needs to know of its server, if it has one."""
    classes = run["model"]["classes"]
    facts = {
        "fields": (*_AS_THEY_ARE, *_ROUNDED, *_ON_DISK),
        "classes": classes,
        "csv_classes": [cell("class", name) for name in classes],
        "model": run["model"].get("hash"),
        "certified": CERTIFIED,
        "decided_by": DECIDED_BY,
        "served": served,
        "is_comparison": "comparison" in run,
    }
    return _template().generate(
        run=run,
        metrics=metrics,
        figures=figures,
        served=served,
        facts=_script_safe(facts),
        records=_records(rows, is_served=served is not None),
        asset=_asset,
    )


def write_page(
    path: Path,
    rows: Iterable[Row],
    run: dict[str, Any],
    metrics: dict[str, Any] | None,
    figures: Sequence[str],
) -> None:
    with path.open("w", encoding="utf-8", errors="backslashreplace") as file:
        file.writelines(render(rows, run, metrics, figures))

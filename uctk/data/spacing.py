"""The size of a pixel, as the user gives it for files that do not state it."""

import dataclasses
import logging
import re
from collections.abc import Sequence
from pathlib import Path

from uctk.core.errors import UctkError, some
from uctk.data.datasets.item import Item
from uctk.data.tables import read_by_path
from uctk.settings import SpacingSettings

log = logging.getLogger(__name__)

_NUMBER = r"([+-]?(?:\d+[.,]?\d*|[.,]\d+)(?:e[+-]?\d+)?)"
_SPACING = re.compile(rf"{_NUMBER}(?:\s*[x\u00d7\\,; ]\s*{_NUMBER})??\s*(?:mm)?", re.IGNORECASE)
_ONE_NUMBER_OR_TWO = re.compile(r"[1-9]\d*,\d+")
_SMALLEST_MM = 1e-4
_LARGEST_MM = 100


def _parse(text: str, source: str) -> tuple[float, float]:
    """One number, or those between rows and between columns."""
    if match := _SPACING.fullmatch(text.strip()):
        rows, columns = (float(number.replace(",", ".")) for number in (match[1], match[2] or match[1]))
        if min(rows, columns) >= _SMALLEST_MM and max(rows, columns) <= _LARGEST_MM:
            return rows, columns
    raise UctkError(
        f"{source} is {text!r}. A spacing is a pixel's side in mm, from {_SMALLEST_MM:g} to {_LARGEST_MM}: "
        "0.12, or 0.12x0.15 for its height and width."
    )


def _from_table(items: Sequence[Item], table: Path, column: str) -> list[Item]:
    names = [item.name for item in items]
    cells = read_by_path(table, names, column, root=items[0].root, other_rows=True, empty_cells=True)
    if not cells:
        raise UctkError(f"{table} lists none of the inputs. Give each path from the folder of the inputs.")
    if missing := [name for name in names if name not in cells]:
        message = "%s has no spacing for %d input(s), which get sizes in mm only if they state a spacing: %s."
        log.warning(message, table, len(missing), some(missing, 3))
    spacings = {name: _parse(text, f"In {table}, the `{column}` of {name}") for name, text in cells.items()}
    return [dataclasses.replace(item, spacing=spacings.get(item.name)) for item in items]


def with_spacing(items: Sequence[Item], settings: SpacingSettings) -> list[Item]:
    """A table's row names one file, so it beats that file's own spacing. One value for all does not."""
    if settings.spacing is None:
        return list(items)
    given = str(settings.spacing)
    if _ONE_NUMBER_OR_TWO.fullmatch(given):
        raise UctkError(
            f"spacing {given} could be one number or two. "
            f"Write {given.replace(',', '.')} or {given.replace(',', 'x')}."
        )
    if _SPACING.fullmatch(given.strip()):
        spacing = _parse(given, "spacing")
        return [dataclasses.replace(item, default_spacing=spacing) for item in items]
    if not Path(given).exists():
        raise UctkError(f"spacing {given!r} is neither a size in mm, such as 0.12, nor a table that exists.")
    return _from_table(items, Path(given), settings.spacing_column)

"""Which group each input is in."""

import contextlib
from collections.abc import Mapping, Sequence
from pathlib import Path

from uctk.core.errors import InputError, UctkError
from uctk.core.parallel import Progress
from uctk.data.datasets.item import Item
from uctk.data.readers.scans import format_of, reading, sniff
from uctk.data.tables import read_by_path
from uctk.settings import BreakdownSettings

UNKNOWN = "(unknown)"
_FROM_DICOM = ("scanner", "month")


def _acquisitions(items: Sequence[Item], progress: Progress) -> dict[str, dict[str, str | None]]:
    from uctk.data.readers.dicom.acquisition import acquisition  # pydicom is slow to import

    by_name = {}
    for done, item in enumerate(items, start=1):
        with contextlib.suppress(InputError), reading():  # The run has an error row for such a file.
            if "dicom" in (format_of(item.name), sniff(item.path)):
                by_name[item.name] = acquisition(item.path)
        progress("reading headers", done, len(items))
    return by_name


def _from_table(items: Sequence[Item], table: Path, column: str) -> dict[str, str]:
    names = [item.name for item in items]
    cells = read_by_path(table, names, column, root=items[0].root, other_rows=True, empty_cells=True)
    if not any(cells.values()):
        raise UctkError(
            f"{table} gives none of the inputs a `{column}`. Give each path from the folder of the inputs."
        )
    spellings: dict[str, str] = {}
    return {name: spellings.setdefault(cell.casefold(), cell) for name, cell in cells.items()}


def group_names(items: Sequence[Item], settings: BreakdownSettings, progress: Progress) -> dict[str, str]:
    """By each input's name. With a table, every key but `folder` is a column of it."""
    keys = [key.lower() for key in settings.by]
    reads_dicom = not settings.table and any(key in _FROM_DICOM for key in keys)
    acquisitions = _acquisitions(items, progress) if reads_dicom else {}

    def values_of(key: str) -> Mapping[str, str | None]:
        if key == "folder":
            return {item.name: item.name.rpartition("/")[0] or "." for item in items}
        if settings.table:
            return _from_table(items, Path(settings.table), key)
        if key not in _FROM_DICOM:
            raise UctkError(f"`{key}` is not folder, scanner or month. If it is a column, give its --table.")
        values = {name: stated[key] for name, stated in acquisitions.items()}
        if not any(values.values()):
            raise UctkError(
                f"No DICOM file in {items[0].root} states its {key}, or the files are out of reach. "
                f"Give a --table with the columns `path` and `{key}`."
            )
        return values

    columns = [values_of(key) for key in keys]
    return {item.name: ", ".join(column.get(item.name) or UNKNOWN for column in columns) for item in items}

"""CSV in both directions: as spreadsheets save it, and so that spreadsheets leave it as it is."""

import codecs
import csv
import io
import re
import shutil
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from uctk.core.errors import UctkError, some
from uctk.core.files import atomic
from uctk.data.names import Finder, tidy

PATH_COLUMNS = frozenset({"path", "mask", "entropy", "a", "b"})
_PATH_HEADINGS = ("path", "file", "filename", "file_name", "image")
_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_MONTH = "jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec"
_NUMBER_OR_DATE = re.compile(rf"(?:[\d\s.,:/%$()e+-]|{_MONTH})+|true|false", re.IGNORECASE)


def cell(column: str, value: Any) -> str:
    if value is None:
        return ""
    if isinstance(value, float):
        return f"{value:.6g}"
    if not isinstance(value, str):
        return str(value)
    if column in PATH_COLUMNS:
        # With ./ in front it is still the file's path, and no longer a formula, number or date.
        return f"./{value}" if _FORMULA.match(value) or _NUMBER_OR_DATE.fullmatch(value) else value
    return f"'{value}" if _FORMULA.match(value) else value


def write_table(
    path: Path, columns: Sequence[str], rows: Iterable[Mapping[str, Any]], scratch: Path | None = None
) -> None:
    """UTF-8. Where it is not plain ASCII it gets the byte-order mark that Excel needs."""
    with atomic(path, scratch) as partial, tempfile.TemporaryFile(dir=partial.parent) as body:
        text = io.TextIOWrapper(body, "utf-8", "backslashreplace", newline="")
        writer, plain = csv.writer(text), True
        writer.writerow(columns)
        for row in rows:
            cells = [cell(column, row.get(column)) for column in columns]
            plain = plain and all(map(str.isascii, cells))
            writer.writerow(cells)
        text.detach()
        body.seek(0)
        with partial.open("wb") as file:
            file.write(b"" if plain else codecs.BOM_UTF8)
            shutil.copyfileobj(body, file)


def _heading(text: str) -> str:
    heading = re.sub(r"[\s_-]+", "_", tidy(text).lower())
    return "path" if heading in _PATH_HEADINGS else heading


def read_table(path: Path, columns: Sequence[str]) -> list[tuple[int, list[str]]]:
    """Line numbers and the cells of `columns`. Lines above the header and empty rows are skipped."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise UctkError(f"{path} is not UTF-8 text. Save it as 'CSV UTF-8'.") from error
    wanted = [_heading(column) for column in columns]
    layouts = []
    try:
        for delimiter in ",;\t|":
            reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
            for row in reader:
                headings = [_heading(value) for value in row]
                if set(wanted) <= set(headings):
                    layouts.append((reader.line_num, headings, [(reader.line_num, r) for r in reader]))
    except csv.Error as error:
        raise UctkError(f"{path} is not a CSV table: {error}") from error
    if not layouts:
        raise UctkError(f"{path} has no header row with the column(s) {', '.join(columns)}.")
    _, headings, rows = min(layouts, key=lambda layout: layout[0])
    if repeated := [column for column in wanted if headings.count(column) > 1]:
        raise UctkError(f"{path} has more than one column for `{repeated[0]}`. Keep one.")
    places = [headings.index(column) for column in wanted]
    table = [(line, [tidy(row[i]) if i < len(row) else "" for i in places]) for line, row in rows]
    return [(line, row) for line, row in table if any(row) and list(map(_heading, row)) != wanted]


def read_by_path(path: Path, names: Iterable[str], column: str | None = None) -> dict[str, str]:
    """A column's value for each listed input."""
    finder = Finder(names)
    values: dict[str, str] = {}
    unknown = []
    for line, (typed, *rest) in read_table(path, ["path", column] if column else ["path"]):
        found = finder.find(typed)
        if not found:
            unknown.append(f"{typed!r} (line {line})")
            continue
        if len(found) > 1:
            raise UctkError(f"{path}, line {line}: {typed!r} could be {some(sorted(found))}.")
        name, value = min(found), "".join(rest)
        if column and not value:
            raise UctkError(f"{path}, line {line}: the `{column}` of {typed!r} is empty.")
        if values.setdefault(name, value) != value:
            raise UctkError(f"{path}, line {line}: {typed!r} is both {values[name]!r} and {value!r}.")
    if unknown:
        raise UctkError(f"{path} lists files that are not among the inputs: {some(unknown)}.")
    return values

"""CSV in both directions: as spreadsheets save it, and so that spreadsheets leave it as it is."""

import codecs
import csv
import io
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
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


def write_table(path: Path, columns: Sequence[str], rows: Iterable[Mapping[str, Any]]) -> None:
    """UTF-8. Where it is not plain ASCII it gets the byte-order mark that Excel needs."""
    with atomic(path) as partial, tempfile.TemporaryFile(dir=partial.parent) as body:
        text = io.TextIOWrapper(body, "utf-8", "backslashreplace", newline="")
        writer = csv.writer(text)
        is_ascii = all(map(str.isascii, columns))
        writer.writerow(columns)
        for row in rows:
            cells = [cell(column, row.get(column)) for column in columns]
            is_ascii = is_ascii and all(map(str.isascii, cells))
            writer.writerow(cells)
        text.detach()
        body.seek(0)
        with partial.open("wb") as file:
            file.write(b"" if is_ascii else codecs.BOM_UTF8)
            shutil.copyfileobj(body, file)


def _heading(text: str) -> str:
    heading = re.sub(r"[\s_-]+", "_", tidy(text).lower())
    return "path" if heading in _PATH_HEADINGS else heading


def read_text(path: Path, remedy: str = "Save it as UTF-8.") -> str:
    """Any text file of the user's."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        text = None
    except OSError as error:
        raise UctkError(f"{path} cannot be read: {error.strerror}.") from error
    if text is None or "\0" in text:  # UTF-16 with no byte-order mark decodes, with a zero after each letter.
        raise UctkError(f"{path} is not UTF-8 text: it has another encoding, or is not text. {remedy}")
    return text


def _find_header(
    text: str, wanted: Sequence[str]
) -> tuple[list[str], Iterator[tuple[int, list[str]]]] | None:
    """The first row that has the `wanted` headings under any delimiter, and the numbered rows after it."""
    candidates = []
    for delimiter in ",;\t|":
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        for row in reader:
            headings = [_heading(value) for value in row]
            if set(wanted) <= set(headings):
                candidates.append((reader.line_num, headings, reader))
                break
    if not candidates:
        return None
    _, headings, rows = min(candidates, key=lambda candidate: candidate[0])
    return headings, ((rows.line_num, row) for row in rows)


def read_table(
    path: Path, columns: Sequence[str], optional: Sequence[str] = ()
) -> list[tuple[int, list[str]]]:
    """Line numbers and the cells of `columns`, then of `optional`, which are empty if the table lacks them.

    Lines above the header, empty rows and repeats of the header are skipped.
    """
    text = read_text(path, "Save it as 'CSV UTF-8'.")
    wanted = [_heading(column) for column in (*columns, *optional)]
    required = wanted[: len(columns)]
    table = []
    try:
        if (header := _find_header(text, required)) is None:
            raise UctkError(f"{path} has no header row with the column(s) {', '.join(columns)}.")
        headings, rows = header
        if repeated := [column for column in wanted if headings.count(column) > 1]:
            raise UctkError(f"{path} has more than one column for `{repeated[0]}`. Keep one.")
        for line, row in rows:
            by_heading = dict(zip(headings, row, strict=False))
            cells = [tidy(by_heading.get(column, "")) for column in wanted]
            if any(cells) and [_heading(value) for value in cells[: len(columns)]] != required:
                table.append((line, cells))
    except csv.Error as error:
        raise UctkError(f"{path} is not a CSV table: {error}") from error
    return table


def read_by_path(
    path: Path,
    names: Iterable[str],
    column: str | None = None,
    root: Path | None = None,
    other_rows: bool = False,
    empty_cells: bool = False,
) -> dict[str, str]:
    """A column's value for each listed input. `root` is the folder that the names start from.

    A row that fits no input is an error, unless the table may have `other_rows`. So is one with no
    value, unless it may have `empty_cells`.
    """
    rows = read_table(path, ["path", column] if column else ["path"])
    finder = Finder(names, root)
    matches = finder.find_all(cells[0] for _, cells in rows)
    values: dict[str, str] = {}
    unknown = []
    for line, cells in rows:
        typed = cells[0]
        value = cells[1] if column else ""
        if not matches[typed]:
            unknown.append((typed, line))
            continue
        if len(matches[typed]) > 1:
            raise UctkError(f"{path}, line {line}: {typed!r} could be {some(sorted(matches[typed]))}.")
        if column and not value:
            if empty_cells:
                continue
            raise UctkError(f"{path}, line {line}: the `{column}` of {typed!r} is empty.")
        (name,) = matches[typed]
        if values.setdefault(name, value) != value:
            raise UctkError(f"{path}, line {line}: {typed!r} is both {values[name]!r} and {value!r}.")
    if unknown and not other_rows:
        described = [f"{finder.explain(typed)} on line {line}" for typed, line in unknown]
        raise UctkError(
            f"{path} lists files that are not among the inputs: {some(described)}. "
            "Give each path from the folder of the inputs, or remove its row."
        )
    return values

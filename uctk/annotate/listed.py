"""What the table of `annotate import --files` says of each image."""

import contextlib
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from uctk.core.errors import UctkError, some
from uctk.core.records import STATUSES
from uctk.data.annotations.locating import find_paths
from uctk.data.annotations.records import Labelled
from uctk.data.names import Finder
from uctk.data.tables import read_table

Verdict = Literal["reject", "fix", "listed", "accept"]
"""`listed` is a row with no decision. Of an image's rows, the first of these in this order counts."""
_VERDICTS: tuple[Verdict, ...] = ("reject", "fix", "listed", "accept")


def _has_column(table: Path, column: str) -> bool:
    try:
        read_table(table, [column])
    except UctkError:
        return False
    return True


def _frame_number(text: str, place: str) -> int | None:
    with contextlib.suppress(ValueError):
        if not text or float(text).is_integer():
            return int(float(text)) if text else None
    raise UctkError(f"{place}: the frame {text!r} is not a whole number.")


def read_verdicts(table: Path, images: Sequence[Labelled], archive: Path) -> list[Verdict | None]:
    """None for an image that the table does not list. A row with no frame stands for a whole clip."""
    rows = read_table(table, ["path"], optional=["frame", "decision", "reviewed", "status"])
    by_name = defaultdict(set)
    for index, image in enumerate(images):
        for name in filter(None, (image.name, image.source)):
            by_name[name].add(index)
    finder = Finder(by_name, archive)
    matches = find_paths(finder, [cells[0] for _, cells in rows])
    has_decisions = _has_column(table, "decision")
    verdicts = defaultdict[int, list[Verdict]](list)
    unknown = []
    for line, (path, frame, typed, reviewed, status) in rows:
        decision = typed.lower().removesuffix("ed")
        meant = {index for name in matches[path] for index in by_name[name]}
        if len({images[index].source for index in meant}) > 1:
            raise UctkError(f"{table}, line {line}: {path!r} could be {some(sorted(matches[path]))}.")
        if not (meant or has_decisions):
            unknown.append(f"{finder.explain(path)} on line {line}")
        if decision not in ("", "accept", "reject", "fix"):
            raise UctkError(f"{table}, line {line}: the decision {typed!r} is not accept, reject or fix.")
        # A table of uctk's, such as scores.csv, lists images that nobody has looked at.
        is_undecided = has_decisions or reviewed.lower() == "no" or status.lower() in STATUSES
        verdict = next((v for v in _VERDICTS if v == decision), "fix" if is_undecided else "listed")
        number = _frame_number(frame, f"{table}, line {line}")
        for index in meant:
            if number in (None, images[index].frame):
                verdicts[index].append(verdict)
    if unknown:
        raise UctkError(f"{table} lists images that the labels do not have: {some(unknown)}.")
    return [min(verdicts[index], key=_VERDICTS.index, default=None) for index in range(len(images))]

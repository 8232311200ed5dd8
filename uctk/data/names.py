"""Finds what people and other tools mean by the name of a file or of a class."""

import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence

from uctk.core.errors import UctkError, some
from uctk.data.readers.scans import split_name


def tidy(text: str) -> str:
    """Without the spaces and the quote that a spreadsheet may add."""
    return unicodedata.normalize("NFC", text).strip().removeprefix("'")


def _tails(path: str) -> list[str]:
    parts = path.split("/")
    return ["/".join(parts[start:]) for start in range(len(parts))]


class Finder:
    def __init__(self, names: Iterable[str]) -> None:
        self._exact: dict[str, str] = {}
        self._ends: dict[str, set[str]] = defaultdict(set)
        for name in names:
            self._exact[tidy(name)] = name
            for end in _tails(tidy(name).lower()):
                self._ends[end].add(name)
                self._ends[split_name(end)[0]].add(name)

    def find(self, typed: str) -> set[str]:
        """`typed` may be a whole name, a longer path or a name's end, and may leave off the extension."""
        typed = tidy(typed).replace("\\", "/").removeprefix("./")
        whole = ({self._exact[tail]} for tail in _tails(typed) if tail in self._exact)
        return next(whole, self._ends.get(typed.lower(), set()))


def match_classes(found: Iterable[str], classes: Sequence[str], source: object) -> dict[str, str]:
    """Each name as `classes` spells it. Case does not count, unless it tells two classes apart."""
    known = {tidy(name).casefold(): name for name in classes} | {name: name for name in classes}
    matched = {name: known.get(name) or known.get(tidy(name).casefold(), "") for name in found}
    if unknown := [repr(name) for name, match in matched.items() if not match]:
        raise UctkError(f"{source} has the class(es) {some(unknown, 20)}. Expected: {', '.join(classes)}.")
    return matched

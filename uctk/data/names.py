"""The one answer to "which file does this path mean", for typed tables and for annotations."""

import heapq
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, lru_cache
from pathlib import Path
from typing import NamedTuple

from uctk.data.readers.scans import split_name

Parts = tuple[str, ...]
"""A path's folders, then its file name."""

_ESCAPED_BYTE = re.compile(r"\\u(dc[89a-f][0-9a-f])")
"""How a table holds a byte of a file name that is not UTF-8."""
_ABSOLUTE = re.compile(r"[/\\]|[A-Za-z][\w+.-]*:[/\\]")
_GENERIC_FOLDER = re.compile(r"(jpeg)?images?|imgs?|scans?|frames?|data|default|obj_\w+_data", re.IGNORECASE)
"""Tools put images in such folders, so they tell no image from another."""
_UPLOAD = re.compile(r"(?:.*(?:upload|images)/\d+/|(.*/))?[0-9a-f]{8}(?:-|__)([^/]+)")
"""Label Studio keeps an upload in a folder of its own, behind a random prefix."""


def tidy(text: str) -> str:
    """Without the spaces and the quote that a spreadsheet may add."""
    return unicodedata.normalize("NFC", text).strip().removeprefix("'")


def _parts(path: str) -> Parts:
    path = tidy(path)
    if "\\" in path:
        path = _ESCAPED_BYTE.sub(lambda byte: chr(int(byte[1], 16)), path).replace("\\", "/")
    return tuple([part for part in path.split("/") if part not in ("", ".", "..")])


def _as_written(parts: Parts) -> Parts:
    return parts


@lru_cache(maxsize=1024)
def _telling(folders: Parts) -> Parts:
    """Those that tell one image from another, in lower case."""
    return tuple(folder.lower() for folder in folders if not _GENERIC_FOLDER.fullmatch(folder))


def _loosely(parts: Parts) -> Parts:
    """In lower case, and without generic folders."""
    return (*_telling(parts[:-1]), parts[-1].lower())


def _as_uploaded(parts: Parts) -> Parts:
    """Django, under Label Studio, turns spaces into underscores and drops other punctuation."""
    *folders, file = _loosely(parts)
    return (*folders, re.sub(r"[^-\w.]", "", file.replace(" ", "_")))


class _Match(NamedTuple):
    names: set[str]
    moved_from: Parts | None = None
    """The folder that the path has in place of the root, where the two differ."""


class _Index:
    """Names by their whole path and by each end of it, with and without the extension."""

    def __init__(self, names: Iterable[str], spell: Callable[[Parts], Parts]) -> None:
        self.spell = spell
        self.whole: dict[Parts, list[str]] = defaultdict(list)
        for name in names:
            parts = spell(_parts(name) or (name,))
            for file in {parts[-1], split_name(parts[-1])[0]}:
                self.whole[*parts[:-1], file].append(name)

    @cached_property
    def ends(self) -> dict[Parts, list[str]]:
        ends: dict[Parts, list[str]] = defaultdict(list)
        for parts, names in self.whole.items():
            for start in range(1, len(parts)):
                ends[parts[start:]] += names
        return ends


class Finder:
    """Finds names by a path that is theirs, an end of theirs, or theirs with folders in front.

    Every folder that both have must agree, so `p2/a.png` never finds `p1/a.png`. Folders in front are
    compared with `root`, where the names lie. A result of several names means that the path is ambiguous.
    """

    def __init__(self, names: Iterable[str], root: Path | None = None) -> None:
        self._names = set(names)
        self._root = root and Path(os.path.abspath(root))
        self._indexes: dict[Callable[[Parts], Parts], _Index] = {}
        self._first_namesakes: dict[str, list[str]] = {}

    def find(self, typed: str) -> set[str]:
        """For a path that a person typed. It may leave off the extension."""
        return self._typed(typed).names

    def find_label(self, path: str) -> set[str]:
        """For the path in an annotation. Tools also change an extension, add one, or rename an upload."""
        return self._annotated(path).names

    def find_all(self, paths: Iterable[str], annotated: bool = False) -> dict[str, set[str]]:
        """For all the paths of one file, which cannot have more than one folder in place of the root."""
        find = self._annotated if annotated else self._typed
        matches = {path: find(path) for path in paths}
        places = {match.moved_from for match in matches.values() if match.moved_from}
        if places and any(m.names and not m.moved_from and _parts(path)[1:] for path, m in matches.items()):
            places.add(())
        return {
            path: set() if match.moved_from and len(places) > 1 else match.names
            for path, match in matches.items()
        }

    def explain(self, path: str) -> str:
        """A path that found nothing, for a message, with the files that share only its bare name."""
        namesakes = self._namesakes("".join(_parts(path)[-1:]))
        if not namesakes:
            return f"'{path}'"
        root = f"{self._root.name}/" if self._root else ""
        return f"'{path}' (it is not {' or '.join(root + name for name in namesakes)})"

    def _namesakes(self, file: str) -> list[str]:
        """The first two. They are kept, since an archive may have one name in every folder."""
        if file not in self._first_namesakes:
            self._first_namesakes[file] = heapq.nsmallest(2, self.find_label(file))
        return self._first_namesakes[file]

    def _typed(self, typed: str) -> _Match:
        return self._first(typed, [_parts(typed)], (_as_written, _loosely))

    def _annotated(self, path: str) -> _Match:
        match = self._first(path, _with_any_extension(_parts(path)), (_as_written, _loosely))
        if not match.names and (upload := _UPLOAD.fullmatch("/".join(_parts(path)))):
            original = _parts((upload[1] or "") + upload[2])
            return self._first(path, _with_any_extension(original), (_as_written, _loosely, _as_uploaded))
        return match

    def _first(
        self, path: str, forms: Sequence[Parts], spellings: Sequence[Callable[[Parts], Parts]]
    ) -> _Match:
        if path in self._names:
            return _Match({path})
        absolute = bool(_ABSOLUTE.match(tidy(path)))
        for parts in filter(None, forms):
            for spell in spellings:
                for match in self._matches(self._index(spell), parts, absolute):
                    return match
        return _Match(set())

    def _index(self, spell: Callable[[Parts], Parts]) -> _Index:
        if spell not in self._indexes:
            self._indexes[spell] = _Index(self._names, spell)
        return self._indexes[spell]

    def _matches(self, index: _Index, parts: Parts, absolute: bool) -> Iterator[_Match]:
        """The best first."""
        parts = index.spell(parts)
        for start in range(len(parts)):
            if names := index.whole.get(parts[start:]):
                in_front = _telling(parts[:start])
                if self._is_root(in_front):
                    yield _Match(set(names))
                elif (absolute or start < len(parts) - 1) and not self._is_other_folder(in_front[-1]):
                    yield _Match(set(names), in_front)
            if start == 0 and (names := index.ends.get(parts)):
                yield _Match(set(names))

    @cached_property
    def _root_folders(self) -> list[Parts]:
        """As given, and with links followed."""
        roots = (self._root, self._root.resolve()) if self._root else ()
        return [_telling(_parts(str(root))) for root in roots]

    def _is_root(self, folders: Parts) -> bool:
        return not folders or any(root[-len(folders) :] == folders for root in self._root_folders)

    def _is_other_folder(self, folder: str) -> bool:
        """Whether a folder cannot be an earlier name of the root: it is here too, or has another number."""
        own_names = [root[-1] for root in self._root_folders if root]
        if folder in own_names:
            return False
        is_numbered_twin = any(re.sub(r"\d+", "", folder) == re.sub(r"\d+", "", own) for own in own_names)
        return is_numbered_twin or folder in self._folders_here

    @cached_property
    def _folders_here(self) -> set[str]:
        """Those under the root and beside it."""
        folders = {folder.lower() for name in self._names for folder in _parts(name)[:-1]}
        if self._root:
            home = self._root.parent if _GENERIC_FOLDER.fullmatch(self._root.name) else self._root
            for parent in {self._root, self._root.parent, home.parent}:
                folders.update(name.lower() for name in next(os.walk(parent), ("", [], []))[1])
        return folders


def _with_any_extension(parts: Parts) -> list[Parts]:
    """Without its extension, `a.png` also finds `a.jpg`, and `a.dcm.png` finds `a.dcm`."""
    return [parts, (*parts[:-1], split_name(parts[-1])[0])] if parts else []

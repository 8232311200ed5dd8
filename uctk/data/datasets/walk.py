"""Lists the files under a folder that may be inputs, and counts the rest."""

import os
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

from uctk.core.files import STATE_FOLDER
from uctk.core.ownership import Ledger
from uctk.data.readers.scans import sniff, split_name

MAX_DEPTH = 100
OWN_RESULTS = "written by uctk"
_FIRST_RELEASE_RESULT = re.compile(r"(masks|entropy|previews|seg|figures|review/\d+)/.+|curves\.png")
"""The first release kept no record of its files, and wrote only these images."""


def _is_input(entry: os.DirEntry[str]) -> bool:
    known = split_name(entry.name)[1] is not None
    try:
        if entry.is_file():
            return known or sniff(entry) is not None
        return known and entry.is_symlink() and not os.path.exists(entry)
    except OSError:
        return known or not entry.is_symlink()  # It becomes an error row that names the cause.


class _Walk:
    """Folders are named from the root and end in a slash. The root itself is the empty name."""

    def __init__(self, root: Path, left_out: Counter[str], problems: dict[str, str]) -> None:
        self._root = root
        self._left_out = left_out
        self._problems = problems
        self._seen: set[tuple[int, int]] = set()
        self._links: list[str] = []

    def __iter__(self) -> Iterator[str]:
        yield from self._visit("", [])
        while self._links:
            self._links.sort()
            yield from self._visit(self._links.pop(0), [])

    def _entries(self, folder: str) -> Iterator[os.DirEntry[str]]:
        """None of a folder that was listed before, or that cannot be."""
        if folder.count("/") > MAX_DEPTH:
            self._problems[folder[:-1]] = f"the folder lies deeper than the limit of {MAX_DEPTH} folders"
            return
        try:
            status = (self._root / folder).stat()
            if (status.st_dev, status.st_ino) not in self._seen:
                self._seen.add((status.st_dev, status.st_ino))
                with os.scandir(self._root / folder) as entries:
                    yield from entries
        except OSError as error:
            self._problems[folder[:-1]] = f"the folder cannot be read: {error.strerror}"

    def _visit(self, folder: str, owners: list[tuple[str, Ledger]]) -> Iterator[str]:
        """`owners` are the folders above that uctk writes in, with their records."""
        with ExitStack() as stack:
            if os.path.isdir(f"{self._root}/{folder}{STATE_FOLDER}"):
                owners = [*owners, (folder, stack.enter_context(Ledger(self._root / folder)))]
            subfolders = []
            for entry in self._entries(folder):
                name = folder + entry.name
                if entry.name.startswith(".") or entry.name == "__MACOSX":
                    self._left_out["hidden"] += entry.name != STATE_FOLDER
                elif entry.is_dir(follow_symlinks=False):
                    subfolders.append(f"{name}/")
                elif entry.is_symlink() and os.path.isdir(entry):
                    if not self._root.resolve().is_relative_to(Path(entry).resolve()):
                        self._links.append(f"{name}/")
                elif owners and any(_wrote(ledger, name.removeprefix(home)) for home, ledger in owners):
                    self._left_out[OWN_RESULTS] += 1
                elif _is_input(entry):
                    yield name
                else:
                    self._left_out["other files"] += 1
            for subfolder in sorted(subfolders):
                yield from self._visit(subfolder, owners)


def _wrote(ledger: Ledger, name: str) -> bool:
    return ledger.wrote(name) if ledger.exists else bool(_FIRST_RELEASE_RESULT.fullmatch(name))


def walk(root: Path, left_out: Counter[str], problems: dict[str, str] | None = None) -> Iterator[str]:
    """Names of the readable kinds of file. Links are followed, each folder once and real ones first.

    `problems` gets each folder that could not be listed, with the cause.
    """
    return iter(_Walk(root, left_out, {} if problems is None else problems))

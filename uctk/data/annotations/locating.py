"""Finds the file of an image that annotations name."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

from uctk.data.annotations.flat_names import unflattened
from uctk.data.datasets.pairing import is_mask_folder
from uctk.data.datasets.walk import walk
from uctk.data.names import Finder

_DRAWN_BY_A_TOOL = re.compile(r"(^|/)(Segmentation(Class|Object)\w*|\w+Visualization)/")
_LAYOUT_FOLDER = re.compile(r"JPEGImages|images(/(default|train|val|valid|test))?")
"""Where a format's paths start from."""


def find_paths(finder: Finder, paths: Sequence[str]) -> dict[str, set[str]]:
    """The names that each path of one set of annotations may mean."""
    matches = finder.find_all(paths, annotated=True)
    flattened = [path for path in paths if not matches[path] and unflattened(path) != path]
    if not flattened:
        return matches
    nested = finder.find_all(map(unflattened, flattened), annotated=True)
    return matches | {path: nested[unflattened(path)] for path in flattened}


def _words(text: str) -> set[str]:
    return set(re.findall(r"[^\W_]+", text.lower()))


def _likeliest(path: str, names: set[str], origin: Path) -> set[str]:
    """Of several names that end in `path`."""
    hint = _words("/".join(origin.parts[-2:]))
    depth = len(path.split("/"))

    def fit(name: str) -> tuple[bool, bool, int, int]:
        in_front = "/".join(name.split("/")[:-depth])
        is_layout = bool(_LAYOUT_FOLDER.fullmatch(in_front))
        is_image = not is_mask_folder(name.rpartition("/")[0])
        shared_words = len(_words(in_front) & hint)  # instances_val.json means images/val/.
        return is_layout, is_image, shared_words, -in_front.count("/") if is_layout else 0

    best = max(map(fit, names))
    return {name for name in names if fit(name) == best}


class Locator:
    """Looks under each of `roots` in turn."""

    def __init__(self, roots: Sequence[Path]) -> None:
        self._roots = list(dict.fromkeys(roots))
        self._names: dict[Path, list[str]] = {}
        self._finders: dict[Path, Finder] = {}

    def images(self, root: Path) -> list[str]:
        if root not in self._names:
            self._names[root] = [n for n in walk(root, Counter()) if not _DRAWN_BY_A_TOOL.search(n)]
            self._finders[root] = Finder(self._names[root], root)
        return self._names[root]

    def locate(self, paths: Sequence[str], origin: Path) -> Mapping[str, tuple[Path, str]]:
        """The root and the name under it, for those paths of the file `origin` that mean one image."""
        located: dict[str, tuple[Path, str]] = {}
        for root in self._roots:
            if not (missing := [path for path in paths if path not in located]):
                break
            self.images(root)
            for path, matches in find_paths(self._finders[root], missing).items():
                names = _likeliest(path, matches, origin) if len(matches) > 1 else matches
                if len(names) == 1:
                    located[path] = root, min(names)
        return located

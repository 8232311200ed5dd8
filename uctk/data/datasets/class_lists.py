"""A data set's own list of what the values in its masks are called."""

import json
from dataclasses import dataclass
from pathlib import Path

from uctk.core.errors import UctkError
from uctk.data.classes import BACKGROUND, IGNORED, reserved
from uctk.data.datasets.mask_values import value_of
from uctk.data.datasets.pairing import is_mask_folder
from uctk.data.names import tidy
from uctk.data.tables import read_text

CLASSES = "classes.txt"
LABEL_MAP = "labelmap.txt"
_DEEPEST_BELOW_MASK_FOLDER = 2


@dataclass(frozen=True)
class ClassList:
    path: Path
    by_value: dict[str, str]
    """The label of each number, or of each colour."""
    is_by_colour: bool = False

    @property
    def classes(self) -> list[str]:
        return [name for name in dict.fromkeys(self.by_value.values()) if not reserved(name)]


def _lines(path: Path) -> list[str]:
    return [line for line in map(tidy, read_text(path).splitlines()) if line]


def _numbered(path: Path, names: list[str]) -> ClassList:
    """Numbers start at 0 if the list starts with the background, and otherwise at 1."""
    if [reserved(name) for name in names[:2]] == [IGNORED, BACKGROUND]:  # LabelMe counts the first as -1.
        names = names[1:]
    meanings = [reserved(name) for name in names]
    if meanings[0] != BACKGROUND and (BACKGROUND in meanings or meanings[0] == IGNORED):
        raise UctkError(
            f"It is not clear whether {path} counts from 0 or from 1, since it starts with {names[0]!r}. "
            "Start it with `background`, and list the labels in the order of their numbers."
        )
    first = 0 if meanings[0] == BACKGROUND else 1
    return ClassList(path, {str(number): name for number, name in enumerate(names, first)})


def label_map_rows(path: Path) -> list[tuple[str, str | None]]:
    """Each label of CVAT's list, and its colour if it has one. A line is name:r,g,b:parts:actions."""
    rows = []
    for line in _lines(path):
        if not line.startswith("# "):
            name, colour, *_ = *line.rsplit(":", 3), ""
            try:
                rows.append((name, value_of(map(int, colour.split(","))) if colour else None))
            except ValueError:
                raise UctkError(f"{path} has the line {line!r}. Expected: name:red,green,blue::") from None
    return rows


def _nnunet(path: Path) -> ClassList | None:
    """Version 2 has names as its keys, version 1 numbers. Overlapping regions name no single number."""
    try:
        content = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise UctkError(f"{path} is not JSON: {error}.") from error
    labels = content.get("labels") if isinstance(content, dict) else None
    if not (isinstance(labels, dict) and labels):
        return None
    for pairs in ([(number, name) for name, number in labels.items()], labels.items()):
        if all(str(number).isdecimal() for number, _ in pairs):
            numbered = sorted((int(number), str(name)) for number, name in pairs)
            return ClassList(path, {str(number): name for number, name in numbered if number})
    return None


def _list_in(folder: Path) -> ClassList | None:
    if (path := folder / LABEL_MAP).is_file() and (rows := label_map_rows(path)):
        if by_colour := {colour: name for name, colour in rows if colour}:
            return ClassList(path, by_colour, is_by_colour=True)
        return _numbered(path, [name for name, _ in rows])
    for path in (folder / CLASSES, folder / "class_names.txt"):
        if path.is_file() and (names := _lines(path)):
            return _numbered(path, names)
    return _nnunet(path) if (path := folder / "dataset.json").is_file() else None


class ClassLists:
    """Finds the list that is nearest above each mask. It looks no higher than the data set's own folder."""

    def __init__(self, mask_root: Path) -> None:
        above = (mask_root, *mask_root.parents[:_DEEPEST_BELOW_MASK_FOLDER])
        self._home = next((folder.parent for folder in above if is_mask_folder(folder.name)), mask_root)
        """`data` for `data/masks` and for `data/masks/train`."""
        self._by_folder: dict[Path, ClassList | None] = {}

    def __getitem__(self, folder: Path) -> ClassList | None:
        if folder not in self._by_folder:
            class_list = _list_in(folder)
            if class_list is None and self._home in folder.parents:
                class_list = self[folder.parent]
            self._by_folder[folder] = class_list
        return self._by_folder[folder]

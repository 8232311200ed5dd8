"""What a format's `read` fills: it gives each image its file, its size, a safe name and its mark."""

import functools
import itertools
import re
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from uctk.core.errors import InputError, UctkError
from uctk.data.annotations.flat_names import unflattened
from uctk.data.annotations.limits import within_limits
from uctk.data.annotations.locating import Locator
from uctk.data.annotations.marks import Evidence, Stamp, assign_marks, find_table, stamps_from_table
from uctk.data.annotations.records import Labelled, Labels, Mark
from uctk.data.classes import reserved
from uctk.data.datasets.item import Item
from uctk.data.names import tidy
from uctk.data.readers.limits import check_size
from uctk.data.readers.scans import open_scan, split_name
from uctk.data.shapes import Shape, area

_ELSEWHERE = re.compile(r"[/\\]|[A-Za-z][\w+.-]*:[/\\]|\.\.[/\\]")
"""The start of a path that says where an image lay on another computer."""


def _safe_name(path: str) -> str:
    """One that stays inside any folder that it is written to."""
    parts = unflattened(path).replace("\\", "/").split("/")
    return "/".join(part for part in parts if part not in ("", ".", "..") and not part.endswith(":"))


def image_size(file: Path) -> tuple[int, int]:
    """Width and height, as the image is shown."""
    height, width = open_scan(Item(file.parent, file.name)).geometry.shape
    return width, height


@dataclass
class _Entry:
    image: Labelled
    """Until the end, its name is the path that the annotations state."""
    origin: Path
    file: Path | None
    evidence: Evidence


class Reader:
    def __init__(self, roots: Sequence[Path], classes: Sequence[str] = ()) -> None:
        """Images are looked for under each of `roots` in turn."""
        self.labels = Labels()
        self.roots = roots
        self.given_classes = classes
        self.locator = Locator(roots)
        self._classes: dict[str, str] = {}
        self._entries: list[_Entry] = []

    def _class_of(self, label: str) -> str:
        """A label that tools reserve is no class."""
        if label not in self._classes:
            name = tidy(label)
            self._classes[label] = reserved(name) or name
        return self._classes[label]

    def declare(self, classes: Iterable[str]) -> None:
        for label in classes:
            self._class_of(label)

    def leave_out(self, what: str) -> None:
        self.labels.left_out[what] += 1

    @functools.cached_property
    def scratch(self) -> Path:
        """For images that the annotations hold. It lasts as long as the labels."""
        self.labels.temporary.append(folder := tempfile.TemporaryDirectory())
        return Path(folder.name)

    def locate(self, path: str, origin: Path) -> Path | None:
        place = self.locator.locate([path], origin).get(path)
        return Path(*place) if place else None

    def size(self, path: str, origin: Path) -> tuple[int, int]:
        """Width and height, from the image itself."""
        if (file := self.locate(path, origin)) is None:
            raise InputError(f"{origin} does not give the size of {path}, and that image was not found")
        return image_size(file)

    def add(
        self,
        path: str,
        size: tuple[int, int],
        shapes: Iterable[Shape],
        origin: Path,
        *,
        file: Path | None = None,
        mark: Mark | None = None,
        stamp: object = None,
        is_confirmed: bool = False,
    ) -> Labelled:
        """`size` is width and height, or zeros where the format leaves it out.

        `mark` is what the format's own means say, `stamp` the text that uctk left in it, and
        `is_confirmed` whether a person has submitted or tagged the image.
        """
        if not _safe_name(path):
            raise InputError(f"{origin} has an image with no name")
        if not all(size):
            size = image_size(file) if file else self.size(path, origin)
        width, height = size
        check_size(height, width)
        kept = []
        for shape in within_limits(shapes, path):
            if not (name := self._class_of(shape.name)):
                self.leave_out("shapes with no class")
            elif not area(shape.box):
                self.leave_out("shapes with no area")
            else:
                kept.append(shape if name == shape.name else shape.named(name))
        image = Labelled(path, width, height, tuple(kept))
        self._entries.append(_Entry(image, origin, file, Evidence(Stamp.parse(stamp), is_confirmed, mark)))
        return image

    @property
    def files(self) -> list[Path]:
        """Those that formats have given for their images."""
        return [entry.file for entry in self._entries if entry.file]

    def _name(self, entry: _Entry, found_as: str | None) -> str:
        path = entry.image.name
        file = entry.file
        name = _safe_name(found_as.removeprefix("images/") if found_as and _ELSEWHERE.match(path) else path)
        if file and split_name(name)[1] is None:
            name += file.name[len(split_name(file.name)[0]) :]
        if name in self.labels.paths:  # Subsets may each have an image of this name.
            name = f"{file.parent.name if file else entry.origin.stem}/{name}"
        return name

    def _register(self, entries: list[_Entry], origin: Path, taken: set[Path]) -> None:
        located = self.locator.locate([entry.image.name for entry in entries if not entry.file], origin)
        for entry in entries:
            path = entry.image.name
            found_as = None
            if not entry.file and path in located:
                root, found_as = located[path]
                entry.file = root / found_as
            name = self._name(entry, found_as)
            if name in self.labels.paths or entry.file in taken:
                raise UctkError(
                    f"{path} is labelled twice, the second time in {origin}. Give one set of labels."
                )
            entry.image.name = name
            self.labels.images.append(entry.image)
            self.labels.paths[name] = path
            if entry.file:
                self.labels.files[name] = entry.file
                taken.add(entry.file)

    def _add_stamps_from_tables(self) -> None:
        """An image's table is the one nearest to its annotations, or else to its file."""

        @functools.cache
        def nearest(folder: Path) -> Path | None:
            is_inside = self.roots[0] in folder.parents
            return find_table(folder) or (nearest(folder.parent) if is_inside else None)

        by_table = defaultdict(list)
        for entry in self._entries:
            table = nearest(entry.origin if entry.origin in self.roots else entry.origin.parent)
            by_table[table or (entry.file and nearest(entry.file.parent))].append(entry)
        for table, entries in by_table.items():
            stamps = stamps_from_table(table, [entry.image.name for entry in entries]) if table else {}
            for entry in entries:
                entry.evidence = entry.evidence._replace(
                    stamp=entry.evidence.stamp or stamps.get(entry.image.name)
                )

    def finish(self) -> Labels:
        taken: set[Path] = set()
        for origin, entries in itertools.groupby(self._entries, lambda entry: entry.origin):
            self._register(list(entries), origin, taken)
        self.labels.classes = [n for n in dict.fromkeys(self._classes.values()) if n and not reserved(n)]
        self._add_stamps_from_tables()
        assign_marks(self.labels, [entry.evidence for entry in self._entries])
        return self.labels


def grouped(shapes: Iterable[tuple[object, Shape]]) -> Iterator[Shape]:
    """Polygons of one class that share a group are the parts of one object."""
    objects: dict[object, list[Shape]] = {}
    for group, shape in shapes:
        if group is not None and shape.polygons:
            objects.setdefault((group, shape.name), []).append(shape)
        else:
            yield shape
    for parts in objects.values():
        polygons = [polygon for part in parts for polygon in part.polygons]
        yield Shape.of_polygons(parts[0].name, polygons, parts[0].score)

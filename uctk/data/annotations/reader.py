"""What a format's `read` fills: it finds each image's file and size, and keeps names safe."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from uctk.core.errors import InputError
from uctk.data.annotations.marks import Evidence, MarkReader, Stamp, Stamps
from uctk.data.annotations.records import Labelled, Labels, Mark
from uctk.data.datasets.discover import walk
from uctk.data.datasets.item import Item
from uctk.data.datasets.pairing import is_mask_folder
from uctk.data.names import Finder, tidy
from uctk.data.readers.pixels import check_size
from uctk.data.readers.scans import open_scan, split_name
from uctk.data.shapes import Shape, area

_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}-")  # Label Studio's


def resolve(finder: Finder, name: str) -> set[str]:
    """Tools move an image, change its extension or add one, and put a prefix before its name."""
    last = name.rpartition("/")[2]
    whole = dict.fromkeys((name, last, _UPLOAD_PREFIX.sub("", last)))
    for typed in (form for each in whole for form in (each, split_name(each)[0])):
        if found := finder.find(typed):
            return found
    return set()


def _words(text: str) -> set[str]:
    return set(re.findall(r"[^\W_]+", text.lower()))


class Reader:
    def __init__(self, roots: Sequence[Path], classes: Sequence[str] = ()) -> None:
        """Images are looked for under each of `roots` in turn."""
        self.labels, self.roots, self.given_classes = Labels(), roots, classes
        self._classes: dict[str, None] = {}
        self._evidence: dict[str, Evidence] = {}
        self._finders: dict[Path, Finder] = {}

    def declare(self, classes: Iterable[str]) -> None:
        self._classes.update(dict.fromkeys(filter(None, map(tidy, classes))))

    def leave_out(self, what: str) -> None:
        self.labels.left_out[what] += 1

    def locate(self, name: str, origin: Path) -> Path | None:
        for root in self.roots:
            if root not in self._finders:
                names = walk(root, Counter())
                self._finders[root] = Finder(n for n in names if not n.startswith("Segmentation"))
            found = resolve(self._finders[root], name)
            if len(found) > 1:  # instances_val.json means images/val/, and labels mean images, not masks.
                hint = _words("/".join(origin.parts[-2:]))
                fit = {
                    n: (not is_mask_folder(f := n.rpartition("/")[0]), len(_words(f) & hint)) for n in found
                }
                found = {n for n in found if fit[n] == max(fit.values())}
            if len(found) == 1:
                return root / min(found)
        return None

    def size(self, name: str, origin: Path) -> tuple[int, int]:
        """Width and height, from the image itself."""
        if (file := self.locate(name, origin)) is None:
            raise InputError(f"{origin} does not give the size of {name}, and that image was not found")
        return open_scan(Item(file.parent, file.name)).geometry.shape[::-1]

    def add(
        self,
        name: str,
        size: tuple[int, int],
        shapes: Iterable[Shape],
        origin: Path,
        *,
        file: Path | None = None,
        mark: Mark | None = None,
        stamp: object = None,
        is_confirmed: bool = False,
    ) -> None:
        """`size` is width and height, or zeros where the format leaves it out."""
        parts = name.replace("\\", "/").split("/")
        if parts[0].endswith(":") or not parts[0] or ".." in parts:  # It says nothing about this computer.
            parts = parts[-1:]
        own = "/".join(part for part in parts if part not in ("", ".", ".."))
        if not own:
            raise InputError(f"{origin} has an image with no name")
        file = file or self.locate(name, origin)
        if file and split_name(own)[1] is None:
            own += file.name[len(split_name(file.name)[0]) :]
        if own in self._evidence:  # Subsets may each have an image of this name.
            own = f"{file.parent.name if file else origin.stem}/{own}"
        if own in self._evidence or (file and self.labels.files.get(own.partition("/")[2]) == file):
            raise InputError(f"{name} is labelled twice, the second time in {origin}. Give one set of labels")
        width, height = size if all(size) else self.size(name, origin)
        check_size(height, width)
        kept = []
        for shape in (s.named(tidy(s.name)) for s in shapes):
            if not shape.name or not area(shape.box):
                self.leave_out("shapes with no area" if shape.name else "shapes with no class")
            else:
                kept.append(shape)
                self._classes[shape.name] = None
        self._evidence[own] = Evidence(Stamp.parse(stamp), is_confirmed, mark)
        self.labels.images.append(Labelled(own, width, height, tuple(kept)))
        if file:
            self.labels.files[own] = file

    def finish(self, table: Stamps) -> Labels:
        self.labels.classes = list(self._classes)
        mark_of, listed = MarkReader(self.labels.classes), Finder(table)
        for image in self.labels.images:
            evidence = self._evidence[image.name]
            if table and not evidence.stamp and len(names := resolve(listed, image.name)) == 1:
                evidence = evidence._replace(stamp=table[min(names)])
            image.mark = mark_of(image, evidence)
        return self.labels


def grouped(shapes: Iterable[tuple[object, Shape]]) -> list[Shape]:
    """Polygons of one class that share a group are the parts of one object."""
    objects: dict[object, list[Shape]] = {}
    for index, (group, shape) in enumerate(shapes):
        key = (group, shape.name) if group is not None and shape.polygons else index
        objects.setdefault(key, []).append(shape)
    return [
        Shape.of_polygons(first.name, [p for s in (first, *rest) for p in s.polygons], first.score)
        if rest
        else first
        for first, *rest in objects.values()
    ]

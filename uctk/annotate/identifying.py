"""Which of a project's images, and which of its classes, a file of labels means."""

import filecmp
from collections import defaultdict
from pathlib import Path

import cv2
import numpy as np
from msgspec.structs import replace

from uctk.annotate.project import Project
from uctk.core.errors import InputError, UctkError, some
from uctk.core.files import PathLike
from uctk.core.records import Array
from uctk.data.annotations.flat_names import unflattened
from uctk.data.annotations.locating import find_paths
from uctk.data.annotations.records import Labelled, Labels
from uctk.data.annotations.stills import clip_and_frame, frame_name
from uctk.data.classes import match_classes
from uctk.data.datasets.item import Item
from uctk.data.names import Finder
from uctk.data.readers.scans import open_scan

_LISTED = 20
_THUMBNAIL = 32, 32
_RECODING_ERROR = 3  # mean grey levels in a thumbnail


def check_same_size(labelled: tuple[int, int], shown: tuple[int, int]) -> None:
    if labelled != shown:
        is_turned = labelled == shown[::-1]
        cause = ": the labelling tool may have ignored its EXIF rotation" if is_turned else ""
        raise InputError(f"it is {shown[0]}x{shown[1]}, and labelled as {labelled[0]}x{labelled[1]}{cause}")


def _thumbnail(file: Path) -> Array:
    pixels = next(open_scan(Item(file.parent, file.name)).frames(1)).load()
    return np.asarray(
        cv2.resize(pixels, _THUMBNAIL, interpolation=cv2.INTER_AREA).reshape(*_THUMBNAIL, -1).mean(2)
    )


def is_same_picture(a: Path, b: Path) -> bool:
    if filecmp.cmp(a, b, shallow=False):
        return True
    return bool(np.abs(_thumbnail(a) - _thumbnail(b)).mean() <= _RECODING_ERROR)


class _Images:
    """Those that a project has copied, by their name there, and those of its archive."""

    def __init__(self, project: Project) -> None:
        root = Path(project.about.archive)
        self._project = project
        self._known = project.known()
        self._archive = {item.name: item for item in project.archive} if root.exists() else {}
        self._at = {item.path: item.name for item in self._archive.values()}
        copies = {str(image.source): name for name, image in self._known.items() if image.frame is None}
        self._copied_as = copies | {name: name for name in self._known}
        self._frames: dict[str, tuple[Item, int]] = {}
        self.finder = Finder([*self._archive, *self._copied_as], root)

    def _as_frame(self, path: str) -> set[str]:
        """`score --export-review` names a frame after its clip."""
        if (still := clip_and_frame(unflattened(path))) is None:
            return set()
        clip, frame = still
        frames = {
            frame_name(n, frame): (self._archive[n], frame)
            for n in self.finder.find(clip)
            if n in self._archive
        }
        self._frames |= frames
        return set(frames)

    def candidates(self, labels: Labels) -> list[set[str]]:
        """For each labelled image, the names that it may have."""
        paths = [labels.paths.get(image.name, image.name) for image in labels.images]
        matches = find_paths(self.finder, paths)
        candidates = []
        for image, path in zip(labels.images, paths, strict=True):
            file = labels.files.get(image.name)
            names = {self._at[file]} if file in self._at else matches[path] or self._as_frame(path)
            candidates.append({self._copied_as.get(name, name) for name in names})
        # Some tools drop the folders. That can be made good for a file that holds nothing but proposals.
        proposed = self._project.proposals().keys()
        if all(names & proposed for names in candidates):
            return [names & proposed for names in candidates]
        return candidates

    def blank(self, name: str) -> Labelled:
        """An image that is new to the project has no name yet, only a source."""
        if name in self._known:
            return self._known[name]
        item, frame = self._frames.get(name) or (self._archive[name], None)
        if (scan := open_scan(item)).kind != ("image" if frame is None else "clip"):
            raise InputError(f"it is {'an' if scan.kind == 'image' else 'a'} {scan.kind}")
        height, width = scan.geometry.shape
        return Labelled("", width, height, source=item.name, frame=frame)

    def check_picture(self, name: str, file: Path | None) -> None:
        """No name can tell two patients' `img1.png` apart. The image that came with the labels can."""
        if (
            file is None
            or file in self._at
            or file.is_relative_to(self._project.images)
            or name in self._frames
        ):
            return
        ours = self._project.images / name if name in self._known else self._archive[name].path
        if not is_same_picture(file, ours):
            raise InputError(f"the image that came with it is not the project's {name}")


def identify(project: Project, labels: Labels, source: PathLike) -> list[Labelled]:
    """The images of `labels`, in order, under the project's names and classes. Every problem is listed."""
    images = _Images(project)
    problems = defaultdict[str, list[str]](list)
    used = dict.fromkeys(shape.name for image in labels.images for shape in image.shapes)
    try:
        classes = match_classes(
            used, project.about.classes, "It", project.about.inputs.label_map, labels.classes
        )
    except UctkError as error:
        problems[str(error)] = []
        classes = dict.fromkeys(used, "")
    identified: dict[str, Labelled] = {}
    for image, names in zip(labels.images, images.candidates(labels), strict=True):
        if not names:
            path = labels.paths.get(image.name, image.name)
            problems["Not among the project's images:"].append(images.finder.explain(path))
        elif len(names) > 1 or min(names) in identified:
            problems["Labelled twice, or the name of several images:"].append(image.name)
        else:
            try:
                ours = images.blank(min(names))
                check_same_size((image.width, image.height), (ours.width, ours.height))
                images.check_picture(min(names), labels.files.get(image.name))
            except InputError as error:
                problems["Cannot be labelled so:"].append(f"{image.name} ({error})")
            else:
                shapes = tuple(shape.named(classes[shape.name]) for shape in image.shapes)
                identified[min(names)] = replace(ours, shapes=shapes, mark=image.mark)
    if problems:
        lines = "".join(f"\n  {what} {some(names, _LISTED)}".rstrip() for what, names in problems.items())
        raise UctkError(f"Nothing was imported from {source}.{lines}")
    return list(identified.values())

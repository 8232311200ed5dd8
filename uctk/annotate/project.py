"""A labelling project on disk. Rounds, imports and models are only ever added, each whole or not at all."""

import itertools
import math
import os
import re
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TypeVar

import filelock
import msgspec
from msgspec.structs import replace

from uctk.core.errors import InputError, UctkError
from uctk.core.files import STATE_FOLDER, PathLike, atomic
from uctk.core.ownership import OwnedFolder, scratch_folder, stage_file
from uctk.core.parallel import ordered_map
from uctk.core.versions import Record, check_version
from uctk.data.annotations.records import Labelled, Labels
from uctk.data.annotations.stills import Stills
from uctk.data.datasets.discover import discover
from uctk.data.datasets.item import Item
from uctk.data.readers.scans import open_scan
from uctk.settings import GroupSettings, InputSettings

FORMAT_VERSION = 2
PROJECT = "project.json"
PROPOSALS = "proposals.json"
LABELS = "labels.json"
MODEL = "model.json"
SETTINGS = "settings.toml"
IMAGES = "images"
BATCH = "batch"
_VERSION_1_MARK = re.compile(rb'(?<!\\)"by_model":\s*true')

R = TypeVar("R")


class Description(Record, frozen=True):
    format_version: int
    archive: str
    classes: tuple[str, ...]
    inputs: InputSettings
    groups: GroupSettings
    test: tuple[Labelled, ...] = ()
    """A fixed set that measures every model. It is never proposed or trained on."""


class Round(Record, frozen=True):
    proposals: tuple[Labelled, ...]
    learned_from: int | None
    """Images behind the model that proposed them. None: it came from outside the project."""


class Trained(Record, frozen=True):
    annotator: str
    images: int
    labels_hash: str
    min_score: float
    """Shapes with a lower score are not proposed."""


class _Versioned(msgspec.Struct):
    format_version: int


def load(path: Path, kind: type[R]) -> R:
    """Rounds and imports are never rewritten, so those of version 1 are migrated as they are read."""
    try:
        return msgspec.json.decode(_VERSION_1_MARK.sub(b'"mark":"model"', path.read_bytes()), type=kind)
    except msgspec.DecodeError as error:
        raise UctkError(f"{path} is damaged: {error}") from error


def save(path: Path, record: object) -> None:
    with atomic(path, durable=True) as partial:
        partial.write_bytes(msgspec.json.encode(record))


def _save_frames(item: Item, frames: set[int | None], stills: Stills) -> dict[int | None, str]:
    """Gives the name of each frame's file. The frame of a still image is None."""
    by_index = {frame or 0: frame for frame in frames}
    try:
        decoded = open_scan(item).frames(math.gcd(*by_index) or 1)
        wanted = itertools.islice((frame for frame in decoded if frame.index in by_index), len(by_index))
        names = {by_index[f.index]: stills.save(item, by_index[f.index], f.load()) for f in wanted}
        if len(names) < len(by_index):
            raise InputError(f"it has no frame {max(by_index)}")
    except InputError as error:
        raise UctkError(f"Nothing was stored. {item.name}: {error}.") from error
    return names


@dataclass
class Project:
    root: Path
    about: Description

    @staticmethod
    def read(path: PathLike) -> "Project":
        """Without its lock, which is enough to look at what is finished."""
        root = Path(path).absolute()
        if not (root / PROJECT).is_file():
            raise UctkError(f"{path} is not a labelling project. Make one with `uctk annotate start`.")
        check_version(load(root / PROJECT, _Versioned).format_version, FORMAT_VERSION, path)
        return Project(root, load(root / PROJECT, Description))

    @staticmethod
    @contextmanager
    def open(path: PathLike) -> Iterator["Project"]:
        """One command at a time."""
        project = Project.read(path)
        try:
            lock = filelock.FileLock(project.root / STATE_FOLDER / "lock").acquire(timeout=0)
        except filelock.Timeout as error:
            raise UctkError(f"Another command is working in {path}.") from error
        with lock:
            yield project

    @property
    def images(self) -> Path:
        """A copy of each image that was proposed or labelled, so that labels outlive the archive."""
        return self.root / IMAGES

    @cached_property
    def archive(self) -> list[Item]:
        if not Path(self.about.archive).exists():
            raise UctkError(
                f"The images are not at {self.about.archive}. If they have moved, "
                f"correct `archive` in {self.root / PROJECT}."
            )
        return discover(self.about.archive, self.about.inputs).items

    def copy_in(self, images: list[Labelled]) -> list[Labelled]:
        """The images in order, after those with only a source have been saved in `images` and named."""
        wanted = defaultdict[str, set[int | None]](set)
        for image in images:
            if not image.name:
                wanted[str(image.source)].add(image.frame)
        if not wanted:
            return images
        archive = {item.name: item for item in self.archive}
        with (
            OwnedFolder(self.root) as folder,
            tempfile.TemporaryDirectory(dir=scratch_folder(self.root)) as at,
        ):
            stills = Stills(Path(at), archive)
            saved = ordered_map(lambda source: _save_frames(archive[source], wanted[source], stills), wanted)
            names = {
                (source, frame): name
                for source, by_frame in zip(wanted, saved, strict=True)
                for frame, name in by_frame.items()
            }
            staged = [(stage_file(f"{IMAGES}/{name}", stills.folder / name), "") for name in names.values()]
            for key, outcome in zip(list(names), folder.place(staged), strict=True):
                if isinstance(outcome, OSError):
                    raise outcome
                names[key] = outcome.removeprefix(f"{IMAGES}/") if outcome else names[key]
        return [replace(i, name=i.name or names[str(i.source), i.frame]) for i in images]

    def numbered(self, kind: str) -> list[Path]:
        """All that has a number in the folder of the rounds, imports or models, oldest first."""
        names = os.listdir(self.root / kind) if (self.root / kind).is_dir() else []
        return [self.root / kind / name for name in sorted(filter(str.isdecimal, names), key=int)]

    def finished(self, kind: str, record: str) -> list[Path]:
        return [folder for folder in self.numbered(kind) if (folder / record).is_file()]

    def next_folder(self, kind: str) -> Path:
        last = max((int(folder.name) for folder in self.numbered(kind)), default=0)
        return self.root / kind / f"{last + 1:03d}"

    def rounds(self) -> dict[Path, Round]:
        return {folder: load(folder / PROPOSALS, Round) for folder in self.finished("rounds", PROPOSALS)}

    def models(self) -> dict[Path, Trained]:
        return {folder: load(folder / MODEL, Trained) for folder in self.finished("models", MODEL)}

    def proposals(self) -> dict[str, Labelled]:
        return {image.name: image for batch in self.rounds().values() for image in batch.proposals}

    def imports(self) -> dict[Path, list[Labelled]]:
        """An image that is marked as a model's withdraws the label that it had."""
        return {folder: load(folder / LABELS, list[Labelled]) for folder in self.finished("imports", LABELS)}

    def versions(self) -> dict[str, list[Labelled]]:
        """Of each image's labels, oldest first."""
        versions = defaultdict(list)
        for image in itertools.chain.from_iterable(self.imports().values()):
            versions[image.name].append(image)
        return dict(sorted(versions.items()))

    def labelled(self) -> dict[str, Labelled]:
        """Each image's current labels."""
        return {name: versions[-1] for name, versions in self.versions().items() if versions[-1].is_label}

    def known(self) -> dict[str, Labelled]:
        """All that `images` holds."""
        return self.proposals() | self.labelled() | {image.name: image for image in self.about.test}

    def labels(self, images: list[Labelled]) -> Labels:
        files = {image.name: self.images / image.name for image in images}
        return Labels(list(self.about.classes), images, files)

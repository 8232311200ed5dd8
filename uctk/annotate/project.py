"""A labelling project on disk. Rounds and imports are only ever added, each whole or not at all."""

import itertools
import math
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
from uctk.core.parallel import ordered_map
from uctk.core.versions import Record
from uctk.data.annotations.records import Labelled, Labels
from uctk.data.annotations.stills import Stills
from uctk.data.datasets.discover import discover
from uctk.data.datasets.item import Item
from uctk.data.readers.scans import open_scan
from uctk.settings import GroupSettings, InputSettings

FORMAT_VERSION = 1
PROJECT, PROPOSALS, LABELS, MODEL = "project.json", "proposals.json", "labels.json", "model.json"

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


def load(path: Path, kind: type[R]) -> R:
    try:
        return msgspec.json.decode(path.read_bytes(), type=kind)
    except msgspec.DecodeError as error:
        raise UctkError(f"{path} is damaged: {error}") from error


def save(path: Path, record: object) -> None:
    with atomic(path, durable=True) as partial:
        partial.write_bytes(msgspec.json.encode(record))


class _Versioned(msgspec.Struct):
    format_version: int


@dataclass
class Project:
    root: Path
    about: Description

    @staticmethod
    @contextmanager
    def open(path: PathLike) -> Iterator["Project"]:
        """One command at a time."""
        root = Path(path).absolute()
        if not (root / PROJECT).is_file():
            raise UctkError(f"{path} is not a labelling project. Make one with `uctk annotate start`.")
        if (version := load(root / PROJECT, _Versioned).format_version) != FORMAT_VERSION:
            raise UctkError(f"{path} has format version {version}. Upgrade uctk.")
        try:
            lock = filelock.FileLock(root / STATE_FOLDER / "lock").acquire(timeout=0)
        except filelock.Timeout as error:
            raise UctkError(f"Another command is working in {path}.") from error
        with lock:
            yield Project(root, load(root / PROJECT, Description))

    @property
    def images(self) -> Path:
        """A copy of each image that was proposed or labelled, so that labels outlive the archive."""
        return self.root / "images"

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
        for image in (image for image in images if not image.name):
            wanted[str(image.source)].add(image.frame)
        archive = {item.name: item for item in self.archive} if wanted else {}
        stills = Stills(self.images, archive)

        def copy(source: str) -> dict[int | None, str]:
            indices = {frame or 0: frame for frame in wanted[source]}
            try:
                decoded = open_scan(archive[source]).frames(math.gcd(*indices) or 1)
                frames = (frame for frame in decoded if frame.index in indices)
                names = {
                    indices[frame.index]: stills.save(archive[source], indices[frame.index], frame.load())
                    for frame in itertools.islice(frames, len(indices))
                }
                if len(names) < len(indices):
                    raise InputError(f"it has no frame {max(indices)}")
            except InputError as error:
                raise UctkError(f"Nothing was stored. {source}: {error}.") from error
            return names

        saved = dict(zip(wanted, ordered_map(copy, wanted), strict=True))
        return [replace(i, name=i.name or saved[str(i.source)][i.frame]) for i in images]

    def folders(self, kind: str, finished_by: str) -> list[Path]:
        """Of the rounds, imports or models, oldest first."""
        found = (path.parent for path in (self.root / kind).glob(f"*/{finished_by}"))
        return sorted(
            (folder for folder in found if folder.name.isdigit()), key=lambda folder: int(folder.name)
        )

    def next_folder(self, kind: str, finished_by: str) -> Path:
        return (
            self.root
            / kind
            / f"{max((int(f.name) for f in self.folders(kind, finished_by)), default=0) + 1:03d}"
        )

    def rounds(self) -> dict[Path, Round]:
        return {folder: load(folder / PROPOSALS, Round) for folder in self.folders("rounds", PROPOSALS)}

    def models(self) -> dict[Path, Trained]:
        return {folder: load(folder / MODEL, Trained) for folder in self.folders("models", MODEL)}

    def proposals(self) -> dict[str, Labelled]:
        return {image.name: image for own in self.rounds().values() for image in own.proposals}

    def history(self) -> Iterator[Labelled]:
        """Every version of every reviewed label, oldest first."""
        return itertools.chain.from_iterable(
            load(f / LABELS, list[Labelled]) for f in self.folders("imports", LABELS)
        )

    def reviewed(self) -> dict[str, Labelled]:
        return dict(sorted({image.name: image for image in self.history()}.items()))

    def known(self) -> dict[str, Labelled]:
        """All that `images` holds."""
        return self.proposals() | self.reviewed() | {image.name: image for image in self.about.test}

    def labels(self, images: list[Labelled]) -> Labels:
        return Labels(
            list(self.about.classes), images, {image.name: self.images / image.name for image in images}
        )

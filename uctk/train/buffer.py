"""The replay buffer: names and hashes of exemplars, which `adapt` reads again from the old data.

Patient images are stored only on request, in a file of their own that is never part of a model.
"""

import hashlib
import logging
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import msgspec
import numpy as np

from uctk.core.errors import InputError, UctkError, first_line
from uctk.core.ownership import OwnedFolder
from uctk.core.records import Array
from uctk.core.versions import Record, check_version
from uctk.data.datasets.masks import LabelDecoder
from uctk.settings import InputSettings, TrainSettings
from uctk.train.dataset import Dataset, load_item
from uctk.train.folder import FORMAT_VERSION, read_record
from uctk.train.tasks import StoredItem, Task, stored_item

log = logging.getLogger(__name__)

NAMES_FILE = "buffer.json"
IMAGES_FILE = "buffer.npz"
_IMAGES_FORMAT_VERSION = 1


class Exemplar(Record, frozen=True, omit_defaults=True):
    task: int
    """It counts from 0."""
    sha256: str
    """Of its image at the model's input size. Its labels may be corrected later."""
    item: StoredItem | None = None
    frame: int = 0
    images_file: str | None = None
    """For one from the first release, whose name is not known: the buffer.npz that holds it."""


class _NamesFile(Record, frozen=True):
    format_version: int
    exemplars: list[Exemplar]


def _digest(frame: Array) -> str:
    return hashlib.sha256(frame[:-1].tobytes()).hexdigest()


def _read_images(path: Path) -> tuple[Array, Array]:
    """The frames, and the task of each."""
    try:
        with np.load(path) as stored:
            check_version(int(stored["format_version"]), _IMAGES_FORMAT_VERSION, path)
            return stored["frames"], stored["task"]
    except (ValueError, KeyError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise UctkError(f"{path} is damaged: {first_line(error)}") from error


@dataclass
class ReplayBuffer:
    exemplars: list[Exemplar] = field(default_factory=list)
    """By task, and within a task the most wanted first."""
    loaded: dict[str, Array] = field(default_factory=dict)
    """The frames that are in memory, by their hash."""

    @staticmethod
    def read(run: Path) -> "ReplayBuffer":
        """Empty if the run has none."""
        buffer = ReplayBuffer()
        if (run / IMAGES_FILE).exists():
            frames, tasks = _read_images(run / IMAGES_FILE)
            for frame, task in zip(frames, tasks.tolist(), strict=True):
                buffer.loaded[_digest(frame)] = frame
                buffer.exemplars.append(
                    Exemplar(task, _digest(frame), images_file=str(run.absolute() / IMAGES_FILE))
                )
        if (run / NAMES_FILE).exists():
            remedy = "Delete it, and run the command that made the run again."
            buffer.exemplars = read_record(run / NAMES_FILE, _NamesFile, remedy).exemplars
        return buffer

    @property
    def frames(self) -> Array:
        """Those that are loaded, as in a Dataset."""
        return np.array([self.loaded[e.sha256] for e in self.exemplars if e.sha256 in self.loaded])

    def _load_input(
        self, exemplars: list[Exemplar], task: Task, settings: TrainSettings, other_roots: Sequence[str]
    ) -> None:
        first = exemplars[0]
        frames: Sequence[Array] = []
        if first.images_file and Path(first.images_file).exists():
            frames = list(_read_images(Path(first.images_file))[0])
        elif first.item and (item := task.locate(first.item, other_roots)):
            inputs = InputSettings(**task.inputs)
            decoder = LabelDecoder.of(settings.classes or (), inputs)
            try:
                loaded = load_item(item, settings, decoder, inputs.stride, {e.frame for e in exemplars})
            except InputError:
                return
            frames = list(loaded.frames.values())
        self.loaded |= {_digest(frame): frame for frame in frames}

    def load(self, tasks: Sequence[Task], settings: TrainSettings, other_roots: Sequence[str]) -> None:
        """Read the exemplars from the old data. A task may lose a few, but not all."""
        by_input = defaultdict(list)
        for exemplar in self.exemplars:
            if exemplar.sha256 not in self.loaded:
                name = exemplar.item["name"] if exemplar.item else exemplar.images_file
                by_input[exemplar.task, name].append(exemplar)
        for (number, _), exemplars in by_input.items():
            self._load_input(exemplars, tasks[number], settings, other_roots)
        for number, task in enumerate(tasks):
            wanted = [exemplar for exemplar in self.exemplars if exemplar.task == number]
            lost = [exemplar for exemplar in wanted if exemplar.sha256 not in self.loaded]
            if not lost:
                continue
            finding = (
                f"{len(lost)} of the {len(wanted)} exemplars of {task.name} are changed, or no longer in "
                f"{lost[0].images_file or task.root}"
            )
            if len(lost) == len(wanted):
                raise UctkError(
                    f"{finding}. Say where that folder is now with --old-data, or use --method lwf."
                )
            log.warning("%s. The others are replayed.", finding)

    def extended(self, data: Dataset, rows: Array, task: int, size: int) -> "ReplayBuffer":
        """With a new task's exemplars, and cut to `size` by taking from each task in turn."""
        exemplars = list(self.exemplars)
        loaded = dict(self.loaded)
        for row in rows:
            frame = np.array(data.frames[row])
            loaded[_digest(frame)] = frame
            item = stored_item(data.items[data.owner[row]])
            exemplars.append(Exemplar(task, _digest(frame), item, data.frame_indices[row]))
        tasks = np.array([exemplar.task for exemplar in exemplars])
        rank = np.arange(len(tasks)) - np.searchsorted(tasks, tasks)
        kept = np.sort(np.argsort(rank, kind="stable")[:size])
        return ReplayBuffer([exemplars[index] for index in kept], loaded)

    def write(self, folder: OwnedFolder, with_images: bool) -> None:
        if self.exemplars:
            folder.write_bytes(NAMES_FILE, msgspec.json.encode(_NamesFile(FORMAT_VERSION, self.exemplars)))
        else:
            folder.remove(NAMES_FILE)
        if self.exemplars and with_images:
            tasks = [exemplar.task for exemplar in self.exemplars if exemplar.sha256 in self.loaded]
            log.info("Keeping %d patient images in %s.", len(tasks), folder.root / IMAGES_FILE)
            with folder.writing(IMAGES_FILE, durable=True) as partial:
                np.savez_compressed(
                    partial, format_version=_IMAGES_FORMAT_VERSION, frames=self.frames, task=tasks
                )
        elif not self.exemplars:
            folder.remove(IMAGES_FILE)

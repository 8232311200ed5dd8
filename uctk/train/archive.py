"""A sample of an unlabelled archive's frames, at a model's input size."""

import itertools
import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from uctk.core.errors import InputError, NoImageError, UctkError, some
from uctk.core.files import PathLike
from uctk.core.parallel import Progress, ordered_map
from uctk.core.records import Array
from uctk.core.spec import Spec
from uctk.data.datasets.discover import discover
from uctk.data.datasets.duplicates import scan_signature
from uctk.data.datasets.item import Item
from uctk.data.datasets.patients import Patients, independent_groups
from uctk.data.datasets.seen import frame_hash
from uctk.data.preprocess import ResizeTransform
from uctk.data.readers.scans import open_scan
from uctk.settings import GroupSettings, InputSettings
from uctk.train.dataset import named_from

log = logging.getLogger(__name__)

_MOST_FRAMES, _FEWEST_FRAMES = 240, 10
_MOST_READ_OF_A_FILE = 300


@dataclass(frozen=True)
class ArchiveFrame:
    item: Item
    index: int
    image: Array
    """(C, h, w)"""
    signature: Array
    hash: bytes


def _frames_of(item: Item, count: int, spec: Spec, stride: int, seed: int) -> list[ArchiveFrame]:
    scan = open_scan(item)
    transform = ResizeTransform.of(scan.geometry, spec.size, spec.spacing, spec.preprocessing)
    frames = []
    for frame in itertools.islice(scan.frames(stride), _MOST_READ_OF_A_FILE):
        pixels = frame.load()
        signature = scan_signature(scan, pixels)
        image = transform.resize_image(pixels, spec.channels)
        frames.append(ArchiveFrame(item, frame.index, image, signature, frame_hash(scan, pixels, signature)))
    return [frames[row] for row in sorted(np.random.default_rng(seed).permutation(len(frames))[:count])]


def sample_archive(
    sources: Sequence[PathLike],
    spec: Spec,
    inputs: InputSettings,
    groups: GroupSettings,
    seed: int,
    progress: Progress,
) -> tuple[list[ArchiveFrame], Array]:
    """Frames from as many files as there are, and each one's group of patients and near-duplicates."""
    listed = [item for source in sources for item in discover(source, inputs, channels=spec.channels).items]
    root = Path(os.path.commonpath([os.path.abspath(item.root) for item in listed]))
    items = list({item.path: named_from(root, item) for item in listed}.values())
    patients = Patients(items, groups)
    chosen = [
        items[row] for row in sorted(np.random.default_rng(seed).permutation(len(items))[:_MOST_FRAMES])
    ]
    problems = []

    def attempt(item: Item) -> list[ArchiveFrame]:
        try:
            return _frames_of(item, _MOST_FRAMES // len(chosen), spec, inputs.stride, seed)
        except NoImageError:
            return []
        except InputError as error:
            problems.append(f"{item.name} ({error})")
            return []

    files = []
    for done, file_frames in enumerate(ordered_map(attempt, chosen), start=1):
        progress("reading", done, len(chosen))
        if file_frames:
            files.append(file_frames)
    if problems:
        log.warning(
            "%d file(s) cannot be read, and are left out: %s.", len(problems), some(sorted(problems), 3)
        )
    frames = [frame for file_frames in files for frame in file_frames]
    if len(frames) < _FEWEST_FRAMES:
        raise UctkError(
            f"{root} has {len(frames)} usable image(s), and at least {_FEWEST_FRAMES} are needed."
        )
    signatures = {first.item.name: first.signature for first, *_ in files}
    file_groups = independent_groups([first.item for first, *_ in files], patients, signatures=signatures)
    return frames, np.repeat(file_groups, list(map(len, files)))

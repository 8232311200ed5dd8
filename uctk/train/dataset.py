"""Labelled frames at the model's input size."""

import contextlib
import dataclasses
import os
import tempfile
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

import numpy as np

from uctk.core.errors import InputError, NoImageError, UctkError, some
from uctk.core.files import PathLike
from uctk.core.parallel import Progress, ordered_map
from uctk.core.records import IGNORE, Array
from uctk.data.annotations.attach import discover_labelled
from uctk.data.datasets.discover import Listing
from uctk.data.datasets.duplicates import scan_signature
from uctk.data.datasets.item import Item
from uctk.data.datasets.masks import GroundTruth, LabelDecoder
from uctk.data.datasets.seen import frame_hash
from uctk.data.preprocess import ResizeTransform
from uctk.data.readers.scans import open_scan
from uctk.settings import InputSettings, TrainSettings

_MOST_NAMED = 20


@dataclass
class Dataset:
    items: list[Item]
    frames: Array
    """(frames, channels + 1, h, w), the last plane being labels. It is mapped from a file."""
    owner: Array
    """The index of each frame's item."""
    areas: Array
    """(frames, K): the pixels of each class, background first. Ignored pixels are in none."""
    classes: tuple[str, ...] = ()
    """Their names, where the settings or the labels give them."""
    frame_indices: list[int] = field(default_factory=list)
    """Each frame's place in its clip or volume."""
    hashes: list[bytes] = field(default_factory=list)
    """Each item's frames' hashes, joined."""
    signatures: dict[str, Array] = field(default_factory=dict)
    """By the item's name."""

    @property
    def present(self) -> Array:
        """(frames, K - 1): which foreground classes a frame shows."""
        return self.areas[:, 1:] > 0

    @property
    def is_truth(self) -> Array:
        """For each item. A certified mask may teach a model, but no person saw it, so it measures none."""
        return np.array([item.review != "certified" for item in self.items])


@dataclass
class LoadedItem:
    frames: dict[int, Array] = field(default_factory=dict)
    """By their index. Only those that have labels."""
    hashes: bytes = b""
    signature: Array | None = None


def load_item(
    item: Item,
    settings: TrainSettings,
    decoder: LabelDecoder,
    stride: int,
    only: Collection[int] | None = None,
) -> LoadedItem:
    """An input's labelled frames as a Dataset holds them, or `only` those with some indices."""
    scan = open_scan(item)
    if not item.labelled:
        raise InputError("no mask was found for it; see --unpaired")
    truth = GroundTruth(item, scan, decoder)
    transform = ResizeTransform.of(
        scan.geometry, settings.input_size, settings.spacing, settings.preprocessing
    )
    channels = settings.channels or scan.channels or 1
    loaded = LoadedItem()
    hashes = []
    for frame in scan.frames(stride):
        labels = truth.labels(frame.index) if only is None or frame.index in only else None
        if labels is None and loaded.signature is not None:
            continue
        pixels = frame.load()
        signature = scan_signature(scan, pixels)
        if loaded.signature is None:
            loaded.signature = signature.astype(np.float16)
        if labels is not None and (small_labels := transform.resize_labels(labels)).min() != IGNORE:
            image = transform.resize_image(pixels, channels)
            loaded.frames[frame.index] = np.concatenate([image, small_labels[None]])
            hashes.append(frame_hash(scan, pixels, signature))
    loaded.hashes = b"".join(hashes)
    return loaded


def _refuse(problems: list[str]) -> None:
    if problems:
        more = f"\n  and {len(problems) - _MOST_NAMED} more" if len(problems) > _MOST_NAMED else ""
        listed = "\n  ".join(problems[:_MOST_NAMED])
        raise UctkError(f"{len(problems)} file(s) cannot be trained on. Fix or move them:\n  {listed}{more}")


def named_from(root: Path, item: Item) -> Item:
    def renamed(names: Sequence[str]) -> tuple[str, ...]:
        return tuple(Path(os.path.relpath(item.root / name, root)).as_posix() for name in names)

    return dataclasses.replace(
        item,
        root=root,
        name=renamed([item.name])[0],
        more_channels=renamed(item.more_channels),
        more_slices=renamed(item.more_slices),
        data_files=renamed(item.data_files),
        masks=tuple(str(item.root / mask) for mask in item.masks),
    )


def _list(
    sources: Sequence[PathLike], masks: Sequence[PathLike], inputs: InputSettings, settings: TrainSettings
) -> Listing:
    """All datasets as one, named from the folder that holds them all."""
    if masks and len(masks) != len(sources):
        raise UctkError(f"Give --masks once for each of the {len(sources)} datasets, or not at all.")
    listings = [
        discover_labelled(
            source,
            inputs,
            masks[i] if masks else None,
            settings.channels,
            settings.classes or (),
            training=True,
        )
        for i, source in enumerate(sources)
    ]
    root = Path(os.path.commonpath([os.path.abspath(listing.items[0].root) for listing in listings]))
    items = {item.path: named_from(root, item) for listing in listings for item in listing.items}
    stray = [mask for listing in listings for mask in listing.stray_masks]
    classes = tuple(dict.fromkeys(name for listing in listings for name in listing.classes))
    if len(classes) > 1 and not all(listing.classes for listing in listings):
        raise UctkError(
            f"Some datasets name their classes ({some(list(classes))}), and others hold bare numbers. "
            "Name the classes, in the order of those numbers, with --classes."
        )
    return Listing(list(items.values()), Counter(), stray, settings.classes or classes)


@contextlib.contextmanager
def _frame_store() -> Iterator[IO[bytes]]:
    """A temporary file has no name, so an error must say where it lies."""
    try:
        with tempfile.TemporaryFile() as store:
            yield store
    except OSError as error:
        error.filename = error.filename or f"{tempfile.gettempdir()} (TMPDIR), which holds the frames"
        raise


def _count_classes(areas: list[Array], declared: int) -> Array:
    counts = np.array(areas).reshape(-1, IGNORE)
    last = int(np.flatnonzero(counts.any(0)).max(initial=0))
    if not last:
        raise UctkError("Every mask is empty, so there is nothing to learn.")
    return counts[:, : (declared or last) + 1].copy()


def load_dataset(
    sources: Sequence[PathLike],
    masks: Sequence[PathLike],
    settings: TrainSettings,
    inputs: InputSettings,
    progress: Progress,
) -> Dataset:
    """Read everything once. Each file that cannot be used is named before training starts."""
    listing = _list(sources, masks, inputs, settings)
    decoder = LabelDecoder.of(listing.classes, inputs)

    def attempt(item: Item) -> LoadedItem | InputError:
        try:
            return load_item(item, settings, decoder, inputs.stride)
        except NoImageError:
            return LoadedItem()
        except InputError as error:
            return error

    problems = [f"{mask}: no image was found for this mask" for mask in listing.stray_masks]
    data = Dataset([], np.empty(0), np.empty(0), np.empty(0), listing.classes)
    owner = []
    areas = []
    shape: tuple[int, ...] = ()
    with _frame_store() as store:
        outcomes = zip(listing.items, ordered_map(attempt, listing.items), strict=True)
        for done, (item, loaded) in enumerate(outcomes, start=1):
            progress("reading", done, len(listing.items))
            if isinstance(loaded, InputError):
                problems.append(f"{item.name}: {loaded}")
                continue
            if not loaded.frames or loaded.signature is None:
                continue
            item_shape = next(iter(loaded.frames.values())).shape
            shape = shape or item_shape
            if item_shape != shape:
                problems.append(f"{item.name}: it has {item_shape[0] - 1} channel(s), unlike the others")
                continue
            for frame in loaded.frames.values():
                store.write(frame.data)
                owner.append(len(data.items))
                areas.append(np.bincount(frame[-1].ravel(), minlength=IGNORE)[:IGNORE])
            data.items.append(item)
            data.frame_indices += loaded.frames
            data.hashes.append(loaded.hashes)
            data.signatures[item.name] = loaded.signature
        _refuse(problems)
        data.areas = _count_classes(areas, len(listing.classes) or len(inputs.mask_values[1:]))
        store.flush()
        data.frames = np.memmap(store, np.uint8, "r", shape=(len(owner), *shape))
    data.owner = np.array(owner)
    return data

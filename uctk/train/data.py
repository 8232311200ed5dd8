"""Labelled frames on the model's grid, and the batches drawn from them."""

import dataclasses
import os
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from uctk.core.errors import InputError, NoImageError, UctkError
from uctk.core.files import PathLike
from uctk.core.parallel import Progress, ordered_map
from uctk.core.records import Array
from uctk.data.annotations.attach import discover_labelled
from uctk.data.augment import augment
from uctk.data.datasets.discover import Listing
from uctk.data.datasets.item import Item
from uctk.data.datasets.masks import MAX_CLASSES, GroundTruth, LabelDecoder, parse_values
from uctk.data.preprocess import ResizeTransform
from uctk.data.readers.scans import open_scan
from uctk.settings import InputSettings, TrainSettings
from uctk.settings.training import FitSettings

_MOST_NAMED = 20
_MOST_COPIES = 5


@dataclass
class Dataset:
    items: list[Item]
    frames: Array
    """(frames, channels + 1, h, w), the last plane being labels. It is mapped from a file."""
    owner: Array
    """The index of each frame's item."""
    areas: Array
    """(frames, K): the pixels of each class, background first."""
    classes: tuple[str, ...] = ()
    """Their names, where the settings or the labels give them."""

    @property
    def present(self) -> Array:
        """(frames, K - 1): which foreground classes a frame shows."""
        return self.areas[:, 1:] > 0


def _refuse(problems: list[str]) -> None:
    if problems:
        more = f"\n  and {len(problems) - _MOST_NAMED} more" if len(problems) > _MOST_NAMED else ""
        listed = "\n  ".join(problems[:_MOST_NAMED])
        raise UctkError(f"{len(problems)} file(s) cannot be trained on. Mend or move them:\n  {listed}{more}")


def _list(
    sources: Sequence[PathLike], masks: Sequence[PathLike], inputs: InputSettings, settings: TrainSettings
) -> Listing:
    """All datasets as one, named from the folder that holds them all."""
    if masks and len(masks) != len(sources):
        raise UctkError(f"Give --masks once for each of the {len(sources)} datasets, or not at all.")
    listings = [
        discover_labelled(
            source, inputs, masks[i] if masks else None, settings.channels, settings.classes or ()
        )
        for i, source in enumerate(sources)
    ]
    root = Path(os.path.commonpath([os.path.abspath(listing.items[0].root) for listing in listings]))

    def moved(item: Item, names: Sequence[str]) -> tuple[str, ...]:
        return tuple(Path(os.path.relpath(item.root / name, root)).as_posix() for name in names)

    items = {
        item.path: dataclasses.replace(
            item,
            root=root,
            name=moved(item, [item.name])[0],
            more_channels=moved(item, item.more_channels),
            masks=tuple(str(item.root / mask) for mask in item.masks),
        )
        for listing in listings
        for item in listing.items
    }
    stray = [mask for listing in listings for mask in listing.stray_masks]
    classes = tuple(dict.fromkeys(name for listing in listings for name in listing.classes))
    # Masks hold numbers, which must mean the same in every dataset.
    numbered = [own for own in listings if any(item.masks for item in own.items)]
    if not settings.classes and classes and any(own.classes != classes for own in numbered):
        raise UctkError(
            "The datasets do not name the same classes. Name them, in the masks' order, with --classes."
        )
    return Listing(list(items.values()), Counter(), stray, settings.classes or classes)


def load_dataset(
    sources: Sequence[PathLike],
    masks: Sequence[PathLike],
    settings: TrainSettings,
    inputs: InputSettings,
    progress: Progress,
) -> Dataset:
    """Read everything once. Each file that cannot be used is named before training starts."""
    listing = _list(sources, masks, inputs, settings)
    listed, names = listing.items, listing.classes
    size = settings.size[0], settings.size[-1]
    classes = len(names) or len(inputs.mask_values[1:]) or None
    decoder = LabelDecoder(classes, parse_values(inputs.mask_values), names)

    def read(item: Item) -> list[Array] | InputError:
        try:
            scan = open_scan(item)
            if not item.labelled:
                raise InputError("no mask was found for it; see --unpaired")
            truth, transform = (
                GroundTruth(item, scan, decoder),
                ResizeTransform.of(scan.geometry, size, settings.spacing),
            )
            channels = settings.channels or scan.channels or 1
            return [
                np.concatenate(
                    [transform.resize_image(frame.load(), channels), transform.resize_labels(labels)[None]]
                )
                for frame in scan.frames(inputs.stride)
                if (labels := truth.labels(frame.index)) is not None
            ]
        except InputError as error:
            return error

    problems = [f"{mask}: no image was found for this mask" for mask in listing.stray_masks]
    items: list[Item] = []
    owner, areas, shape = [], [], None
    with tempfile.TemporaryFile() as store:
        for done, (item, frames) in enumerate(zip(listed, ordered_map(read, listed), strict=True), start=1):
            progress("reading", done, len(listed))
            if isinstance(frames, InputError):
                problems += [] if isinstance(frames, NoImageError) else [f"{item.name}: {frames}"]
            elif frames and frames[0].shape != (shape := shape or frames[0].shape):
                problems.append(f"{item.name}: it has {len(frames[0]) - 1} channel(s), unlike the others")
            elif frames:
                for frame in frames:
                    store.write(frame.data)
                    owner.append(len(items))
                    areas.append(np.bincount(frame[-1].ravel(), minlength=MAX_CLASSES + 1))
                items.append(item)
        _refuse(problems)
        counts = np.array(areas)
        last = int(np.flatnonzero(counts.any(0)).max(initial=0))
        if shape is None or not last:
            raise UctkError("Every mask is empty, so there is nothing to learn.")
        store.flush()
        mapped = np.memmap(store, np.uint8, "r", shape=(len(owner), *shape))
    return Dataset(items, mapped, np.array(owner), counts[:, : (classes or last) + 1].copy(), names)


def copies(present: Array) -> Array:
    """How often each frame is drawn in an epoch: the square root of its rarest class's scarcity."""
    counts = present.sum(0)
    factors = np.sqrt(counts.max() / counts.clip(1)).clip(1, _MOST_COPIES)
    return np.asarray((present * factors).max(1).clip(1))


def augmented(frames: Array, sets: Sequence[str], rng: np.random.Generator) -> Array:
    batch = np.array(frames)
    for frame in batch:
        image, frame[-1] = augment(np.ascontiguousarray(frame[:-1].transpose(1, 2, 0)), frame[-1], sets, rng)
        frame[:-1] = image.transpose(2, 0, 1)
    return batch


class Batches:
    """Augmented batches that depend only on the seed and the epoch, so that a run can resume."""

    def __init__(self, data: Dataset, rows: Array, settings: FitSettings, seed: int) -> None:
        self._data, self._rows, self._settings, self._seed = data, rows, settings, seed
        weights = copies(data.present[rows]) if settings.balance else np.ones(len(rows))
        self._bounds = np.cumsum(weights)
        self.steps = max(round(self._bounds[-1] / settings.batch_size), 1)

    def _batch(self, rows: Array, rng: np.random.Generator) -> Array:
        return augmented(self._data.frames[rows], self._settings.augment, rng)

    def epoch(self, epoch: int, threads: int) -> Iterator[Array]:
        rng = np.random.default_rng([self._seed, epoch])
        draws = self.steps * self._settings.batch_size
        # Evenly spaced draws give each frame its number of copies to within one.
        marks = (np.arange(draws) + rng.random()) * self._bounds[-1] / draws
        rows = rng.permutation(self._rows[np.searchsorted(self._bounds, marks)]).reshape(self.steps, -1)
        return ordered_map(
            lambda job: self._batch(*job), zip(rows, rng.spawn(self.steps), strict=True), threads
        )

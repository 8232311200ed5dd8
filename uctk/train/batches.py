"""The augmented batches that are drawn from a dataset."""

from collections.abc import Iterator

import numpy as np

from uctk.core.parallel import ordered_map
from uctk.core.records import Array
from uctk.data.augment import augment
from uctk.settings.training import FitSettings
from uctk.train.dataset import Dataset

_MOST_COPIES = 5


def copies(present: Array) -> Array:
    """How often each frame is drawn in an epoch: the square root of its rarest class's scarcity."""
    counts = present.sum(0)
    factors = np.sqrt(counts.max() / counts.clip(1)).clip(1, _MOST_COPIES)
    return np.asarray((present * factors).max(1).clip(1))


def augmented(frames: Array, settings: FitSettings, rng: np.random.Generator) -> Array:
    batch = np.array(frames)
    for frame in batch:
        image = np.ascontiguousarray(frame[:-1].transpose(1, 2, 0))
        image, frame[-1] = augment(image, frame[-1], settings.augment, rng, flips=settings.flips)
        frame[:-1] = image.transpose(2, 0, 1)
    return batch


class Batches:
    """Augmented batches that depend only on the seed and the epoch, so that a run can resume."""

    def __init__(
        self, data: Dataset, rows: Array, settings: FitSettings, seed: int, repeating: bool = False
    ) -> None:
        """If `repeating`, each frame takes turns as itself and as a few fixed augmentations."""
        self._repeating = repeating
        self._data = data
        self._rows = rows
        self._settings = settings
        self._seed = seed
        weights = copies(data.present[rows]) if settings.balance else np.ones(len(rows))
        self._bounds = np.cumsum(weights)
        self.steps = max(round(self._bounds[-1] / settings.batch_size), 1)

    def _copy(self, row: int, epoch: int) -> Array:
        frame = self._data.frames[row : row + 1]
        copy = (row + epoch) % self._settings.copies
        return (
            augmented(frame, self._settings, np.random.default_rng([self._seed, row, copy]))
            if copy
            else frame
        )

    def _batch(self, epoch: int, rows: Array, rng: np.random.Generator) -> Array:
        if self._repeating:
            return np.concatenate([self._copy(row, epoch) for row in rows.tolist()])
        return augmented(self._data.frames[rows], self._settings, rng)

    def epoch(self, epoch: int, threads: int) -> Iterator[Array]:
        rng = np.random.default_rng([self._seed, epoch])
        draws = self.steps * self._settings.batch_size
        # Evenly spaced draws give each frame its number of copies to within one.
        marks = (np.arange(draws) + rng.random()) * self._bounds[-1] / draws
        rows = rng.permutation(self._rows[np.searchsorted(self._bounds, marks)]).reshape(self.steps, -1)
        return ordered_map(
            lambda job: self._batch(epoch, *job), zip(rows, rng.spawn(self.steps), strict=True), threads
        )

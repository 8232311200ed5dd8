"""What the values in a folder of predictions mean. It is decided once, never by one file."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from uctk.core.errors import InputError
from uctk.core.records import Array

_SURVEYED = 64
_MOST_LABELS = 32
_RANGE_TOLERANCE = 1e-3
_SUM_TOLERANCE = 0.02
_TIE_BREAK = 1e-4


@dataclass(frozen=True)
class Encoding:
    classes: int
    """Foreground classes."""
    is_hard: bool
    """It holds labels, and so says nothing about confidence."""

    def probabilities(self, values: Array, name: str) -> Array:
        """(K, H, W), background first, from one frame's (channels, H, W)."""
        if self.is_hard and len(values) == 1:
            return self._from_labels(values[0], name)
        maps = values.astype(np.float32)
        if values.dtype.kind in "ui" and not self.is_hard:
            maps /= 65535 if values.dtype == np.uint16 else 255
        low, high = float(maps.min()), float(maps.max())
        if not -_RANGE_TOLERANCE <= low <= high <= 1 + _RANGE_TOLERANCE:
            raise InputError(
                f"{name} runs from {low:.3g} to {high:.3g}, and probabilities run from 0 to 1. "
                "If these are logits, save their sigmoid or softmax"
            )
        maps = maps.clip(0, 1, out=maps)
        if len(maps) == 1:
            maps = np.concatenate([1 - maps, maps])
        elif np.abs(maps.sum(0) - 1).max() > _SUM_TOLERANCE:
            raise InputError(
                f"the channels of {name} do not add up to 1. Save a softmax with the background first, "
                "or for classes that overlap, each class in a folder of its own"
            )
        if len(maps) != self.classes + 1:
            raise InputError(
                f"{name} has {len(maps) - 1} foreground class(es), and the others {self.classes}"
            )
        return maps

    def _from_labels(self, labels: Array, name: str) -> Array:
        if self.classes == 1 and labels.max() == 255:
            labels = labels / 255
        maps = np.stack([labels == label for label in range(self.classes + 1)]).astype(np.float32)
        if not maps.any(0).all():
            raise InputError(
                f"{name} holds {labels[~maps.any(0)][0]:g}, and the other predictions hold the labels 0 to "
                f"{self.classes}. If there are more classes, name them all with --classes"
            )
        # A pixel that half of the folders mark belongs to the mask, so that its entropy shows their dispute.
        maps[0] *= 1 - _TIE_BREAK
        return maps


def survey(maps: Iterable[Array], classes: int | None) -> Encoding:
    """From a folder's (channels, frames, H, W) maps, of which it reads only as many as it needs."""
    highest = surveyed = 0
    channels = 1
    for values in maps:
        channels = len(values)
        levels = np.unique(values).astype(float)
        if channels == 1 and levels[-1] == 255 and set(levels) <= {0, 255}:
            levels /= 255
        most = 1 if channels > 1 else max(classes or 0, _MOST_LABELS)
        if (levels != levels.round()).any() or levels[0] < 0 or levels[-1] > most:
            return Encoding(max(channels - 1, 1), is_hard=False)
        highest = max(highest, int(levels[-1]))
        surveyed += bool(levels[-1])  # An empty map tells nothing.
        if surveyed == _SURVEYED:
            break
    return Encoding(channels - 1 if channels > 1 else classes or max(highest, 1), is_hard=True)

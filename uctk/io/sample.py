"""A seeded sample of a folder's frames, on a model's grid."""

import itertools
import os
from collections.abc import Sequence

import numpy as np

from uctk.errors import InputError, UctkError
from uctk.io.discover import discover
from uctk.io.files import PathLike
from uctk.io.scans import open_scan
from uctk.preprocess import Placement
from uctk.records import Bytes, Item
from uctk.settings import InputSettings

_FRAMES_READ = 100


def sample_frames(
    source: PathLike | Sequence[Item],
    count: int,
    channels: int,
    size: tuple[int, int],
    spacing: float | None = None,
    seed: int = 0,
) -> Bytes:
    """Up to `count` graph inputs, spread over as many files as there are."""
    items = (
        discover(source, InputSettings(), channels=channels).items
        if isinstance(source, str | os.PathLike)
        else source
    )
    rng = np.random.default_rng(seed)
    each, found, cause = -(-count // len(items)), [], ""
    for index in rng.permutation(len(items)):
        try:
            scan = open_scan(items[index])
            place = Placement.of(scan.geometry, size, spacing)
            grids = [
                place.image_to_grid(f.load(), channels)
                for f in itertools.islice(scan.frames(1), _FRAMES_READ)
            ]
            found += [grids[i] for i in rng.permutation(len(grids))[:each]]
        except InputError as error:
            cause = f"{items[index].name}: {error}"
        if len(found) >= count:
            break
    if not found:
        raise UctkError(f"{items[0].root} has no usable image ({cause}).")
    return np.stack(found[:count])

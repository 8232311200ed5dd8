"""A seeded sample of a folder's frames, as a model takes them."""

import itertools
import os
from collections.abc import Sequence

import numpy as np

from uctk.core.errors import InputError, UctkError
from uctk.core.files import PathLike
from uctk.core.records import Array, UInt8Array
from uctk.core.spec import NetworkInput, Spec
from uctk.data.datasets.discover import discover
from uctk.data.datasets.item import Item
from uctk.data.preprocess import Preprocessor
from uctk.data.readers.scans import open_scan
from uctk.settings import InputSettings

_FRAMES_READ = 100


def sample_inputs(source: PathLike | Sequence[Item], count: int, spec: Spec, seed: int = 0) -> Array:
    """Up to `count` inputs of a model's graph, spread over as many files as there are."""
    if isinstance(source, str | os.PathLike):
        source = discover(source, InputSettings(), channels=spec.channels).items
    preprocess, rng = Preprocessor(spec), np.random.default_rng(seed)
    per_file = -(-count // len(source))
    sample: list[Array] = []
    cause = ""
    for index in rng.permutation(len(source)):
        try:
            scan = open_scan(source[index])
            frames = itertools.islice(scan.frames(1), _FRAMES_READ)
            model_inputs = [preprocess(frame.load(), scan.geometry)[0] for frame in frames]
            sample += [model_inputs[i] for i in rng.permutation(len(model_inputs))[:per_file]]
        except InputError as error:
            cause = f"{source[index].name}: {error}"
        if len(sample) >= count:
            break
    if not sample:
        raise UctkError(f"{source[0].root} has no usable image ({cause}).")
    return np.stack(sample[:count])


def sample_frames(
    source: PathLike, count: int, channels: int, size: tuple[int, int], seed: int = 0
) -> UInt8Array:
    """Likewise, only resized."""
    return sample_inputs(source, count, Spec.taking(NetworkInput(channels, size)), seed)

"""NIfTI volumes, through nibabel. Arrays here are (slices, rows, columns), however stored."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, cast

import nibabel
import numpy as np
from nibabel import orientations

from uctk.core.errors import InputError
from uctk.core.records import Array
from uctk.data.readers.pixels import check_size, normalise
from uctk.data.readers.scan import Frame, Geometry, Scan

MAX_VOXELS = 1_000_000_000
_MILLIMETRES = {"meter": 1000.0, "micron": 0.001}
# The directions of slices, rows and columns, by the world axis along which slices are thickest.
_LAYOUTS = ("LIP", "PIL", "SPL")


class Volume:
    """A file's header, and the way between its storage order and slices."""

    def __init__(self, path: Path) -> None:
        self.image = cast(Any, nibabel.load(path))
        shape = self.image.shape
        if math.prod(shape) > MAX_VOXELS:
            raise InputError(f"the volume has {math.prod(shape)} voxels, over the limit of {MAX_VOXELS}")
        self.stored_shape = (*shape, 1, 1)[:3]
        self.channels = math.prod(shape[3:])
        self.stored = orientations.io_orientation(self.image.affine)
        steps = nibabel.affines.voxel_sizes(self.image.affine)
        world_steps = steps[np.argsort(self.stored[:, 0])]
        across = int(world_steps.argmax()) if world_steps.max() > 1.2 * world_steps[2] else 2
        if self.stored_shape[2] == 1:
            across = int(self.stored[2, 0])
        self.sliced = orientations.axcodes2ornt(tuple(_LAYOUTS[across]))
        self.turn = orientations.ornt_transform(self.stored, self.sliced)
        order = np.argsort(self.turn[:, 0])
        self.shape = tuple(self.stored_shape[axis] for axis in order)
        self.steps = steps[order] * _MILLIMETRES.get(self.image.header.get_xyzt_units()[0], 1.0)
        self.affine = self.image.affine @ orientations.inv_ornt_aff(self.turn, self.stored_shape)

    def voxels(self) -> Array:
        """(slices, rows, columns, channels)"""
        values = np.asarray(self.image.dataobj).reshape(*self.stored_shape, self.channels)
        return np.asarray(orientations.apply_orientation(values, self.turn))

    def check_same_grid(self, other: "Volume", role: str) -> None:
        if other.shape != self.shape:
            raise InputError(f"{role} has shape {other.stored_shape}, the volume {self.stored_shape}")
        if not np.allclose(other.affine, self.affine, atol=self.steps.min() / 2):
            raise InputError(f"{role} lies elsewhere in space than the volume: their affines differ")

    def as_stored(self, slices: Array) -> Array:
        back = orientations.ornt_transform(self.sliced, self.stored)
        return np.asarray(orientations.apply_orientation(slices, back))

    def write_like(self, slices: Array, path: Path) -> None:
        """Write in this volume's order and affine. The header's free text is not copied."""
        result = type(self.image)(self.as_stored(slices), self.image.affine)
        result.set_sform(*self.image.get_sform(coded=True))
        result.set_qform(*self.image.get_qform(coded=True))
        result.header.set_xyzt_units(self.image.header.get_xyzt_units()[0])
        nibabel.save(result, path)


def _slices(volumes: Sequence[Volume], stride: int) -> Iterator[Frame]:
    channels = [normalise(c) for volume in volumes for c in np.moveaxis(volume.voxels(), 3, 0)]
    for index in range(volumes[0].shape[0]):
        yield Frame(index, partial(np.stack, [channel[index] for channel in channels], axis=-1))


def read(paths: Sequence[Path]) -> Scan:
    """One volume, from one file or from a file for each channel."""
    volumes = [Volume(path) for path in paths]
    first = volumes[0]
    for path, other in zip(paths[1:], volumes[1:], strict=True):
        first.check_same_grid(other, f"the channel {path.name}")
    check_size(*first.shape[1:])
    thickness, row, column = first.steps.tolist()
    geometry = Geometry((first.shape[1], first.shape[2]), None, (row, column), thickness)
    return Scan("volume", geometry, partial(_slices, volumes), sum(v.channels for v in volumes))

"""NIfTI files, through nibabel."""

import math
from functools import partial
from pathlib import Path
from typing import Any, cast

import nibabel
import numpy as np
from nibabel.openers import ImageOpener
from numpy.lib.recfunctions import structured_to_unstructured

from uctk.core.errors import InputError
from uctk.core.records import Array
from uctk.data.readers.volume_file import VolumeFile
from uctk.data.readers.voxel_grid import Storage

_MILLIMETRES = {"meter": 1000.0, "micron": 0.001}
_MAX_PADDING = 1 << 16


def save(affine: Array, values: Array, path: Path, description: str) -> None:
    """For a volume that came from another format. `affine` is in the scanner's RAS millimetres."""
    image = nibabel.Nifti1Image(values, affine)
    image.set_sform(affine, "scanner")
    image.set_qform(affine, "scanner")
    image.header.set_xyzt_units("mm")
    image.header["descrip"] = description.encode()
    nibabel.save(image, path)


def _save_like(source: Any, values: Array, path: Path, description: str) -> None:
    image = type(source)(values, source.affine)
    image.set_sform(*source.get_sform(coded=True))
    image.set_qform(*source.get_qform(coded=True))
    image.header.set_xyzt_units(source.header.get_xyzt_units()[0])
    image.header["descrip"] = description.encode()
    nibabel.save(image, path)


def _load(image: Any, shape: tuple[int, ...]) -> Array:
    with ImageOpener(image.get_filename()) as stream:
        files = image.make_file_map({"image": stream})
        values = np.asarray(image.from_file_map(files, mmap=False).dataobj)
        # gzip tests its checksum only at the end, where nibabel stops short.
        if len(stream.read(_MAX_PADDING)) == _MAX_PADDING:
            raise InputError("the file is damaged: it holds more voxels than its header says")
    return (structured_to_unstructured(values) if values.dtype.names else values).reshape(shape)


def open_file(path: Path) -> VolumeFile:
    image = cast(Any, nibabel.load(path))
    dtype = image.get_data_dtype()
    if dtype.kind == "c":
        raise InputError("its voxels are complex numbers. Store their magnitude")
    shape = (*image.shape, 1, 1)[:3]
    depth = math.prod(image.shape[3:])
    samples = len(dtype.names or "1")
    value_bytes = dtype.itemsize // samples
    if image.shape[3:] == (1, 3) and dtype == np.uint8:  # How ITK stores RGB: as a vector.
        depth, samples = 1, 3
    millimetres = _MILLIMETRES.get(image.header.get_xyzt_units()[0], 1.0)
    affine = np.diag([millimetres, millimetres, millimetres, 1]) @ image.affine
    return VolumeFile(
        path,
        Storage(shape, affine, partial(_save_like, image)),
        depth,
        samples,
        partial(_load, image, (*shape, depth, samples)),
        value_bytes,
        path.stat().st_size,
        image.header["descrip"].item().decode(errors="replace"),
    )


class Volume:
    """Until its callers have moved to `Scan.grid`."""

    def __init__(self, path: Path) -> None:
        from uctk.data.readers.voxel_grid import VoxelGrid

        self.file = open_file(path)
        self.grid = VoxelGrid.anatomical(self.file.storage)
        self.steps = np.array(self.grid.steps)
        self.as_stored = self.grid.as_stored
        self.write_like = self.grid.write

    def voxels(self) -> Array:
        return self.grid.as_slices(self.file.load())[..., 0]

    def check_same_grid(self, other: "Volume", role: str) -> None:
        self.grid.check_same(other.grid, role)

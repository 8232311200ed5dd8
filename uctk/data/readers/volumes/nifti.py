"""NIfTI files, through nibabel."""

import gzip
import math
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, cast

import nibabel
import numpy as np
from numpy.lib.recfunctions import structured_to_unstructured

from uctk.core.errors import InputError
from uctk.core.records import Array
from uctk.data.readers.limits import check_volume_header
from uctk.data.readers.volumes.file import VolumeFile
from uctk.data.readers.voxel_grid import Storage

_MILLIMETRES = {"meter": 1000.0, "micron": 0.001}
_MAX_PADDING = 1 << 16
_GZIP = b"\x1f\x8b"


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


def _open(path: Path) -> BinaryIO:
    """By its content: files are often renamed from .nii to .nii.gz, or back."""
    with path.open("rb") as file:
        is_packed = file.read(2) == _GZIP
    return cast(BinaryIO, gzip.open(path)) if is_packed else path.open("rb")


def _read_image(stream: Any) -> Any:
    """Its voxels are read on request, while `stream` is open."""
    start = stream.read(nibabel.Nifti2Header.sizeof_hdr)
    for kind in (nibabel.Nifti1Image, nibabel.Nifti2Image):
        header = kind.header_class
        if header.may_contain_header(start):
            check_volume_header(header(start[: header.sizeof_hdr], check=False).get_data_offset())
            stream.seek(0)
            return kind.from_file_map(kind.make_file_map({"image": stream}), mmap=False)
    raise InputError("it is empty, damaged or not NIfTI")


def _load(path: Path, shape: tuple[int, ...]) -> Array:
    with _open(path) as stream:
        values = np.asarray(_read_image(stream).dataobj)
        # gzip tests its checksum only at the end, where nibabel stops short.
        if len(stream.read(_MAX_PADDING)) == _MAX_PADDING:
            raise InputError("the file is damaged: it holds more voxels than its header says")
    return (structured_to_unstructured(values) if values.dtype.names else values).reshape(shape)


def open_file(path: Path) -> VolumeFile:
    with _open(path) as stream:
        image = _read_image(stream)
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
    suffix = "" if path.name.lower().endswith((".nii", ".nii.gz")) else ".nii.gz"
    return VolumeFile(
        path,
        Storage(shape, affine, partial(_save_like, image), suffix),
        depth,
        samples,
        partial(_load, path, (*shape, depth, samples)),
        value_bytes,
        path.stat().st_size,
        image.header["descrip"].item().decode(errors="replace"),
    )

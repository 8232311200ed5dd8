"""ITK's MetaImage files: MHA, and MHD with its data beside it."""

import math
import zlib
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from uctk.core.errors import InputError
from uctk.core.records import Array
from uctk.data.readers import raw_data
from uctk.data.readers.volumes.file import VolumeFile
from uctk.data.readers.voxel_grid import LPS_TO_RAS, Storage

_TYPES = {
    "MET_CHAR": "i1",
    "MET_UCHAR": "u1",
    "MET_SHORT": "i2",
    "MET_USHORT": "u2",
    "MET_INT": "i4",
    "MET_UINT": "u4",
    "MET_LONG": "i4",
    "MET_ULONG": "u4",
    "MET_LONG_LONG": "i8",
    "MET_ULONG_LONG": "u8",
    "MET_FLOAT": "f4",
    "MET_DOUBLE": "f8",
}
_SYNONYMS = {
    "Position": "Offset",
    "Origin": "Offset",
    "Rotation": "TransformMatrix",
    "Orientation": "TransformMatrix",
    "ElementByteOrderMSB": "BinaryDataByteOrderMSB",
}
Header = dict[str, str]


def _read_header(path: Path) -> tuple[Header, int]:
    """The fields, and where they end."""
    header = {}
    with path.open("rb") as file:
        for line in raw_data.header_lines(file):
            key, _, value = (part.strip() for part in line.partition("="))
            header[_SYNONYMS.get(key, key)] = value
            if key == "ElementDataFile" and {"DimSize", "ElementType"} <= header.keys():
                return header, file.tell()
    raise InputError(
        "it is empty, damaged or not MetaImage: it lacks DimSize, ElementType or ElementDataFile"
    )


def _data_path(path: Path, header: Header) -> Path:
    name = header["ElementDataFile"]
    return path if name.upper() == "LOCAL" else raw_data.data_path(path, name)


def data_file(path: Path) -> Path:
    return _data_path(path, _read_header(path)[0])


def _is_true(header: Header, key: str, default: str = "False") -> bool:
    return header.get(key, default)[:1] in ("T", "t", "1")


def _numbers(header: Header, key: str, default: Array) -> Array:
    return np.array(header[key].split(), float).reshape(default.shape) if key in header else default


def _affine(header: Header, axes: int) -> Array:
    spacing = _numbers(header, "ElementSpacing", _numbers(header, "ElementSize", np.ones(axes)))
    directions = _numbers(header, "TransformMatrix", np.eye(axes)).T
    spatial = min(axes, 3)
    affine = np.eye(4)
    affine[:spatial, :spatial] = (directions * np.where(spacing, spacing, 1))[:spatial, :spatial]
    affine[:spatial, 3] = _numbers(header, "Offset", np.zeros(axes))[:spatial]
    return LPS_TO_RAS @ affine


def _save(affine: Array, values: Array, path: Path, description: str) -> None:
    lps = LPS_TO_RAS @ affine
    spacing = np.linalg.norm(lps[:3, :3], axis=0)
    packed = zlib.compress(values.astype(np.uint8, copy=False).tobytes(order="F"), level=1)
    fields: dict[str, Any] = {
        "Comment": [description or "uctk"],
        "ObjectType": ["Image"],
        "NDims": [3],
        "BinaryData": [True],
        "CompressedData": [True],
        "CompressedDataSize": [len(packed)],
        "TransformMatrix": (lps[:3, :3] / spacing).T.ravel(),
        "Offset": lps[:3, 3],
        "ElementSpacing": spacing,
        "DimSize": values.shape,
        "ElementType": ["MET_UCHAR"],
        "ElementDataFile": ["LOCAL"],
    }
    lines = (f"{key} = {' '.join(map(str, value))}\n" for key, value in fields.items())
    path.write_bytes("".join(lines).encode() + packed)


def open_file(path: Path) -> VolumeFile:
    header, header_end = _read_header(path)
    element = header["ElementType"].removesuffix("_ARRAY")
    if element not in _TYPES or not _is_true(header, "BinaryData", default="True"):
        raise InputError(f"its voxels ({element}) are not binary numbers. Save it again as MHA")
    dtype = np.dtype(_TYPES[element]).newbyteorder(">" if _is_true(header, "BinaryDataByteOrderMSB") else "<")
    sizes = [int(side) for side in header["DimSize"].split()]
    shape = (*sizes, 1, 1)[:3]
    times = math.prod(sizes[3:])
    components = int(header.get("ElementNumberOfChannels", 1))
    samples = components if components in (3, 4) and dtype == np.uint8 else 1
    depth = times * components // samples

    data = _data_path(path, header)
    offset = int(header.get("HeaderSize", 0)) or (header_end if data == path else 0)
    compression: raw_data.Compression | None = "zlib" if _is_true(header, "CompressedData") else None

    def load() -> Array:
        values = raw_data.read_values(data, offset, compression, dtype, (components, *shape, times))
        return np.moveaxis(values, 0, -1).reshape(*shape, depth, samples)

    affine = _affine(header, len(sizes))
    return VolumeFile(
        path,
        Storage(shape, affine, partial(_save, affine), "" if path.suffix.lower() == ".mha" else ".mha"),
        depth,
        samples,
        load,
        dtype.itemsize,
        raw_data.data_size(data),
        header.get("Comment", ""),
        z_is_time=any(key.startswith("Seq_Frame") for key in header),  # As PLUS and SlicerIGT record.
    )

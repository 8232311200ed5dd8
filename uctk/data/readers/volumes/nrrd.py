"""NRRD files, as 3D Slicer writes volumes, sequences and segmentations, through pynrrd."""

import io
import math
import re
from functools import partial
from pathlib import Path
from typing import Any

import nrrd
import numpy as np

from uctk.core.errors import InputError
from uctk.core.records import Array
from uctk.data.readers import raw_data
from uctk.data.readers.volumes.file import VolumeFile
from uctk.data.readers.voxel_grid import LPS_TO_RAS, Storage

Header = dict[str, Any]

_COMPRESSIONS: dict[str, raw_data.Compression | None] = {
    "raw": None,
    "gzip": "zlib",
    "gz": "zlib",
    "bzip2": "bzip2",
    "bz2": "bzip2",
}
_TO_RAS = {
    **dict.fromkeys(("right-anterior-superior", "ras"), np.eye(4)),
    **dict.fromkeys(("left-anterior-superior", "las"), np.diag([-1.0, 1, 1, 1])),
}
"""Any other space is taken as LPS, as ITK does."""
_SPATIAL_KINDS = ("domain", "space", "time", "???", "none")
_COLOUR_KINDS = ("rgb-color", "rgba-color", "3-color", "4-color", "vector")
_MILLIMETRES = {"m": 1000.0, "cm": 10.0, "um": 0.001, "micron": 0.001, "microns": 0.001}


def _read_header(path: Path) -> tuple[Header, int]:
    """The fields, and where they end."""
    with path.open("rb") as file:
        if not file.peek().startswith(b"NRRD"):
            raise InputError("it is empty, damaged or not NRRD")
        # Given bytes, pynrrd drops every letter that is not ASCII from names.
        header = nrrd.read_header(raw_data.header_lines(file))
        if missing := {"type", "sizes", "encoding"} - header.keys():
            raise InputError(f"its NRRD header is damaged: it lacks {', '.join(sorted(missing))}")
        return header, file.tell()


def _data_path(path: Path, header: Header) -> Path:
    name = header.get("data file") or header.get("datafile")
    return raw_data.data_path(path, name) if name else path


def data_file(path: Path) -> Path:
    return _data_path(path, _read_header(path)[0])


def _to_ras(header: Header) -> Array:
    return _TO_RAS.get(header.get("space", "").lower().removesuffix("-time"), LPS_TO_RAS)


def _affine(header: Header, spatial: list[int]) -> Array:
    affine = np.eye(4)
    for column, axis in enumerate(spatial):
        if "space directions" in header:
            direction = header["space directions"][axis][:3]
            affine[: len(direction), column] = direction
        elif "spacings" in header and np.isfinite(header["spacings"][axis]):
            affine[column, column] = header["spacings"][axis]
    if len(spatial) == 2 and affine[2, :2].any():
        normal = np.cross(affine[:3, 0], affine[:3, 1])
        affine[:3, 2] = normal / np.linalg.norm(normal)
    origin = header.get("space origin", [])[:3]
    affine[: len(origin), 3] = origin
    unit = header["units"][spatial[0]] if "units" in header else header.get("space units", ["mm"])[0]
    affine[:3] *= _MILLIMETRES.get(unit, 1.0)
    return _to_ras(header) @ affine


def _axes(header: Header, kinds: list[str]) -> tuple[list[int], list[int], list[int]]:
    """Those in space, those of times or layers, and that of colour."""
    sizes = header["sizes"]
    directions = header.get("space directions", np.zeros((len(sizes), 1)))
    spatial = [
        axis
        for axis, kind in enumerate(kinds)
        if kind in _SPATIAL_KINDS and np.isfinite(directions[axis]).all()
    ][:3]
    colour = [axis for axis, kind in enumerate(kinds) if kind in _COLOUR_KINDS and sizes[axis] in (3, 4)][:1]
    return spatial, [axis for axis in range(len(sizes)) if axis not in spatial + colour], colour


def _dtype(header: Header) -> np.dtype:
    one_value = {"type": header["type"], "endian": header.get("endian", "little"), "encoding": "raw"}
    return nrrd.read_data({**one_value, "dimension": 1, "sizes": np.array([1])}, io.BytesIO(bytes(8))).dtype


def _read_values(path: Path, header: Header, header_end: int) -> Array:
    skips = any(header.get(key) for key in ("line skip", "lineskip", "byte skip", "byteskip"))
    compression = _COMPRESSIONS.get(header["encoding"])
    data = _data_path(path, header)
    offset = header_end if data == path else 0
    if compression and skips:
        raise InputError("its header skips part of its compressed data. Save it again as one .nrrd file")
    if header["encoding"] in _COMPRESSIONS and not skips:
        return raw_data.read_values(
            data, offset, compression, _dtype(header), tuple(header["sizes"].tolist())
        )
    with data.open("rb") as file:
        file.seek(offset)
        return nrrd.read_data({**header, "data file": None, "datafile": None}, file)


def _segments(header: Header) -> dict[tuple[int, int], str]:
    """Before Slicer 4.11 each segment had a layer of its own, and the value 1."""
    segments = {}
    for key, name in header.items():
        if match := re.fullmatch(r"(Segment(\d+))_Name", key):
            layer = int(header.get(f"{match[1]}_Layer") or match[2])
            segments[layer, int(header.get(f"{match[1]}_LabelValue", 1))] = name
    return segments


def _save(affine: Array, values: Array, path: Path, description: str) -> None:
    lps = LPS_TO_RAS @ affine
    header = {
        "space": "left-posterior-superior",
        "space directions": lps[:3, :3].T,
        "space origin": lps[:3, 3],
        "kinds": ["domain"] * 3,
        "content": description or "uctk",
    }
    written = io.BytesIO()
    nrrd.write(written, values, header, compression_level=1)
    # pynrrd puts the time in a comment, and equal results must be equal files.
    path.write_bytes(re.sub(rb"# on .*\n", b"", written.getvalue(), count=1))


def open_file(path: Path) -> VolumeFile:
    header, header_end = _read_header(path)
    sizes = header["sizes"].tolist()
    kinds = [kind.lower() for kind in header.get("kinds", ["domain"] * len(sizes))]
    spatial, further, colour = _axes(header, kinds)
    shape = (*(sizes[axis] for axis in spatial), 1, 1, 1)[:3]
    depth = math.prod(sizes[axis] for axis in further)
    samples = math.prod(sizes[axis] for axis in colour)

    def load() -> Array:
        values = _read_values(path, header, header_end)
        return values.transpose(*spatial, *further, *colour).reshape(*shape, depth, samples)

    affine = _affine(header, spatial)
    return VolumeFile(
        path,
        Storage(shape, affine, partial(_save, affine), "" if path.suffix.lower() == ".nrrd" else ".nrrd"),
        depth,
        samples,
        load,
        _dtype(header).itemsize,
        raw_data.data_size(_data_path(path, header)),
        header.get("content", ""),
        z_is_time=len(spatial) == 3 and kinds[spatial[2]] == "time",
        segments=_segments(header),
    )

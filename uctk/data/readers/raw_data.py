"""Voxels that follow a text header or lie in a file beside it, as MetaImage and NRRD keep them.

The formats' own libraries unpack whatever a file holds. Here no more is unpacked than its header states.
"""

import bz2
import io
import math
import os
import re
import zlib
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath
from typing import BinaryIO, Literal

import numpy as np

from uctk.core.errors import InputError
from uctk.core.records import Array
from uctk.data.readers.limits import check_volume_header

Compression = Literal["zlib", "deflate", "bzip2"]
AT_THE_END = -1
"""The offset of data that is known only to end where its file ends."""

_CHUNK = 1 << 20
_PACKED_CHUNK = 1 << 16


def header_lines(file: BinaryIO) -> Iterator[str]:
    """After each line, `file` stands at the next."""
    while line := file.readline(_CHUNK):
        check_volume_header(file.tell())
        yield os.fsdecode(line).strip()


def data_path(header: Path, name: str) -> Path:
    """The file that a header names. It may not lead out of the header's folder."""
    if re.match(r"LIST\b|.*%\d*d", name):
        raise InputError("its slices lie in many files. Save it as one .mha or .nrrd file")
    relative = PureWindowsPath(name)
    if relative.anchor or ".." in relative.parts:
        raise InputError(f"its data file {name} is outside its folder. Save it as one .mha or .nrrd file")
    return header.parent.joinpath(*relative.parts)


def data_size(path: Path) -> int:
    if not path.is_file():
        raise InputError(f"its data file {path.name} is missing. Keep the two files together")
    return path.stat().st_size


def unpack(file: BinaryIO, compression: Compression, most: int) -> io.BytesIO:
    """What the rest of a file unpacks to, up to `most` bytes. Its checksum is tested if that is all."""
    # zlib takes a gzip or a zlib header with 32 added to the window's bits, and none if they are negative.
    bits = -zlib.MAX_WBITS if compression == "deflate" else zlib.MAX_WBITS + 32
    unpacker = bz2.BZ2Decompressor() if compression == "bzip2" else zlib.decompressobj(bits)
    data = io.BytesIO()
    while data.tell() < most and not unpacker.eof and (packed := file.read(_PACKED_CHUNK)):
        data.write(unpacker.decompress(packed, most - data.tell()))
    if data.tell() < most and not unpacker.eof:
        raise InputError("the file is truncated: its compressed data ends early")
    data.seek(0)
    return data


def read_values(
    path: Path, offset: int, compression: Compression | None, dtype: np.dtype, sizes: tuple[int, ...]
) -> Array:
    """An array of shape `sizes`, of which the first axis is the fastest in the file."""
    expected = math.prod(sizes) * dtype.itemsize
    with path.open("rb") as file:
        file.seek(max(data_size(path) - expected, 0) if offset == AT_THE_END else offset)
        data = unpack(file, compression, expected + 1).getbuffer() if compression else file.read(expected)
    if len(data) < expected:
        raise InputError(f"the file is truncated: it holds {len(data)} of {expected} bytes of voxels")
    if len(data) > expected:
        raise InputError(f"the file is damaged: it unpacks to more than the {expected} bytes of its header")
    return np.frombuffer(data, dtype).reshape(sizes, order="F")

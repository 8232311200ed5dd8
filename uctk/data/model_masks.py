"""Marks the masks that a model drew, so that none passes for a person's label, wherever it is copied."""

import struct
import zlib
from pathlib import Path

import numpy as np
from PIL import Image

from uctk.core.errors import InputError
from uctk.core.files import STATE_FOLDER
from uctk.core.ownership import Ledger
from uctk.core.records import Array
from uctk.data.readers.formats import VOLUME_FORMATS
from uctk.data.readers.scans import format_of, read_volume_result, volume_description

_KEYWORD = "uctk model mask"
_END_OF_HEADER = 33  # PNG's signature and its IHDR chunk


def _checksum(pixels: Array) -> str:
    """Of the pixels, since an editor may keep the mark of a file that it changes."""
    return f"{zlib.crc32(np.ascontiguousarray(pixels).data):08x}"


def with_model_mark(png: bytes, pixels: Array) -> bytes:
    """A PNG file of `pixels`, with a text chunk that says that a model drew them."""
    text = f"{_KEYWORD}\0{_checksum(pixels)}".encode()
    chunk = struct.pack(">I", len(text)) + b"tEXt" + text + struct.pack(">I", zlib.crc32(b"tEXt" + text))
    return png[:_END_OF_HEADER] + chunk + png[_END_OF_HEADER:]


def volume_mark(slices: Array) -> str:
    """The same mark for a volume, as its header's description."""
    return f"{_KEYWORD} {_checksum(slices)}"


def _has_model_mark(path: Path) -> bool:
    try:
        if format_of(path.name) in VOLUME_FORMATS:
            mark = volume_description(path)
            return mark.startswith(_KEYWORD) and mark == volume_mark(read_volume_result(path)[0])
        with Image.open(path, formats=["PNG"]) as picture:
            return _KEYWORD in picture.info and picture.info[_KEYWORD] == _checksum(np.asarray(picture))
    except (InputError, OSError, ValueError, Image.DecompressionBombError):  # Its reader names the fault.
        return False


def is_model_mask(path: Path) -> bool:
    """Whether a file is a mask that `uctk score` wrote and that nobody has changed."""
    if _has_model_mark(path):
        return True
    # The first release's masks have no mark. They are known by where they lie.
    path = path.absolute()
    for folder in path.parents:
        if folder.name == "masks" and (folder.parent / STATE_FOLDER / "journal.sqlite").exists():
            with Ledger(folder.parent) as ledger:
                return (
                    not ledger.exists or ledger.state(path.relative_to(folder.parent).as_posix()) == "intact"
                )
    return False

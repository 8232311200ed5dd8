"""Marks the masks that a model drew, so that none passes for a person's label, wherever it is copied."""

import struct
import zlib
from pathlib import Path

import numpy as np
from PIL import Image

from uctk.core.files import STATE_FOLDER
from uctk.core.ownership import Ledger
from uctk.core.records import Array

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


def _has_model_mark(path: Path) -> bool:
    try:
        with Image.open(path, formats=["PNG"]) as picture:
            mark = picture.info.get(_KEYWORD)
            return mark is not None and mark == _checksum(np.asarray(picture))
    except (OSError, ValueError, Image.DecompressionBombError):  # Whoever reads the mask names the fault.
        return False


def is_model_mask(path: Path) -> bool:
    """Whether a file is a mask that `uctk score` wrote and that nobody has changed."""
    if path.suffix.lower() == ".png" and _has_model_mark(path):
        return True
    # Volumes and the first release's masks have no mark. They are known by where they lie.
    path = path.absolute()
    for folder in path.parents:
        if folder.name == "masks" and (folder.parent / STATE_FOLDER / "journal.sqlite").exists():
            with Ledger(folder.parent) as ledger:
                return (
                    not ledger.exists or ledger.state(path.relative_to(folder.parent).as_posix()) == "intact"
                )
    return False

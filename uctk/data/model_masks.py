"""Marks the masks that a model drew, so that none passes for a person's label, wherever it is copied.

The mark holds a checksum of the pixels, since an editor may keep the mark of a file that it changes.
"""

from pathlib import Path

import numpy as np
from PIL import Image

from uctk.core.errors import InputError
from uctk.core.files import STATE_FOLDER
from uctk.core.ownership import Ledger
from uctk.core.pictures import MODEL_MARK, checksum
from uctk.core.records import Array
from uctk.data.readers.formats import VOLUME_FORMATS
from uctk.data.readers.scans import format_of, read_volume_result, volume_description


def volume_mark(slices: Array) -> str:
    """What a PNG file says in a text chunk, a volume says in its header's description."""
    return f"{MODEL_MARK} {checksum(slices)}"


def _has_model_mark(path: Path) -> bool:
    try:
        if format_of(path.name) in VOLUME_FORMATS:
            mark = volume_description(path)
            return mark.startswith(MODEL_MARK) and mark == volume_mark(read_volume_result(path)[0])
        with Image.open(path, formats=["PNG"]) as picture:
            return MODEL_MARK in picture.info and picture.info[MODEL_MARK] == checksum(np.asarray(picture))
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

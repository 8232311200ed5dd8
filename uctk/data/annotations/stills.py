"""Frames as plain image files, which is all that labelling tools open."""

import re
import shutil
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from uctk.core.files import atomic
from uctk.core.pictures import write_image
from uctk.core.records import UInt8Array
from uctk.data.datasets.item import Item
from uctk.data.readers.image import is_deep_colour, open_image
from uctk.data.readers.scans import split_name


def frame_name(clip: str, frame: int) -> str:
    return f"{clip}_{frame:06d}.png"


def clip_and_frame(name: str) -> tuple[str, int] | None:
    """The reverse of `frame_name`. Some formats drop the extension."""
    match = re.fullmatch(r"(.+)_(\d{6})(\.\w+)?", name)
    return (match[1], int(match[2])) if match else None


class Stills:
    def __init__(self, folder: Path, inputs: Iterable[str]) -> None:
        self.folder = folder
        self._stems = Counter(split_name(name)[0].casefold() for name in inputs)

    def _is_plain(self, item: Item) -> bool:
        """Whether every tool sees the pixels that uctk does, and can name a file of labels after it."""
        if (
            item.path.suffix.lower() not in (".png", ".jpg", ".jpeg")
            or self._stems[split_name(item.name)[0].casefold()] > 1
        ):
            return False
        with open_image(item.path) as picture:
            return picture.mode in ("L", "RGB") and not is_deep_colour(picture) and not picture.getexif()

    def save(self, item: Item, frame: int | None, pixels: UInt8Array) -> str:
        """Gives the file's name. Only pixels come out of DICOM, never a tag."""
        if frame is None and self._is_plain(item):
            with atomic(self.folder / item.name) as partial:
                shutil.copyfile(item.path, partial)
            return item.name
        name = f"{item.name}.png" if frame is None else frame_name(item.name, frame)
        write_image(self.folder / name, pixels)
        return name

"""Reads a mask, be it a picture, its pages, a folder of frames or a volume."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

import numpy as np

from uctk.core.errors import InputError
from uctk.data.classes import MAX_CLASSES
from uctk.data.datasets.mask_values import StoredMask
from uctk.data.readers import image
from uctk.data.readers.formats import VOLUME_FORMATS
from uctk.data.readers.pixels import to_uint8
from uctk.data.readers.scan import Scan
from uctk.data.readers.scans import format_of, read_volume_mask, split_name

if TYPE_CHECKING:
    from uctk.data.readers.volumes.mask import VolumeMask


class MaskFile(Protocol):
    def frame(self, index: int) -> StoredMask | None:
        """None for a frame that has no mask."""

    def __iter__(self) -> Iterator[StoredMask]:
        """All that it holds."""


class _Picture:
    def __init__(self, path: Path, by_colour: bool) -> None:
        self._path = path
        self._by_colour = by_colour

    def frame(self, index: int) -> StoredMask:
        with image.open_image(self._path) as picture:
            try:
                picture.seek(index)
            except EOFError:
                raise InputError(
                    f"the mask {self._path.name} has no page for frame {index}. Give a clip a page "
                    "for each frame, or a folder of masks named by frame number"
                ) from None
            return StoredMask.of_picture(picture, self._by_colour)

    def __iter__(self) -> Iterator[StoredMask]:
        with image.open_image(self._path) as picture:
            for index in range(image.pages(picture)):
                picture.seek(index)
                yield StoredMask.of_picture(picture, self._by_colour)


def frame_files(folder: Path) -> dict[int, Path]:
    """The files of a clip's mask folder, by the frame that their names end in, counted from 0."""
    files: dict[int, Path] = {}
    for file in sorted(folder.iterdir()):
        stem, kind = split_name(file.name)
        digits = re.search(r"\d+$", stem)
        if not digits or kind != "image" or file.name.startswith("."):
            continue
        if (other := files.setdefault(int(digits[0]), file)) != file:
            raise InputError(f"the masks {other.name} and {file.name} are both for frame {int(digits[0])}")
    return files


class FrameFolder:
    def __init__(self, files: dict[int, Path], by_colour: bool) -> None:
        self._pictures = {index: _Picture(file, by_colour) for index, file in files.items()}

    def frame(self, index: int) -> StoredMask | None:
        return self._pictures[index].frame(0) if index in self._pictures else None

    def __iter__(self) -> Iterator[StoredMask]:
        return (picture.frame(0) for picture in self._pictures.values())


def _joined_layers(mask: "VolumeMask") -> StoredMask:
    """Each layer of a one-hot mask is a label. Where 3D Slicer's segments overlap, the later one shows."""
    layers = list(np.moveaxis(mask.values, -1, 0))
    if mask.colour:
        return StoredMask.of_planes(to_uint8(layer) for layer in layers[:3])
    if len(layers) == 1 and not mask.names:
        return StoredMask.of(layers[0])
    if max(len(layers), len(mask.names)) > MAX_CLASSES:
        raise InputError(f"the mask has more than {MAX_CLASSES} labels")
    levels = np.zeros(layers[0].shape, np.uint8)
    if mask.names:
        regions = (layers[layer] == value for layer, value in mask.names)
    else:
        regions = (layer > mask.values.max() / 2 for layer in layers)
    for number, region in enumerate(regions, start=1):
        levels[region] = number
    return StoredMask(levels, segments=tuple(mask.names.values()))


class _Volume:
    """A NIfTI, MHA or NRRD file, which may be the mask of a volume, of a clip or of a still image."""

    def __init__(self, path: Path, scan: Scan) -> None:
        self._mask = _joined_layers(read_volume_mask(path, scan))
        self._is_still = scan.kind == "image"
        self._name = path.name
        if (length := len(self._mask.levels)) != (scan.length or length):
            raise InputError(f"the mask {path.name} has {length} frame(s), and its image has {scan.length}")

    def frame(self, index: int) -> StoredMask:
        if index >= len(self._mask.levels):
            raise InputError(f"the mask {self._name} ends before frame {index}")
        return self._mask.frame(index)

    def __iter__(self) -> Iterator[StoredMask]:
        yield self.frame(0) if self._is_still else self._mask


def open_mask(path: Path, scan: Callable[[], Scan], by_colour: bool) -> MaskFile:
    """`scan` gives the mask's image, which only a volume file needs."""
    if path.is_dir():
        return FrameFolder(frame_files(path), by_colour)
    if format_of(path.name) in VOLUME_FORMATS:
        return _Volume(path, scan())
    return _Picture(path, by_colour)

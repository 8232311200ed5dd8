"""Opens any input as a Scan, and turns whatever its library raises into an InputError."""

import dataclasses
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Literal

from PIL import Image, UnidentifiedImageError

from uctk.core.errors import InputError, UctkError, first_line
from uctk.core.records import UInt8Array
from uctk.data.datasets.item import Item
from uctk.data.readers import image, video
from uctk.data.readers.pixels import MAX_PIXELS
from uctk.data.readers.scan import Frame, Scan

Format = Literal["image", "video", "dicom", "nifti"]

_FORMATS: dict[str, Format] = {
    **dict.fromkeys(image.SUFFIXES, "image"),
    **dict.fromkeys(video.SUFFIXES, "video"),
    **dict.fromkeys((".dcm", ".dicom"), "dicom"),
    **dict.fromkeys((".nii", ".nii.gz"), "nifti"),
}

# Pillow warns from 89 megapixels on, which is within uctk's own limit.
Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS and max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)


def split_name(name: str) -> tuple[str, Format | None]:
    """A name without its known extension, and the format that the extension gives."""
    start = len(name) - 7 if name.lower().endswith(".nii.gz") else name.rfind(".")
    found = _FORMATS.get(name[start:].lower())
    return (name[:start], found) if found else (name, None)


def is_dicom(path: str | os.PathLike[str]) -> bool:
    """Scanners often write DICOM files with no extension."""
    with open(path, "rb") as file:
        return file.read(132)[128:] == b"DICM"


def format_of(name: str) -> Format:
    return split_name(name)[1] or "dicom"


@contextmanager
def reading(what: str = "the file") -> Iterator[None]:
    """Decoders raise every kind of exception on damaged files."""
    try:
        yield
    except UctkError:
        raise
    except Image.DecompressionBombError as error:
        raise InputError(f"{what} is over the limit of {MAX_PIXELS // 10**6} megapixels") from error
    except UnidentifiedImageError as error:
        raise InputError(f"{what} is empty, damaged, or not an image of a known type") from error
    except Exception as error:
        cause = error.strerror if isinstance(error, OSError) and error.strerror else first_line(error)
        raise InputError(f"{what} cannot be read: {cause}") from error


def _load(load: Callable[[], UInt8Array]) -> UInt8Array:
    with reading():
        return load()


def _frames(scan: Scan, stride: int) -> Iterator[Frame]:
    with reading():
        for frame in scan.frames(stride):
            yield Frame(frame.index, partial(_load, frame.load))


def open_scan(item: Item) -> Scan:
    """Reads headers only. Limits are checked here, before any memory is taken."""
    with reading():
        match format_of(item.name):
            case "image":
                scan = image.read(item.path)
            case "video":
                scan = video.read(item.path)
            case "dicom":
                from uctk.data.readers import dicom  # pydicom and nibabel take 0.2 s each to import

                scan = dicom.read(item.path)
            case "nifti":
                from uctk.data.readers import nifti

                scan = nifti.read([item.path, *(item.root / name for name in item.more_channels)])
    if item.problem:
        raise InputError(item.problem)
    return dataclasses.replace(scan, frames=partial(_frames, scan))

"""Opens any input as a Scan, and turns whatever its library raises into an InputError.

Each reader but that of pictures is imported on first use: pydicom and nibabel take 0.2 s each.
"""

import dataclasses
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image, UnidentifiedImageError

from uctk.core.errors import InputError, UctkError, first_line
from uctk.core.records import UInt8Array
from uctk.data.datasets.item import Item
from uctk.data.readers import image
from uctk.data.readers.formats import FORMAT_OF_SUFFIX, REMEDIES, SAVE_AS_PNG, SIGNATURES, VOLUME_FORMATS
from uctk.data.readers.limits import MAX_PIXELS
from uctk.data.readers.scan import Format, Frame, Scan

if TYPE_CHECKING:
    from uctk.data.readers.volumes.file import VolumeFile
    from uctk.data.readers.volumes.mask import VolumeMask

_ULTRASOUND_CLASS = re.compile(rb"1\.2\.840\.10008\.5\.1\.4\.1\.1\.[36]\b")
_IMAGE_POSITION_TAG = b"\x20\x00\x32\x00"


def split_name(name: str) -> tuple[str, Format | None]:
    """A name without its known extension, and the format that the extension gives."""
    start = name.rfind(".")
    if name[start:].lower() == ".gz":
        start = name.rfind(".", 0, start)
    file_format = FORMAT_OF_SUFFIX.get(name[start:].lower())
    return (name[:start], file_format) if file_format else (name, None)


def _first_bytes(path: str | os.PathLike[str], count: int) -> bytes:
    with open(path, "rb") as file:
        return file.read(count)


def sniff(path: str | os.PathLike[str]) -> Format | None:
    """The format that a file's first bytes give. Scanners and archives often leave out the extension."""
    start = _first_bytes(path, 1024)
    return next(
        (file_format for file_format, pattern in SIGNATURES if re.match(pattern, start, re.DOTALL)), None
    )


def format_of(name: str) -> Format:
    """The likely format, from the name alone. `Scan.format` is the real one."""
    return split_name(name)[1] or "dicom"


def _volume_module(file_format: Format) -> ModuleType:
    return import_module(f"uctk.data.readers.volumes.{file_format}")


def data_files(root: Path, name: str) -> tuple[str, ...]:
    """The files that hold the voxels of an input that is only a header."""
    if name.lower().endswith((".mhd", ".nhdr")):
        header = root / name
        with suppress(InputError), reading():  # Opening the input gives the error its row.
            data = _volume_module(format_of(name)).data_file(header)
            if data != header and data.is_file():
                return ((Path(name).parent / data.relative_to(header.parent)).as_posix(),)
    return ()


def scan_files(item: Item) -> tuple[str, ...]:
    """All that an input's pixels are read from."""
    return (item.name, *item.more_channels, *item.more_slices, *item.data_files)


def _may_be_slice(path: Path) -> bool:
    """Spares an archive of ultrasound the parsing of every header."""
    with suppress(OSError):
        start = _first_bytes(path, 8192)
        return _IMAGE_POSITION_TAG in start or not _ULTRASOUND_CLASS.search(start, 0, 1024)
    return False


def group_series(root: Path, names: Iterable[str]) -> dict[str, tuple[str, ...]]:
    """For each volume that is stored as a DICOM file a slice: its first file, and the others."""
    folders: dict[str, list[str]] = {}
    for name in sorted(names):
        if format_of(name) == "dicom" and _may_be_slice(root / name):
            folders.setdefault(name.rpartition("/")[0], []).append(name)
    volumes: dict[str, tuple[str, ...]] = {}
    for candidates in folders.values():
        if len(candidates) > 1:
            from uctk.data.readers.dicom import series

            volumes |= {first: tuple(others) for first, *others in series.group(root, candidates)}
    return volumes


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
    except MemoryError as error:
        raise InputError(f"{what} does not fit in the free memory") from error
    except Exception as error:
        if isinstance(error, OSError) and error.strerror:
            raise InputError(f"{what} cannot be read: {error.strerror}") from error
        raise InputError(
            f"{what} cannot be read: it is damaged or truncated ({first_line(error)})"
        ) from error


def _load(load: Callable[[], UInt8Array]) -> UInt8Array:
    with reading():
        return load()


def _frames(scan: Scan, stride: int) -> Iterator[Frame]:
    with reading():
        for frame in scan.frames(stride):
            yield Frame(frame.index, partial(_load, frame.load))


def _open_volume_file(path: Path, file_format: Format) -> "VolumeFile":
    return _volume_module(file_format).open_file(path)


def _read(item: Item, file_format: Format) -> Scan:
    path = item.root / item.name
    if file_format == "image":
        return image.read(path)
    if file_format == "video":
        from uctk.data.readers import video

        return video.read(lambda: path.open("rb"))
    if file_format == "dicom":
        from uctk.data.readers.dicom.read import read as read_dicom

        return read_dicom([path, *(item.root / name for name in item.more_slices)])
    if file_format in VOLUME_FORMATS:
        from uctk.data.readers.volumes.file import read as read_files

        names = (item.name, *item.more_channels)
        return read_files([_open_volume_file(item.root / name, file_format) for name in names])
    suffix = item.name[len(split_name(item.name)[0]) :].lower()
    raise InputError(f"uctk does not read this format. {REMEDIES.get(suffix, SAVE_AS_PNG)}")


def _open(item: Item, file_format: Format) -> Scan:
    with reading():
        scan = _read(item, file_format)
    spacing = item.spacing or scan.geometry.spacing or item.default_spacing
    if spacing != scan.geometry.spacing and scan.kind != "volume":
        scan = dataclasses.replace(scan, geometry=dataclasses.replace(scan.geometry, spacing=spacing))
    return dataclasses.replace(scan, frames=partial(_frames, scan), format=file_format)


def open_scan(item: Item) -> Scan:
    """Decodes as little as it can. Limits are checked here, before any memory is taken."""
    if item.problem:
        raise InputError(item.problem)
    named_format = split_name(item.name)[1]
    failure = InputError("the file is empty, damaged, or not a picture, DICOM, video, NIfTI, MHA or NRRD")
    if named_format:
        try:
            return _open(item, named_format)
        except InputError as error:
            failure = error
    with reading():
        real_format = sniff(item.path)
    if real_format is None or real_format == named_format:
        raise failure
    return _open(item, real_format)


def is_volume(item: Item) -> bool:
    """False for an input that cannot be read."""
    with suppress(InputError):
        return format_of(item.name) in ("dicom", *VOLUME_FORMATS) and open_scan(item).kind == "volume"
    return False


def read_volume_mask(path: Path, scan: Scan) -> "VolumeMask":
    """A mask in one of the VOLUME_FORMATS, on the pixels of any scan."""
    from uctk.data.readers.volumes.mask import place

    with reading(f"the mask {path.name}"):
        return place(_open_volume_file(path, format_of(path.name)), scan)


def read_volume_result(path: Path) -> tuple[UInt8Array, str]:
    """The slices and the description that `VoxelGrid.write` was given."""
    from uctk.data.readers.voxel_grid import VoxelGrid

    with reading(path.name):
        file = _open_volume_file(path, format_of(path.name))
        slices = VoxelGrid.anatomical(file.storage).as_slices(file.load())
        return np.asarray(slices[..., 0, 0], np.uint8), file.description


def volume_description(path: Path) -> str:
    """From the header alone."""
    with reading(path.name):
        return _open_volume_file(path, format_of(path.name)).description

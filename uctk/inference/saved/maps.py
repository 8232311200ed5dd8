"""Reads a saved prediction and lays it on its scan, as (channels, frames, H, W) with its stored values."""

import math
import zipfile
from pathlib import Path

import numpy as np
from PIL import Image

from uctk.core.errors import InputError, some
from uctk.core.records import Array
from uctk.data.readers import image, limits
from uctk.data.readers.scan import Scan
from uctk.data.readers.scans import read_volume_mask, reading

MAX_CHANNELS = 255
_PICTURES = (".png", ".tif", ".tiff")
_ARRAY_NAMES = ("probabilities", "softmax")  # nnU-Net's, in versions 2 and 1


def _read_npz(path: Path, most_values: int) -> Array:
    with zipfile.ZipFile(path) as archive:
        entries = {entry.filename.removesuffix(".npy"): entry for entry in archive.infolist()}
        names = [name for name in _ARRAY_NAMES if name in entries] or list(entries)
        if len(names) != 1:
            raise InputError(f"{path.name} holds {some(list(entries))}. Name the right array `probabilities`")
        if entries[names[0]].file_size > np.dtype(float).itemsize * most_values:
            raise InputError(f"{path.name} unpacks to far more than its image could need")
        with archive.open(entries[names[0]]) as file:
            return np.lib.format.read_array(file, allow_pickle=False)


def _read_picture(path: Path) -> Array:
    with image.open_image(path) as picture:
        pages = []
        for page in range(image.pages(picture)):
            picture.seek(page)
            pages.append(_grey(picture, path))
    return np.stack(pages) if len(pages) > 1 else pages[0]


def _grey(picture: Image.Image, path: Path) -> Array:
    if picture.mode == "P" and np.ptp(np.reshape(picture.getpalette() or (), (-1, 3)), axis=1).any():
        return np.asarray(picture)  # A palette of colours holds labels as its indices.
    values = image.stored_pixels(picture)
    if values.ndim == 2:
        return values
    if values.shape[2] > 2 and np.ptp(values[..., :3], axis=2).any():
        raise InputError(f"{path.name} is in colour. Save the probabilities in grey, or as .npy")
    return values[..., 0]


def _without_ones(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(side for side in shape if side != 1)


def _channels_first(values: Array, shape: tuple[int, ...]) -> Array | None:
    """(channels, *shape), or None if it is no such array."""
    stored = _without_ones(values.shape)
    wanted = _without_ones(shape)
    if stored == wanted or (stored[1:] == wanted and stored[0] <= MAX_CHANNELS):
        return values.reshape(-1, *shape)
    if stored[:-1] == wanted and stored[-1] <= MAX_CHANNELS:
        return np.moveaxis(values.reshape(*shape, -1), -1, 0)
    return None


def _on_volume(values: Array, scan: Scan, path: Path, reoriented: bool) -> Array:
    from nibabel import orientations

    assert scan.grid is not None
    to_ras = orientations.io_orientation(scan.grid.storage.affine)
    shape = scan.grid.storage.shape
    if reoriented:
        shape = tuple(shape[axis] for axis in np.argsort(to_ras[:, 0]))
    # nnU-Net and SimpleITK count z first, and nibabel x first. Where both fit, the first is meant.
    if (channels := _channels_first(values, shape[::-1])) is not None:
        stored = channels.T
    elif (channels := _channels_first(values, shape)) is not None:
        stored = np.moveaxis(channels, 0, -1)
    else:
        raise _misfit(values, shape[::-1], path)
    if reoriented:
        from_ras = orientations.ornt_transform(orientations.axcodes2ornt("RAS"), to_ras)
        stored = orientations.apply_orientation(stored, from_ras)
    return np.moveaxis(scan.grid.as_slices(stored), -1, 0)


def _misfit(values: Array, shape: tuple[int, ...], path: Path) -> InputError:
    remedy = "Save it at the image's size"
    if len(_without_ones(shape)) == 2:
        remedy += ", or pass --stretch if it covers the whole image"
    return InputError(f"{path.name} has shape {values.shape}, and its image {_without_ones(shape)}. {remedy}")


def _own_size(values: Array) -> tuple[int, ...]:
    """Of one frame's map, whose channels, if it has any, are its shortest axis."""
    shape = _without_ones(values.shape)
    return shape[:2] if len(shape) == 3 and shape[2] < shape[0] else shape[-2:]


def read_map(path: Path, scan: Scan, *, one_frame: bool, stretch: bool, reoriented: bool) -> Array:
    """With `stretch`, a frame's map may have any size."""
    frames = 1 if one_frame else scan.length or limits.MAX_FRAMES
    most_values = min(MAX_CHANNELS * frames * max(math.prod(scan.geometry.shape), 1 << 20), limits.MAX_VOXELS)
    with reading(f"the prediction {path.name}"):
        if path.suffix.lower() == ".npy":
            values = np.load(path, mmap_mode="r", allow_pickle=False)
        elif path.suffix.lower() == ".npz":
            values = _read_npz(path, most_values)
        elif path.suffix.lower() in _PICTURES:
            values = _read_picture(path)
        else:
            return np.moveaxis(read_volume_mask(path, scan).values, -1, 0)
    if values.dtype.kind not in "buif":
        raise InputError(f"{path.name} holds {values.dtype}, not numbers")
    from_picture = path.suffix.lower() in _PICTURES
    if scan.kind == "volume" or (scan.grid and path.suffix.lower() == ".npz" and not stretch):
        return _on_volume(values, scan, path, reoriented and not from_picture)
    size = _own_size(values) if stretch and one_frame else scan.geometry.shape
    if not one_frame and values.ndim > 2:
        frames = values.shape[-3]  # A video's own count may be a guess.
    channels = _channels_first(values, (frames, *size)) if len(size) == 2 else None
    if channels is None:
        raise _misfit(values, (frames, *scan.geometry.shape), path)
    return channels

"""Still images, and the kind with several pages (TIFF, GIF). Pillow reads the headers."""

import io
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import cv2
import imagecodecs
import numpy as np
from PIL import ExifTags, Image, ImageMode, ImageOps

from uctk.core.errors import InputError
from uctk.core.pictures import decode_png
from uctk.core.records import Array, UInt8Array
from uctk.data.readers.limits import MAX_PIXELS, SMALL_PICTURE_BYTES, check_clip, check_packing, check_size
from uctk.data.readers.pixels import Scale, drop_alpha, picture_scale, pool, spread, to_uint8
from uctk.data.readers.scan import Frame, Geometry, Scan

# Pillow loads all its plugins when it comes to a format that is not among its first five.
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "PPM", "TIFF", "WEBP", "JPEG2000")
_DEEP_MODES = ("I", "I;16", "I;16B", "I;16L", "F")
_NATIVE_MODES = ("1", "L", "LA", "RGB", "RGBA", *_DEEP_MODES)
_SIDEWAYS = (5, 6, 7, 8)
_LARGE_PIXELS = SMALL_PICTURE_BYTES // 8
"""No limit can apply below this, even with four channels of 16 bits."""
_READ_AT_ONCE = 4_000_000
"""Bytes. A file under this size is opened only once."""

# Pillow warns from 89 megapixels on, which is within uctk's own limit.
Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS and max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)
# libpng remarks on harmless things, such as colour profiles.
logging.getLogger("imagecodecs").addHandler(logging.NullHandler())


@contextmanager
def open_image(path: Path) -> Iterator[Image.Image]:
    """Read the header only, and check the size."""
    # Given a name, Pillow maps the file into memory, which garbles a TIFF that has an orientation.
    with path.open("rb") as file, Image.open(file, formats=_FORMATS) as picture:
        check_size(picture.height, picture.width)
        yield picture


def pages(picture: Image.Image) -> int:
    # Further pictures in a JPEG (MPO) are thumbnails.
    return 1 if picture.format == "MPO" else int(getattr(picture, "n_frames", 1))


def is_lossy(picture: Image.Image) -> bool:
    if picture.format == "WEBP":
        file: Any = picture.fp  # type: ignore[attr-defined]
        file.seek(0)
        return b"VP8L" not in file.read(4096)
    return picture.format in ("JPEG", "MPO") or picture.info.get("compression") in ("jpeg", "tiff_jpeg")


def is_deep_colour(picture: Image.Image) -> bool:
    """Pillow keeps only the high byte of 16-bit colour, which leaves 4 bits of a 12-bit picture."""
    tiles = picture.tile  # type: ignore[attr-defined]
    deep = picture.format in ("PNG", "TIFF") and any(";16" in str(tile.args) for tile in tiles)
    return deep and picture.mode in ("RGB", "RGBA")


def stored_pixels(picture: Image.Image) -> Array:
    """The current page, upright, with palettes looked up, at its own depth and with its alpha."""
    check_size(picture.height, picture.width)
    if picture.mode not in _NATIVE_MODES:
        picture = picture.convert("RGBA" if picture.has_transparency_data else "RGB")
    picture.load()
    if picture.getexif().get(ExifTags.Base.Orientation, 1) != 1:
        picture = ImageOps.exif_transpose(picture)
    return np.asarray(picture)


def _opaque(pixels: UInt8Array) -> UInt8Array:
    return drop_alpha(pixels) if pixels.shape[2:] in ((2,), (4,)) else pixels


def _decode_deep_colour(data: bytes, has_alpha: bool) -> UInt8Array:
    coded = np.frombuffer(data, np.uint8)
    stored = cv2.imdecode(
        coded, cv2.IMREAD_UNCHANGED if has_alpha else cv2.IMREAD_COLOR | cv2.IMREAD_ANYDEPTH
    )
    if stored is None:
        raise InputError("the image data is damaged or truncated")
    pixels = to_uint8(stored[..., 2::-1])  # OpenCV 4.12's own RGB mode garbles 16-bit TIFF.
    return drop_alpha(np.dstack([pixels, to_uint8(stored[..., 3])])) if has_alpha else pixels


def _decode_still(data: bytes) -> UInt8Array:
    with Image.open(io.BytesIO(data), formats=_FORMATS) as picture:
        if is_deep_colour(picture):
            return _decode_deep_colour(data, picture.mode == "RGBA")
        return _opaque(to_uint8(stored_pixels(picture)))


def _plain_format(picture: Image.Image, orientation: int) -> str | None:
    """PNG or JPEG, if imagecodecs gives the same pixels as Pillow for it. It is faster."""
    if orientation != 1 or picture.mode not in ("L", "RGB", "RGBA") or "transparency" in picture.info:
        return None
    if picture.format == "PNG" and picture.tile[0].args == picture.mode:  # type: ignore[attr-defined]
        return "PNG"
    return "JPEG" if picture.format == "JPEG" else None


def _load_still(path: Path, unused: list[bytes], plain_format: str | None) -> UInt8Array:
    data = unused.pop() if unused else path.read_bytes()
    # libjpeg makes up the rows that a truncated file lacks. Pillow says so.
    if plain_format == "JPEG" and data.endswith(b"\xff\xd9"):
        return imagecodecs.jpeg8_decode(data)
    pixels = decode_png(data) if plain_format == "PNG" and data.endswith(b"IEND\xaeB`\x82") else None
    return _decode_still(data) if pixels is None else _opaque(pixels)


def _page(picture: Image.Image, index: int) -> Array:
    picture.seek(index)
    return stored_pixels(picture)


def _show_page(scale: Scale, stored: Array) -> UInt8Array:
    return _opaque(scale(stored))


def _read_pages(path: Path, stride: int) -> Iterator[Frame]:
    with open_image(path) as picture:
        count = pages(picture)
        scale: Scale = to_uint8
        if picture.mode in _DEEP_MODES:
            scale = picture_scale(pool(_page(picture, index) for index in spread(count)))
        for index in range(0, count, stride):
            yield Frame(index, partial(_show_page, scale, _page(picture, index)))


def _check_large(picture: Image.Image, stored_bytes: int) -> None:
    check_size(picture.height, picture.width)
    mode = ImageMode.getmode(picture.mode)
    sample_bytes = 2 if is_deep_colour(picture) else np.dtype(mode.typestr).itemsize
    unpacked_bytes = picture.height * picture.width * len(mode.bands) * sample_bytes
    check_packing(unpacked_bytes, stored_bytes, SMALL_PICTURE_BYTES)


def read(path: Path) -> Scan:
    with path.open("rb") as file:
        start = file.read(_READ_AT_ONCE)
        whole = len(start) < _READ_AT_ONCE
        with Image.open(io.BytesIO(start) if whole else file, formats=_FORMATS) as picture:
            height, width = picture.height, picture.width
            if height * width > _LARGE_PIXELS:
                _check_large(picture, path.stat().st_size)
            # Image.getexif, unlike PNG's own, decodes nothing.
            orientation = Image.Image.getexif(picture).get(ExifTags.Base.Orientation, 1)
            turned = orientation in _SIDEWAYS and picture.format != "TIFF"  # Pillow turns a TIFF's size.
            geometry = Geometry((width, height) if turned else (height, width))
            plain_format = _plain_format(picture, orientation)
            count = pages(picture)
    if count > 1:
        check_clip(count, geometry.shape, path.stat().st_size)
        return Scan("clip", geometry, partial(_read_pages, path), length=count)
    frame = Frame(0, partial(_load_still, path, [start] if whole else [], plain_format))
    return Scan("image", geometry, lambda stride: iter([frame]))

"""Still images, and the multi-page kind (TIFF, GIF), through Pillow."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import cv2
import numpy as np
from PIL import ExifTags, Image, ImageOps

from uctk.core.records import Array, UInt8Array
from uctk.data.readers.pixels import check_size, drop_alpha, to_uint8
from uctk.data.readers.scan import Frame, Geometry, Scan

SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".tif", ".tiff", ".gif")
_FORMATS = ("PNG", "JPEG", "BMP", "TIFF", "GIF")
_NATIVE_MODES = ("1", "L", "LA", "RGB", "RGBA", "I", "I;16", "I;16B", "I;16L", "F")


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


def stored_pixels(picture: Image.Image) -> Array:
    """The current page, upright, with palettes looked up, at its own depth and with its alpha."""
    check_size(picture.height, picture.width)
    if picture.mode not in _NATIVE_MODES:
        picture = picture.convert("RGBA" if picture.has_transparency_data else "RGB")
    picture.load()
    if picture.getexif().get(ExifTags.Base.Orientation, 1) != 1:
        picture = ImageOps.exif_transpose(picture)
    return np.asarray(picture)


def _pixels(picture: Image.Image) -> UInt8Array:
    pixels = to_uint8(stored_pixels(picture))
    return drop_alpha(pixels) if picture.mode != "RGB" and pixels.shape[2:] in ((2,), (4,)) else pixels


def _read_still(path: Path) -> UInt8Array:
    with open_image(path) as picture:
        deep = any(";16" in str(tile.args) for tile in picture.tile)  # type: ignore[attr-defined]
        if not (deep and picture.mode == "RGB" and picture.format != "BMP"):
            return _pixels(picture)
    # Pillow keeps only the high byte of 16-bit colour, which leaves 4 bits of a 12-bit picture.
    pixels = cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_COLOR | cv2.IMREAD_ANYDEPTH)
    if pixels is None:
        raise OSError("the image data is damaged or truncated")
    return to_uint8(pixels[..., ::-1])  # OpenCV 4.12's own RGB mode garbles 16-bit TIFF.


def _read_pages(path: Path, stride: int) -> Iterator[Frame]:
    with open_image(path) as picture:
        for index in range(0, pages(picture), stride):
            picture.seek(index)
            yield Frame(index, _pixels(picture).view)


def read(path: Path) -> Scan:
    with open_image(path) as picture:
        shape = picture.height, picture.width
        # Pillow turns a TIFF's size itself. Image.getexif, unlike PNG's own, decodes nothing.
        turned = Image.Image.getexif(picture).get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
        geometry = Geometry(shape[::-1] if turned and picture.format != "TIFF" else shape)
        if pages(picture) > 1:
            return Scan("clip", geometry, partial(_read_pages, path))
    return Scan("image", geometry, lambda stride: iter([Frame(0, partial(_read_still, path))]))

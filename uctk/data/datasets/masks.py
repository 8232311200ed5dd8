"""True masks, in the many ways that they are stored, as arrays of labels."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np
from PIL import Image, ImageColor, ImageOps

from uctk.core.errors import InputError, UctkError, some
from uctk.core.records import Array, UInt8Array
from uctk.data.datasets.item import Item
from uctk.data.readers import image
from uctk.data.readers.pixels import drop_alpha, to_uint8
from uctk.data.readers.scan import Scan
from uctk.data.readers.scans import format_of, reading, split_name
from uctk.settings import InputSettings

MAX_CLASSES = 254
_MAX_LEVELS = 32
"""A mask with more grey levels than this has soft edges, not labels."""


def parse_values(values: Sequence[str]) -> Array | None:
    """(labels, 3) colours from grey levels or #rrggbb."""
    if not values:
        return None
    try:
        return np.array([(int(v),) * 3 if v.isdigit() else ImageColor.getrgb(v)[:3] for v in values])
    except ValueError as error:
        raise UctkError(f"mask-values takes grey levels or #rrggbb colours: {error}") from error


@dataclass(frozen=True)
class LabelDecoder:
    """How stored values become labels."""

    classes: int | None
    """Foreground classes. With one, all that is marked is foreground. None: as many as are found."""
    colours: Array | None = None
    names: tuple[str, ...] = ()
    """The classes' names, for truth that is shapes."""

    @staticmethod
    def of(classes: Sequence[str], inputs: InputSettings) -> "LabelDecoder":
        """With no `classes`, masks keep their own numbers."""
        count = len(classes) or len(inputs.mask_values[1:]) or None
        return LabelDecoder(count, parse_values(inputs.mask_values), tuple(classes))

    def from_shapes(self, stored: str) -> UInt8Array:
        from uctk.data.shapes import Shape, ellipse, paint

        height, width, shapes = msgspec.json.decode(stored, type=tuple[int, int, list[Shape]])
        drawn = [Shape.of_polygons(s.name, [ellipse(s.box)]) if s.is_box else s for s in shapes]
        return paint(drawn, [self.names.index(shape.name) + 1 for shape in shapes], (height, width))

    def from_picture(self, picture: Image.Image) -> UInt8Array:
        if picture.mode == "P" and self.classes != 1 and self.colours is None:
            colours = np.array(picture.getpalette()).reshape(-1, 3)
            # A palette of colours holds labels as its indices. One of greys is only compression.
            if (colours != colours[:, :1]).any() and not colours[0].any():
                return self.from_values(np.asarray(ImageOps.exif_transpose(picture)))
        lossy = picture.format in ("JPEG", "MPO")
        values = image.stored_pixels(picture)
        if values.shape[2:] in ((2,), (4,)):
            alpha = values[..., -1]
            painted_black = alpha.min() < alpha.max() and not values[..., :-1].any()
            values = alpha if painted_black else drop_alpha(to_uint8(values))
        return self.from_values(values, lossy)

    def from_values(self, values: Array, lossy: bool = False) -> UInt8Array:
        """`values` is (H, W) or (H, W, channels)."""
        if self.colours is not None:
            return self._nearest(to_uint8(values) if values.dtype == bool else values, lossy)
        coloured = False
        if values.ndim == 3:
            planes = list(np.moveaxis(values, 2, 0))
            values = np.maximum.reduce(planes)
            coloured = any((plane != values).any() for plane in planes)
        if values.dtype == bool:
            return values.astype(np.uint8)
        top = values.max()
        if not top > 0:
            return np.zeros(values.shape, np.uint8)
        levels = (
            np.flatnonzero(np.bincount(values.ravel())) if values.dtype == np.uint8 else np.unique(values)
        )
        if lossy and top < _MAX_LEVELS:
            raise InputError(f"the mask is a JPEG whose values reach only {top}: its labels are lost")
        marked = levels[levels != 0]
        soft = lossy or (levels != np.rint(levels)).any() or (top >= 128 and _has_soft_edges(values, marked))
        if self.classes == 1 or (
            self.classes is None and (soft or (len(marked) == 1 and (coloured or top >= 128)))
        ):
            return np.asarray(values > (top / 2 if soft else 0), np.uint8)
        if coloured or soft or top > (self.classes or _MAX_LEVELS):
            found = "colours" if coloured else f"the values {some([f'{v:g}' for v in levels], 8)}"
            raise InputError(
                f"the mask holds {found}, not the labels 0 to {self.classes or 'K'}. "
                "List each label's value with --mask-values, background first"
            )
        return np.asarray(values, np.uint8)

    def _nearest(self, values: Array, lossy: bool) -> UInt8Array:
        assert self.colours is not None
        pixels = values.reshape(*values.shape[:2], -1).astype(np.int32)
        distances = np.stack([np.abs(pixels - colour).max(2) for colour in self.colours])
        unlisted = distances.min(0) > 0
        if not lossy and _has_interior(unlisted):
            value = pixels[unlisted][unlisted.sum() // 2].tolist()
            raise InputError(f"the mask holds the value {value}, which --mask-values does not list")
        return np.asarray(distances.argmin(0), np.uint8)


def _has_interior(where: Array) -> bool:
    """Whether a set of pixels holds a 4x4 block, which the blur along an edge does not."""
    for _ in range(3):
        where = where[1:, 1:] & where[:-1, 1:] & where[1:, :-1] & where[:-1, :-1]
    return bool(where.any())


def _has_soft_edges(values: Array, marked: Array) -> bool:
    """Levels below the top that form only thin lines come from anti-aliasing."""
    if len(marked) < 2:
        return False
    return len(marked) > _MAX_LEVELS or not _has_interior((values > 0) & (values < marked[-1]))


class GroundTruth:
    """The union of an input's masks, frame by frame."""

    def __init__(self, item: Item, scan: Scan, decoder: LabelDecoder) -> None:
        self._item, self._scan, self._decoder = item, scan, decoder
        self._volumes: dict[Path, Array] = {}
        self._numbered: dict[Path, dict[int, Path]] = {}
        self._paths = [item.root / name for name in item.masks]
        for path in self._paths:
            with reading(f"the mask {path.name}"):
                self._open(path)

    def _open(self, path: Path) -> None:
        if path.is_dir():
            numbers = {file: frame_number(file.name) for file in path.iterdir()}
            self._numbered[path] = {n: file for file, n in numbers.items() if n is not None}
        elif self._scan.kind == "volume" and format_of(path.name) == "nifti":
            from uctk.data.readers.nifti import Volume

            mask = Volume(path)
            Volume(self._item.path).check_same_grid(mask, f"the mask {path.name}")
            self._volumes[path] = mask.voxels()[..., 0]
        elif self._scan.kind == "volume" or format_of(path.name) != "image":
            expected = "NIfTI" if self._scan.kind == "volume" else "an image file"
            raise InputError(f"the mask {path.name} must be {expected}")

    def _read(self, path: Path, index: int) -> UInt8Array | None:
        if path in self._volumes:
            return self._decoder.from_values(self._volumes[path][index])
        if path in self._numbered:
            if index not in self._numbered[path]:
                return None
            path, index = self._numbered[path][index], 0
        with image.open_image(path) as picture:
            try:
                picture.seek(index)
            except EOFError:
                raise InputError(
                    f"the mask {path.name} has no page for frame {index}. Give a clip a page "
                    "for each frame, or a folder of masks named by frame number"
                ) from None
            return self._decoder.from_picture(picture)

    def _checked(self, labels: UInt8Array, what: str) -> UInt8Array:
        if labels.shape != self._scan.geometry.shape:
            found, expected = (f"{w}x{h}" for h, w in (labels.shape, self._scan.geometry.shape))
            raise InputError(f"{what} is {found} and the image is {expected}")
        return labels

    def labels(self, index: int) -> UInt8Array | None:
        """None for a frame that has no mask."""
        if self._item.shapes:
            if self._scan.kind != "image":
                raise InputError(f"it is a {self._scan.kind}, and its annotation is for a still image")
            return self._checked(self._decoder.from_shapes(self._item.shapes), "its annotation")
        union = np.zeros(self._scan.geometry.shape, np.uint8) if self._item.blank else None
        for path in self._paths:
            with reading(f"the mask {path.name}"):
                labels = self._read(path, index)
            if labels is None:
                continue
            self._checked(labels, f"the mask {path.name}")
            union = labels if union is None else np.maximum(union, labels)
        return union


def frame_number(name: str) -> int | None:
    """The frame that a file in a clip's mask folder belongs to, counted from 0."""
    stem, kind = split_name(name)
    digits = re.search(r"\d+$", stem)
    return int(digits[0]) if digits and kind == "image" and not name.startswith(".") else None

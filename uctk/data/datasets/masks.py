"""An input's ground truth, frame by frame, as arrays of labels: 0, a class's number, or IGNORE."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
import numpy as np

from uctk.core.errors import InputError, UctkError
from uctk.core.records import IGNORE, UInt8Array
from uctk.data.classes import class_number
from uctk.data.datasets.appearance import filled
from uctk.data.datasets.item import Item
from uctk.data.datasets.legend import Legend, LegendMaker, ValuesInUse, is_by_colour
from uctk.data.datasets.mask_files import FrameFolder, MaskFile, frame_files, open_mask
from uctk.data.datasets.mask_values import StoredMask, distinct
from uctk.data.model_masks import is_model_mask
from uctk.data.readers.scan import Scan
from uctk.data.readers.scans import reading, split_name
from uctk.settings import InputSettings

if TYPE_CHECKING:
    from uctk.data.shapes import Shape


class StoredLegend(msgspec.Struct, omit_defaults=True):
    """What `Item.legend` holds."""

    labels: Legend
    by_colour: bool = False

    @staticmethod
    @functools.lru_cache(16)
    def parse(text: str) -> "StoredLegend":
        return msgspec.json.decode(text, type=StoredLegend)


@dataclass(frozen=True)
class LabelDecoder:
    """How stored values become the numbers of some classes."""

    classes: tuple[str, ...]
    inputs: InputSettings

    @staticmethod
    def of(classes: Sequence[str], inputs: InputSettings) -> "LabelDecoder":
        """With no `classes`, masks keep their own numbers."""
        return LabelDecoder(tuple(classes), inputs)

    def _legend_of(self, mask: StoredMask) -> Legend:
        """For a mask that was listed with no legend. One class then takes all that is marked."""
        inputs, in_use = self.inputs, ValuesInUse()
        if len(self.classes) == 1 and not (inputs.label_map or inputs.mask_values):
            inputs = msgspec.structs.replace(inputs, label_map=(f"*={self.classes[0]}",))
        in_use.add(mask)
        try:
            return LegendMaker(self.classes, inputs, None, "this input").make(in_use)[0]
        except UctkError as error:
            raise InputError(str(error).rstrip(".")) from error

    def decode(self, mask: StoredMask, legend: Legend | None = None) -> UInt8Array:
        numbers = {
            value: label if isinstance(label, int) else class_number(label, self.classes)
            for value, label in (legend or self._legend_of(mask)).items()
        }
        marks = {number for value, number in numbers.items() if value != "0"}
        if numbers.get("0") == 0 and len(marks) == 1:
            labels = mask.marked().view(np.uint8) * np.uint8(marks.pop())
        else:
            labels = mask.nearest(numbers)
        return _with_outlines_filled(labels) if self.inputs.outlines == "fill" else labels

    def paint(self, shapes: Sequence["Shape"], size: tuple[int, int]) -> UInt8Array:
        """A box stands for the ellipse inside it, unless it only marks what to ignore."""
        from uctk.data.shapes import Shape, ellipse, paint

        numbers = [class_number(shape.name, self.classes) for shape in shapes]
        drawn = [
            Shape.of_polygons(shape.name, [ellipse(shape.box)])
            if shape.is_box and number != IGNORE
            else shape
            for shape, number in zip(shapes, numbers, strict=True)
        ]
        return paint(drawn, numbers, size)


@functools.cache
def _shape_decoder() -> "msgspec.json.Decoder[tuple[int, int, list[Shape] | dict[int, list[Shape]]]]":
    """For `Item.shapes`. Scoring imports this module, and has no use for pycocotools."""
    from uctk.data.shapes import Shape

    return msgspec.json.Decoder(tuple[int, int, list[Shape] | dict[int, list[Shape]]])


def _with_outlines_filled(labels: UInt8Array) -> UInt8Array:
    """Where one outline lies inside another, the smaller shows."""
    numbers = [number for number in distinct(labels).tolist() if number not in (0, IGNORE)]
    regions = {number: filled(labels == number) for number in numbers}
    result = labels.copy()
    for number in sorted(regions, key=lambda number: -np.count_nonzero(regions[number])):
        result[regions[number]] = number
    result[labels == IGNORE] = IGNORE
    return result


def _union(first: UInt8Array, second: UInt8Array) -> UInt8Array:
    """A class in either mask counts for more than the other's IGNORE."""
    union = np.maximum(first, second)
    if union.max() < IGNORE:
        return union
    least = np.minimum(first, second)
    return np.where((union == IGNORE) & (least != 0), least, union)


def scale_of(mask: tuple[int, ...], image: tuple[int, int]) -> int | None:
    """How many times as high and as wide as its image a mask is, if that is one whole number."""
    scale = mask[0] // image[0]
    return scale if mask == (scale * image[0], scale * image[1]) else None


class GroundTruth:
    """The union of an input's masks, or its shapes."""

    def __init__(self, item: Item, scan: Scan, decoder: LabelDecoder) -> None:
        self._item = item
        self._scan = scan
        self._decoder = decoder
        if item.legend:
            stored = StoredLegend.parse(item.legend)
        else:
            stored = StoredLegend({}, is_by_colour(decoder.inputs, None))
        self._legend = stored.labels
        self._masks: list[tuple[str, MaskFile]] = []
        for path in (item.root / name for name in item.masks):
            with reading(what := f"the mask {path.name}"):
                self._masks.append((what, self._open(path, stored.by_colour)))
        self._annotation = self._read_shapes(item.shapes) if item.shapes else None

    def _open(self, path: Path, by_colour: bool) -> MaskFile:
        if self._scan.kind == "volume" and split_name(path.name)[1] in ("image", None):
            raise InputError(f"it is a volume, so its mask {path.name} must be NIfTI, MHA or NRRD")
        if self._decoder.inputs.unreviewed == "skip" and path.is_dir():
            reviewed = {index: file for index, file in frame_files(path).items() if not is_model_mask(file)}
            return FrameFolder(reviewed, by_colour)
        return open_mask(path, lambda: self._scan, by_colour)

    def _read_shapes(self, stored: str) -> tuple[tuple[int, int], dict[int, list["Shape"]]]:
        """Their height and width, and those of each labelled frame."""
        height, width, shapes = _shape_decoder().decode(stored)
        is_still = isinstance(shapes, list)
        if self._scan.kind != ("image" if is_still else "clip"):
            kind = "still image" if self._scan.kind == "image" else self._scan.kind
            raise InputError(
                f"it is a {kind}, and its annotation is for a {'still image' if is_still else 'clip'}"
            )
        if (height, width) != self._scan.geometry.shape:
            raise self._wrong_size("its annotation", (height, width))
        return (height, width), {0: shapes} if isinstance(shapes, list) else shapes

    def _wrong_size(self, what: str, shape: tuple[int, ...]) -> InputError:
        height, width = self._scan.geometry.shape
        message = f"{what} is {shape[1]}x{shape[0]} and the image is {width}x{height}"
        if shape == (width, height):
            message += (
                ". If the image has an EXIF rotation, uctk applies it and the labelling tool did not: "
                "remove that tag from the image"
            )
        return InputError(message)

    def _fitted(self, labels: UInt8Array, what: str) -> UInt8Array:
        """A larger mask gives each pixel the label at its centre."""
        if (scale := scale_of(labels.shape, self._scan.geometry.shape)) is None:
            raise self._wrong_size(what, labels.shape)
        return np.ascontiguousarray(labels[scale // 2 :: scale, scale // 2 :: scale])

    def labels(self, index: int) -> UInt8Array | None:
        """None for a frame that has no mask."""
        if self._annotation:
            size, shapes = self._annotation
            return self._decoder.paint(shapes[index], size) if index in shapes else None
        union = np.zeros(self._scan.geometry.shape, np.uint8) if self._item.blank else None
        for what, file in self._masks:
            with reading(what):
                if (mask := file.frame(index)) is None:
                    continue
                try:
                    labels = self._decoder.decode(mask, self._legend)
                except InputError as error:
                    raise InputError(f"{what} cannot be used: {error}") from error
            labels = self._fitted(labels, what)
            union = labels if union is None else _union(union, labels)
        return union

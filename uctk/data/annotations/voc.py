"""Pascal VOC: a box for each object, and masks in SegmentationObject and SegmentationClass."""

import functools
from pathlib import Path
from xml.etree import ElementTree as xml

import numpy as np
from PIL import Image

from uctk.core.errors import InputError, UctkError
from uctk.core.records import Array
from uctk.data.annotations.documents import element, number, put_lines, put_xml, read_lines
from uctk.data.annotations.reader import Reader
from uctk.data.annotations.records import Labelled, Labels
from uctk.data.datasets.masks import MAX_CLASSES
from uctk.data.readers.image import open_image
from uctk.data.readers.scans import split_name
from uctk.data.shapes import Shape, paint

IMAGES = "JPEGImages"
LABEL_MAP = "labelmap.txt"
_CORNERS = ("xmin", "ymin", "xmax", "ymax")
_SLACK = 2
# The bits of an index are dealt in turn to red, green and blue, from their highest bit down.
_PALETTE = np.array(
    [[sum((i >> 3 * bit + c & 1) << 7 - bit for bit in range(3)) for c in range(3)] for i in range(256)],
    np.uint8,
)


def _packed(colours: Array) -> Array:
    return np.asarray(colours.astype(np.int32) @ (1 << 16, 1 << 8, 1))


_OBJECT_OF = {colour: index for index, colour in enumerate(_packed(_PALETTE).tolist())}


@functools.lru_cache(1)
def _label_map(path: Path, changed: int) -> dict[int, str]:
    """Each colour's class. A line is name:r,g,b:parts:actions."""
    rows = [line.rsplit(":", 3) for line in read_lines(path) if not line.startswith("# ")]
    return {
        int(_packed(np.array(row[1].split(","), int))) if row[1] else -i: row[0]
        for i, row in enumerate(rows, 1)
        if row[0] != "background"
    }


def _indexed(path: Path) -> tuple[Array, dict[int, int]]:
    """A picture as a map of indices, and the colour of each index that it uses."""
    with open_image(path) as picture:
        if picture.mode != "P":
            colours, indices = np.unique(_packed(np.asarray(picture.convert("RGB"))), return_inverse=True)
            return indices, dict(enumerate(colours.tolist()))
        palette = _packed(np.reshape(picture.getpalette() or (), (-1, 3)))
        return np.asarray(picture), {i: int(palette[i]) for i in np.flatnonzero(picture.histogram()).tolist()}


def _with_masks(
    boxes: list[Shape], root: Path, stem: str, names: dict[int, str], reader: Reader
) -> list[Shape]:
    objects, classes = (root / kind / f"{stem}.png" for kind in ("SegmentationObject", "SegmentationClass"))
    if not objects.exists():
        return boxes
    reader.labels.read_from += [path for path in (objects, classes) if path.exists()]
    (drawn, colours), shapes = _indexed(objects), list(boxes)
    of_class = _indexed(classes) if names and classes.exists() else None
    for value, colour in colours.items():
        if (index := _OBJECT_OF.get(colour, -1)) in (0, 255):  # background, and the void around objects
            continue
        mask, box = drawn == value, boxes[index - 1] if 0 < index <= len(boxes) else None
        name = box.name if box else ""
        if of_class is not None:
            indices, class_colours = of_class
            name = names.get(class_colours[indices.flat[mask.argmax()]], "")
        shape = Shape.of_mask(name, mask, score=box.score if box else None)
        inside = box and ((np.subtract(shape.box, box.box) * (-1, -1, 1, 1)) <= _SLACK).all()
        if box and inside and box.name == name:
            shapes[index - 1] = shape
        elif of_class is not None:
            shapes.append(shape)
        else:
            reader.leave_out("masks that fit no box")
    return shapes


def _box(node: xml.Element) -> Shape:
    corners, score = (
        [node.findtext(f"bndbox/{key}") for key in _CORNERS],
        node.findtext("attributes/attribute[name='score']/value"),
    )
    if None in corners:
        raise InputError(f"an object lacks one of {', '.join(_CORNERS)}")
    return Shape.of_box(
        node.findtext("name", "").strip(), (float(c or "") for c in corners), float(score) if score else None
    )


def read(path: Path, content: xml.Element, reader: Reader) -> None:
    home = next((parent for parent in path.parents if parent.name == "Annotations"), path.parent)
    stem, label_map = path.relative_to(home).as_posix()[:-4], home.parent / LABEL_MAP
    names = _label_map(label_map, label_map.stat().st_mtime_ns) if label_map.exists() else {}
    reader.declare(names.values())
    # Images are often renamed together with their XML files, so only the extension comes from inside.
    stated = content.findtext("filename", "").strip()
    width, height = (round(float(content.findtext(f"size/{side}") or 0)) for side in ("width", "height"))
    shapes = _with_masks(
        [_box(node) for node in content.iterfind("object")], home.parent, stem, names, reader
    )
    name = stem + stated[len(split_name(stated)[0]) :]
    reader.add(
        name, (width, height), shapes, path, file=reader.locate(name, path) or reader.locate(stated, path)
    )


def _write_masks(image: Labelled, classes: list[str], folder: Path, stem: str) -> None:
    if max(len(image.shapes), len(classes)) > MAX_CLASSES:
        raise UctkError(f"VOC's masks hold {MAX_CLASSES} objects and classes, and {image.name} has more.")
    numbered = {number: shape for number, shape in enumerate(image.shapes, start=1) if not shape.is_box}
    objects = paint(list(numbered.values()), list(numbered), (image.height, image.width))
    of_class = np.array([0, *(classes.index(shape.name) + 1 for shape in image.shapes)], np.uint8)[objects]
    for kind, values in (("SegmentationObject", objects), ("SegmentationClass", of_class)):
        picture, path = Image.fromarray(values), folder / kind / f"{stem}.png"
        picture.putpalette(_PALETTE.tobytes())
        path.parent.mkdir(parents=True, exist_ok=True)
        picture.save(path, compress_level=1)


def write(labels: Labels, folder: Path) -> None:
    stems, outlined = labels.by_stem(), []
    for stem, image in stems.items():
        has_masks = not all(shape.is_box for shape in image.shapes)
        root = element(xml.Element(""), "annotation", filename=image.name, segmented=int(has_masks))
        element(root, "size", width=image.width, height=image.height, depth=3)
        for shape in image.shapes:
            node = element(root, "object", name=shape.name, truncated=0, difficult=0)
            element(node, "bndbox", **dict(zip(_CORNERS, map(number, shape.box), strict=True)))
            if shape.score is not None:
                element(element(node, "attributes"), "attribute", name="score", value=number(shape.score))
        put_xml(folder / "Annotations" / f"{stem}.xml", root)
        if has_masks:
            _write_masks(image, labels.classes, folder, stem)
            outlined.append(stem)
    put_lines(folder / "ImageSets/Main/default.txt", stems)
    if outlined:
        put_lines(folder / "ImageSets/Segmentation/default.txt", outlined)
    colours = [",".join(map(str, colour)) for colour in _PALETTE[:-1]] + [""] * len(labels.classes)
    put_lines(
        folder / LABEL_MAP,
        (f"{n}:{c}::" for n, c in zip(["background", *labels.classes], colours, strict=False)),
    )

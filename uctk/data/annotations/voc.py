"""Pascal VOC: a box for each object, and masks in SegmentationObject and SegmentationClass."""

import functools
import re
from pathlib import Path
from xml.etree import ElementTree as xml

import numpy as np
from PIL import Image

from uctk.core.errors import InputError, UctkError
from uctk.core.records import IGNORE, Array
from uctk.data.annotations.documents import element, number, put_lines, put_xml
from uctk.data.annotations.reader import Reader
from uctk.data.annotations.records import Labelled, Labels
from uctk.data.classes import BACKGROUND, IGNORED, MAX_CLASSES, class_number, reserved
from uctk.data.datasets.class_lists import LABEL_MAP, label_map_rows
from uctk.data.datasets.mask_values import value_of
from uctk.data.readers.image import open_image
from uctk.data.readers.scans import split_name
from uctk.data.shapes import Shape, paint, shapes_of

IMAGES = "JPEGImages"
_CORNERS = ("xmin", "ymin", "xmax", "ymax")
_SLACK = 2
_FOLDER_OF_XML = re.compile(r"xmls?|labels?|ann(o|ot|otation)?s?|voc|outputs?", re.IGNORECASE)
# The bits of an index are dealt in turn to red, green and blue, from their highest bit down.
_PALETTE = np.array(
    [[sum((i >> 3 * bit + c & 1) << 7 - bit for bit in range(3)) for c in range(3)] for i in range(256)],
    np.uint8,
)
_INDEX_OF = {value_of(colour): index for index, colour in enumerate(_PALETTE.tolist())}
_VOID = value_of(_PALETTE[IGNORE].tolist())


@functools.lru_cache(1)
def _label_map(path: Path, modified: int) -> list[tuple[str, str | None]]:
    """It is read again only when the time at which it was `modified` changes."""
    return label_map_rows(path)


def _indexed(path: Path) -> tuple[Array, dict[int, str]]:
    """A picture as a map of indices, and the colour of each index that it uses."""
    with open_image(path) as picture:
        if picture.mode == "P":
            palette = np.reshape(picture.getpalette() or (), (-1, 3)).tolist()
            used = np.flatnonzero(picture.histogram()).tolist()
            return np.asarray(picture), {index: value_of(palette[index]) for index in used}
        packed = np.asarray(picture.convert("RGB")).astype(np.int32) @ (1 << 16, 1 << 8, 1)
    colours, indices = np.unique(packed, return_inverse=True)
    return indices, {index: value_of(colour.to_bytes(3)) for index, colour in enumerate(colours.tolist())}


def _read_classes(path: Path, class_of: dict[str, str]) -> tuple[Array, dict[int, str]]:
    """A map of indices, and the label of each."""
    indices, colours = _indexed(path)
    names = {"0": BACKGROUND, _VOID: IGNORED} | class_of
    return indices, {index: names.get(colour, "") for index, colour in colours.items()}


def _class_shapes(path: Path, class_of: dict[str, str]) -> list[Shape]:
    """With no mask of objects, each connected part of a class is one."""
    indices, names = _read_classes(path, class_of)
    drawn = {index: name for index, name in names.items() if reserved(name) != BACKGROUND}
    return [shape for i, name in drawn.items() for shape in shapes_of((indices == i).view(np.uint8), [name])]


def _fits(shape: Shape, box: Shape) -> bool:
    overhang = np.subtract(shape.box, box.box) * (-1, -1, 1, 1)
    return shape.name == box.name and bool((overhang <= _SLACK).all())


def _with_masks(
    boxes: list[Shape], root: Path, stem: str, class_of: dict[str, str], reader: Reader
) -> list[Shape]:
    """The nth object's mask takes the place of the nth box."""
    objects_file = root / "SegmentationObject" / f"{stem}.png"
    classes_file = root / "SegmentationClass" / f"{stem}.png"
    has_classes = bool(class_of) and classes_file.exists()
    if not (objects_file.exists() or has_classes):
        return boxes
    reader.labels.read_from += [path for path in (objects_file, classes_file) if path.exists()]
    if not objects_file.exists():
        return _class_shapes(classes_file, class_of) or boxes
    objects, colours = _indexed(objects_file)
    classes, names = _read_classes(classes_file, class_of) if has_classes else (None, {})
    shapes = list(boxes)
    for index, colour in colours.items():
        if (position := _INDEX_OF.get(colour, -1)) == 0:
            continue
        mask = objects == index
        if colour == _VOID:
            shapes.append(Shape.of_mask(IGNORED, mask))
            continue
        box = boxes[position - 1] if 0 < position <= len(boxes) else None
        name = box.name if box else ""
        if classes is not None:
            name = names[classes.flat[mask.argmax()]]
        shape = Shape.of_mask(name, mask, score=box.score if box else None)
        if box and _fits(shape, box):
            shapes[position - 1] = shape
        elif classes is not None:
            shapes.append(shape)
        else:
            reader.leave_out("masks that fit no box")
    return shapes


def _box(node: xml.Element) -> Shape:
    corners = [node.findtext(f"bndbox/{key}") for key in _CORNERS]
    if None in corners:
        raise InputError(f"an object lacks one of {', '.join(_CORNERS)}")
    score = node.findtext("attributes/attribute[name='score']/value")
    name = node.findtext("name", "").strip()
    return Shape.of_box(name, (float(corner or "") for corner in corners), float(score) if score else None)


def _folders_from(root: Path, folder: Path) -> str:
    """Those that tell one image from another, each with its slash."""
    parts = folder.relative_to(root).parts if folder.is_relative_to(root) else ()
    return "".join(f"{part}/" for part in parts if not _FOLDER_OF_XML.fullmatch(part))


def read(path: Path, content: xml.Element, reader: Reader) -> None:
    annotations = next((parent for parent in path.parents if parent.name == "Annotations"), None)
    home = annotations or path.parent
    stem = path.relative_to(home).as_posix()[: -len(".xml")]
    label_map = home.parent / LABEL_MAP
    rows = _label_map(label_map, label_map.stat().st_mtime_ns) if label_map.exists() else []
    reader.declare(name for name, _ in rows if not reserved(name))
    boxes = [_box(node) for node in content.iterfind("object")]
    shapes = _with_masks(boxes, home.parent, stem, {colour: name for name, colour in rows if colour}, reader)

    # Images are often renamed together with their XML files, so first only the extension comes from inside.
    stated = content.findtext("filename", "").strip().replace("\\", "/").rpartition("/")[2]
    name = stem + stated[len(split_name(stated)[0]) :]
    has_own_images = annotations is None or (home.parent / IMAGES).is_dir()
    subset = _folders_from(reader.roots[0], home) if has_own_images else ""
    file = reader.locate(subset + name, path)
    if file is None and stated:
        file = reader.locate(subset + stem[: stem.rfind("/") + 1] + stated, path)
    width, height = (round(float(content.findtext(f"size/{side}") or 0)) for side in ("width", "height"))
    reader.add(name if file and annotations else subset + name, (width, height), shapes, path, file=file)


def _write_masks(image: Labelled, classes: list[str], folder: Path, stem: str) -> None:
    objects = [shape for shape in image.shapes if not reserved(shape.name)]
    if max(len(objects), len(classes)) > MAX_CLASSES:
        raise UctkError(f"VOC's masks hold {MAX_CLASSES} objects and classes, and {image.name} has more.")
    numbered = [(shape, position) for position, shape in enumerate(objects, start=1) if not shape.is_box]
    numbered += [(shape, class_number(shape.name, ())) for shape in image.shapes if reserved(shape.name)]
    object_map = paint(
        [shape for shape, _ in numbered], [n for _, n in numbered], (image.height, image.width)
    )
    class_of = np.arange(256, dtype=np.uint8)
    class_of[1 : len(objects) + 1] = [class_number(shape.name, classes) for shape in objects]
    for kind, values in (("SegmentationObject", object_map), ("SegmentationClass", class_of[object_map])):
        picture = Image.fromarray(values)
        picture.putpalette(_PALETTE.tobytes())
        path = folder / kind / f"{stem}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        picture.save(path, compress_level=1)


def _document(image: Labelled, has_masks: bool) -> xml.Element:
    root = element(xml.Element(""), "annotation", filename=image.name, segmented=int(has_masks))
    element(root, "size", width=image.width, height=image.height, depth=3)
    for shape in (shape for shape in image.shapes if not reserved(shape.name)):
        node = element(root, "object", name=shape.name, truncated=0, difficult=0)
        element(node, "bndbox", **dict(zip(_CORNERS, map(number, shape.box), strict=True)))
        if shape.score is not None:
            element(element(node, "attributes"), "attribute", name="score", value=number(shape.score))
    return root


def write(labels: Labels, folder: Path) -> None:
    classes = [name for name in labels.classes if not reserved(name)]
    by_stem = labels.by_stem()
    with_masks = []
    for stem, image in by_stem.items():
        has_masks = any(not shape.is_box or reserved(shape.name) for shape in image.shapes)
        put_xml(folder / "Annotations" / f"{stem}.xml", _document(image, has_masks))
        if has_masks:
            _write_masks(image, classes, folder, stem)
            with_masks.append(stem)
    put_lines(folder / "ImageSets/Main/default.txt", by_stem)
    if with_masks:
        put_lines(folder / "ImageSets/Segmentation/default.txt", with_masks)
    lines = []
    for index, name in enumerate(["background", *classes]):
        colour = ",".join(map(str, _PALETTE[index])) if index < IGNORE else ""
        lines.append(f"{name}:{colour}::")
    put_lines(folder / LABEL_MAP, lines)

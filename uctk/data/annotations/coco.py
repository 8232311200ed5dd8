"""COCO instances: boxes, polygons, and run lengths in either coding."""

from pathlib import Path
from typing import Any

import msgspec
from pycocotools import mask as coco_mask

from uctk.core.errors import InputError
from uctk.data.annotations.documents import put_json
from uctk.data.annotations.marks import REVIEWED, STAMP_KEY
from uctk.data.annotations.reader import Reader
from uctk.data.annotations.records import Labelled, Labels
from uctk.data.shapes import Shape, area, band_from_runs, band_to_runs

IMAGES = "images/default"
FILE = "annotations/instances_default.json"


def _counts(text: str) -> list[int]:
    """Compressed run lengths. pycocotools gives only the whole image, which is slow for many small shapes.

    A character less 48 has five bits of a number, lowest first, and a sixth that says that more follow.
    From the fourth on, a number is the difference from the run two before it.
    """
    counts: list[int] = []
    value = shift = 0
    for character in text.encode():
        value |= ((character - 48) & 0x1F) << shift
        shift += 5
        if not (character - 48) & 0x20:
            value -= ((character - 48) & 0x10) << (shift - 4)
            counts.append(value + counts[-2] if len(counts) > 2 else value)
            value = shift = 0
        elif shift > 60:
            raise InputError("a mask's run lengths are damaged")
    return counts


def _shape(name: str, entry: dict[str, Any]) -> Shape:
    outline = entry.get("segmentation")
    score = entry.get("score", _attributes(entry).get("score"))
    score = None if score in (None, "") else float(score)
    if isinstance(outline, dict):
        height, width = outline["size"]
        runs = outline["counts"] if isinstance(outline["counts"], list) else _counts(outline["counts"])
        columns, left = band_from_runs(runs, (width, height))
        return Shape.of_mask(name, columns.T, left, 0, score)
    if outline and any(outline):
        parts = filter(None, outline) if isinstance(outline[0], list) else [outline]
        return Shape.of_polygons(name, parts, score)
    x, y, width, height = msgspec.convert(entry["bbox"], tuple[float, float, float, float], strict=False)
    return Shape.of_box(name, (x, y, x + width, y + height), score)


def _attributes(entry: dict[str, Any]) -> dict[str, Any]:
    """CVAT's."""
    attributes = entry.get("attributes")
    return attributes if isinstance(attributes, dict) else {}


def _classes(content: dict[str, Any], names: dict[Any, str]) -> list[str]:
    """Roboflow lists the data set itself as the category above the others, and CVAT lists its tags."""
    used = {entry["category_id"] for entry in content["annotations"]}
    above = {c.get("supercategory") for c in content["categories"] if c.get("supercategory") != c["name"]}
    no_classes = above | {REVIEWED}
    return [name for number, name in names.items() if number in used or name not in no_classes]


def read(path: Path, content: dict[str, Any], reader: Reader) -> None:
    names = {kind["id"]: "" if kind["name"] is None else str(kind["name"]) for kind in content["categories"]}
    reader.declare(_classes(content, names))
    entries: dict[Any, list[dict[str, Any]]] = {image["id"]: [] for image in content["images"]}
    if len(entries) < len(content["images"]):
        raise InputError(f"{path} gives two images the same id")
    for entry in content["annotations"]:
        if entry["image_id"] not in entries or entry["category_id"] not in names:
            raise InputError(
                f"{path}: annotation {entry.get('id')} is of an image or category that is not listed"
            )
        entries[entry["image_id"]].append(entry)
    for image in content["images"]:
        size = int(image.get("width") or 0), int(image.get("height") or 0)
        shapes = (_shape(names[entry["category_id"]], entry) for entry in entries[image["id"]])
        stamps = [
            image.get(STAMP_KEY),
            *(_attributes(entry).get(STAMP_KEY) for entry in entries[image["id"]]),
            "model" if image.get("made_by_model") else None,  # The first release's mark
        ]
        reader.add(image["file_name"], size, shapes, path, stamp=next(filter(None, stamps), None))


def _run_lengths(shape: Shape, image: Labelled) -> dict[str, Any]:
    left, _, right, _ = shape.bounds_within(image.width, image.height)
    counts = band_to_runs(shape.mask((left, 0, right, image.height)).T, left, image.width)
    coded = coco_mask.frPyObjects(
        {"size": [image.height, image.width], "counts": counts}, image.height, image.width
    )
    return coded | {"counts": coded["counts"].decode()}


def _annotation(shape: Shape, image: Labelled) -> dict[str, Any]:
    left, top, right, bottom = shape.box
    outline: Any = shape.polygons
    covered = area(shape.box)
    if shape.runs:
        outline = _run_lengths(shape, image)
        covered = sum(shape.runs[1::2])
    elif shape.polygons:
        parts = coco_mask.frPyObjects([[*part, *part[:2]] for part in outline], image.height, image.width)
        covered = int(coco_mask.area(coco_mask.merge(parts)))
    entry = {
        "bbox": [left, top, right - left, bottom - top],
        "area": covered,
        "segmentation": outline,
        "iscrowd": 0,
    }
    return entry if shape.score is None else entry | {"score": shape.score}


def write(labels: Labels, folder: Path) -> None:
    numbers = {name: number for number, name in enumerate(labels.classes, start=1)}
    images = []
    annotations: list[dict[str, Any]] = []
    for number, image in enumerate(labels.images, start=1):
        entry = {"id": number, "file_name": image.name, "width": image.width, "height": image.height}
        images.append(
            entry | {STAMP_KEY: labels.stamps[image.name]} if image.name in labels.stamps else entry
        )
        for shape in image.shapes:
            ids = {"id": len(annotations) + 1, "image_id": number, "category_id": numbers[shape.name]}
            annotations.append(ids | _annotation(shape, image))
    categories = [{"id": number, "name": name, "supercategory": ""} for name, number in numbers.items()]
    put_json(
        folder / FILE,
        {"info": {}, "licenses": [], "categories": categories, "images": images, "annotations": annotations},
    )

"""COCO instances: boxes, polygons, and run lengths in either coding."""

from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from pycocotools import mask as coco_mask

from uctk.core.errors import InputError
from uctk.data.annotations.documents import put_json
from uctk.data.annotations.marks import STAMP_KEY
from uctk.data.annotations.reader import Reader
from uctk.data.annotations.records import Labelled, Labels
from uctk.data.readers.pixels import check_size
from uctk.data.shapes import Shape, area, from_runs

IMAGES = "images/default"
FILE = "annotations/instances_default.json"


def _shape(name: str, entry: dict[str, Any]) -> Shape:
    outline, score = entry.get("segmentation"), entry.get("score", entry.get("attributes", {}).get("score"))
    score = None if score in (None, "") else float(score)
    if isinstance(outline, dict):
        height, width = outline["size"]
        check_size(height, width)
        if isinstance(outline["counts"], list):
            columns = from_runs(outline["counts"], (width, height))
        else:
            columns = coco_mask.decode(outline).T.view(bool)
            # pycocotools leaves the pixels after the last run unset.
            if coco_mask.encode(columns.T.view(np.uint8))["counts"].decode() != outline["counts"]:
                raise InputError(f"a mask's runs do not fit its size of {width}x{height}")
        used = np.flatnonzero(columns.any(1))
        left, right = (used[0], used[-1] + 1) if len(used) else (0, 1)
        return Shape.of_mask(name, columns[left:right].T, left, 0, score)
    if outline and any(outline):
        return Shape.of_polygons(
            name, filter(None, outline) if isinstance(outline[0], list) else [outline], score
        )
    x, y, width, height = msgspec.convert(entry["bbox"], tuple[float, float, float, float], strict=False)
    return Shape.of_box(name, (x, y, x + width, y + height), score)


def read(path: Path, content: dict[str, Any], reader: Reader) -> None:
    names = {kind["id"]: "" if kind["name"] is None else str(kind["name"]) for kind in content["categories"]}
    reader.declare(names.values())
    shapes: dict[Any, list[Shape]] = {image["id"]: [] for image in content["images"]}
    if len(shapes) < len(content["images"]):
        raise InputError(f"{path} gives two images the same id")
    for entry in content["annotations"]:
        if entry["image_id"] not in shapes or entry["category_id"] not in names:
            raise InputError(
                f"{path}: annotation {entry.get('id')} is of an image or category that is not listed"
            )
        shapes[entry["image_id"]].append(_shape(names[entry["category_id"]], entry))
    for image in content["images"]:
        size = int(image.get("width") or 0), int(image.get("height") or 0)
        reader.add(
            image["file_name"],
            size,
            shapes[image["id"]],
            path,
            stamp=image.get(STAMP_KEY),
            mark="model" if image.get("made_by_model") else None,
        )


def _annotation(shape: Shape, image: Labelled) -> dict[str, Any]:
    left, top, right, bottom = shape.box
    outline: Any = shape.polygons
    covered = area(shape.box)
    if shape.runs:
        columns = np.zeros((image.height, image.width), np.uint8, "F")
        x, y, x_end, y_end = np.clip(shape.bounds, 0, (image.width, image.height) * 2).tolist()
        columns[y:y_end, x:x_end] = shape.mask((x, y, x_end, y_end))
        coded = coco_mask.encode(columns)
        outline, covered = coded | {"counts": coded["counts"].decode()}, sum(shape.runs[1::2])
    elif shape.polygons:
        covered = int(
            coco_mask.area(
                coco_mask.merge(
                    coco_mask.frPyObjects([[*p, *p[:2]] for p in outline], image.height, image.width)
                )
            )
        )
    entry = {
        "bbox": [left, top, right - left, bottom - top],
        "area": covered,
        "segmentation": outline,
        "iscrowd": 0,
    }
    return entry if shape.score is None else entry | {"score": shape.score}


def write(labels: Labels, folder: Path) -> None:
    numbers = {name: number for number, name in enumerate(labels.classes, start=1)}
    images, annotations = [], list[dict[str, Any]]()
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

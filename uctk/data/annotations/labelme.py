"""LabelMe's JSON, a file beside each image."""

import base64
import io
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from uctk.data.annotations.documents import number, put, put_json
from uctk.data.annotations.marks import REVIEWED, STAMP_KEY
from uctk.data.annotations.reader import Reader, grouped
from uctk.data.annotations.records import Labels
from uctk.data.readers.limits import check_size
from uctk.data.readers.scans import split_name
from uctk.data.shapes import Shape, ellipse

IMAGES = "."
_MODEL = "model, quality "


def _shape(entry: dict[str, Any]) -> Shape | None:
    name = entry["label"]
    points = entry["points"]
    note = entry.get("description") or ""
    score = float(note.removeprefix(_MODEL).split()[0]) if note.startswith(_MODEL) else None
    match entry.get("shape_type") or "polygon":
        case "polygon" | "oriented_rectangle":
            return Shape.of_polygons(name, [points], score)
        case "rectangle":
            return Shape.of_polygons(name, [points], score).as_box()
        case "circle":
            x, y = points[0]
            radius = math.dist(*points)
            return Shape.of_polygons(name, [ellipse((x - radius, y - radius, x + radius, y + radius))], score)
        case "mask":
            with Image.open(io.BytesIO(base64.b64decode(entry["mask"])), formats=["PNG"]) as picture:
                check_size(picture.height, picture.width)
                return Shape.of_mask(
                    name, np.asarray(picture.convert("L")) > 0, int(points[0][0]), int(points[0][1]), score
                )
    return None


def _shapes(document: dict[str, Any], reader: Reader) -> Iterator[tuple[object, Shape]]:
    """Each with its group."""
    for entry in document["shapes"]:
        if shape := _shape(entry):
            yield entry.get("group_id"), shape
        else:
            reader.leave_out(f"shapes of the kind {entry['shape_type']}")


def read(path: Path, content: tuple[Path, dict[str, Any]], reader: Reader) -> None:
    """`content` is the data set's folder and the file's JSON."""
    root, document = content
    stated = document["imagePath"].replace("\\", "/")
    file_name = stated.rpartition("/")[2]
    # The path is from the JSON file, and either may have been moved since.
    file = next(filter(Path.is_file, [path.parent / stated, path.parent / file_name]), None)
    if file is None and split_name(file_name)[0] != path.stem:  # Both files were renamed.
        file_name = path.stem + file_name[len(split_name(file_name)[0]) :]
    name = (path.parent.relative_to(root) / file_name).as_posix()
    if file is None and document.get("imageData") and not reader.locate(name, path):
        put(file := reader.scratch / name, base64.b64decode(document["imageData"]))
    reader.add(
        name,
        (int(document.get("imageWidth") or 0), int(document.get("imageHeight") or 0)),
        grouped(_shapes(document, reader)),
        path,
        file=file and Path(os.path.normpath(file)),
        stamp=document.get(STAMP_KEY),
        is_confirmed=(document.get("flags") or {}).get(REVIEWED) is True,
    )


def _entries(shape: Shape) -> list[dict[str, Any]]:
    if shape.runs:
        left, top, right, bottom = shape.bounds
        coded = io.BytesIO()
        Image.fromarray(shape.mask(shape.bounds).view(np.uint8)).save(coded, "PNG", compress_level=1)
        points = [[left, top], [right - 1, bottom - 1]]  # LabelMe counts the last pixel in.
        return [{"shape_type": "mask", "points": points, "mask": base64.b64encode(coded.getvalue()).decode()}]
    parts = [("polygon", part) for part in shape.polygons] or [("rectangle", shape.box)]
    return [
        {"shape_type": kind, "points": list(zip(part[::2], part[1::2], strict=True))} for kind, part in parts
    ]


def write(labels: Labels, folder: Path) -> None:
    for stem, image in labels.by_stem().items():
        shapes = [
            {
                "label": shape.name,
                "group_id": group if len(shape.polygons) > 1 else None,
                "description": "" if shape.score is None else _MODEL + number(shape.score),
                "flags": {},
                **entry,
            }
            for group, shape in enumerate(image.shapes, start=1)
            for entry in _entries(shape)
        ]
        picture = {
            "imagePath": image.name.rpartition("/")[2],
            "imageData": None,
            "imageHeight": image.height,
            "imageWidth": image.width,
        }
        # LabelMe shows a flag as a box to tick, and saves again the keys that it does not know.
        flags = {} if image.is_label else {REVIEWED: False}
        stamp = {STAMP_KEY: labels.stamps[image.name]} if image.name in labels.stamps else {}
        put_json(
            folder / f"{stem}.json",
            {"version": "5.5.0", "flags": flags, "shapes": shapes, **picture, **stamp},
        )

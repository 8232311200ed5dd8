"""LabelMe's JSON, a file beside each image."""

import base64
import io
import math
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from uctk.data.annotations.documents import number, put_json
from uctk.data.annotations.reader import Reader, grouped
from uctk.data.annotations.records import Labels
from uctk.data.readers.pixels import check_size
from uctk.data.readers.scans import split_name
from uctk.data.shapes import Shape, ellipse

IMAGES = "."
_MODEL = "model, quality "


def _shape(entry: dict[str, Any]) -> Shape | None:
    name, points, note = entry["label"], entry["points"], entry.get("description") or ""
    score = float(note.removeprefix(_MODEL).split()[0]) if note.startswith(_MODEL) else None
    match entry.get("shape_type") or "polygon":
        case "polygon" | "oriented_rectangle":
            return Shape.of_polygons(name, [points], score)
        case "rectangle":
            return Shape.of_polygons(name, [points], score).as_box()
        case "circle":
            (x, y), radius = points[0], math.dist(*points)
            return Shape.of_polygons(name, [ellipse((x - radius, y - radius, x + radius, y + radius))], score)
        case "mask":
            with Image.open(io.BytesIO(base64.b64decode(entry["mask"])), formats=["PNG"]) as picture:
                check_size(picture.height, picture.width)
                return Shape.of_mask(
                    name, np.asarray(picture.convert("L")) > 0, int(points[0][0]), int(points[0][1]), score
                )
    return None


def read(path: Path, content: tuple[Path, dict[str, Any]], reader: Reader) -> None:
    """`content` is the data set's folder and the file's JSON."""
    (root, document), shapes = content, []
    for entry in document["shapes"]:
        if shape := _shape(entry):
            shapes.append((entry.get("group_id"), shape))
        else:
            reader.leave_out(f"shapes of the kind {entry['shape_type']}")
    stated = document["imagePath"].replace("\\", "/").rpartition("/")[2]
    beside = path.parent / stated
    if not beside.is_file() and split_name(stated)[0] != path.stem:  # Both files were renamed.
        stated = path.stem + stated[len(split_name(stated)[0]) :]
    name = (path.parent.relative_to(root) / stated).as_posix()
    size = int(document.get("imageWidth") or 0), int(document.get("imageHeight") or 0)
    reader.add(name, size, grouped(shapes), path, file=beside if beside.is_file() else None)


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
        put_json(folder / f"{stem}.json", {"version": "5.5.0", "flags": {}, "shapes": shapes, **picture})

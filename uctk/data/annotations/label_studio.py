"""Label Studio's JSON. A person's work is an annotation, and a model's is a prediction."""

from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, quote, unquote, urlsplit
from xml.etree import ElementTree as xml

import numpy as np

from uctk.core.errors import InputError
from uctk.data.annotations import brush
from uctk.data.annotations.documents import put_json, put_xml
from uctk.data.annotations.marks import STAMP_KEY
from uctk.data.annotations.reader import Reader
from uctk.data.annotations.records import Labelled, Labels
from uctk.data.readers.pixels import check_size
from uctk.data.shapes import Shape, ellipse, rectangle, turned

IMAGES = "images"
FILE = "tasks.json"
_TOOLS = {"brush": "BrushLabels", "polygon": "PolygonLabels", "rectangle": "RectangleLabels"}


def _name(data: dict[str, Any]) -> str:
    texts = [value for value in data.values() if isinstance(value, str)]
    if not texts:
        raise InputError("a task names no image")
    address = urlsplit(data.get("image", texts[0]))
    if served := parse_qs(address.query).get("d"):
        return served[0].removeprefix(f"{IMAGES}/")
    return unquote(address.path)


def _shape(result: dict[str, Any], name: str, size: tuple[int, int]) -> Shape | None:
    value, scale, score = result["value"], np.array(size) / 100, result.get("score")
    kind = result["type"].removesuffix("labels")
    if kind == "brush":
        return Shape.of_mask(name, brush.decode(value["rle"], size[::-1]), score=score)
    if kind == "polygon":
        return Shape.of_polygons(name, [(value["points"] * scale).round(4)], score)
    if kind not in ("rectangle", "ellipse"):
        return None
    at, rotation = (value["x"], value["y"]) * scale, value.get("rotation") or 0
    if kind == "ellipse":
        radii = (value["radiusX"], value["radiusY"]) * scale
        corners = ellipse((*(at - radii), *(at + radii)))
    else:
        box = Shape.of_box(
            name, np.hstack([at, at + (value["width"], value["height"]) * scale]).round(4), score
        )
        if not rotation:
            return box
        corners = rectangle(box.box)
    return Shape.of_polygons(name, [turned(corners, rotation, at)], score)


def _shapes(results: list[dict[str, Any]], size: tuple[int, int], reader: Reader) -> list[Shape]:
    # With a <Labels> tag of its own, a region's class is another result with the same id.
    named = {r.get("id"): r["value"]["labels"] for r in results if r["type"] == "labels"}
    shapes = []
    for result in (r for r in results if r["type"] != "labels"):
        names = (
            result.get("value", {}).get(result["type"])
            if result["type"].endswith("labels")
            else named.get(result.get("id"))
        )
        if "original_width" in result and (shape := _shape(result, (names or [""])[0], size)):
            shapes.append(shape)
        else:
            reader.leave_out(f"results of the kind {result['type']}")
    return shapes


def read(path: Path, tasks: list[dict[str, Any]], reader: Reader) -> None:
    for task in tasks:
        submitted = [own for own in task.get("annotations", ()) if not own.get("was_cancelled")]
        # An export lists a task's predictions only by their numbers.
        options = submitted or [own for own in task.get("predictions", ()) if isinstance(own, dict)]
        if not options:
            reader.leave_out("tasks that were not annotated")
            continue
        if len(submitted) > 1:
            reader.leave_out("earlier annotations of a task")
        results = max(
            reversed(options), key=lambda own: (bool(own.get("ground_truth")), own.get("updated_at") or "")
        )["result"]
        name, meta = _name(task["data"]), task.get("meta") or {}
        sizes = (
            (r["original_width"], r["original_height"]) for r in [*results, meta] if "original_width" in r
        )
        size = next(sizes, None) or reader.size(name, path)
        check_size(*size)
        reader.add(
            name,
            size,
            _shapes(results, size, reader),
            path,
            mark=None if submitted else "model",
            stamp=meta.get(STAMP_KEY),
            is_confirmed=bool(submitted),
        )


def _result(shape: Shape, image: Labelled) -> dict[str, Any]:
    percent = 100 / np.array([image.width, image.height])
    value: dict[str, Any]
    if shape.is_box:
        low, high = np.reshape(shape.box, (2, 2)) * percent
        kind, value = (
            "rectangle",
            dict(
                zip(
                    ("x", "y", "width", "height", "rotation"),
                    [*low.tolist(), *(high - low).tolist(), 0],
                    strict=True,
                )
            ),
        )
    elif len(shape.polygons) == 1:
        kind, value = (
            "polygon",
            {"points": (np.reshape(shape.polygons, (-1, 2)) * percent).tolist(), "closed": True},
        )
    else:  # Its polygons have one part each.
        kind, value = (
            "brush",
            {"format": "rle", "rle": brush.encode(shape.mask((0, 0, image.width, image.height)))},
        )
    result = {
        "type": f"{kind}labels",
        "from_name": kind,
        "to_name": "image",
        "image_rotation": 0,
        "value": value | {f"{kind}labels": [shape.name]},
    }
    return result if shape.score is None else result | {"score": shape.score}


def write(labels: Labels, folder: Path) -> None:
    tasks = []
    for image in labels.images:
        size = {"original_width": image.width, "original_height": image.height}
        results = [
            {"id": f"region{i}", **size, **_result(shape, image)} for i, shape in enumerate(image.shapes)
        ]
        task: dict[str, Any] = {
            "data": {"image": f"/data/local-files/?d={IMAGES}/{quote(image.name)}"},
            "meta": size | ({STAMP_KEY: labels.stamps[image.name]} if image.name in labels.stamps else {}),
        }
        if not image.is_label:
            task["predictions"] = [{"model_version": "uctk", "score": image.quality, "result": results}]
        else:
            task["annotations"] = [{"result": results}]
        tasks.append(task)
    put_json(folder / FILE, tasks)
    view = xml.Element("View")
    xml.SubElement(view, "Image", name="image", value="$image", zoom="true")
    for kind, tag in _TOOLS.items():
        xml.SubElement(view, "Header", value=kind.title())
        tool = xml.SubElement(view, tag, name=kind, toName="image")
        for name in labels.classes:
            xml.SubElement(tool, "Label", value=name)
    put_xml(folder / "config.xml", view, declared=False)

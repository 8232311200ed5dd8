"""Label Studio's JSON. A person's work is an annotation, and a model's is a prediction."""

import os
import re
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import parse_qs, quote, unquote, urlsplit
from xml.etree import ElementTree as xml

import numpy as np

from uctk.core.errors import InputError, UctkError
from uctk.data.annotations import brush
from uctk.data.annotations.documents import put_json, put_xml
from uctk.data.annotations.marks import STAMP_KEY
from uctk.data.annotations.reader import Reader
from uctk.data.annotations.records import Labelled, Labels
from uctk.data.readers.limits import check_size
from uctk.data.shapes import Shape, band_from_runs, band_to_runs, ellipse, rectangle, turned

IMAGES = "images"
FILE = "tasks.json"
_TOOLS = {"brush": "BrushLabels", "polygon": "PolygonLabels", "rectangle": "RectangleLabels"}
_DECIMALS = 8
"""Of a per cent. That is finer than any pixel, and makes the file a third smaller."""
_NAME_KEY = "uctk_name"
_ROOT_VARIABLE = "LABEL_STUDIO_LOCAL_FILES_DOCUMENT_ROOT"
_PNG_EXPORT = re.compile(r"task-\d+-annotation-\d+-by-.+\.(png|npy)")


class Served(NamedTuple):
    """Label Studio has one document root, and serves the folders below it that are added as storage."""

    root: Path
    images: Path

    @staticmethod
    def beside(images: Path) -> "Served":
        """For a folder of images that many sets of tasks share."""
        return Served._below(images, Path(os.path.abspath(images)).parent)

    @staticmethod
    def of_set(folder: Path) -> "Served":
        """For a set with its own images. The sets in one folder share a root."""
        return Served._below(folder / IMAGES, Path(os.path.abspath(folder)).parent)

    @staticmethod
    def _below(images: Path, usual_root: Path) -> "Served":
        images = Path(os.path.abspath(images))
        given = os.environ.get(_ROOT_VARIABLE)
        return Served(Path(given) if given and Path(given) in images.parents else usual_root, images)

    def address(self, name: str) -> str:
        return f"/data/local-files/?d={quote((self.images / name).relative_to(self.root).as_posix())}"

    @property
    def instructions(self) -> str:
        return (
            "Start Label Studio with LABEL_STUDIO_LOCAL_FILES_SERVING_ENABLED=true "
            f"{_ROOT_VARIABLE}={shlex.quote(str(self.root))}, and add {self.images} as local storage."
        )


def refuse_png_export(files: Sequence[Path]) -> None:
    if example := next((path for path in files if _PNG_EXPORT.fullmatch(path.name)), None):
        raise UctkError(
            f"{example} is from Label Studio's 'Brush labels to PNG' or NumPy export, whose names do not say "
            "which image a mask belongs to. Export the project as JSON."
        )


def _regions(row: dict[str, Any]) -> list[dict[str, Any]]:
    lists = (value for value in row.values() if isinstance(value, list))
    return [
        entry
        for entries in lists
        for entry in entries
        if isinstance(entry, dict) and "original_width" in entry
    ]


def is_json_min(rows: list[Any]) -> bool:
    return any(isinstance(row, dict) and ("annotation_id" in row or _regions(row)) for row in rows)


def _as_result(region: dict[str, Any]) -> dict[str, Any]:
    """JSON-MIN drops a region's type, which its keys still show."""
    if not (kind := next((key for key in region if key.endswith("labels") and key != "labels"), None)):
        raise InputError(
            "it is Label Studio's JSON-MIN, and keeps classes apart from their regions. Export it as JSON"
        )
    return {"type": kind, "value": region} | {
        key: region[key] for key in ("original_width", "original_height")
    }


def from_json_min(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """As the tasks of the full export. JSON-MIN has a row for each annotation."""
    tasks: dict[object, dict[str, Any]] = {}
    for index, row in enumerate(rows):
        task = tasks.setdefault(row.get("id", f"row {index}"), {"data": row, "annotations": []})
        if row.get("annotation_id") or _regions(row):
            results = list(map(_as_result, _regions(row)))
            task["annotations"].append({"result": results, "updated_at": row.get("updated_at")})
    return list(tasks.values())


def _path(task: dict[str, Any]) -> str:
    data = task["data"]
    texts = [value for value in data.values() if isinstance(value, str)]
    if not texts:
        raise InputError("a task names no image")
    address = urlsplit(data.get("image", texts[0]))
    if not (served := parse_qs(address.query).get("d")):
        return unquote(address.path)
    name = (task.get("meta") or {}).get(_NAME_KEY)
    return str(name) if name and served[0].endswith(f"/{name}") else served[0].removeprefix(f"{IMAGES}/")


def _shape(result: dict[str, Any], name: str, size: tuple[int, int]) -> Shape | None:
    value = result["value"]
    score = result.get("score")
    scale = np.array(size) / 100
    kind = result["type"].removesuffix("labels")
    if kind == "brush":
        rows, top = band_from_runs(brush.decode(value["rle"], size[::-1]), size[::-1])
        return Shape.of_mask(name, rows, 0, top, score)
    if kind == "polygon":
        return Shape.of_polygons(name, [(value["points"] * scale).round(4)], score)
    if kind not in ("rectangle", "ellipse"):
        return None
    at = (value["x"], value["y"]) * scale
    rotation = value.get("rotation") or 0
    if kind == "ellipse":
        radii = (value["radiusX"], value["radiusY"]) * scale
        corners = ellipse((*(at - radii), *(at + radii)))
    else:
        opposite = at + (value["width"], value["height"]) * scale
        box = Shape.of_box(name, np.hstack([at, opposite]).round(4), score)
        if not rotation:
            return box
        corners = rectangle(box.box)
    return Shape.of_polygons(name, [turned(corners, rotation, at)], score)


def _shapes(results: list[dict[str, Any]], size: tuple[int, int], reader: Reader) -> Iterator[Shape]:
    # With a <Labels> tag of its own, a region's class is another result with the same id.
    named = {r.get("id"): r["value"]["labels"] for r in results if r["type"] == "labels"}
    for result in (r for r in results if r["type"] != "labels"):
        if result["type"].endswith("labels"):
            names = result.get("value", {}).get(result["type"])
        else:
            names = named.get(result.get("id"))
        if "original_width" in result and (shape := _shape(result, (names or [""])[0], size)):
            yield shape
        else:
            reader.leave_out(f"results of the kind {result['type']}")


def _precedence(annotation: dict[str, Any]) -> tuple[bool, str]:
    return bool(annotation.get("ground_truth")), annotation.get("updated_at") or ""


def _read_task(path: Path, task: dict[str, Any], reader: Reader) -> None:
    submitted = [entry for entry in task.get("annotations", ()) if not entry.get("was_cancelled")]
    # An export lists a task's predictions only by their numbers.
    candidates = submitted or [entry for entry in task.get("predictions", ()) if isinstance(entry, dict)]
    if not candidates:
        reader.leave_out("tasks that were not annotated")
        return
    if len(submitted) > 1:
        reader.leave_out("earlier annotations of a task")
    results = max(reversed(candidates), key=_precedence)["result"]
    meta = task.get("meta") or {}
    sizes = ((r["original_width"], r["original_height"]) for r in [*results, meta] if "original_width" in r)
    size = next(sizes, None) or reader.size(_path(task), path)
    check_size(*size)
    reader.add(
        _path(task),
        size,
        _shapes(results, size, reader),
        path,
        mark=None if submitted else "model",
        stamp=meta.get(STAMP_KEY),
        is_confirmed=bool(submitted),
    )


def read(path: Path, tasks: list[dict[str, Any]], reader: Reader) -> None:
    for task in tasks:
        _read_task(path, task, reader)


def _region(shape: Shape, image: Labelled) -> tuple[str, dict[str, Any]]:
    """The tool that draws it, and its value."""
    percent = 100 / np.array([image.width, image.height])
    if shape.is_box:
        low, high = np.reshape(shape.box, (2, 2)) * percent
        x, y, width, height = np.hstack([low, high - low]).tolist()
        return "rectangle", {"x": x, "y": y, "width": width, "height": height, "rotation": 0}
    if len(shape.polygons) == 1:  # Its polygons have one part each.
        points = (np.reshape(shape.polygons, (-1, 2)) * percent).round(_DECIMALS)
        return "polygon", {"points": points.tolist(), "closed": True}
    _, top, _, bottom = shape.bounds_within(image.width, image.height)
    runs = band_to_runs(shape.mask((0, top, image.width, bottom)), top, image.height)
    return "brush", {"format": "rle", "rle": brush.encode(runs)}


def _result(shape: Shape, image: Labelled) -> dict[str, Any]:
    tool, value = _region(shape, image)
    result = {
        "type": f"{tool}labels",
        "from_name": tool,
        "to_name": "image",
        "image_rotation": 0,
        "value": value | {f"{tool}labels": [shape.name]},
    }
    return result if shape.score is None else result | {"score": shape.score}


def _task(image: Labelled, stamp: str | None, served: Served) -> dict[str, Any]:
    size = {"original_width": image.width, "original_height": image.height}
    results = [{"id": f"region{i}", **size, **_result(shape, image)} for i, shape in enumerate(image.shapes)]
    meta = {**size, _NAME_KEY: image.name}
    task = {
        "data": {"image": served.address(image.name)},
        "meta": meta | {STAMP_KEY: stamp} if stamp else meta,
    }
    if image.is_label:
        return task | {"annotations": [{"result": results}]}
    return task | {"predictions": [{"model_version": "uctk", "score": image.quality, "result": results}]}


def write(labels: Labels, folder: Path, served: Served) -> None:
    put_json(folder / FILE, [_task(image, labels.stamps.get(image.name), served) for image in labels.images])
    view = xml.Element("View")
    xml.SubElement(view, "Image", name="image", value="$image", zoom="true")
    for kind, tag in _TOOLS.items():
        xml.SubElement(view, "Header", value=kind.title())
        tool = xml.SubElement(view, tag, name=kind, toName="image")
        for name in labels.classes:
            xml.SubElement(tool, "Label", value=name)
    put_xml(folder / "config.xml", view, declared=False)

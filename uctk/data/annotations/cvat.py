"""CVAT's XML 1.1, for images and for video."""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree as xml

from uctk.core.errors import InputError
from uctk.data.annotations.documents import element, number, put_json, put_xml
from uctk.data.annotations.marks import REVIEWED, STAMP_KEY
from uctk.data.annotations.reader import Reader, grouped
from uctk.data.annotations.records import Labelled, Labels
from uctk.data.annotations.stills import frame_name
from uctk.data.shapes import Shape, ellipse, from_runs, rectangle, turned

IMAGES = "images"
FILE = "annotations.xml"
_CORNERS = ("xtl", "ytl", "xbr", "ybr")
_NO_REGIONS = ("skeleton", "points", "polyline", "cuboid", "tag")
_FRAME = re.compile(r"frame_(\d+)(\.\w+)?")

Node = tuple[xml.Element, xml.Element]
"""A shape, and what holds its label and group: itself, or its track."""


def _shape(node: xml.Element, name: str) -> Shape | None:
    values = node.attrib
    text = node.findtext("attribute[@name='score']")
    # CVAT gives a declared attribute to every shape, and changes the source once a person edits one.
    score = float(text) if text and values.get("source") in ("auto", "file") else None
    if node.tag == "polygon":
        return Shape.of_polygons(
            name, [[float(v) for v in values["points"].replace(";", ",").split(",")]], score
        )
    if node.tag == "mask":
        left, top, width, height = (int(values[key]) for key in ("left", "top", "width", "height"))
        return Shape.of_mask(
            name, from_runs([int(v) for v in values["rle"].split(",")], (height, width)), left, top, score
        )
    if node.tag == "ellipse":
        x, y, across, down = (float(values[key]) for key in ("cx", "cy", "rx", "ry"))
        corners = ellipse((x - across, y - down, x + across, y + down))
    elif node.tag == "box":
        box = Shape.of_box(name, (float(values[key]) for key in _CORNERS), score)
        if not float(values.get("rotation", 0)):
            return box
        corners = rectangle(box.box)
    else:
        return None
    return Shape.of_polygons(
        name, [turned(corners, float(values.get("rotation", 0)), corners.mean(0))], score
    )


def _shapes(nodes: list[Node], reader: Reader) -> Iterator[tuple[object, Shape]]:
    """Each with its group."""
    for node, owner in nodes:
        if node.get("outside") == "1" or _is_review_tag(node):
            continue
        if shape := _shape(node, owner.get("label", "")):
            yield int(owner.get("group_id", 0)) or None, shape
        else:
            reader.leave_out(f"shapes of the kind {node.tag}")


def _is_review_tag(node: xml.Element) -> bool:
    return node.tag == "tag" and node.get("label") == REVIEWED


def _add(
    name: str, size: tuple[int, int], nodes: list[Node], stamp: str | None, path: Path, reader: Reader
) -> Labelled:
    """CVAT drops the stamp on an image, and keeps those on its shapes."""
    stamps = (node.findtext(f"attribute[@name='{STAMP_KEY}']") for node, _ in nodes)
    stamp = stamp or next(filter(None, stamps), None)
    if not stamp and nodes and all(owner.get("source") == "auto" for _, owner in nodes):
        stamp = "model"  # CVAT's own automatic annotation
    is_confirmed = any(_is_review_tag(node) for node, _ in nodes)
    return reader.add(
        name, size, grouped(_shapes(nodes, reader)), path, stamp=stamp, is_confirmed=is_confirmed
    )


class _Task(NamedTuple):
    video: str | None
    size: tuple[int, int]
    first_frame: int
    """A project numbers the frames of a subset's tasks one after the other."""


def _tasks(root: xml.Element) -> dict[str | None, _Task]:
    tasks = {}
    frames_before: dict[str | None, int] = defaultdict(int)
    for task in root.findall("meta//task") or root.findall("meta/job"):
        width, height = (
            int(task.findtext(f"original_size/{side}") or root.findtext(f"meta/original_size/{side}") or 0)
            for side in ("width", "height")
        )
        subset = task.findtext("subset")
        tasks[task.findtext("id")] = _Task(
            task.findtext("source") or root.findtext("meta/source") or None,
            (width, height),
            frames_before[subset],
        )
        step = int((task.findtext("frame_filter") or "").partition("step=")[2] or 1)
        frames_before[subset] += int(task.findtext("start_frame") or 0) + step * int(
            task.findtext("size") or 0
        )
    return tasks or {None: _Task(None, (0, 0), 0)}


def _task_of(node: xml.Element, tasks: dict[str | None, _Task]) -> str | None:
    if len(tasks) == 1:
        return next(iter(tasks))
    if node.get("task_id") not in tasks:
        raise InputError(f"{node.tag} {node.get('id')} is of a task that is not listed")
    return node.get("task_id")


def _add_frame(
    task: _Task, index: int, size: tuple[int, int], nodes: list[Node], path: Path, reader: Reader
) -> None:
    """Under the name of the picture that CVAT exported with it, or else as a frame of its video."""
    exported = f"frame_{index:06d}.png"
    if not task.video or (task.first_frame == 0 and reader.locate(exported, path)):
        _add(exported, size, nodes, None, path, reader)
        return
    frame = index - task.first_frame
    image = _add(frame_name(task.video, frame), size, nodes, None, path, reader)
    image.source, image.frame = task.video, frame


def read(path: Path, root: xml.Element, reader: Reader) -> None:
    for label in root.iterfind("meta/*/labels/label"):
        if label.findtext("type") not in _NO_REGIONS:
            reader.declare([label.findtext("name", "")])
    tasks = _tasks(root)
    has_videos = any(task.video for task in tasks.values())
    for image in root.iterfind("image"):
        name = image.attrib["name"]
        size = int(image.get("width", 0)), int(image.get("height", 0))
        nodes = [(node, node) for node in image]
        if has_videos and (still := _FRAME.fullmatch(name)):
            task = tasks[_task_of(image, tasks)]
            _add_frame(task, task.first_frame + int(still[1]), size, nodes, path, reader)
        else:
            _add(name, size, nodes, image.get(STAMP_KEY), path, reader)
    frames = defaultdict(list)
    for track in root.iterfind("track"):
        for node in track.iterfind("*[@frame]"):
            frames[_task_of(track, tasks), int(node.attrib["frame"])].append((node, track))
    for task_id, index in sorted(frames):
        _add_frame(tasks[task_id], index, tasks[task_id].size, frames[task_id, index], path, reader)


def _nodes(shape: Shape) -> list[tuple[str, dict[str, str]]]:
    if shape.runs:
        left, top, right, bottom = shape.bounds
        place = {"left": left, "top": top, "width": right - left, "height": bottom - top}
        return [("mask", {"rle": ", ".join(map(str, shape.runs))} | {k: str(v) for k, v in place.items()})]
    if shape.is_box:
        return [("box", dict(zip(_CORNERS, map(number, shape.box), strict=True)))]
    corners = (zip(part[::2], part[1::2], strict=True) for part in shape.polygons)
    return [
        ("polygon", {"points": ";".join(f"{number(x)},{number(y)}" for x, y in part)}) for part in corners
    ]


def _write_shape(shape: Shape, group: int, stamp: str | None, frame: xml.Element) -> None:
    source = "manual" if shape.score is None else "auto"
    common = {"label": shape.name, "source": source, "occluded": "0", "z_order": "0"}
    if len(shape.polygons) > 1:
        common["group_id"] = str(group)
    for tag, values in _nodes(shape):
        node = xml.SubElement(frame, tag, common | values)
        if shape.score is not None:
            xml.SubElement(node, "attribute", name="score").text = number(shape.score)
        if stamp:
            xml.SubElement(node, "attribute", name=STAMP_KEY).text = stamp


def _declare_labels(labels: Labels, root: xml.Element, folder: Path) -> None:
    """In the XML, and in the form that the raw editor of a task's labels takes."""
    names = ("score", STAMP_KEY) if labels.stamps else ("score",)
    attributes = [
        {"name": name, "mutable": False, "input_type": "text", "default_value": ""} for name in names
    ]
    task = element(element(root, "meta"), "task", size=len(labels.images), mode="annotation")
    listed = element(task, "labels")
    for name in labels.classes:
        holder = element(element(listed, "label", name=name, type="any"), "attributes")
        for attribute in attributes:
            element(holder, "attribute", **attribute, values="")
    raw_attributes = [attribute | {"values": [""]} for attribute in attributes]
    raw = [{"name": name, "type": "any", "attributes": raw_attributes} for name in labels.classes]
    if REVIEWED not in labels.classes and not all(image.is_label for image in labels.images):
        raw.append({"name": REVIEWED, "type": "tag", "attributes": []})
    put_json(folder / "labels.json", raw)


def write(labels: Labels, folder: Path) -> None:
    root = xml.Element("annotations")
    xml.SubElement(root, "version").text = "1.1"
    _declare_labels(labels, root, folder)
    groups = itertools.count(1)
    # Where a name matches no frame, CVAT goes by the id, and its frames are in the order of their names.
    for index, image in enumerate(sorted(labels.images, key=lambda image: image.name)):
        frame = xml.SubElement(
            root, "image", id=str(index), name=image.name, width=str(image.width), height=str(image.height)
        )
        if stamp := labels.stamps.get(image.name):
            frame.set(STAMP_KEY, stamp)
        for shape in image.shapes:
            _write_shape(shape, next(groups), stamp, frame)
    put_xml(folder / FILE, root)

"""CVAT's XML 1.1, for images and for video."""

from collections import defaultdict
from pathlib import Path
from xml.etree import ElementTree as xml

from uctk.data.annotations.documents import element, number, put_json, put_xml
from uctk.data.annotations.reader import Reader, grouped
from uctk.data.annotations.records import Labels
from uctk.data.shapes import Shape, ellipse, from_runs, rectangle, turned

IMAGES = "images"
FILE = "annotations.xml"
_CORNERS = ("xtl", "ytl", "xbr", "ybr")


def _shape(node: xml.Element, name: str) -> Shape | None:
    values, text = node.attrib, node.findtext("attribute[@name='score']")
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


def _shapes(nodes: list[tuple[xml.Element, xml.Element]], reader: Reader) -> list[Shape]:
    """Each node comes with the one that holds its label and group: itself, or its track."""
    found = []
    for node, owner in nodes:
        if node.get("outside") == "1":
            continue
        if shape := _shape(node, owner.get("label", "")):
            found.append((int(owner.get("group_id", 0)) or None, shape))
        else:
            reader.leave_out(f"shapes of the kind {node.tag}")
    return grouped(found)


def read(path: Path, root: xml.Element, reader: Reader) -> None:
    for label in root.iterfind("meta/*/labels/label"):
        if label.findtext("type") not in ("skeleton", "points", "polyline", "cuboid", "tag"):
            reader.declare([label.findtext("name", "")])
    for image in root.iterfind("image"):
        size = int(image.get("width", 0)), int(image.get("height", 0))
        reader.add(image.attrib["name"], size, _shapes([(node, node) for node in image], reader), path)
    frames = defaultdict(list)
    for track in root.iterfind("track"):
        for node in track.iterfind("*[@frame]"):
            frames[int(node.attrib["frame"])].append((node, track))
    width, height = (int(root.findtext(f"meta//original_size/{side}", 0)) for side in ("width", "height"))
    for frame, nodes in sorted(frames.items()):
        reader.add(f"frame_{frame:06d}.png", (width, height), _shapes(nodes, reader), path)


def _nodes(shape: Shape) -> list[tuple[str, dict[str, str]]]:
    if shape.runs:
        left, top, right, bottom = shape.bounds
        place = {"left": left, "top": top, "width": right - left, "height": bottom - top}
        return [("mask", {"rle": ", ".join(map(str, shape.runs))} | {k: str(v) for k, v in place.items()})]
    return [
        (
            "polygon",
            {
                "points": ";".join(
                    f"{number(x)},{number(y)}" for x, y in zip(part[::2], part[1::2], strict=True)
                )
            },
        )
        for part in shape.polygons
    ] or [("box", dict(zip(_CORNERS, map(number, shape.box), strict=True)))]


def write(labels: Labels, folder: Path) -> None:
    root = xml.Element("annotations")
    xml.SubElement(root, "version").text = "1.1"
    listed = element(
        element(element(root, "meta"), "task", size=len(labels.images), mode="annotation"), "labels"
    )
    score = {"name": "score", "mutable": False, "input_type": "text", "default_value": ""}
    for name in labels.classes:
        element(
            element(element(listed, "label", name=name, type="any"), "attributes"),
            "attribute",
            **score,
            values="",
        )
    group = 0
    for index, image in enumerate(labels.images):
        frame = xml.SubElement(
            root, "image", id=str(index), name=image.name, width=str(image.width), height=str(image.height)
        )
        for shape in image.shapes:
            common = {
                "label": shape.name,
                "source": "manual" if shape.score is None else "auto",
                "occluded": "0",
                "z_order": "0",
            }
            if len(shape.polygons) > 1:
                common["group_id"] = str(group := group + 1)
            for tag, values in _nodes(shape):
                node = xml.SubElement(frame, tag, common | values)
                if shape.score is not None:
                    xml.SubElement(node, "attribute", name="score").text = number(shape.score)
    put_xml(folder / FILE, root)
    put_json(
        folder / "labels.json",
        [{"name": n, "type": "any", "attributes": [score | {"values": [""]}]} for n in labels.classes],
    )

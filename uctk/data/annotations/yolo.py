"""YOLO's text files, with boxes or polygons, in Ultralytics' layout or Darknet's."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import yaml

from uctk.core.errors import InputError
from uctk.data.annotations.documents import put, put_lines, read_lines
from uctk.data.annotations.limits import MAX_YAML_BYTES, check_file
from uctk.data.annotations.reader import Reader, image_size
from uctk.data.annotations.records import Labelled, Labels
from uctk.data.shapes import Shape, bridged, rectangle
from uctk.data.tables import read_text

IMAGES = "images/train"
NAME_FILES = ("data.yaml", "data.yml", "dataset.yaml", "obj.names", "classes.txt")
_SUBSETS = ("train", "val", "valid", "test")
_LISTS = (*NAME_FILES, "train.txt", "val.txt", "valid.txt", "test.txt")


def read_names(path: Path) -> dict[int, str]:
    check_file(path, MAX_YAML_BYTES)
    if path.suffix not in (".yaml", ".yml"):
        return dict(enumerate(read_lines(path)))
    try:
        names = (yaml.load(read_text(path), yaml.BaseLoader) or {})["names"]  # It keeps 4 and `no` as text.
    except yaml.MarkedYAMLError as error:
        raise InputError(f"{error.problem}{error.problem_mark}") from error
    return {int(k): v for k, v in names.items()} if isinstance(names, dict) else dict(enumerate(names))


def is_label_file(path: Path) -> bool:
    return (
        path.suffix.lower() == ".txt"
        and path.name not in _LISTS
        and not path.name.upper().startswith(("README", "LICEN"))
    )


def _shape(line: str, names: dict[int, str], size: tuple[int, int]) -> Shape:
    label, *values = map(float, line.split())
    if names and label not in names:
        raise InputError(f"it has the class {label:g}, and only {len(names)} are named")
    score = values.pop() if len(values) % 2 else None
    if len(values) < 4 or max(values) > 2:
        raise InputError(f"expected a class and coordinates from 0 to 1, not {line[:60]!r}")
    name = names.get(int(label), f"{label:g}")
    # Six decimals of the width are a hair off the whole pixels that they stand for.
    if len(values) > 4:
        return Shape.of_polygons(name, [(np.reshape(values, (-1, 2)) * size).round(2)], score)
    x, y, width, height = values
    corners = x - width / 2, y - height / 2, x + width / 2, y + height / 2
    return Shape.of_box(
        name, (round(value * side, 2) for value, side in zip(corners, size * 2, strict=True)), score
    )


def _name(folders: Sequence[str], stem: str) -> str:
    """Without the folders that the layout brings."""
    if folders[:1] in (("labels",), ("images",)) and folders[1:2] and folders[1] in _SUBSETS:
        folders = folders[2:]
    return "/".join([*(part for part in folders if part != "labels" and not part.startswith("obj_")), stem])


def read(path: Path, content: tuple[Path, dict[int, str]], reader: Reader) -> None:
    """`content` is the data set's folder and its classes."""
    root, names = content
    check_file(path)
    folders = path.relative_to(root).parts[:-1]
    name = _name(folders, path.stem)
    beside = "/".join([*("images" if part == "labels" else part for part in folders), path.stem])
    file = reader.locate(beside, path) or reader.locate(name, path)
    size = image_size(file) if file else reader.size(name, path)
    reader.add(name, size, (_shape(line, names, size) for line in read_lines(path)), path, file=file)


def read_background_images(unpaired: str | None, reader: Reader) -> None:
    """To Ultralytics, an image with no file of labels shows nothing. So does one that nobody has opened."""
    root = reader.roots[0]
    labelled = set(reader.files)
    folders = {file.parent for file in labelled}
    for name in sorted(reader.locator.images(root)):
        file = root / name
        if file in labelled or not (file.parent in folders or name.startswith("images/")):
            continue
        if unpaired == "empty":
            reader.add(_name(Path(name).parts[:-1], file.name), (0, 0), (), file, file=file)
        elif unpaired is None:
            reader.leave_out("image(s) with no .txt file (if they show nothing, pass --unpaired empty)")


def _line(shape: Shape, image: Labelled, classes: Sequence[str], outlines: bool) -> str:
    size = image.width, image.height
    if not outlines:
        low, high = np.clip(np.reshape(shape.box, (2, 2)), 0, size)
        points = np.array([(low + high) / 2, high - low])
    elif shape.is_box:  # Ultralytics takes boxes or polygons, but not both.
        points = rectangle(shape.box).clip(0, size)
    else:
        parts = shape.polygons if len(shape.polygons) == 1 else shape.as_mask().as_polygons(0).polygons
        points = bridged([np.reshape(part, (-1, 2)) for part in parts]).clip(0, size)
    return " ".join(
        [str(classes.index(shape.name)), *(f"{value:.7f}" for value in (points / size).ravel().tolist())]
    )


def write(labels: Labels, folder: Path) -> None:
    outlines = not all(shape.is_box for image in labels.images for shape in image.shapes)
    for stem, image in labels.by_stem().items():
        put_lines(
            folder / "labels/train" / f"{stem}.txt",
            (_line(s, image, labels.classes, outlines) for s in image.shapes),
        )
    described = {"train": IMAGES, "val": IMAGES, "names": dict(enumerate(labels.classes))}
    put(folder / "data.yaml", yaml.safe_dump(described, allow_unicode=True).encode())

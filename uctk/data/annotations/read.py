"""Reads labels from a file, a folder or a ZIP file, telling the format by the contents."""

import json
import logging
import os
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from xml.etree import ElementTree as xml

from uctk.core.errors import InputError, UctkError, first_line
from uctk.core.files import STATE_FOLDER, PathLike
from uctk.data.annotations import coco, cvat, label_studio, labelme, limits, masks, voc, yolo
from uctk.data.annotations.archives import unpack
from uctk.data.annotations.reader import Reader
from uctk.data.annotations.records import Labels
from uctk.settings import InputSettings

log = logging.getLogger(__name__)

FORMATS: dict[str, Any] = {
    "coco": coco,
    "cvat": cvat,
    "voc": voc,
    "yolo": yolo,
    "labelme": labelme,
    "label-studio": label_studio,
    "masks": masks,
}
_YAML = (".yaml", ".yml")
SUFFIXES = (".json", ".xml", *_YAML, ".zip")


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    """Files from other programs can be wrong in any way."""
    try:
        yield
    except UnicodeDecodeError as error:
        raise UctkError(
            f"{path} is not {error.encoding.upper()} text: it has another encoding. Save it as UTF-8, "
            "or convert it with `uctk convert --encoding`, such as gbk or cp1252."
        ) from error
    except Exception as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else first_line(error).rstrip(".")
        raise UctkError(f"{cause}." if str(path) in cause else f"{path} cannot be read: {cause}.") from error


def _files(folder: Path) -> Iterator[Path]:
    """Not hidden ones, nor those in a folder of uctk's results."""
    pending = [folder]
    while pending:
        parent = pending.pop()
        _, folders, names = next(os.walk(parent), ("", [], []))
        if STATE_FOLDER in folders and parent != folder:
            continue
        yield from (parent / name for name in sorted(names) if name[0] != ".")
        shown = (
            parent / name for name in sorted(folders, reverse=True) if name[0] != "." and name != "__MACOSX"
        )
        pending += [path for path in shown if not path.is_symlink()]


def _parse_xml(content: bytes, encoding: str | None) -> tuple[str, Any] | None:
    limits.check_xml(content)
    try:
        document = xml.fromstring(content.decode(encoding) if encoding else content)
    except (xml.ParseError, ValueError):
        content.decode(encoding or "utf-8")  # expat's own message for another encoding is "invalid token".
        raise
    kind = {"annotations": "cvat", "annotation": "voc"}.get(document.tag)
    has_only_polygons = document.find("object/polygon") is not None and document.find("object/bndbox") is None
    if kind == "voc" and has_only_polygons:
        raise InputError("it is the XML of MIT's LabelMe. Export it as COCO or CVAT")
    return (kind, document) if kind else None


def _parse_json(content: bytes, encoding: str | None, root: Path) -> tuple[str, Any] | None:
    limits.check_json(content)
    match json.loads(content.decode(encoding) if encoding else content):
        case {"images": _, "annotations": _, "categories": _} as document:
            return "coco", document
        case {"shapes": _, "imagePath": _} as document:
            return "labelme", (root, document)
        case [{"data": dict()}, *_] as document:
            return "label-studio", document
        case [dict(), *_] as document if label_studio.is_json_min(document):
            return "label-studio", label_studio.from_json_min(document)
    return None


def _parse(path: Path, encoding: str | None, root: Path) -> tuple[str, Any] | None:
    """The format, and what its `read` takes. None for a file of another kind."""
    limits.check_file(path)
    if path.suffix.lower() == ".xml":
        return _parse_xml(path.read_bytes(), encoding)
    return _parse_json(path.read_bytes(), encoding, root)


def _read_documents(
    files: Sequence[Path], root: Path, wanted: str | None, encoding: str | None, reader: Reader
) -> None:
    first_of_kind: dict[str, Path] = {}
    for path in (path for path in files if path.suffix.lower() in (".json", ".xml")):
        with _reading(path):
            parsed = _parse(path, encoding, root)
        if parsed is None or wanted not in (None, parsed[0]):
            continue
        kind, content = parsed
        first_of_kind.setdefault(kind, path)
        if len(first_of_kind) > 1:
            both = " and ".join(f"{name} ({file.name})" for name, file in first_of_kind.items())
            raise UctkError(f"{root} holds both {both}. Give one file, or name the format with --from.")
        with _reading(path):
            FORMATS[kind].read(path, content, reader)
        reader.labels.read_from.append(path)
        reader.labels.states_sizes = True


def _class_lists(files: Sequence[Path], root: Path) -> list[Path]:
    """The files that may name YOLO's classes, the likeliest first."""
    by_name = defaultdict(list)
    beside = [root.parent / name for name in yolo.NAME_FILES] if root.name == "labels" else []
    for path in [*files, *beside]:
        by_name[path.name].append(path)
    usual = [path for name in yolo.NAME_FILES for path in by_name[name] if path.exists()]
    return usual + [path for path in files if path.suffix in _YAML]


def _read_yolo(
    files: Sequence[Path], root: Path, wanted: str | None, inputs: InputSettings, reader: Reader
) -> None:
    class_lists = _class_lists(files, root)
    texts = [path for path in files if yolo.is_label_file(path)]
    if not (class_lists or wanted):
        texts = [path for path in texts if "labels" in (root.name, *path.relative_to(root).parts)]
    if not texts:
        return
    names = dict(enumerate(reader.given_classes))
    if class_lists:
        with _reading(class_lists[0]):
            names = yolo.read_names(class_lists[0])
        reader.labels.read_from.append(class_lists[0])
        folder = class_lists[0].parent
        if root in folder.parents and all(folder / "labels" in path.parents for path in texts):
            root = folder  # The set was zipped with its folder.
    reader.declare(names.values())
    for path in texts:
        with _reading(path):
            yolo.read(path, (root, names), reader)
    reader.labels.read_from += texts
    yolo.read_background_images(inputs.unpaired, reader)


def _read(path: Path, kind: str | None, inputs: InputSettings, encoding: str | None, reader: Reader) -> None:
    root = path if path.is_dir() else path.parent
    is_yaml = path.is_file() and path.suffix.lower() in _YAML
    files = [path] if path.is_file() else []
    if path.is_dir() or is_yaml:
        files += _files(root)
    if kind not in ("yolo", "masks") and not is_yaml:
        _read_documents(files, root, kind, encoding, reader)
    if kind in (None, "yolo") and not reader.labels.read_from:
        _read_yolo(files, root, kind, inputs, reader)
    if kind in (None, "masks") and not reader.labels.read_from and path.is_dir():
        label_studio.refuse_png_export(files)
        masks.read(root, inputs, reader)


def _report(labels: Labels, source: PathLike, kind: str | None) -> None:
    left_out = ", ".join(f"{count} {what}" for what, count in labels.left_out.items())
    if not labels.images and left_out:
        raise UctkError(f"{source} labels no image: it has {left_out}.")
    if not labels.images:
        raise UctkError(f"{source} labels no image in a known format ({kind or ', '.join(FORMATS)}).")
    if left_out:
        log.warning("Left out of %s: %s.", source, left_out)


def read_labels(
    source: PathLike,
    images: Sequence[PathLike] = (),
    kind: str | None = None,
    classes: Sequence[str] = (),
    inputs: InputSettings = InputSettings(),
    encoding: str | None = None,
) -> Labels:
    """`images` are more folders to find the images in. `classes` name numbers that the source does not.

    `encoding` is that of JSON and XML files, and of the names in a ZIP file.
    """
    for given in (source, *images):
        if not Path(given).exists():
            raise UctkError(f"{given} does not exist.")
    path = Path(source).absolute()
    temporary = []
    if path.is_file() and path.suffix.lower() not in SUFFIXES:
        raise UctkError(f"{source} is not a folder or a file of annotations ({', '.join(SUFFIXES)}).")
    if path.is_file() and path.suffix.lower() == ".zip":
        temporary.append(unpacked := tempfile.TemporaryDirectory())
        with _reading(path):
            unpack(path, Path(unpacked.name), encoding)
        path = Path(unpacked.name)
    root = path if path.is_dir() else path.parent
    home = root.parent if root.name.lower() in ("annotations", "labels", "masks") else root
    reader = Reader([home, *(Path(folder).absolute() for folder in images)], classes)
    try:
        _read(path, kind, inputs, encoding, reader)
        labels = reader.finish()
    except UctkError as error:
        if not temporary:
            raise
        raise type(error)(str(error).replace(str(path), str(source))) from error
    labels.temporary += temporary
    _report(labels, source, kind)
    return labels

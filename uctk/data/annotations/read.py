"""Reads labels from a file, a folder or a ZIP file, telling the format by the contents."""

import json
import logging
import os
import shutil
import tempfile
import zipfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from xml.etree import ElementTree as xml

from uctk.core.errors import UctkError, first_line
from uctk.core.files import STATE_FOLDER, PathLike
from uctk.data.annotations import coco, cvat, label_studio, labelme, marks, masks, voc, yolo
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
SUFFIXES = (".json", ".xml", ".yaml", ".yml", ".zip")


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    """Files from other programs can be wrong in any way."""
    try:
        yield
    except Exception as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else first_line(error)
        raise UctkError(
            f"{cause}." if str(path) in cause else f"{path} cannot be read: {cause.rstrip('.')}."
        ) from error


def _unpack(archive: Path) -> "tempfile.TemporaryDirectory[str]":
    folder = tempfile.TemporaryDirectory()
    with _reading(archive), zipfile.ZipFile(archive) as zipped:
        if (size := sum(entry.file_size for entry in zipped.infolist())) > shutil.disk_usage(
            folder.name
        ).free / 2:
            raise UctkError(f"it unpacks to {size >> 20} MB, over half the free room for temporary files")
        zipped.extractall(folder.name)
    return folder


def _files(folder: Path) -> Iterator[Path]:
    for parent, folders, names in os.walk(folder):
        is_output = STATE_FOLDER in folders and parent != str(folder)
        folders[:] = [] if is_output else sorted(n for n in folders if n[0] != "." and n != "__MACOSX")
        yield from (Path(parent, name) for name in sorted(names) if name[0] != "." and not is_output)


def _parse(path: Path, root: Path) -> tuple[str, Any] | None:
    """The format, and what its `read` takes. None for a file of another kind."""
    if path.suffix.lower() == ".xml":
        document = xml.parse(path).getroot()
        kind = {"annotations": "cvat", "annotation": "voc"}.get(document.tag)
        if (
            kind == "voc"
            and document.find("object/polygon") is not None
            and document.find("object/bndbox") is None
        ):
            raise UctkError("it is the XML of MIT's LabelMe. Export it as COCO or CVAT")
        return (kind, document) if kind else None
    match json.loads(path.read_bytes()):
        case {"images": _, "annotations": _, "categories": _} as content:
            return "coco", content
        case {"shapes": _, "imagePath": _} as content:
            return "labelme", (root, content)
        case [{"data": dict()}, *_] as content:
            return "label-studio", content
    return None


def _read_documents(files: Sequence[Path], root: Path, wanted: str | None, reader: Reader) -> None:
    first: dict[str, Path] = {}
    for path in (path for path in files if path.suffix.lower() in (".json", ".xml")):
        with _reading(path):
            if (parsed := _parse(path, root)) is None or wanted not in (None, parsed[0]):
                continue
        first.setdefault(parsed[0], path)
        if len(first) > 1:
            found = " and ".join(f"{kind} ({file.name})" for kind, file in first.items())
            raise UctkError(f"{root} holds both {found}. Give one file, or name the format with --from.")
        with _reading(path):
            FORMATS[parsed[0]].read(path, parsed[1], reader)
        reader.labels.read_from.append(path)


def _read_yolo(files: Sequence[Path], root: Path, wanted: str | None, reader: Reader) -> None:
    by_name = defaultdict(list)
    for path in [*files, *(root.parent / name for name in yolo.NAME_FILES if root.name == "labels")]:
        by_name[path.name].append(path)
    listed = [path for name in yolo.NAME_FILES for path in by_name[name] if path.exists()]
    listed += [path for path in files if path.suffix in (".yaml", ".yml")]
    texts = [path for path in files if yolo.is_label_file(path)]
    if not (listed or wanted):
        texts = [path for path in texts if "labels" in (root.name, *path.relative_to(root).parts)]
    names = dict(enumerate(reader.given_classes))
    if listed and texts:
        with _reading(listed[0]):
            names = yolo.read_names(listed[0])
        reader.labels.read_from.append(listed[0])
    reader.declare(names.values() if texts else ())
    for path in texts:
        with _reading(path):
            yolo.read(path, (root, names), reader)
    reader.labels.read_from += texts


def read_labels(
    source: PathLike,
    images: Sequence[PathLike] = (),
    kind: str | None = None,
    classes: Sequence[str] = (),
    inputs: InputSettings = InputSettings(),
) -> Labels:
    """`images` are more folders to find the images in. `classes` name numbers that the source does not."""
    path, unpacked = Path(source).absolute(), None
    for given in (source, *images):
        if not Path(given).exists():
            raise UctkError(f"{given} does not exist.")
    if path.suffix.lower() == ".zip" and path.is_file():
        unpacked = _unpack(path)
        path = Path(unpacked.name)
    if path.is_file() and path.suffix.lower() not in SUFFIXES:
        raise UctkError(f"{source} is not a folder or a file of annotations ({', '.join(SUFFIXES)}).")
    root = path if path.is_dir() else path.parent
    home = root.parent if root.name.lower() in ("annotations", "labels", "masks") else root
    reader = Reader([home, *(Path(folder).absolute() for folder in images)], classes)
    is_yaml = path.is_file() and path.suffix.lower() in (".yaml", ".yml")
    files = [path] * path.is_file() + list(_files(root) if path.is_dir() or is_yaml else ())
    if kind not in ("yolo", "masks") and not is_yaml:
        _read_documents(files, root, kind, reader)
    if kind in (None, "yolo") and not reader.labels.read_from:
        _read_yolo(files, root, kind, reader)
    if kind in (None, "masks") and not reader.labels.read_from and path.is_dir():
        masks.read(root, inputs, reader)
    table = marks.find_table(root)
    labels = reader.finish(marks.read_marks(table) if table else {})
    left_out = ", ".join(f"{count} {what}" for what, count in labels.left_out.items())
    if not labels.images:
        expected = kind or ", ".join(FORMATS)
        raise UctkError(
            f"{source} labels no image"
            + (f": it has {left_out}." if left_out else f" in a known format ({expected}).")
        )
    if left_out:
        log.warning("Left out of %s: %s.", source, left_out)
    labels.temporary.append(unpacked)
    return labels

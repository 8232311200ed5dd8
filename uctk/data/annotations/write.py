"""Writes labels, with their marks and images, for a labelling tool."""

import dataclasses
import logging
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

from msgspec.structs import replace

from uctk.core.errors import UctkError
from uctk.core.files import check_new, new_folder, write_bytes
from uctk.data.annotations import label_studio, marks
from uctk.data.annotations.flat_names import flat_names
from uctk.data.annotations.label_studio import Served
from uctk.data.annotations.read import FORMATS
from uctk.data.annotations.records import Labelled, Labels
from uctk.data.shapes import Shape
from uctk.settings.annotation import ShapeKind

log = logging.getLogger(__name__)

_REDRAW: dict[str, Callable[[Shape], Shape]] = {
    "boxes": Shape.as_box,
    "polygons": Shape.as_polygons,
    "masks": Shape.as_mask,
}


def redrawn(image: Labelled, kind: ShapeKind | None) -> Labelled:
    return replace(image, shapes=tuple(map(_REDRAW[kind], image.shapes))) if kind else image


def check_format(name: str) -> None:
    if name not in FORMATS:
        raise UctkError(f"Unknown format {name!r}. Choose from {', '.join(FORMATS)}.")


def _renamed(labels: Labels, names: dict[str, str]) -> Labels:
    images = [replace(image, name=names[image.name]) for image in labels.images]
    files = {names[image.name]: labels.files[image.name] for image in labels.images}
    return dataclasses.replace(labels, images=images, files=files)


def _write_annotations(labels: Labels, folder: Path, to: str, served: Served) -> marks.Stamps:
    images = [marks.as_every_format_keeps_it(image) for image in labels.images]
    stamps = marks.stamps_of(images)
    # Background and ignored pixels are no classes, yet formats that list their labels need their names.
    used = (shape.name for image in images for shape in image.shapes)
    classes = labels.classes if to in ("masks", "voc") else list(dict.fromkeys([*labels.classes, *used]))
    texts = {name: str(stamp) for name, stamp in stamps.items()}
    stamped = dataclasses.replace(labels, classes=classes, images=images, stamps=texts)
    try:
        if to == "label-studio":
            label_studio.write(stamped, folder, served)
        else:
            FORMATS[to].write(stamped, folder)
    except UnicodeEncodeError as error:
        raise UctkError(f"A name is not valid text: {error.object[:200]!r}. Rename that file.") from error
    marks.remember_model_output(images, stamps)
    return stamps


def _copy_images(labels: Labels, folder: Path) -> None:
    for image in labels.images:
        if source := labels.files.get(image.name):
            (folder / image.name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, folder / image.name)


def write_labels(labels: Labels, output: Path, to: str, served: Path | None = None) -> None:
    """Into a new folder, whole or not at all. Nothing is ever replaced, since people edit in place.

    `served` is a folder that has the images too, for Label Studio to show them from.
    """
    check_format(to)
    module = FORMATS[to]
    if (file := getattr(module, "FILE", None)) and output.suffix == Path(file).suffix:
        check_new(output)
        with tempfile.TemporaryDirectory() as folder:
            _write_annotations(labels, Path(folder), to, Served.beside(served or output.parent / "images"))
            write_bytes(output, Path(folder, file).read_bytes())
        return
    if to == "cvat" and all(image.name in labels.files for image in labels.images):
        labels = _renamed(labels, flat_names([image.name for image in labels.images]))
    place = Served.beside(served) if served else Served.of_set(output)
    with new_folder(output) as partial:
        stamps = _write_annotations(labels, partial, to, place)
        _copy_images(labels, partial / module.IMAGES)
        marks.write_table_of_marks(labels.images, stamps, partial)
    if to == "label-studio":
        log.info("%s", place.instructions)

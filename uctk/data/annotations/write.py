"""Writes labels, with their images, for a labelling tool."""

import logging
import shutil
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import msgspec

from uctk.core.errors import UctkError, some
from uctk.core.files import PathLike, check_new, new_folder, write_bytes
from uctk.data.annotations import marks
from uctk.data.annotations.read import FORMATS, read_labels
from uctk.data.annotations.records import Labelled, Labels
from uctk.data.shapes import Shape
from uctk.settings import ConvertSettings, InputSettings
from uctk.settings.annotation import ShapeKind

log = logging.getLogger(__name__)

_REDRAW: dict[str, Callable[[Shape], Shape]] = {
    "boxes": Shape.as_box,
    "polygons": Shape.as_polygons,
    "masks": Shape.as_mask,
}


def redrawn(image: Labelled, kind: ShapeKind | None) -> Labelled:
    return msgspec.structs.replace(image, shapes=tuple(map(_REDRAW[kind], image.shapes))) if kind else image


def _write(labels: Labels, folder: Path, to: str) -> None:
    try:
        FORMATS[to].write(labels, folder)
    except UnicodeEncodeError as error:
        raise UctkError(f"A name is not valid text: {error.object[:200]!r}. Rename that file.") from error


def write_labels(labels: Labels, output: Path, to: str) -> None:
    """Into a new folder, whole or not at all. Nothing is ever replaced, since people edit in place."""
    stamps = marks.stamps_of(labels)
    labels = replace(labels, stamps={name: str(stamp) for name, stamp in stamps.items()})
    marks.remember_model_output(labels, stamps)
    if (file := getattr(FORMATS[to], "FILE", None)) and output.suffix == Path(file).suffix:
        check_new(output)
        with tempfile.TemporaryDirectory() as folder:
            _write(labels, Path(folder), to)
            write_bytes(output, Path(folder, file).read_bytes())
        return
    with new_folder(output) as partial:
        _write(labels, partial, to)
        for name, source in labels.files.items():
            target = partial / FORMATS[to].IMAGES / name
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, target)
        marks.write_marks(labels, stamps, partial)


def convert_labels(
    source: PathLike,
    output: PathLike,
    to: str,
    settings: ConvertSettings = ConvertSettings(),
    *,
    kind: str | None = None,
    inputs: InputSettings = InputSettings(),
) -> Labels:
    """From any format to the format `to`. `kind` names the source's, where a folder holds several."""
    if to not in FORMATS:
        raise UctkError(f"Unknown format {to!r}. Choose from {', '.join(FORMATS)}.")
    check_new(Path(output))
    images: Sequence[str] = [settings.images] if settings.images else []
    labels = read_labels(source, images, kind, settings.classes, inputs)
    labels.images = [redrawn(image, settings.shapes) for image in labels.images]
    if settings.copy_images and (missing := [i.name for i in labels.images if i.name not in labels.files]):
        log.warning(
            "%d image(s) were not found, so only their labels are written: %s. See --images.",
            len(missing),
            some(missing),
        )
    write_labels(labels if settings.copy_images else replace(labels, files={}), Path(output), to)
    return labels

"""Turns labels of any format, or the reviewed masks of a scored folder, into another format."""

import dataclasses
import logging
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from uctk.annotate.identifying import check_same_size
from uctk.core.errors import InputError, UctkError, some
from uctk.core.files import PathLike, check_new
from uctk.data.annotations.marks import as_truth
from uctk.data.annotations.read import read_labels
from uctk.data.annotations.reader import image_size
from uctk.data.annotations.records import Labels
from uctk.data.annotations.write import check_format, redrawn, write_labels
from uctk.data.classes import classes_of, match_classes
from uctk.data.tables import read_by_path
from uctk.settings import ConvertSettings, InputSettings

log = logging.getLogger(__name__)


def _read(source: PathLike, settings: ConvertSettings, kind: str | None, inputs: InputSettings) -> Labels:
    from uctk.review.labels import is_results, reviewed_labels

    if kind is None and is_results(Path(source)):
        return reviewed_labels(Path(source), settings.take or "accepted")
    if settings.take:
        raise UctkError(f"--take is for a folder that `uctk score` wrote, and {source} is none.")
    images = [settings.images] if settings.images else []
    labels = read_labels(source, images, kind, settings.classes, inputs, settings.encoding)
    if inputs.files:  # A folder of masks has been read for these alone, so other rows may be left.
        listed = read_by_path(Path(inputs.files), labels.paths, other_rows=True)
        if not listed:
            raise UctkError(f"{inputs.files} lists none of the images that {source} labels.")
        labels.images = [image for image in labels.images if image.name in listed]
    if labels.states_sizes:
        _check_sizes(labels, source)
    return labels


def _check_sizes(labels: Labels, source: PathLike) -> None:
    problems = []
    for image in (image for image in labels.images if image.name in labels.files):
        try:
            shown = image_size(labels.files[image.name])
        except InputError:  # Whoever opens it names the fault.
            continue
        try:
            check_same_size((image.width, image.height), shown)
        except InputError as error:
            problems.append(f"{image.name} ({error})")
    if problems:
        raise UctkError(
            f"The labels in {source} do not fit {some(problems)}. Use the images that were labelled, "
            "or save them as the labelling tool showed them."
        )


def _mapped(labels: Labels, label_map: Sequence[str] | None, source: PathLike) -> Labels:
    classes = classes_of(labels.classes, label_map)
    used = dict.fromkeys(shape.name for image in labels.images for shape in image.shapes)
    names = match_classes(used, classes, source, label_map)
    if all(name == label for label, name in names.items()):
        return dataclasses.replace(labels, classes=classes)
    images = [replace(i, shapes=tuple(s.named(names[s.name]) for s in i.shapes)) for i in labels.images]
    return dataclasses.replace(labels, classes=classes, images=images)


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
    check_format(to)
    check_new(Path(output))
    labels = _read(source, settings, kind, inputs)
    if inputs.label_map:
        labels = _mapped(labels, inputs.label_map, source)
    if inputs.unreviewed:
        labels = as_truth(labels, source, True, inputs.unreviewed)
    labels.images = [redrawn(image, settings.shapes) for image in labels.images]
    if settings.copy_images and (missing := [i.name for i in labels.images if i.name not in labels.files]):
        log.warning(
            "%d image(s) were not found, so only their labels are written: %s. See --images.",
            len(missing),
            some(missing),
        )
    write_labels(labels if settings.copy_images else dataclasses.replace(labels, files={}), Path(output), to)
    return labels

"""Folders of masks. Each connected part of a class is one shape."""

from pathlib import Path

import numpy as np

from uctk.core.errors import InputError, NoMasksError, UctkError, some
from uctk.core.files import write_image
from uctk.core.parallel import ordered_map
from uctk.core.spec import default_classes
from uctk.data.annotations.documents import put_lines, read_lines
from uctk.data.annotations.reader import Reader
from uctk.data.annotations.records import Labelled, Labels
from uctk.data.datasets.discover import Listing, discover
from uctk.data.datasets.item import Item
from uctk.data.datasets.masks import MAX_CLASSES, GroundTruth, LabelDecoder, parse_values
from uctk.data.readers.scans import open_scan, split_name
from uctk.data.shapes import Shape, paint, shapes_of
from uctk.settings import InputSettings

IMAGES = "images"
CLASSES = "classes.txt"


def _pairs(folder: Path, inputs: InputSettings, reader: Reader) -> Listing:
    """The folder holds images too, or its masks belong to those under one of the reader's roots."""
    strays: list[str] = []
    for images, masks in [(folder, None), *((root, folder) for root in reader.roots if root != folder)]:
        try:
            listing = discover(images, inputs, masks, labelled=True)
        except UctkError:
            continue
        if not listing.stray_masks:
            return listing
        strays = strays or listing.stray_masks
    if strays:
        raise UctkError(f"No image was found for the mask(s) {some(strays, 20)}.")
    raise NoMasksError(
        f"{folder} holds no annotations of a known format, and no masks whose images were found."
    )


def read(folder: Path, inputs: InputSettings, reader: Reader) -> None:
    listed = next((path for path in (folder / CLASSES, folder.parent / CLASSES) if path.exists()), None)
    classes = read_lines(listed) if listed else list(reader.given_classes)
    decoder = LabelDecoder(len(classes) or None, parse_values(inputs.mask_values))

    def labelled(item: Item) -> tuple[tuple[int, int], list[Shape]]:
        try:
            scan = open_scan(item)
            if scan.kind != "image":
                raise InputError(f"it is a {scan.kind}, and annotation formats hold still images")
            labels = GroundTruth(item, scan, decoder).labels(0)
        except InputError as error:
            raise UctkError(f"{item.name}: {error}.") from error
        assert labels is not None
        return scan.geometry.shape[::-1], shapes_of(labels, classes or default_classes(MAX_CLASSES))

    items = [item for item in _pairs(folder, inputs, reader).items if item.labelled]
    found = list(ordered_map(labelled, items))
    if not classes:
        used = {shape.name for _, shapes in found for shape in shapes}
        numbered = default_classes(MAX_CLASSES)
        classes = list(default_classes(max((numbered.index(name) + 1 for name in used), default=1)))
        found = [(size, [s.named(classes[numbered.index(s.name)]) for s in shapes]) for size, shapes in found]
    reader.declare(classes)
    reader.labels.read_from += [item.root / mask for item in items for mask in item.masks]
    for item, (size, shapes) in zip(items, found, strict=True):
        reader.add(item.name.removeprefix(f"{IMAGES}/"), size, shapes, folder, file=item.path)


def write(labels: Labels, folder: Path) -> None:
    if len(labels.classes) > MAX_CLASSES:
        raise UctkError(f"A mask holds at most {MAX_CLASSES} classes.")
    values = {name: 255 if len(labels.classes) == 1 else k for k, name in enumerate(labels.classes, start=1)}
    distinct = len({split_name(image.name)[0] for image in labels.images}) == len(labels.images)

    def save(image: Labelled) -> None:
        mask = paint(
            image.shapes, [values[shape.name] for shape in image.shapes], (image.height, image.width)
        )
        write_image(
            folder / "masks" / f"{split_name(image.name)[0] if distinct else image.name}.png",
            np.asarray(mask),
        )

    list(ordered_map(save, labels.images))
    put_lines(folder / CLASSES, labels.classes)

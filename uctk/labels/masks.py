"""Folders of masks. Each connected part of a class is one shape."""

from pathlib import Path

import numpy as np

from uctk.errors import InputError, NoMasksError, UctkError, some
from uctk.io.discover import Listing, discover
from uctk.io.files import write_image
from uctk.io.masks import MAX_CLASSES, Labelling, Truth, parse_values
from uctk.io.scans import open_scan, split_name
from uctk.labels.documents import put_lines, read_lines
from uctk.labels.reader import Reader
from uctk.labels.records import Labelled, Labels
from uctk.parallel import ordered_map
from uctk.records import Item
from uctk.settings import InputSettings
from uctk.shapes import Shape, paint, shapes_of
from uctk.spec import default_classes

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
    labelling = Labelling(len(classes) or None, parse_values(inputs.mask_values))

    def labelled(item: Item) -> tuple[tuple[int, int], list[Shape]]:
        try:
            scan = open_scan(item)
            if scan.kind != "image":
                raise InputError(f"it is a {scan.kind}, and annotation formats hold still images")
            labels = Truth(item, scan, labelling).labels(0)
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

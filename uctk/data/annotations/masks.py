"""Folders of masks. Each connected part of a class is one shape."""

from pathlib import Path

import msgspec

from uctk.core.errors import InputError, NoMasksError, UctkError, some
from uctk.core.parallel import ordered_map
from uctk.core.pictures import encode_png
from uctk.core.records import IGNORE
from uctk.core.spec import default_classes
from uctk.data.annotations.documents import put, put_lines
from uctk.data.annotations.reader import Reader
from uctk.data.annotations.records import Labelled, Labels
from uctk.data.classes import IGNORED, MAX_CLASSES, class_number, reserved
from uctk.data.datasets.class_lists import CLASSES
from uctk.data.datasets.discover import Listing, NoInputsError, discover, only_listed
from uctk.data.datasets.item import Item
from uctk.data.datasets.masks import GroundTruth, LabelDecoder, StoredLegend
from uctk.data.datasets.survey import model_made, with_legends
from uctk.data.readers.scans import open_scan, split_name
from uctk.data.shapes import Shape, paint, shapes_of
from uctk.settings import InputSettings

IMAGES = "images"


def _pairs(folder: Path, inputs: InputSettings, reader: Reader) -> Listing:
    """The folder holds images too, or its masks belong to those under one of the reader's roots."""
    strays: list[str] = []
    for images, masks in [(folder, None), *((root, folder) for root in reader.roots if root != folder)]:
        try:
            listing = discover(images, msgspec.structs.replace(inputs, files=None), masks, labelled=True)
        except (NoMasksError, NoInputsError):
            continue
        if inputs.files or not listing.stray_masks:
            return only_listed(listing, inputs)
        strays = strays or listing.stray_masks
    if strays:
        raise UctkError(f"No image was found for the mask(s) {some(strays, 20)}.")
    raise NoMasksError(
        f"{folder} holds no annotations of a known format, and no masks whose images were found."
    )


def _numbered_classes(items: list[Item]) -> tuple[str, ...]:
    legends = (StoredLegend.parse(legend) for legend in {item.legend for item in items} if legend)
    numbers = [label for legend in legends for label in legend.labels.values() if isinstance(label, int)]
    return default_classes(max(numbers, default=1))


def read(folder: Path, inputs: InputSettings, reader: Reader) -> None:
    listing = with_legends(_pairs(folder, inputs, reader), inputs, reader.given_classes, own_names=True)
    classes = listing.classes or _numbered_classes(listing.items)
    decoder = LabelDecoder.of(classes, msgspec.structs.replace(inputs, unreviewed=None))

    def read_one(item: Item) -> tuple[tuple[int, int], list[Shape], bool]:
        """Its width and height, its shapes, and whether a model drew them."""
        try:
            scan = open_scan(item)
            if scan.kind != "image":
                raise InputError(f"it is a {scan.kind}, and annotation formats hold still images")
            labels = GroundTruth(item, scan, decoder).labels(0)
        except InputError as error:
            raise UctkError(f"{item.name}: {error}.") from error
        assert labels is not None
        shapes = shapes_of(labels, classes)
        if labels.max() == IGNORE:
            shapes.append(Shape.of_mask(IGNORED, labels == IGNORE))
        return scan.geometry.shape[::-1], shapes, any(model_made(item))

    reader.declare(classes)
    items = [item for item in listing.items if item.labelled]
    for _ in range(len(listing.items) - len(items)):
        reader.leave_out("images with no mask")
    reader.labels.read_from += [item.root / mask for item in items for mask in item.masks]
    for item, (size, shapes, by_model) in zip(items, ordered_map(read_one, items), strict=True):
        name = item.name.removeprefix(f"{IMAGES}/")
        reader.add(name, size, shapes, folder, file=item.path, mark="model" if by_model else None)


def write(labels: Labels, folder: Path) -> None:
    classes = [name for name in labels.classes if not reserved(name)]
    if len(classes) > MAX_CLASSES:
        raise UctkError(f"A mask holds at most {MAX_CLASSES} classes.")
    used = {shape.name for image in labels.images for shape in image.shapes}
    values = {name: class_number(name, classes) for name in used}
    if len(classes) == 1 and IGNORE not in values.values():
        values[classes[0]] = 255  # White can be seen in a viewer.
    are_stems_distinct = len({split_name(image.name)[0] for image in labels.images}) == len(labels.images)

    def save(image: Labelled) -> None:
        size = image.height, image.width
        mask = paint(image.shapes, [values[shape.name] for shape in image.shapes], size)
        stem = split_name(image.name)[0] if are_stems_distinct else image.name
        put(folder / "masks" / f"{stem}.png", encode_png(mask, by_model=not image.is_label))

    list(ordered_map(save, labels.images))
    put_lines(folder / CLASSES, classes)

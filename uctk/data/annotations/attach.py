"""Lists a labelled folder, whether its truth is masks or annotations."""

import dataclasses
import logging
from collections.abc import Sequence
from pathlib import Path

import msgspec

from uctk.core.errors import NoMasksError, UctkError, some
from uctk.core.files import PathLike
from uctk.data.annotations import masks as mask_folders
from uctk.data.annotations import voc
from uctk.data.annotations.documents import read_lines
from uctk.data.annotations.read import SUFFIXES, read_labels
from uctk.data.annotations.reader import resolve
from uctk.data.annotations.records import Labels
from uctk.data.datasets.discover import Listing, discover, sibling_masks
from uctk.data.datasets.item import Item
from uctk.data.names import Finder, match_classes
from uctk.settings import InputSettings

log = logging.getLogger(__name__)


def _attach(
    labels: Labels, source: Path, origin: PathLike, inputs: InputSettings, classes: Sequence[str]
) -> Listing:
    listing = discover(source, inputs)
    items = [item for item in listing.items if not item.name.startswith("Segmentation")]
    shapes = [shape for image in labels.images for shape in image.shapes]
    used = dict.fromkeys(shape.name for shape in shapes)
    names = (
        dict.fromkeys(used, classes[0])
        if len(classes) == 1
        else match_classes(used, classes or labels.classes, origin)
    )
    finder, at = Finder(item.name for item in items), {item.path: item.name for item in items}
    found, stray = dict[str, str](), []
    for image in labels.images:
        file = labels.files.get(image.name)
        owners = {at[file]} if file in at else resolve(finder, image.name)
        if len(owners) > 1 or not owners.isdisjoint(found):
            raise UctkError(
                f"In {origin}, {image.name} is labelled twice or could be any of {some(sorted(owners))}."
            )
        own = [shape.named(names[shape.name]) for shape in image.shapes]
        if owners:
            found[min(owners)] = msgspec.json.encode([image.height, image.width, own]).decode()
        elif not inputs.files and source.is_dir():
            stray.append(f"{image.name} in {origin}")
    if not found:
        raise UctkError(f"None of the images that {origin} labels is in {source}.")
    if boxes := sum(shape.is_box for shape in shapes):
        log.warning("%d label(s) are only boxes. The ellipse inside each stands in for its mask.", boxes)
    if made := sum(shape.score is not None for shape in shapes):
        log.warning("%d label(s) were made by a model.", made)

    def labelled(item: Item) -> Item:
        return dataclasses.replace(
            item, shapes=found.get(item.name), blank=item.name not in found and inputs.unpaired == "empty"
        )

    kept = [labelled(item) for item in items if item.name in found or inputs.unpaired != "skip"]
    listing.left_out["with no mask"] = len(items) - len(kept)
    return Listing(kept, +listing.left_out, stray, tuple(classes or labels.classes))


def discover_labelled(
    source: PathLike,
    inputs: InputSettings,
    masks: PathLike | None,
    channels: int | None,
    classes: Sequence[str] = (),
    training: bool = False,
) -> Listing:
    """`source` or `masks` may be annotations. With one class in `classes`, every shape is of it."""
    folder = Path(source).absolute()
    if masks is None and folder.is_file() and folder.suffix.lower() in SUFFIXES:
        masks, folder = (
            folder,
            folder.parent.parent if folder.parent.name.lower() == "annotations" else folder.parent,
        )
    failure = None
    is_voc = masks is None and (folder / voc.LABEL_MAP).exists() and (folder / "Annotations").exists()
    if not (is_voc or (masks and Path(masks).is_file())):
        try:
            listing = discover(source, inputs, masks, labelled=True, channels=channels)
        except NoMasksError as error:
            failure = error
        else:
            named = folder / mask_folders.CLASSES
            listing.classes = (
                tuple(read_lines(named)) if named.is_file() and (folder / "masks").is_dir() else ()
            )
            return listing
    home = folder if folder.is_dir() else folder.parent
    for origin in [masks] if masks else filter(None, [home, sibling_masks(home)]):
        try:
            return _attach(
                read_labels(origin, [home], classes=classes if len(classes) > 1 else ()),
                folder,
                origin,
                inputs,
                classes,
            )
        except NoMasksError as error:
            failure = failure or error
    assert failure is not None
    raise failure

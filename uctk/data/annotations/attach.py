"""Lists a labelled folder, whether its truth is masks or annotations."""

import dataclasses
import logging
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

import msgspec

from uctk.core.errors import NoMasksError, UctkError, some
from uctk.core.files import PathLike
from uctk.data.annotations import marks
from uctk.data.annotations.locating import find_paths
from uctk.data.annotations.read import SUFFIXES, read_labels
from uctk.data.annotations.records import Labelled, Labels
from uctk.data.annotations.stills import clip_and_frame
from uctk.data.classes import BACKGROUND, classes_of, match_classes, reserved
from uctk.data.datasets.class_lists import LABEL_MAP
from uctk.data.datasets.discover import Listing, discover, only_listed, sibling_masks
from uctk.data.datasets.item import Item
from uctk.data.datasets.pairing import is_mask_folder
from uctk.data.datasets.survey import with_legends, without_model_output
from uctk.data.names import Finder
from uctk.data.readers.scans import open_scan, split_name
from uctk.data.shapes import Shape
from uctk.settings import InputSettings

log = logging.getLogger(__name__)

_FramesOf = dict[str, dict[int | None, Labelled]]
"""Each input's labels, by frame. A still image's frame is None."""


def _paths_beside(labels: Labels, names: Iterable[str], root: Path, origin: Path) -> dict[str, str]:
    """Of images that lie elsewhere in the inputs' data set. A format may not state their subset."""
    home = origin if origin.is_dir() else origin.parent
    home = home.parent if is_mask_folder(home.name) else home
    files = {name: labels.files[name] for name in names if name in labels.files and root.is_relative_to(home)}
    return {
        name: file.relative_to(home).as_posix() for name, file in files.items() if file.is_relative_to(home)
    }


def _place(labels: Labels, items: list[Item], origin: PathLike) -> tuple[_FramesOf, list[str]]:
    """The labels of each input, and a description of those that belong to none."""
    finder = Finder((item.name for item in items), items[0].root)
    name_at = {item.path: item.name for item in items}
    # Where the files that were found are these inputs, any other file is another image, whatever its name.
    are_in_place = any(file in name_at for file in labels.files.values())
    paths = {name: path for name, path in labels.paths.items() if labels.files.get(name) not in name_at}
    paths |= _paths_beside(labels, paths, items[0].root, Path(origin).absolute())
    by_path = find_paths(finder, list(paths.values()))
    placed: _FramesOf = defaultdict(dict)
    strays = []
    for image in labels.images:
        file = labels.files.get(image.name)
        if file and are_in_place and file not in name_at:
            continue
        owners = {name_at[file]} if file in name_at else by_path[paths[image.name]]
        frame = None
        if not owners and (still := clip_and_frame(image.name)):
            clip, frame = still
            owners = finder.find_label(clip)
        if len(owners) > 1:
            raise UctkError(
                f"In {origin}, {image.name} could be any of {some(sorted(owners))}. Give its folder too."
            )
        if not owners:
            strays.append(finder.explain(paths[image.name]))
        elif (other := placed[min(owners)].setdefault(frame, image)) is not image:
            raise UctkError(f"{origin} labels {min(owners)} twice, as {other.name} and as {image.name}.")
    return dict(placed), strays


def _only_truth(placed: _FramesOf, inputs: InputSettings, origin: PathLike, training: bool) -> _FramesOf:
    images = [image for frames in placed.values() for image in frames.values()]
    truth = marks.as_truth(Labels(images=images), origin, training, inputs.unreviewed)
    kept = {image.name: image for image in truth.images}
    by_input = {
        name: {frame: kept[image.name] for frame, image in frames.items() if image.name in kept}
        for name, frames in placed.items()
    }
    return {name: frames for name, frames in by_input.items() if frames}


def _with_shapes(item: Item, frames: dict[int | None, Labelled], classes: dict[str, str]) -> Item:
    def drawn(image: Labelled) -> list[Shape]:
        """A label that counts as background is as if not drawn. One that is called so cuts a hole."""
        kept = (s for s in image.shapes if classes[s.name] != BACKGROUND or reserved(s.name))
        return [shape.named(classes[shape.name]) for shape in kept]

    first, *others = frames.values()
    if any((other.width, other.height) != (first.width, first.height) for other in others):
        return dataclasses.replace(item, problem="its frames are labelled at different sizes")
    shapes = drawn(frames[None]) if None in frames else {frame: drawn(i) for frame, i in frames.items()}
    given_marks = {image.mark for image in frames.values()}
    return dataclasses.replace(
        item,
        shapes=msgspec.json.encode([first.height, first.width, shapes]).decode(),
        review=next((mark for mark in ("certified", "accepted", "corrected") if mark in given_marks), None),
    )


def _has_other_size(item: Item, frames: dict[int | None, Labelled]) -> bool:
    try:
        shape = open_scan(item).geometry.shape
    except UctkError:  # It gets an error row.
        return False
    return any((image.height, image.width) != shape for image in frames.values())


def _attach(
    labels: Labels,
    source: Path,
    origin: PathLike,
    inputs: InputSettings,
    classes: Sequence[str],
    training: bool,
) -> Listing:
    listing = discover(source, msgspec.structs.replace(inputs, files=None))
    placed, strays = _place(labels, listing.items, origin)
    items = only_listed(listing, inputs).items
    placed = {item.name: placed[item.name] for item in items if item.name in placed}
    if not placed:
        raise UctkError(
            f"None of the images that {origin} labels is among the inputs in {source}: {some(strays, 3)}. "
            "Give the folder that those paths start from."
        )
    shapes = [shape for frames in placed.values() for image in frames.values() for shape in image.shapes]
    classes = classes or classes_of(labels.classes, inputs.label_map)
    used = dict.fromkeys(shape.name for shape in shapes)
    class_of = match_classes(used, classes, origin, inputs.label_map, labels.classes)
    truth = _only_truth(placed, inputs, origin, training)
    if boxes := sum(shape.is_box and not reserved(class_of[shape.name]) for shape in shapes):
        log.warning("%d label(s) are only boxes. The ellipse inside each stands in for its mask.", boxes)

    kept = []
    for item in items:
        if item.name in truth:
            if inputs.unpaired == "skip" and _has_other_size(item, truth[item.name]):
                listing.left_out["with a mask of another size"] += 1
            else:
                kept.append(_with_shapes(item, truth[item.name], class_of))
        elif item.name in placed:
            listing.left_out["not reviewed"] += 1
        elif inputs.unpaired == "skip":
            listing.left_out["with no mask"] += 1
        else:
            kept.append(dataclasses.replace(item, blank=inputs.unpaired == "empty" and not item.problem))
    if not kept:
        raise UctkError(f"No label in {origin} has the size of its image.")
    is_whole = source.is_dir() and not inputs.files
    strays = [f"{stray} in {origin}" for stray in strays] if is_whole else []
    return Listing(kept, +listing.left_out, strays, tuple(classes))


def _has_review_marks(listing: Listing) -> bool:
    """Whether the masks are a set that uctk wrote, with a table that says which of them were reviewed."""
    are_pictures = all(split_name(mask)[1] == "image" for item in listing.items for mask in item.masks)
    return are_pictures and marks.find_table(listing.mask_root) is not None


def _annotations_and_images(source: Path) -> tuple[Path | None, Path]:
    """A file of annotations stands for the folder of its images too."""
    if not (source.is_file() and source.suffix.lower() in SUFFIXES):
        return None, source
    return source, source.parent.parent if source.parent.name.lower() == "annotations" else source.parent


def _find_truth(
    source: PathLike,
    inputs: InputSettings,
    masks: PathLike | None,
    channels: int | None,
    classes: Sequence[str],
    training: bool,
) -> Listing:
    images = Path(source).absolute()
    if masks is None:
        masks, images = _annotations_and_images(images)
    home = images if images.is_dir() else images.parent

    def attach(origin: PathLike, kind: str | None = None) -> Listing:
        reading = msgspec.structs.replace(inputs, files=None)
        labels = read_labels(origin, [home], kind, classes if len(classes) > 1 else (), reading)
        return _attach(labels, images, origin, inputs, classes, training)

    if masks is not None and Path(masks).is_file():
        return attach(masks)
    if masks is None and (home / LABEL_MAP).exists() and (home / "Annotations").exists():
        return attach(home)
    try:
        listing = discover(source, inputs, masks, labelled=True, channels=channels)
    except NoMasksError:
        for origin in [masks] if masks else filter(None, [home, sibling_masks(home)]):
            try:
                return attach(origin)
            except NoMasksError:
                continue
        raise
    if _has_review_marks(listing):
        return attach(listing.mask_root, "masks")
    return with_legends(without_model_output(listing, inputs), inputs, classes)


def discover_labelled(
    source: PathLike,
    inputs: InputSettings,
    masks: PathLike | None,
    channels: int | None,
    classes: Sequence[str] = (),
    training: bool = False,
) -> Listing:
    """`source` or `masks` may be annotations. With no `classes`, the listing has the data set's own."""
    listing = _find_truth(source, inputs, masks, channels, classes, training)
    if listing.stray_masks and not training:  # Training stops for them.
        log.warning(
            "No image was found for the label(s) %s. They are left out.", some(listing.stray_masks, 3)
        )
    return listing

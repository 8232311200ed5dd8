"""What it takes to turn one set of labels into another, such as a model's into a reviewer's."""

import logging
import os
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import numpy as np
from msgspec.structs import replace

from uctk.annotate.detection import ImagePairs, average_precisions
from uctk.annotate.identifying import is_same_picture
from uctk.annotate.pairing import SAVED_IOU, Pair, pair_up
from uctk.core.errors import InputError, UctkError, some
from uctk.core.files import PathLike, atomic, encode_json, new_folder
from uctk.data.annotations.locating import find_paths
from uctk.data.annotations.read import read_labels
from uctk.data.annotations.records import Labelled, Labels
from uctk.data.classes import MAX_CLASSES, classes_of, match_classes
from uctk.data.names import Finder
from uctk.data.tables import write_table
from uctk.metrics.ranking import auroc, bootstrap

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
METRICS = "metrics.json"
ACTIONS = ("accepted", "reshaped", "reclassified", "deleted", "added")
_UNCHANGED_IOU = 0.95


def action(pair: Pair) -> str:
    before, after, iou = pair
    if before is None or after is None:
        return "added" if before is None else "deleted"
    if before.name != after.name:
        return "reclassified"
    return "accepted" if iou >= _UNCHANGED_IOU else "reshaped"


def _is_saved(pair: Pair) -> bool:
    return action(pair) in ("accepted", "reshaped") and pair.iou >= SAVED_IOU


def _only_objects(image: Labelled, classes: Sequence[str]) -> Labelled:
    """Without shapes of background or of ignored pixels."""
    return replace(image, shapes=tuple(shape for shape in image.shapes if shape.name in classes))


def _pairs(before: Labelled, after: Labelled, min_score: float) -> list[Pair]:
    try:
        return pair_up([s for s in before.shapes if s.score is None or s.score >= min_score], after.shapes)
    except InputError as error:
        raise UctkError(f"{after.name} cannot be compared: {error}.") from error


def _quality_auroc(pairs: Sequence[Pair]) -> float | None:
    """How well a proposal's score tells whether it was kept."""
    scored = [
        (pair.before.score, _is_saved(pair))
        for pair in pairs
        if pair.before and pair.before.score is not None
    ]
    scores, is_saved = np.array(scored).reshape(-1, 2).T
    return auroc(scores, is_saved > 0)


def compare(images: ImagePairs, classes: Sequence[str], min_score: float = 0) -> dict[str, Any]:
    """Each image's first labels against its final ones. Shapes under `min_score` count only for mAP."""
    images = [(_only_objects(before, classes), _only_objects(after, classes)) for before, after in images]
    by_image = [_pairs(before, after, min_score) for before, after in images]
    pairs = [pair for image_pairs in by_image for pair in image_pairs]
    saved = np.array([sum(map(_is_saved, image_pairs)) for image_pairs in by_image])
    final = np.array([len(after.shapes) for _, after in images])

    def share_saved(rows: Any) -> float | None:
        return float(saved[rows].sum() / total) if (total := final[rows].sum()) else None

    precisions = average_precisions(images)
    actions = Counter(map(action, pairs))
    confused = Counter((before and before.name, after and after.name) for before, after, _ in pairs)
    return {
        "format_version": FORMAT_VERSION,
        "images": len(images),
        "shapes": int(final.sum()),
        **{name: actions[name] for name in ACTIONS},
        "saved": share_saved(slice(None)),
        "saved_interval": bootstrap(share_saved, np.arange(len(images))),
        "found": sum(pair.iou >= SAVED_IOU for pair in pairs) / int(final.sum()) if final.any() else None,
        "map50": float(np.mean([ap[0] for ap in precisions.values()])) if precisions else None,
        "map50_95": float(np.mean(list(precisions.values()))) if precisions else None,
        "ap50": {name: float(ap[0]) for name, ap in precisions.items()},
        "quality_auroc": _quality_auroc(pairs),
        "classes": list(classes),
        "confusion": [[confused[a, b] for b in (*classes, None)] for a in (*classes, None)],
    }


def write_comparison(
    metrics: dict[str, Any], folder: str, writing: Callable[[str], AbstractContextManager[Path]]
) -> None:
    """`writing` gives the temporary path for each file in `folder`."""
    from uctk.annotate.figures import confusion_figure  # matplotlib is slow to import

    names = [*metrics["classes"], "(nothing)"]
    columns = ["before", *(f"after: {name}" for name in names)]
    rows = (
        dict(zip(columns, [name, *row], strict=True))
        for name, row in zip(names, metrics["confusion"], strict=True)
    )
    with writing(f"{folder}/confusion.csv") as partial:
        write_table(partial, columns, rows)
    with writing(f"{folder}/confusion.png") as partial:
        confusion_figure(np.array(metrics["confusion"]), names, partial)
    with writing(f"{folder}/{METRICS}") as partial:
        partial.write_bytes(encode_json(metrics))


def _spelled_as(labels: Labels, classes: Sequence[str], source: PathLike) -> None:
    names = match_classes({shape.name for image in labels.images for shape in image.shapes}, classes, source)
    for image in labels.images:
        image.shapes = tuple(shape.named(names[shape.name]) for shape in image.shapes)


def _are_other_pictures(a: Path | None, b: Path | None) -> bool:
    """Two patients may each have an `img1.png`."""
    try:
        return bool(a and b and a != b and not is_same_picture(a, b))
    except InputError:
        return False


def _in_common(before: Labels, after: Labels, first: PathLike, final: PathLike) -> ImagePairs:
    by_name = {image.name: image for image in after.images}
    by_file = {os.path.abspath(file): name for name, file in after.files.items()}
    matches = find_paths(
        Finder(by_name), [path for name, path in before.paths.items() if name not in by_name]
    )
    both: dict[str, tuple[Labelled, Labelled]] = {}
    for image in before.images:
        file = os.path.abspath(before.files[image.name]) if image.name in before.files else None
        names = (
            {by_file[file]}
            if file in by_file
            else {image.name} & by_name.keys() or matches[before.paths[image.name]]
        )
        if len(names) > 1 or not names.isdisjoint(both):
            raise UctkError(
                f"{image.name} in {first} cannot be told from others of its name: {some(sorted(names))}."
            )
        for name in names:
            other = by_name[name]
            if (image.width, image.height) != (other.width, other.height):
                raise UctkError(
                    f"{image.name} is {image.width}x{image.height} in {first} "
                    f"and {other.width}x{other.height} in {final}."
                )
            if not _are_other_pictures(before.files.get(image.name), after.files.get(name)):
                both[name] = image, other
    if not both:
        raise UctkError(f"{first} and {final} label no image in common.")
    if alone := len(before.images) + len(after.images) - 2 * len(both):
        log.warning("%d image(s) are labelled in only one of the sets, and are left out.", alone)
    return list(both.values())


def compare_labels(
    first: PathLike, final: PathLike, output: PathLike | None = None, images: PathLike | None = None
) -> dict[str, Any]:
    """Two sets in any formats, on the images that both label."""
    before, after = (read_labels(source, [images] if images else []) for source in (first, final))
    classes = classes_of([*before.classes, *after.classes])
    if len(classes) > MAX_CLASSES:
        raise UctkError(f"{first} and {final} have {len(classes)} classes, over the limit of {MAX_CLASSES}.")
    _spelled_as(before, classes, first)
    _spelled_as(after, classes, final)
    metrics = compare(_in_common(before, after, first, final), classes)
    if output:
        with new_folder(Path(output)) as partial:
            write_comparison(metrics, ".", lambda name: atomic(partial / name))
    return metrics

"""What it takes to turn one set of labels into another, such as a model's into a reviewer's."""

import logging
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from uctk.annotate.detection import SAVED_IOU, Pair, average_precisions, pair_up
from uctk.core.errors import UctkError, some
from uctk.core.files import PathLike, new_folder, write_json
from uctk.data.annotations.read import read_labels
from uctk.data.annotations.reader import resolve
from uctk.data.annotations.records import Labelled
from uctk.data.names import Finder, tidy
from uctk.data.tables import write_table
from uctk.metrics.ranking import auroc, bootstrap

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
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
    return action(pair) in ("accepted", "reshaped") and pair[2] >= SAVED_IOU


def compare(
    images: Sequence[tuple[Labelled, Labelled]], classes: Sequence[str], min_score: float = 0
) -> dict[str, Any]:
    """Each image's first labels against its final ones. Shapes under `min_score` count only for mAP."""
    each = [
        pair_up([s for s in a.shapes if s.score is None or s.score >= min_score], b.shapes) for a, b in images
    ]
    pairs = [pair for own in each for pair in own]
    saved, final = (
        np.array([sum(map(_is_saved, own)) for own in each]),
        np.array([len(b.shapes) for _, b in images]),
    )

    def share(rows: Any) -> float | None:
        return float(saved[rows].sum() / total) if (total := final[rows].sum()) else None

    precisions = average_precisions((a.shapes, b.shapes) for a, b in images)
    scored = np.array(
        [(pair[0].score, _is_saved(pair)) for pair in pairs if pair[0] and pair[0].score is not None]
    ).reshape(-1, 2)
    actions, confused = (
        Counter(map(action, pairs)),
        Counter((a and a.name, b and b.name) for a, b, _ in pairs),
    )
    return {
        "format_version": FORMAT_VERSION,
        "images": len(images),
        "shapes": int(final.sum()),
        **{name: actions[name] for name in ACTIONS},
        "saved": share(slice(None)),
        "saved_interval": bootstrap(share, np.arange(len(images))),
        "found": sum(iou >= SAVED_IOU for _, _, iou in pairs) / int(final.sum()) if final.any() else None,
        "map50": float(np.mean([ap[0] for ap in precisions.values()])) if precisions else None,
        "map50_95": float(np.mean(list(precisions.values()))) if precisions else None,
        "ap50": {name: float(ap[0]) for name, ap in precisions.items()},
        "quality_auroc": auroc(scored[:, 0], scored[:, 1] > 0),
        "classes": list(classes),
        "confusion": [[confused[a, b] for b in (*classes, None)] for a in (*classes, None)],
    }


def write_comparison(found: dict[str, Any], folder: Path) -> None:
    from uctk.annotate.figures import confusion_figure  # matplotlib is slow to import

    write_json(folder / "metrics.json", found)
    names = [*found["classes"], "(nothing)"]
    columns = ["before", *(f"after: {name}" for name in names)]
    rows = (
        dict(zip(columns, [name, *row], strict=True))
        for name, row in zip(names, found["confusion"], strict=True)
    )
    write_table(folder / "confusion.csv", columns, rows)
    confusion_figure(np.array(found["confusion"]), names, folder / "confusion.png")


def compare_labels(
    first: PathLike, final: PathLike, output: PathLike | None = None, images: PathLike | None = None
) -> dict[str, Any]:
    """Two sets in any formats, on the images that both label."""
    before, after = (read_labels(source, [images] if images else []) for source in (first, final))
    spelling = {tidy(name).casefold(): name for name in (*before.classes, *after.classes)}
    by_name = {image.name: image for image in after.images}
    finder, both = Finder(by_name), dict[str, tuple[Labelled, Labelled]]()
    for image in (*before.images, *after.images):
        image.shapes = tuple(shape.named(spelling[tidy(shape.name).casefold()]) for shape in image.shapes)
    for image in before.images:
        if len(names := resolve(finder, image.name)) > 1 or not names.isdisjoint(both):
            raise UctkError(
                f"{image.name} in {first} cannot be told from others of its name: {some(sorted(names))}."
            )
        for other in (by_name[name] for name in names):
            if (image.width, image.height) != (other.width, other.height):
                raise UctkError(
                    f"{image.name} is {image.width}x{image.height} in {first} "
                    f"and {other.width}x{other.height} in {final}."
                )
            both[other.name] = image, other
    if not both:
        raise UctkError(f"{first} and {final} label no image in common.")
    if alone := len(before.images) + len(after.images) - 2 * len(both):
        log.warning("%d image(s) are labelled in only one of the sets, and are left out.", alone)
    found = compare(list(both.values()), list(spelling.values()))
    if output:
        with new_folder(Path(output)) as partial:
            write_comparison(found, partial)
    return found

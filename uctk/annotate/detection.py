"""COCO's average precision of boxes, by pycocotools, and the score from which proposals are worth making."""

import contextlib
import io
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from uctk.annotate.pairing import SAVED_IOU, overlaps
from uctk.core.records import Array
from uctk.data.annotations.records import Labelled
from uctk.data.shapes import Shape, area

_MOST_DETECTIONS = 100
_USUAL_THRESHOLD = 0.25

ImagePairs = Sequence[tuple[Labelled, Labelled]]
"""Each image as it was predicted, and as it truly is."""


def _confidence(shape: Shape) -> float:
    return 1 if shape.score is None else shape.score


def _as_coco(images: Sequence[Sequence[Shape]]) -> COCO:
    """Shapes of one class."""
    entries = [(number, shape) for number, shapes in enumerate(images) for shape in shapes]
    coco = COCO()
    coco.dataset = {
        "images": [{"id": number} for number in range(len(images))],
        "categories": [{"id": 1}],
        "annotations": [
            {
                "id": index,
                "image_id": number,
                "category_id": 1,
                "bbox": [*shape.box[:2], shape.box[2] - shape.box[0], shape.box[3] - shape.box[1]],
                "area": area(shape.box),
                "iscrowd": 0,
                "score": _confidence(shape),
            }
            for index, (number, shape) in enumerate(entries, start=1)
        ],
    }
    coco.createIndex()
    return coco


def _evaluate(images: Sequence[tuple[list[Shape], list[Shape]]]) -> COCOeval:
    """Predicted against true shapes of one class.

    COCOeval tries each prediction on each true box of its image, in Python. The true boxes that none can
    take are therefore moved to one more image, which changes no result.
    """
    predictions, truths = [], []
    missed: list[Shape] = []
    for predicted, true in images:
        best = sorted(predicted, key=_confidence, reverse=True)[:_MOST_DETECTIONS]
        in_reach = {j for _, j, iou in overlaps(best, true) if iou >= SAVED_IOU - 1e-9}
        missed += [shape for j, shape in enumerate(true) if j not in in_reach]
        if best:
            predictions.append(best)
            truths.append([true[j] for j in sorted(in_reach)])
    with contextlib.redirect_stdout(io.StringIO()):  # pycocotools prints its progress.
        evaluation = COCOeval(_as_coco([*truths, missed]), _as_coco([*predictions, []]), "bbox")
        evaluation.params.areaRng = [[0, np.inf]]
        evaluation.params.maxDets = [_MOST_DETECTIONS]
        evaluation.evaluate()
        evaluation.accumulate()
    return evaluation


def _by_class(images: ImagePairs) -> dict[str, list[tuple[list[Shape], list[Shape]]]]:
    classes: dict[str, dict[int, tuple[list[Shape], list[Shape]]]] = defaultdict(dict)
    for number, versions in enumerate(images):
        for side, image in enumerate(versions):
            for shape in image.shapes:
                classes[shape.name].setdefault(number, ([], []))[side].append(shape)
    return {name: list(classes[name].values()) for name in sorted(classes)}


def average_precisions(images: ImagePairs) -> dict[str, Array]:
    """For each class that the truth has, the boxes' AP at IoU 0.5, 0.55, ..., 0.95."""
    # pycocotools adds an epsilon to each denominator, which would show as an AP of 0.9999999999999999.
    return {
        name: _evaluate(shapes).eval["precision"][:, :, 0, 0, 0].mean(1).round(12)
        for name, shapes in _by_class(images).items()
        if any(true for _, true in shapes)
    }


def best_threshold(images: ImagePairs) -> float:
    """The score from which proposals find the most objects for the fewest false ones, by F1 at IoU 0.5."""
    results = [result for shapes in _by_class(images).values() for result in _evaluate(shapes).evalImgs]
    scores = np.array([score for result in filter(None, results) for score in result["dtScores"]])
    is_hit = np.array([match > 0 for result in filter(None, results) for match in result["dtMatches"][0]])
    if not is_hit.any():
        return _USUAL_THRESHOLD
    order = np.argsort(-scores, kind="stable")
    objects = sum(len(true.shapes) for _, true in images)
    f1 = 2 * is_hit[order].cumsum() / (np.arange(1, len(order) + 1) + objects)
    return float(scores[order][f1.argmax()])

"""Whether a reviewer changed a proposal, or a labelling tool only drew it in its own way."""

import cv2
import numpy as np
from msgspec.structs import replace

from uctk.annotate.pairing import Pair, pair_up
from uctk.data.annotations.fingerprints import Fingerprint
from uctk.data.annotations.records import Labelled
from uctk.data.shapes import Shape

_NEIGHBOURS = np.ones((3, 3), np.uint8)
_STRAY_SHARE = 0.02  # of the band along an outline. Tools simplify a contour as they trace it.


def _is_same(pair: Pair) -> bool:
    before, after, iou = pair
    if before is None or after is None:
        return False
    return before.name == after.name and before.is_box == after.is_box and iou > 1 - 1e-6


def is_same(a: Labelled, b: Labelled) -> bool:
    return len(a.shapes) == len(b.shapes) and all(map(_is_same, pair_up(a.shapes, b.shapes)))


def _is_traced(mask: Shape, polygons: Shape) -> bool:
    """Whether polygons follow a mask's outline to within a pixel. Tracing may fill its holes."""
    left, top, right, bottom = zip(mask.bounds, polygons.bounds, strict=True)
    window = min(left) - 1, min(top) - 1, max(right) + 1, max(bottom) + 1
    before, after = mask.mask(window), polygons.mask(window)
    band = cv2.morphologyEx(before.view(np.uint8), cv2.MORPH_GRADIENT, _NEIGHBOURS) > 0
    outside = cv2.floodFill(before.astype(np.uint8), None, (0, 0), (2,))[1] == 2
    strays = ((before & ~after) | (after & outside)) & ~band
    return bool(np.count_nonzero(strays) <= _STRAY_SHARE * np.count_nonzero(band))


def _is_redrawn(pair: Pair) -> bool:
    """Tools export an outline as its box, or a mask as polygons, where a format has no room for more."""
    before, after, _ = pair
    if before is None or after is None or before.name != after.name:
        return False
    if after.is_box and not before.is_box:
        return bool(np.abs(np.subtract(before.box, after.box)).max() <= 1)
    return bool(before.runs and after.polygons) and _is_traced(before, after)


def is_untouched(proposal: Labelled, image: Labelled) -> bool:
    if all(_is_same(pair) or _is_redrawn(pair) for pair in pair_up(proposal.shapes, image.shapes)):
        return True
    # A mask file joins shapes that touch, and fills boxes.
    return Fingerprint.of(proposal) == Fingerprint.of(image)


def with_scores_of(proposal: Labelled, image: Labelled) -> Labelled:
    """Only a shape that the reviewer left as it was keeps the model's score."""
    scores = {
        id(pair.after): pair.before.score
        for pair in pair_up(proposal.shapes, image.shapes)
        if pair.before and _is_same(pair)
    }
    return replace(image, shapes=tuple(replace(s, score=scores.get(id(s))) for s in image.shapes))

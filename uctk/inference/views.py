"""Other views of a frame as further passes. All frames get two, and those left in doubt get the rest.

A view changes the frame itself, before the model's preprocessing, so it suits any model.
"""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from uctk.core.records import Array, ModelOutputs, UInt8Array
from uctk.core.sides import sided_classes
from uctk.core.spec import Spec
from uctk.core.uncertainty import argmax, binary_entropy, pool
from uctk.data.preprocess import ResizeTransform, reframe

_SURE_ENTROPY = 0.12
_SURELY_ABSENT = 0.1
_LEVELS = np.linspace(0, 1, 256)


@dataclass(frozen=True)
class View:
    """A stretch about the centre, and a change of gain."""

    across: float = 1
    """Negative for a mirror."""
    down: float = 1
    gamma: float = 1

    def _matrix(self, centre_x: float, centre_y: float) -> Array:
        """The centre is measured from the image's edge, and OpenCV measures from its first pixel."""
        return np.array(
            [
                [self.across, 0, (centre_x - 0.5) * (1 - self.across)],
                [0, self.down, (centre_y - 0.5) * (1 - self.down)],
            ]
        )

    def show(self, pixels: UInt8Array, transform: ResizeTransform) -> UInt8Array:
        """The frame as this view sees it. Only what the model looks at is moved."""
        if (self.across, self.down) != (1, 1):
            left, top, right, bottom = transform.box
            height, width = pixels.shape[:2]
            moved = cv2.warpAffine(
                reframe(pixels, transform.box),
                self._matrix((right - left) / 2, (bottom - top) / 2),
                (right - left, bottom - top),
                borderMode=cv2.BORDER_REFLECT,
            )
            pixels = reframe(moved, (-left, -top, width - left, height - top)).reshape(pixels.shape)
        if self.gamma != 1:
            curve = np.rint(255 * _LEVELS**self.gamma).astype(np.uint8)
            pixels = cv2.LUT(pixels, curve).reshape(pixels.shape)  # type: ignore[assignment]
        return pixels

    def restore(self, probabilities: Array, transform: ResizeTransform) -> tuple[Array, Array]:
        """(K, h, w) maps where the plain view has them, and the (h, w) pixels that this view saw."""
        height, width = probabilities.shape[1:]
        left, top, content_width, content_height = transform.content
        centre_x = (left + content_width / 2) * width
        centre_y = (top + content_height / 2) * height
        columns = np.abs((np.arange(width) + 0.5 - centre_x) * self.across) <= content_width * width / 2
        rows = np.abs((np.arange(height) + 0.5 - centre_y) * self.down) <= content_height * height / 2
        matrix = self._matrix(centre_x, centre_y)
        flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        maps = [
            cv2.warpAffine(p, matrix, (width, height), flags=flags, borderMode=cv2.BORDER_REPLICATE)
            for p in probabilities
        ]
        return np.stack(maps), rows[:, None] & columns


VIEWS = (View(-1.2, 1.2), View(gamma=0.7), View(1.2, 0.85))
"""Those after the plain one, in the order in which they are spent."""


def may_mirror(spec: Spec) -> bool:
    """Of several classes, one may lie left of another whatever their names. Only `flips` says otherwise."""
    records = [spec.provenance, *spec.provenance.get("checkpoints", ())]
    if sided_classes(spec.classes) or any(record.get("mirrored") is False for record in records):
        return False
    return spec.flips or len(spec.classes) == 1


def views_of(spec: Spec) -> tuple[View, ...]:
    if may_mirror(spec):
        return VIEWS
    return tuple(dataclasses.replace(view, across=abs(view.across)) for view in VIEWS)


def is_in_doubt(probabilities: Array) -> bool:
    """Whether any class's mask is uncertain, or any absent class is nearly there."""
    labels = argmax(probabilities)
    for label, p in enumerate(probabilities[1:], start=1):
        inside = p[labels == label]
        if binary_entropy(inside).mean() > _SURE_ENTROPY if inside.size else p.max() > _SURELY_ABSENT:
            return True
    return False


@dataclass(frozen=True)
class _Pass:
    outputs: ModelOutputs
    probabilities: Array
    seen: Array


def _pool_views(passes: Sequence[_Pass]) -> ModelOutputs:
    """Where a view saw nothing it has no vote: it takes the mean of the views that saw that pixel."""
    votes = np.sum([each.seen for each in passes], 0, np.float32)
    mean = np.sum([each.probabilities * each.seen for each in passes], 0) / votes
    pooled = pool([np.where(each.seen, each.probabilities, mean) for each in passes])
    # A view is itself the mean over the model's members and flips, which may disagree too.
    within_views = np.mean([each.outputs.mutual_information for each in passes])
    return dataclasses.replace(
        passes[0].outputs,
        probabilities=pooled.probabilities,
        entropy=pooled.entropy,
        mutual_information=np.asarray(pooled.mutual_information + within_views),
        overlap=pooled.overlap,
    )


def run_views(
    run: Callable[[UInt8Array], ModelOutputs],
    pixels: UInt8Array,
    transform: ResizeTransform,
    views: Sequence[View],
    *,
    cascade: bool = True,
) -> ModelOutputs:
    """`run` takes a frame like `pixels`. The OOD features are those of the plain view.

    `overlap` has a row for each view that was run. Without `cascade` that is all of them, as the slices of
    a volume need.
    """

    def look(view: View) -> _Pass:
        outputs = run(view.show(pixels, transform))
        return _Pass(outputs, *view.restore(outputs.probabilities, transform))

    plain = run(pixels)
    passes = [_Pass(plain, plain.probabilities, np.ones(plain.entropy.shape, bool)), look(views[0])]
    if cascade and not is_in_doubt((first_look := _pool_views(passes)).probabilities):
        return first_look
    return _pool_views([*passes, *map(look, views[1:])])

"""Dice, ECE and entropy for a program's own arrays and tensors, computed as `uctk evaluate` does."""

from typing import Any

import numpy as np

from uctk.core import uncertainty
from uctk.core.errors import InputError
from uctk.core.records import IGNORE, Array, UInt8Array
from uctk.metrics.calibration import BOX_MARGIN, Reliability
from uctk.metrics.overlap import Confusion, bounds

_ROUNDING = 0.01
"""How far from 1 the probabilities of half precision may add up."""


def as_array(values: Any) -> Array:
    """From anything that numpy takes, or a torch tensor on any device."""
    if hasattr(values, "detach"):  # numpy has no bf16.
        return np.asarray((values.float() if values.is_floating_point() else values).numpy(force=True))
    return np.asarray(values)


def as_labels(mask: Any, name: str) -> UInt8Array:
    """A mask of 0 and 255 has the one class 1. Beside other labels, 255 stays."""
    values = as_array(mask)
    if values.dtype.kind not in "buif" or not values.size:
        raise InputError(f"{name} must be an array of numbers, and is {values.dtype} {values.shape}.")
    if not (values.min() >= 0 and values.max() <= IGNORE and np.array_equal(values, values.astype(np.uint8))):
        raise InputError(
            f"{name} must hold labels: whole numbers from 0 to 255. Turn probabilities into a mask first, "
            "as with `p > 0.5`."
        )
    labels = values.astype(np.uint8)
    return labels // IGNORE if ((labels == 0) | (labels == IGNORE)).all() else labels


def _as_probabilities(probabilities: Any) -> Array:
    values = as_array(probabilities)
    if values.dtype.kind not in "buif" or not values.size or not (values.min() >= 0 and values.max() <= 1):
        raise InputError(
            "Probabilities must be numbers from 0 to 1. Put logits through a sigmoid or a softmax first."
        )
    return values.astype(np.result_type(values, np.float32), copy=False)


def _adds_up(values: Array, axis: int) -> bool:
    return values.shape[axis] > 1 and bool(np.abs(values.sum(axis) - 1).max() <= _ROUNDING)


def _classes_first(probabilities: Any, axis: int | None) -> Array:
    values = _as_probabilities(probabilities)
    if axis is None and values.ndim > 2:
        axis = next((each for each in (0, 1, -1) if _adds_up(values, each)), None)
    elif axis is not None and not (-values.ndim <= axis < values.ndim and _adds_up(values, axis)):
        raise InputError(f"Probabilities of shape {values.shape} do not add up to 1 along axis {axis}.")
    return np.stack([1 - values, values]) if axis is None else np.moveaxis(values, axis, 0)


def dice(predicted: Any, true: Any, label: int | None = None) -> float:
    """The overlap of two masks of one shape, from 0 to 1. Two empty masks have Dice 1.

    A mask holds booleans, 0 and 255, or labels. For labels it is the Dice of `label`, or else the mean
    over the classes that either has, and pixels where `true` is 255 are ignored.
    """
    first = as_labels(predicted, "The predicted mask")
    second = as_labels(true, "The true mask")
    if first.shape != second.shape:
        raise InputError(f"The masks differ in shape: {first.shape} and {second.shape}.")
    counted = second != IGNORE
    first = first[counted]
    second = second[counted]
    labels = np.setdiff1d(np.union1d(first, second), [0]) if label is None else [label]
    by_class = [Confusion.of(first == each, second == each).dice for each in labels]
    return float(np.mean(by_class)) if by_class else 1.0


def entropy(probabilities: Any, axis: int | None = None) -> Array:
    """Each pixel's entropy in nats. Its mean is `image_entropy`.

    Give one class's probabilities, or those of all classes along `axis`. With three dimensions or more
    that axis is found by itself: it is the first, second or last, whichever adds up to 1.
    """
    return np.asarray(uncertainty.entropy(_classes_first(probabilities, axis)))


def segment_entropy(probabilities: Any, label: int = 1, axis: int | None = None) -> float | None:
    """The score that uctk ranks masks by, or None for an empty mask. It takes what `entropy` takes."""
    maps = _classes_first(probabilities, axis)
    if not 0 < label < len(maps):
        raise InputError(f"label must be from 1 to {len(maps) - 1}, and is {label}.")
    inside = maps[label][uncertainty.argmax(maps) == label]
    return float(uncertainty.binary_entropy(inside).mean()) if inside.size else None


def _maps_for(probabilities: Any, shape: tuple[int, ...]) -> Array:
    """(K, *shape)."""
    values = _as_probabilities(probabilities)
    if values.squeeze().shape == tuple(side for side in shape if side > 1):
        return np.stack([1 - values, values]).reshape(2, *shape)
    for axis in range(values.ndim):
        if values.shape[:axis] + values.shape[axis + 1 :] == shape and _adds_up(values, axis):
            return np.moveaxis(values, axis, 0)
    raise InputError(
        f"Probabilities of shape {values.shape} do not fit a mask of shape {shape}. Give one class's in "
        "that shape, or add an axis along which all classes, the background first, add up to 1."
    )


def ece(probabilities: Any, true: Any, near_truth: bool = False) -> float | None:
    """The expected calibration error of the top label, in 15 bins. None if no pixel counts.

    `true` is a mask as `dice` takes it, or a stack of them. `near_truth` keeps to the box around each
    one's foreground, widened by 10 pixels.
    """
    labels = as_labels(true, "The true mask")
    maps = _maps_for(probabilities, labels.shape)
    if (highest := labels[labels != IGNORE].max(initial=0)) >= len(maps):
        raise InputError(
            f"The true mask has the label {highest}, and the probabilities end at {len(maps) - 1}."
        )
    frames = labels.reshape(-1, *np.atleast_2d(labels).shape[-2:])
    maps_of_frames: Array = maps.reshape(len(maps), *frames.shape).swapaxes(0, 1)
    counts = Reliability()
    for of_frame, frame in zip(maps_of_frames, frames, strict=True):
        if not near_truth:
            counts.update(of_frame, frame)
        elif box := bounds((frame > 0) & (frame < IGNORE), BOX_MARGIN):
            counts.update(of_frame[:, *box], frame[box])
    return counts.summary()["ece"]

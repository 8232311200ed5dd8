"""The images that a program hands to `Model.predict`, as frames, and the masks that it has measured."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from uctk.core.errors import InputError
from uctk.core.records import IGNORE, Segment, UInt8Array
from uctk.data.datasets.item import Item
from uctk.data.readers.limits import check_size
from uctk.data.readers.pixels import drop_alpha, to_uint8
from uctk.data.readers.scan import Geometry
from uctk.data.readers.scans import open_scan
from uctk.inference.prediction import label_parts, measure_parts
from uctk.metrics.arrays import as_array, as_labels


def _as_array(image: Any) -> Any:
    if getattr(image, "mode", None) in ("P", "PA", "CMYK", "YCbCr"):
        return np.asarray(image.convert("RGBA"))
    return as_array(image)


def _as_spacing(spacing: float | tuple[float, float] | None) -> tuple[float, float] | None:
    if spacing is None:
        return None
    sides = np.asarray(spacing, float).ravel()
    if len(sides) not in (1, 2) or not (np.isfinite(sides) & (sides > 0)).all():
        raise InputError(f"spacing is a pixel's side in mm, or its height and width. It cannot be {spacing}.")
    return float(sides[0]), float(sides[-1])


def as_frame(
    image: Any, spacing: float | tuple[float, float] | None, channels: int
) -> tuple[UInt8Array, Geometry]:
    """From a path, a Pillow image, an array or a tensor, for a model of so many channels."""
    if isinstance(image, str | os.PathLike):
        scan = open_scan(Item(Path(image).parent, Path(image).name, spacing=_as_spacing(spacing)))
        if scan.kind != "image":
            raise InputError(f"{image} is a {scan.kind}. Use score_folder, or pass its frames.")
        return next(scan.frames(1)).load(), scan.geometry
    pixels = _as_array(image)
    if pixels.ndim not in (2, 3) or pixels.shape[2:] > (max(channels, 4),) or pixels.dtype.kind not in "buif":
        raise InputError(
            f"expected numbers of shape (H, W) or (H, W, C), and got {pixels.dtype} {pixels.shape}"
        )
    check_size(*pixels.shape[:2])
    pixels = to_uint8(pixels)
    if channels in (1, 3) and pixels.shape[2:] in ((2,), (4,)):
        pixels = drop_alpha(pixels)
    return pixels, Geometry(pixels.shape[:2], spacing=_as_spacing(spacing))


def measure_mask(mask: Any, spacing: float | tuple[float, float] | None = None) -> list[Segment]:
    """The sizes of each connected part of an (H, W) mask. A class's name is its label.

    `spacing` is a pixel's side in mm, or its height and width.
    """
    labels = as_labels(mask, "The mask")
    if labels.ndim != 2:
        raise InputError(f"The mask must have the shape (H, W), and has {labels.shape}.")
    return [
        segment
        for label in np.setdiff1d(labels, [0, IGNORE])
        if (parts := label_parts(labels == label))
        for segment in measure_parts(str(label), parts, _as_spacing(spacing))
    ]

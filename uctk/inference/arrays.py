"""The images that a program hands to `Model.predict`, as frames."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from uctk.core.errors import InputError
from uctk.core.records import UInt8Array
from uctk.data.datasets.item import Item
from uctk.data.readers.limits import check_size
from uctk.data.readers.pixels import drop_alpha, to_uint8
from uctk.data.readers.scan import Geometry
from uctk.data.readers.scans import open_scan


def _as_array(image: Any) -> Any:
    if getattr(image, "mode", None) in ("P", "PA", "CMYK", "YCbCr"):
        return np.asarray(image.convert("RGBA"))
    if hasattr(image, "detach"):  # A torch tensor, on any device. numpy has no bf16.
        return (image.float() if image.is_floating_point() else image).numpy(force=True)
    return np.asarray(image)


def as_frame(image: Any, spacing: tuple[float, float] | None, channels: int) -> tuple[UInt8Array, Geometry]:
    """From a path, a Pillow image, an array or a tensor, for a model of so many channels."""
    if isinstance(image, str | os.PathLike):
        scan = open_scan(Item(Path(image).parent, Path(image).name))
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
    return pixels, Geometry(pixels.shape[:2], spacing=spacing)

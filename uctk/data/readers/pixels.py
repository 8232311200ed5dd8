"""What a stored pixel value means, as a grey level from 0 to 255.

A `Scale` is chosen once for a file, from the bulk of its values, and then applied to each frame.
"""

from collections.abc import Callable, Iterable
from functools import partial

import cv2
import numpy as np

from uctk.core.errors import InputError
from uctk.core.records import Array, UInt8Array

Scale = Callable[[Array], UInt8Array]

BIT_DEPTHS = (8, 10, 12, 16)
SAMPLED_FRAMES = 32
_SAMPLED_VALUES = 50_000
"""Of each frame."""
_STRAY_SHARE = 0.002
"""So many of the pixels, at each end of the range, have no say in the scale."""
_OVERSHOOT = 1.2
"""Filters and resampling push floats past the end of their range."""
_OVERLAY = 2**16 - 1
"""Text and calipers are drawn at full scale, whatever the depth of the picture under them."""


def spread(count: int, most: int = SAMPLED_FRAMES) -> list[int]:
    """Indices of the frames that stand for a whole clip. They do not depend on the stride."""
    return np.linspace(0, count - 1, min(count, most)).round().astype(int).tolist()


def pool(frames: Iterable[Array]) -> Array:
    """Values from all these frames, in one flat array."""
    # A step that 3 or 4 divides would meet the same colour channel every time.
    return np.concatenate([frame.flat[:: frame.size // _SAMPLED_VALUES // 6 * 6 + 1] for frame in frames])


def depth_scale(bits: int) -> Scale:
    """For whole numbers of so many bits. Brighter pixels become white."""

    def scale(pixels: Array) -> UInt8Array:
        if pixels.dtype == np.uint8:
            return pixels
        whole = np.nan_to_num(pixels).round() if pixels.dtype.kind == "f" else pixels
        return (whole.clip(0, 2**bits - 1).astype(np.uint16, copy=False) >> (bits - 8)).astype(np.uint8)

    return scale


def _stretch(low: float, high: float, pixels: Array) -> UInt8Array:
    if pixels.dtype == np.uint8:
        table = _stretch(low, high, np.arange(256))
        return np.asarray(cv2.LUT(pixels, table), np.uint8).reshape(pixels.shape)
    values = np.nan_to_num(pixels.astype(np.float32), copy=False, posinf=0, neginf=0)
    values -= low
    values *= 255 / (high - low) if high > low else 255
    return np.asarray(np.rint(values.clip(0, 255, out=values), out=values), np.uint8)


def linear_scale(low: float, high: float) -> Scale:
    """`low` becomes black and `high` white."""
    return partial(_stretch, low, high)


def percentile_scale(values: Array) -> Scale:
    """For intensities with no fixed scale, such as MR: from the 0.5th to the 99.5th percentile."""
    if values.dtype.kind == "f":
        copy = np.nan_to_num(values.astype(np.float32), copy=False, posinf=0, neginf=0)
    else:
        copy = values.copy(order="K")
    low, high = np.percentile(copy.ravel(order="K"), (0.5, 99.5), overwrite_input=True)
    return linear_scale(low, high)


def _bulk(values: Array) -> tuple[float, float]:
    """The range of the values, less the black background, overlays and stray pixels."""
    values = values[np.isfinite(values) & (values != 0) & (values != _OVERLAY)]
    if not values.size:
        return 0.0, 0.0
    low, high = np.quantile(values, (_STRAY_SHARE, 1 - _STRAY_SHARE), method="nearest").tolist()
    return low, high


def _usual_scale(values: Array, depths: Iterable[int]) -> Scale | None:
    """Floats from 0 to 1, or else the least of the depths that holds the bulk of the values."""
    if values.dtype == np.uint8:
        return depth_scale(8)
    if values.dtype == bool:
        return linear_scale(0, 1)
    low, high = _bulk(values)
    slack = _OVERSHOOT if values.dtype.kind == "f" else 1
    if low < (1 - _OVERSHOOT) * high:
        return None
    if values.dtype.kind == "f" and high <= slack:
        return linear_scale(0, 1)
    return next((depth_scale(bits) for bits in depths if high < slack * 2**bits), None)


def picture_scale(values: Array) -> Scale:
    """For a picture whose file does not say how many of its bits are used. `values` come from `pool`."""
    scale = _usual_scale(values, BIT_DEPTHS)
    if scale is None or not np.isfinite(values).any():
        raise InputError(
            f"pixel values run from {values.min()} to {values.max()}; "
            "expected 0 to 1, or 8 to 16 unsigned bits"
        )
    return scale


def picture_or_percentile_scale(values: Array) -> Scale:
    """For formats that hold measurements as well as pictures. Signed numbers and floats are a picture
    only where they fit 0 to 1 or 0 to 255."""
    depths = BIT_DEPTHS if values.dtype.kind == "u" else BIT_DEPTHS[:1]
    return _usual_scale(values, depths) or percentile_scale(values)


def to_uint8(pixels: Array) -> UInt8Array:
    """One picture on its own."""
    return pixels if pixels.dtype == np.uint8 else picture_scale(pool([pixels]))(pixels)


def drop_alpha(pixels: UInt8Array) -> UInt8Array:
    """Lay grey-alpha or RGBA pixels over black, the background of a scan."""
    colour, alpha = pixels[..., :-1], pixels[..., -1:]
    if alpha.min() < 255:
        return ((colour * alpha.astype(np.uint16) + 127) // 255).astype(np.uint8)
    if pixels.shape[2] == 4:
        return np.asarray(cv2.cvtColor(pixels, cv2.COLOR_RGBA2RGB), np.uint8)
    return np.ascontiguousarray(colour)

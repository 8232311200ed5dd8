"""What a stored pixel value means, as a grey level from 0 to 255."""

import numpy as np

from uctk.core.errors import InputError
from uctk.core.records import Array, UInt8Array

MAX_PIXELS = 100_000_000
BIT_DEPTHS = (8, 10, 12, 16)


def check_size(height: int, width: int) -> None:
    if height < 1 or width < 1:
        raise InputError(f"the image is {width}x{height}: it has no pixels")
    if height * width > MAX_PIXELS:
        raise InputError(f"the image is {width}x{height}, over the limit of {MAX_PIXELS // 10**6} megapixels")


def to_uint8(pixels: Array, bits: int | None = None) -> UInt8Array:
    """Floats span 0 to 1. Other values have `bits`, or the least usual depth that holds them."""
    if pixels.dtype == np.uint8:
        return pixels
    if pixels.dtype == bool:
        return pixels.astype(np.uint8) * np.uint8(255)
    low, high = pixels.min(), pixels.max()
    if not 0 <= low <= high < 2**16:
        raise InputError(f"pixel values run from {low} to {high}; expected 0 to 1, or 8 to 16 unsigned bits")
    if pixels.dtype.kind == "f" and high <= 1:
        return np.asarray(np.rint(pixels * 255), np.uint8)
    bits = bits or next(depth for depth in BIT_DEPTHS if high < 2**depth)
    return (pixels.astype(np.uint16, copy=False) >> (bits - 8)).astype(np.uint8)


def normalise(values: Array) -> UInt8Array:
    """For intensities with no fixed scale: the 0.5th to 99.5th percentile become 0 to 255."""
    values = np.nan_to_num(values.astype(np.float32), copy=False, posinf=0, neginf=0)
    low, high = np.percentile(values, (0.5, 99.5))
    values -= low
    values *= 255 / (high - low) if high > low else 255
    return np.asarray(np.rint(values.clip(0, 255, out=values), out=values), np.uint8)


def drop_alpha(pixels: UInt8Array) -> UInt8Array:
    """Lay grey-alpha or RGBA pixels over black, the background of a scan."""
    colour, alpha = pixels[..., :-1], pixels[..., -1:]
    if alpha.min() < 255:
        colour = ((colour * alpha.astype(np.uint16) + 127) // 255).astype(np.uint8)
    return np.ascontiguousarray(colour)

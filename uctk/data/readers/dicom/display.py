"""From stored samples to grey or RGB as a viewer shows it, decided once for a file."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import BinaryIO

import numpy as np
from pydicom import Dataset, uid
from pydicom.pixels import apply_color_lut, apply_modality_lut, apply_voi

from uctk.core.records import Array, UInt8Array
from uctk.data.readers import pixels
from uctk.data.readers.dicom import colour
from uctk.data.readers.dicom.file import DicomFile
from uctk.data.readers.pixels import Scale

Show = Callable[[Array, int], UInt8Array]
"""Takes a frame's samples and its index."""
Sampler = Callable[[int], Sequence[Array]]
"""Decodes at most so many frames, from all over the file."""

_FRAMES_FOR_COLOUR = 3


@dataclass(frozen=True)
class Display:
    show: Show
    is_ybr_jpeg: bool = False
    """`show` does only what the decoder can do faster itself."""


def rescaled(file: DicomFile, samples: Array, index: int) -> Array:
    """In the modality's own units, such as Hounsfield's."""
    attributes = file.frame_attributes(index, "PixelValueTransformationSequence")
    if attributes.get("ModalityLUTSequence"):
        return apply_modality_lut(samples, attributes)
    slope = float(attributes.get("RescaleSlope") or 1)
    intercept = float(attributes.get("RescaleIntercept") or 0)
    if (slope, intercept) == (1, 0):
        return samples
    return samples.astype(np.float32) * slope + intercept


def window_of(file: DicomFile, index: int) -> tuple[float, float, str] | None:
    """The centre, width and function of a frame's first window. Programs that have none put 0 or 1 wide."""
    attributes = file.frame_attributes(index, "FrameVOILUTSequence")
    if attributes.get("WindowCenter") is None or attributes.get("WindowWidth") is None:
        return None
    centre, width = (float(np.ravel(attributes.get(f"Window{name}"))[0]) for name in ("Center", "Width"))
    function = attributes.get("VOILUTFunction") or "LINEAR"
    return (centre, width, function) if width > (1 if function == "LINEAR" else 0) else None


def _sigmoid(centre: float, width: float, values: Array) -> UInt8Array:
    curve = 0.5 + 0.5 * np.tanh(2 * (values.astype(np.float32) - centre) / width)
    return pixels.linear_scale(0, 1)(curve)


def window_scale(centre: float, width: float, function: str) -> Scale:
    """PS3.3 C.11.2.1.2 and C.11.2.1.3."""
    if function == "SIGMOID":
        return partial(_sigmoid, centre, width)
    high = centre + width / 2 - (0 if function == "LINEAR_EXACT" else 1)
    return pixels.linear_scale(centre - width / 2, high)


def _voi_table(attributes: Dataset, values: Array) -> UInt8Array:
    bits = attributes.VOILUTSequence[0].LUTDescriptor[2]
    return pixels.linear_scale(0, 2**bits - 1)(apply_voi(np.rint(values).astype(np.int32), attributes))


def _stated_scale(file: DicomFile, count: int) -> Scale | None:
    """Where frames have windows of their own, the one of middle width serves for all."""
    windows = [window for index in pixels.spread(count) if (window := window_of(file, index))]
    if windows:
        return window_scale(*sorted(windows, key=lambda window: window[1])[len(windows) // 2])
    return partial(_voi_table, file.header) if file.header.get("VOILUTSequence") else None


def _depth_scale(file: DicomFile, sample: Sampler) -> Scale:
    """Bits Stored of 16 says little: many programs put it whatever the depth."""
    bits = int(file.header.get("BitsStored") or file.header.BitsAllocated)
    if 8 <= bits < 16 and not file.header.get("PixelRepresentation"):
        return pixels.depth_scale(bits)
    values = pixels.pool(sample(pixels.SAMPLED_FRAMES))
    return pixels.percentile_scale(values) if bits < 8 else pixels.picture_or_percentile_scale(values)


def _grey(file: DicomFile, count: int, sample: Sampler) -> Show:
    if window := _stated_scale(file, count):
        return lambda samples, index: window(rescaled(file, samples, index))
    if file.header.get("Modality") in ("MR", "CT") and int(file.header.BitsAllocated) > 8:
        scale = pixels.percentile_scale(pixels.pool(sample(pixels.SAMPLED_FRAMES)))
    else:
        scale = _depth_scale(file, sample)
    return lambda samples, index: scale(samples)


def _palette(file: DicomFile) -> Show:
    bits = min(int(file.header.BitsAllocated), 16)
    table = apply_color_lut(np.arange(2**bits, dtype=f"u{bits // 8}"), file.header)[:, :3]
    if table.max() > 255:  # Some files keep 8-bit colours in entries of 16 bits.
        table = table >> 8
    table = table.astype(np.uint8)
    return lambda samples, index: table.take(samples, axis=0)


def _colour(file: DicomFile, stream: BinaryIO, sample: Sampler) -> Display:
    scale = _depth_scale(file, sample)
    model = colour.choose(file, stream, [scale(frame) for frame in sample(_FRAMES_FOR_COLOUR)])
    is_ybr_jpeg = file.syntax == uid.JPEGBaseline8Bit and model.to_rgb is not None
    return Display(lambda samples, index: model.rgb(scale(samples)), is_ybr_jpeg)


def is_inverted(file: DicomFile) -> bool:
    return file.header.get("PhotometricInterpretation") == "MONOCHROME1"


def choose(file: DicomFile, stream: BinaryIO, count: int, sample: Sampler) -> Display:
    if file.header.get("SamplesPerPixel") == 3:
        return _colour(file, stream, sample)
    if file.header.get("PhotometricInterpretation") == "PALETTE COLOR":
        return Display(_palette(file))
    show = _grey(file, count, sample)
    return Display((lambda samples, index: ~show(samples, index)) if is_inverted(file) else show)

"""How three samples make a colour. The tags are often wrong, so the pixels can overrule them.

A scan is mostly grey or evenly tinted, so its speckle changes in brightness and hardly in colour. Read in
the wrong colour space it turns pink and green, and with its planes taken for pixels it turns into coloured
noise. The tags stand unless the other reading is clearly plainer.
"""

import io
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import BinaryIO

import cv2
import numpy as np
from PIL import JpegImagePlugin
from pydicom import uid

from uctk.core.records import Array, UInt8Array
from uctk.data.readers.dicom.file import DicomFile, read_spans

# Ratios between a measure of one reading and of the other.
_ABOUT = 1.25
_CLEARLY = 1.45
_FAR = 3
_MIN_SATURATION = 16
"""In grey levels, between a pixel's highest and lowest channel."""
_MIN_DETAIL = 1
_MIN_INCOHERENCE = 0.02
_SAMPLED_SIDE = 48


def _ybr_matrix(luma_range: int, chroma_range: int, black: int) -> Array:
    """PS3.3 C.7.6.3.1.2, inverted."""
    matrix = np.array([[1, 0, 1.402], [1, -0.114 * 1.772 / 0.587, -0.299 * 1.402 / 0.587], [1, 1.772, 0]])
    matrix *= 255 / np.array([luma_range, chroma_range, chroma_range])
    return np.column_stack([matrix, -matrix @ (black, 128, 128)])


_YBR_FULL = _ybr_matrix(255, 255, black=0)
_YBR_PARTIAL = _ybr_matrix(219, 224, black=16)


def _from_planes(samples: Array) -> Array:
    return np.stack(list(samples.reshape(3, *samples.shape[:2])), axis=-1)


@dataclass(frozen=True)
class ColourModel:
    is_planar: bool
    to_rgb: Array | None

    def rgb(self, samples: UInt8Array) -> UInt8Array:
        pixels = _from_planes(samples) if self.is_planar else samples
        if self.to_rgb is None:
            return pixels
        # On bytes, OpenCV transforms in a coarse fixed point. Its addition rounds and clips.
        exact = cv2.transform(pixels.astype(np.float32), self.to_rgb)
        return np.asarray(cv2.add(exact, (0, 0, 0, 0), dtype=cv2.CV_8U), np.uint8)  # type: ignore[call-overload]


def _neighbours(frames: Sequence[UInt8Array], is_planar: bool) -> Array:
    """(3, channels, pixels): pixels from all over the frames, those below them, and those to their right."""
    height, width = frames[0].shape[:2]
    rows = max(height // _SAMPLED_SIDE, 1) | 1  # An odd step does not fall in with JPEG's blocks.
    columns = max(width // _SAMPLED_SIDE, 1) | 1
    samples = []
    for frame in frames:
        planes = frame.reshape(3, height, width) if is_planar else frame.transpose(2, 0, 1)
        shifted = planes[:, :-1, :-1], planes[:, 1:, :-1], planes[:, :-1, 1:]
        samples.append(np.stack([each[:, ::rows, ::columns] for each in shifted]).reshape(3, 3, -1))
    return np.concatenate(samples, axis=2).astype(np.float32)


def _share(part: Array, whole: Array) -> float:
    return float(np.abs(part).sum() / (np.abs(whole).sum() or 1))


def _incoherence(neighbours: Array) -> float:
    """The share of the detail that the three channels do not have in common, in any colour space."""
    detail = neighbours[1] - neighbours[0]
    direction = np.sign(detail[0]) @ detail.T
    direction /= np.linalg.norm(direction) or 1
    return _share(detail - np.outer(direction, direction @ detail), detail)


def _is_other_layout(as_tagged: Array, other_layout: Callable[[], Array]) -> bool:
    """In the wrong layout, pixels that seem to be neighbours lie rows apart, so it is the rougher one."""
    noise = _incoherence(as_tagged)
    if noise < _MIN_INCOHERENCE:
        return False
    other = other_layout()
    down, across = np.abs(as_tagged[1:] - as_tagged[0]).mean(axis=(1, 2))
    other_down, other_across = np.abs(other[1:] - other[0]).mean(axis=(1, 2))
    is_smoother = down > _CLEARLY * other_down and down + across > other_down + other_across
    is_greyer = noise > _FAR * _incoherence(other) and other_down < _ABOUT * down
    return bool(down > _MIN_DETAIL and (is_smoother or is_greyer))


def _colourfulness(rgb: Array) -> tuple[float, float]:
    """The mean saturation, and the share of the detail that changes the colour."""
    detail = rgb[1] - rgb[0]
    return float(np.ptp(rgb[0], axis=0).mean()), _share(np.ptp(detail, axis=0), detail)


def _is_ybr(neighbours: Array, tagged: bool) -> bool:
    as_tagged, other = neighbours, _YBR_FULL[:, :3] @ neighbours + _YBR_FULL[:, 3:]
    if tagged:
        as_tagged, other = other, as_tagged
    saturation, colour_noise = _colourfulness(as_tagged)
    if saturation < _MIN_SATURATION:
        return tagged
    other_saturation, other_colour_noise = _colourfulness(other)
    is_greyer = saturation > _FAR * other_saturation and other_colour_noise < _ABOUT * colour_noise
    is_calmer = saturation > _CLEARLY * other_saturation and colour_noise > _CLEARLY * other_colour_noise
    return tagged != (is_greyer or is_calmer or other_saturation < 1)


def _tagged_as_ybr(file: DicomFile, stream: BinaryIO) -> bool:
    """A lossy JPEG's own marks count for more than the header."""
    if file.syntax == uid.JPEGBaseline8Bit and file.element.length is None:
        jpeg = JpegImagePlugin.JpegImageFile(io.BytesIO(read_spans(stream, file.coded_frames[0])))
        if bytes(layer[0] for layer in jpeg.layer).upper() == b"RGB":
            return False
        is_subsampled = len({layer[1:3] for layer in jpeg.layer}) > 1
        if is_subsampled or "jfif" in jpeg.info or jpeg.info.get("adobe_transform"):
            return True
    # JPEG 2000's decoder undoes YBR_ICT and YBR_RCT itself.
    return str(file.header.get("PhotometricInterpretation")).startswith(("YBR_FULL", "YBR_PARTIAL"))


def choose(file: DicomFile, stream: BinaryIO, frames: Sequence[UInt8Array]) -> ColourModel:
    """From a few of the file's frames. Only uncompressed ones can be stored plane by plane."""
    is_native = file.element.length is not None
    tag = str(file.header.get("PhotometricInterpretation"))
    is_planar = is_native and bool(file.header.get("PlanarConfiguration"))
    is_ybr = _tagged_as_ybr(file, stream)
    if min(file.shape) >= _SAMPLED_SIDE // 2:
        neighbours = _neighbours(frames, is_planar)
        other_layout = partial(_neighbours, frames, not is_planar)
        if is_native and _is_other_layout(neighbours, other_layout):
            is_planar = not is_planar
            neighbours = other_layout()
        is_ybr = _is_ybr(neighbours, is_ybr)
    if not is_ybr:
        return ColourModel(is_planar, None)
    # A JPEG always uses the full range.
    return ColourModel(is_planar, _YBR_PARTIAL if is_native and "PARTIAL" in tag else _YBR_FULL)

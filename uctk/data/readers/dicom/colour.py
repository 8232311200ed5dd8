"""How three samples make a colour. The tags are often wrong, so the pixels can overrule them.

A scan is mostly grey or evenly tinted, so its speckle changes in brightness and hardly in colour. Read in
the wrong colour space it turns pink and green, and with its planes taken for pixels it turns into coloured
noise. The tags stand unless the other reading is several times plainer.
"""

import io
from collections.abc import Sequence
from dataclasses import dataclass
from typing import BinaryIO

import cv2
import numpy as np
from PIL import JpegImagePlugin
from pydicom import uid

from uctk.core.records import Array, UInt8Array
from uctk.data.readers.dicom.file import DicomFile, read_spans

_TIMES_PLAINER = 3
_MIN_SATURATION = 16
"""In grey levels, between a pixel's highest and lowest channel."""
_MIN_COLOUR_NOISE = 0.1
_SAMPLED_SIDE = 48
_SAMPLING_ERROR = 1.15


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
    """(2, 3, pixels): some pixels from all over the frames, and those just below them."""
    height, width = frames[0].shape[:2]
    rows, columns = max(height // _SAMPLED_SIDE, 1), max(width // _SAMPLED_SIDE, 1)
    pairs = []
    for frame in frames:
        planes = frame.reshape(3, height, width) if is_planar else frame.transpose(2, 0, 1)
        pairs.append(
            np.stack([planes[:, :-1:rows, ::columns], planes[:, 1::rows, ::columns]]).reshape(2, 3, -1)
        )
    return np.concatenate(pairs, axis=2).astype(np.float32)


def _share(part: Array, whole: Array) -> float:
    return float(np.abs(part).sum() / (np.abs(whole).sum() or 1))


def _detail(neighbours: Array) -> tuple[float, float]:
    """Its strength, and the share of it that the three channels do not have in common."""
    detail = neighbours[1] - neighbours[0]
    direction = np.sign(detail[0]) @ detail.T
    direction /= np.linalg.norm(direction) or 1
    return float(np.abs(detail).mean()), _share(detail - np.outer(direction, direction @ detail), detail)


def _is_planar(frames: Sequence[UInt8Array], tagged: bool) -> bool:
    strength, noise = _detail(_neighbours(frames, tagged))
    if noise < _MIN_COLOUR_NOISE:
        return tagged
    other_strength, other_noise = _detail(_neighbours(frames, not tagged))
    # In the wrong layout, pixels that seem to be neighbours are not, so it is never the smoother one.
    return tagged != (noise > _TIMES_PLAINER * other_noise and other_strength < _SAMPLING_ERROR * strength)


def _colourfulness(rgb: Array) -> tuple[float, float]:
    """The mean saturation, and the share of the detail that changes the colour."""
    detail = rgb[1] - rgb[0]
    return float(np.ptp(rgb[0], axis=0).mean()), _share(np.ptp(detail, axis=0), detail)


def _is_ybr(neighbours: Array, tagged: bool) -> bool:
    as_rgb = _colourfulness(neighbours)
    as_ybr = _colourfulness(_YBR_FULL[:, :3] @ neighbours + _YBR_FULL[:, 3:])
    saturation, colour_noise = as_ybr if tagged else as_rgb
    other_saturation, other_colour_noise = as_rgb if tagged else as_ybr
    is_plainer = other_saturation < 1 or _TIMES_PLAINER * other_colour_noise < colour_noise
    return tagged != (is_plainer and saturation > max(_MIN_SATURATION, other_saturation))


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
        is_planar = is_native and _is_planar(frames, is_planar)
        is_ybr = _is_ybr(_neighbours(frames, is_planar), is_ybr)
    if not is_ybr:
        return ColourModel(is_planar, None)
    # A JPEG always uses the full range.
    return ColourModel(is_planar, _YBR_PARTIAL if is_native and "PARTIAL" in tag else _YBR_FULL)

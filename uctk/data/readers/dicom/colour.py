"""How three samples make a colour. The tags are often wrong, so the pixels can overrule them.

A scan is mostly grey or evenly tinted. Read in the wrong colour space it turns pink and green, and with
its planes taken for pixels it turns into coloured noise. The tags stand unless the other reading is
several times plainer.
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

_TIMES_PLAINER = 4
_MIN_SATURATION = 16
_MIN_COLOUR_NOISE = 0.5
_SAMPLED_SIDE = 64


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


def _row_differences(frames: Sequence[Array]) -> Array:
    """(pixels, 3): from some pixels to those below them."""
    step = max(len(frames[0]) // _SAMPLED_SIDE, 1)
    differences = [frame[1::step].astype(np.int16) - frame[:-1:step] for frame in frames]
    return np.concatenate(differences).reshape(-1, 3)


def _is_planar(frames: Sequence[UInt8Array], tagged: bool) -> bool:
    if len(frames[0]) < _SAMPLED_SIDE // 2:
        return tagged

    def noise(planar: bool) -> tuple[float, float]:
        """In the colour, and in all."""
        differences = _row_differences([_from_planes(frame) if planar else frame for frame in frames])
        return np.abs(differences[:, 1] - differences[:, 2]).mean(), np.abs(differences).mean()

    tagged_colour_noise, tagged_noise = noise(tagged)
    if tagged_colour_noise < _MIN_COLOUR_NOISE:
        return tagged
    other_colour_noise, other_noise = noise(not tagged)
    is_wrong = _TIMES_PLAINER * other_colour_noise < tagged_colour_noise and other_noise < 1.1 * tagged_noise
    return tagged != is_wrong


def _is_ybr(frames: Sequence[UInt8Array], tagged: bool) -> bool:
    step = max(len(frames[0]) // _SAMPLED_SIDE, 1)
    samples = np.concatenate([frame[::step, ::step].reshape(-1, 3) for frame in frames]).T.astype(np.float32)
    as_rgb = np.ptp(samples, axis=0).mean()
    as_ybr = np.ptp(_YBR_FULL[:, :3] @ samples + _YBR_FULL[:, 3:], axis=0).mean()
    tagged_saturation, other_saturation = (as_ybr, as_rgb) if tagged else (as_rgb, as_ybr)
    return tagged != bool(tagged_saturation > max(_MIN_SATURATION, _TIMES_PLAINER * other_saturation))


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
    is_planar = is_native and _is_planar(frames, bool(file.header.get("PlanarConfiguration")))
    if not _is_ybr(
        [_from_planes(frame) if is_planar else frame for frame in frames], _tagged_as_ybr(file, stream)
    ):
        return ColourModel(is_planar, None)
    # A JPEG always uses the full range.
    return ColourModel(is_planar, _YBR_PARTIAL if is_native and "PARTIAL" in tag else _YBR_FULL)

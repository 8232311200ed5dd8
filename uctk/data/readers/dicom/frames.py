"""The stored samples of each frame, with no colour converted and no value scaled.

imagecodecs decodes them. Of pydicom's own plugins, GDCM aborts the process on some damaged files,
pylibjpeg-libjpeg is under the GPL, and that for RLE is plain Python.
"""

import io
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any, BinaryIO, Protocol

import imagecodecs
import numpy as np
from pydicom import uid
from pydicom.pixels import get_decoder

from uctk.core.errors import InputError
from uctk.core.records import Array
from uctk.data.readers.dicom.file import DicomFile, read_spans


class Decode(Protocol):
    def __call__(self, jpeg_to_rgb: bool = False) -> Array:
        """With `jpeg_to_rgb`, libjpeg turns a lossy frame from YBR into RGB, at almost no cost."""


_END_OF_IMAGE = b"\xff\xd9"
_JPEG_2000_START = b"\xff\x4f\xff\x51"


def _samples(file: DicomFile) -> int:
    return int(file.header.get("SamplesPerPixel") or 1)


def _native_frame_bits(file: DicomFile, is_subsampled: bool) -> int:
    samples = 2 if is_subsampled else _samples(file)
    return file.shape[0] * file.shape[1] * samples * int(file.header.BitsAllocated)


def _is_subsampled(file: DicomFile) -> bool:
    """Programs that decompress a JPEG often leave its 4:2:2 in the header."""
    if not str(file.header.get("PhotometricInterpretation")).endswith("_422"):
        return False
    return (file.element.length or 0) * 8 < file.stated_frames * _native_frame_bits(file, False)


def count(file: DicomFile) -> int:
    """The number of frames. Some files hold more than they state."""
    if file.element.length is None:
        return max(file.stated_frames, len(file.coded_frames))
    frame_bits = _native_frame_bits(file, _is_subsampled(file))
    return max(file.stated_frames, (file.element.length * 8 // frame_bits) if frame_bits >= 16 else 1)


def _truncated(file: DicomFile, held: int) -> InputError:
    return InputError(f"the file is truncated: its pixel data ends after {held} of {count(file)} frames")


def _native_options(file: DicomFile) -> dict[str, Any]:
    header = file.header
    colour = "YBR_FULL_422" if _is_subsampled(file) else "RGB" if _samples(file) == 3 else "MONOCHROME2"
    # pydicom warns if it is asked for no copy of samples that it has to change.
    is_plain = header.get("BitsStored") == 8 == header.BitsAllocated and colour != "YBR_FULL_422"
    is_plain = is_plain and file.syntax != uid.ExplicitVRBigEndian
    return {
        "rows": file.shape[0],
        "columns": file.shape[1],
        "number_of_frames": count(file),
        "samples_per_pixel": _samples(file),
        "photometric_interpretation": colour,
        "planar_configuration": 0,  # colour.py decides it.
        "bits_allocated": int(header.BitsAllocated),
        "bits_stored": int(header.get("BitsStored") or header.BitsAllocated),
        "pixel_representation": int(header.get("PixelRepresentation") or 0),
        "pixel_keyword": file.element.keyword,
        "pixel_vr": file.element.vr or "OW",
        "view_only": is_plain,
    }


def _already_decoded(samples: Array, jpeg_to_rgb: bool = False) -> Array:
    return samples


def _native_frames(file: DicomFile, stream: BinaryIO, indices: Iterable[int]) -> Iterator[Decode]:
    big_endian = file.syntax == uid.ExplicitVRBigEndian
    decoder = get_decoder(uid.ExplicitVRBigEndian if big_endian else uid.ExplicitVRLittleEndian)
    options = _native_options(file)
    held_bytes = min(file.element.length or 0, stream.seek(0, io.SEEK_END) - file.element.offset)
    held = held_bytes * 8 // _native_frame_bits(file, _is_subsampled(file))
    for index in indices:
        if index >= held:
            raise _truncated(file, held)
        stream.seek(file.element.offset)
        yield partial(_already_decoded, decoder.as_array(stream, index=index, raw=True, **options)[0])


def _decode_rle(file: DicomFile, coded: bytes) -> Array:
    dtype = np.dtype(f"<u{int(file.header.BitsAllocated) // 8}")
    shape = (_samples(file), *file.shape)
    size = int(np.prod(shape)) * dtype.itemsize
    planes = np.frombuffer(imagecodecs.dicomrle_decode(coded, dtype, out=size), dtype).reshape(shape)
    return planes[0] if len(planes) == 1 else np.stack(list(planes), axis=-1)


def _decode_jpeg(file: DicomFile, coded: bytes, to_rgb: bool) -> Array:
    if coded.rfind(_END_OF_IMAGE) < 0:  # libjpeg would make up the missing rows.
        raise InputError("the frame is truncated")
    height, width = file.shape
    # A frame that claims to be larger than the header allows does not fit, and so is never decoded.
    room: Any = np.empty(height * width * max(_samples(file), 3) * 4, np.uint8).data
    if file.syntax in uid.JPEGLSTransferSyntaxes:
        return imagecodecs.jpegls_decode(coded, out=room)
    if file.syntax in uid.JPEG2000TransferSyntaxes:
        size = coded.partition(_JPEG_2000_START)[2][4:12]  # OpenJPEG decodes before it asks for room.
        if int.from_bytes(size[:4]) * int.from_bytes(size[4:]) > 4 * height * width:
            raise InputError(f"a frame is larger than the {width}x{height} of the header")
        return imagecodecs.jpeg2k_decode(coded, out=room)
    space = "RGB" if _samples(file) == 3 else None  # The same in and out: no conversion.
    return imagecodecs.jpeg8_decode(
        coded, colorspace="YCbCr" if to_rgb else space, outcolorspace=space, out=room
    )


def _decode(file: DicomFile, coded: bytes, jpeg_to_rgb: bool = False) -> Array:
    samples = (
        _decode_rle(file, coded) if file.syntax == uid.RLELossless else _decode_jpeg(file, coded, jpeg_to_rgb)
    )
    if samples.shape[:2] != file.shape:
        raise InputError(f"a frame has shape {samples.shape[:2]}, and the header says {file.shape}")
    if not file.header.get("PixelRepresentation"):
        return samples
    # The codecs know no sign, so a negative number comes as its two's complement in the stored bits.
    unused_bits = max(samples.itemsize * 8 - int(file.header.BitsStored), 0)
    return (samples << unused_bits).view(f"i{samples.itemsize}") >> unused_bits


def _coded_frames(file: DicomFile, stream: BinaryIO, indices: Iterable[int]) -> Iterator[Decode]:
    for index in indices:
        if index >= len(file.coded_frames):
            raise _truncated(file, len(file.coded_frames))
        yield partial(_decode, file, read_spans(stream, file.coded_frames[index]))


def check_coding(file: DicomFile) -> None:
    known = (
        *uid.JPEGTransferSyntaxes,
        *uid.JPEGLSTransferSyntaxes,
        *uid.JPEG2000TransferSyntaxes,
        uid.RLELossless,
    )
    if file.element.length is None and file.syntax not in known:
        raise InputError(
            f"its compressed frames are marked as {file.syntax.name}, which uctk cannot decode. "
            "Export it again, uncompressed or as JPEG"
        )
    if file.element.length is not None and file.syntax in known:
        raise InputError(f"it is marked as {file.syntax.name}, but has no compressed frames. Export it again")
    if _samples(file) not in (1, 3):
        raise InputError(f"it has {_samples(file)} samples for a pixel. Export it as grey or RGB")


def read(file: DicomFile, stream: BinaryIO, indices: Iterable[int]) -> Iterator[Decode]:
    """Reads each frame's bytes now, and leaves the decoding to whoever calls the result."""
    reader = _coded_frames if file.element.length is None else _native_frames
    return reader(file, stream, indices)

"""Codes masks, maps and previews, and names a mask by its pixels."""

import hashlib
import struct
import zlib

import imagecodecs
import numpy as np

from uctk.core.records import Array, UInt8Array

MODEL_MARK = "uctk model mask"
HASH_LENGTH = 24
_JPEG_QUALITY = 85
_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_PNG_COLOUR_TYPES = {1: 0, 2: 4, 3: 2, 4: 6}  # by the number of channels
_UP_FILTER = 2
_FLAT_SHARE = 0.02


def checksum(pixels: Array) -> str:
    return f"{zlib.crc32(np.ascontiguousarray(pixels).data):08x}"


def mask_hash(mask: Array) -> str:
    """Of one class's boolean mask, however its file is coded. Decisions are stored under it."""
    return hashlib.sha256(np.packbits(mask).data).hexdigest()[:HASH_LENGTH]


def _chunk(kind: bytes, data: bytes) -> bytes:
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(data, zlib.crc32(kind)))


def _deflate(rows: UInt8Array) -> bytes:
    """zlib-ng races through the long runs of a mask, and libdeflate is faster on anything else."""
    if np.count_nonzero(rows) < _FLAT_SHARE * rows.size:
        return bytes(imagecodecs.zlibng_encode(rows, level=2))
    return bytes(imagecodecs.deflate_encode(rows, level=1))


def encode_png(pixels: UInt8Array, by_model: bool = False) -> bytes:
    """It takes a third of libpng's time on an entropy map, for a file of the same size.

    With `by_model` a text chunk says that a model drew these very pixels.
    """
    height, width = pixels.shape[:2]
    samples = pixels.reshape(height, -1)
    rows = np.empty((height, 1 + samples.shape[1]), np.uint8)
    rows[:, 0] = _UP_FILTER
    rows[0, 1:] = samples[0]
    np.subtract(samples[1:], samples[:-1], out=rows[1:, 1:])
    header = struct.pack(">IIBBBBB", width, height, 8, _PNG_COLOUR_TYPES[samples.shape[1] // width], 0, 0, 0)
    chunks = [_PNG_SIGNATURE, _chunk(b"IHDR", header)]
    if by_model:
        chunks.append(_chunk(b"tEXt", f"{MODEL_MARK}\0{checksum(pixels)}".encode()))
    return b"".join([*chunks, _chunk(b"IDAT", _deflate(rows)), _chunk(b"IEND", b"")])


def encode_image(pixels: UInt8Array, suffix: str) -> bytes:
    """Grey or RGB pixels as .png or .jpg."""
    if suffix == ".png":
        return encode_png(pixels)
    return bytes(imagecodecs.jpeg8_encode(np.ascontiguousarray(pixels), level=_JPEG_QUALITY))

"""Codes PNG and JPEG files quickly, and names a mask by its pixels."""

import hashlib
import math
import struct
from pathlib import Path
from typing import Any

import cv2
import imagecodecs
import numpy as np
from isal import isal_zlib

from uctk.core.files import write_bytes
from uctk.core.records import Array, UInt8Array

MODEL_MARK = "uctk model mask"
HASH_LENGTH = 24
_JPEG_QUALITY = 85
_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_PNG_COLOUR_TYPES = {1: 0, 2: 4, 3: 2, 4: 6}  # by the number of channels
_PNG_HEADER_END = 33
_CHUNK_FRAME = 12  # Its length, kind and CRC.
_SPARE_BYTES = 256
_UP_FILTER = 2


def checksum(pixels: Array) -> str:
    return f"{imagecodecs.deflate_crc32(pixels.tobytes()):08x}"


def mask_hash(mask: Array) -> str:
    """Of one class's boolean mask, however its file is coded. Decisions are stored under it."""
    return hashlib.sha256(np.packbits(mask).data).hexdigest()[:HASH_LENGTH]


def _chunk(kind: bytes, data: bytes | bytearray) -> list[bytes | bytearray]:
    """In parts, so that its data is copied only once."""
    crc = imagecodecs.deflate_crc32(data, imagecodecs.deflate_crc32(kind))
    return [struct.pack(">I", len(data)), kind, data, struct.pack(">I", crc)]


def _compressed_rows(png: bytes) -> bytes:
    parts = []
    position = len(_PNG_SIGNATURE)
    while position + _CHUNK_FRAME <= len(png):
        length, kind = struct.unpack_from(">I4s", png, position)
        if kind == b"IDAT":
            parts.append(png[position + 8 : position + 8 + length])
        position += length + _CHUNK_FRAME
    return b"".join(parts)


def decode_png(png: bytes) -> UInt8Array | None:
    """For 8-bit grey, RGB and RGBA. None if the compressed rows are damaged, or more than the size allows.

    libpng spends half its time in zlib. So libdeflate unpacks the rows, and libpng only unfilters them.
    """
    width, height = struct.unpack_from(">II", png, 16)
    most_bytes = (height + 8) * (4 * width + 2)  # An interlaced file has nearly two rows for each.
    # One buffer holds the rows and the new file. Of several, malloc would give back and fault in the pages.
    buffer: Any = np.empty(2 * most_bytes + most_bytes // 100 + _SPARE_BYTES, np.uint8).data
    file = buffer[most_bytes:]
    try:
        rows = imagecodecs.deflate_decode(_compressed_rows(png), out=buffer[:most_bytes])
    except imagecodecs.DeflateError:
        return None
    start = _PNG_HEADER_END + 8
    stored = imagecodecs.deflate_encode(rows, level=0, out=file[start:])
    length, kind, _, crc = _chunk(b"IDAT", stored)
    ending = b"".join([crc, *_chunk(b"IEND", b"")])
    stop = start + len(stored)
    file[:start] = png[:_PNG_HEADER_END] + length + kind
    file[stop : stop + len(ending)] = ending
    return imagecodecs.png_decode(file[: stop + len(ending)])


def encode_png(pixels: UInt8Array, by_model: bool = False) -> bytes:
    """With ISA-L an entropy map takes a quarter of libpng's time, for a file a tenth larger.

    With `by_model` a text chunk says that a model drew these very pixels.
    """
    height, width = pixels.shape[:2]
    samples = pixels.reshape(height, -1)
    rows = np.empty((height, 1 + samples.shape[1]), np.uint8)
    rows[:, 0] = _UP_FILTER
    rows[0, 1:] = samples[0]
    np.subtract(samples[1:], samples[:-1], out=rows[1:, 1:])
    header = struct.pack(">IIBBBBB", width, height, 8, _PNG_COLOUR_TYPES[samples.shape[1] // width], 0, 0, 0)
    chunks = [_PNG_SIGNATURE, *_chunk(b"IHDR", header)]
    if by_model:
        chunks += _chunk(b"tEXt", f"{MODEL_MARK}\0{checksum(pixels)}".encode())
    return b"".join(
        [*chunks, *_chunk(b"IDAT", isal_zlib.compress(rows.data, level=1)), *_chunk(b"IEND", b"")]
    )


def encode_image(pixels: UInt8Array, suffix: str) -> bytes:
    """Grey or RGB pixels as .png or .jpg."""
    if suffix == ".png":
        return encode_png(pixels)
    return bytes(imagecodecs.jpeg8_encode(np.ascontiguousarray(pixels), level=_JPEG_QUALITY))


def encode_preview(pixels: UInt8Array, longest_side: int) -> bytes:
    """A JPEG, shrunk if the picture is larger."""
    if (scale := longest_side / max(pixels.shape[:2])) < 1:
        size = [math.ceil(side * scale) for side in pixels.shape[1::-1]]
        pixels = np.asarray(cv2.resize(pixels, size, interpolation=cv2.INTER_AREA))
    return encode_image(pixels, ".jpg")


def write_image(path: Path, pixels: UInt8Array) -> None:
    write_bytes(path, encode_image(pixels, path.suffix))

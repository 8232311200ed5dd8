"""Has the model seen this image? A model carries 32 bytes for each of its training images.

A picture's hash is the signs of 256 fixed projections of its signature (Charikar's SimHash), so a copy
under another name, size or compression differs in few bits. The 32 bytes cannot give an image back.
"""

import functools
import hashlib

import numpy as np

from uctk.core.records import Array
from uctk.data.datasets.duplicates import SIGNATURE_LENGTH, signature
from uctk.data.datasets.item import Item
from uctk.data.readers.scan import Scan
from uctk.data.readers.scans import open_scan

UNRECORDED = "unrecorded_training_images"
"""In the provenance of a model that has also learned from images of which it has no hash."""
HASH_BYTES = 32
_BITS = 8 * HASH_BYTES
_MOST_DIFFERING_BITS = 56  # A resized or recompressed copy differs in about 5, and another image in over 70.
_PAIRS_AT_ONCE = 4_000_000


@functools.cache
def _projections() -> Array:
    """Stored hashes depend on these signs, so they come from a standard and not from NumPy's generator."""
    stream = hashlib.shake_128(b"uctk image hash").digest(SIGNATURE_LENGTH * HASH_BYTES)
    return _signs(stream).reshape(_BITS, SIGNATURE_LENGTH)


def _signs(data: bytes) -> Array:
    return np.unpackbits(np.frombuffer(data, np.uint8)).astype(np.float32) * 2 - 1


def frame_hash(scan: Scan, pixels: Array, known_signature: Array | None = None) -> bytes:
    """Empty for a flat frame, such as a volume's first slices, which tells nothing about its source."""
    if scan.kind != "volume":
        structure = signature(pixels) if known_signature is None else known_signature
        if np.linalg.norm(structure) > 0.5:
            return np.packbits(np.einsum("ij,j", _projections(), structure) > 0).tobytes()
    # Slices of different people look alike, so only equal pixels count.
    return hashlib.sha256(pixels.tobytes()).digest() if pixels.min() < pixels.max() else b""


def file_hashes(item: Item) -> bytes:
    """Of all its frames, joined."""
    scan = open_scan(item)
    return b"".join(frame_hash(scan, frame.load()) for frame in scan.frames(1))


def merge_hashes(*parts: bytes) -> bytes:
    """Each hash once, and sorted, so that their order says nothing about the files."""
    data = b"".join(parts)
    return b"".join(sorted({data[start : start + HASH_BYTES] for start in range(0, len(data), HASH_BYTES)}))


def were_seen(hashes: list[bytes], training_images: bytes) -> Array:
    """For each input, given as its frames' joined hashes: whether any frame is a training image."""
    seen = np.zeros(len(hashes), bool)
    if not training_images:
        return seen
    owner = np.repeat(np.arange(len(hashes)), [len(joined) // HASH_BYTES for joined in hashes])
    asked = b"".join(hashes)
    trained = _signs(training_images).reshape(-1, _BITS)
    step = max(_PAIRS_AT_ONCE // len(trained), 1)
    for start in range(0, len(owner), step):
        signs = _signs(asked[start * HASH_BYTES : (start + step) * HASH_BYTES]).reshape(-1, _BITS)
        differing = (_BITS - (signs @ trained.T).max(1)) / 2
        seen[owner[start : start + step][differing <= _MOST_DIFFERING_BITS]] = True
    return seen

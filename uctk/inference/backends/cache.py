"""Where compiled models are kept between runs. Each file ends in a checksum of the rest."""

import contextlib
import hashlib
import os
from typing import Any

import imagecodecs

from uctk.core.files import atomic, cache_folder

_MOST_BYTES = 1 << 30
_CHECKSUM_BYTES = 4


def key(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def _checksum(data: Any) -> bytes:
    """It guards against damage. Against tampering, the folder is the user's alone."""
    return imagecodecs.deflate_crc32(data).to_bytes(_CHECKSUM_BYTES)


def read(name: str) -> bytes | None:
    """None where the file is absent or damaged."""
    with contextlib.suppress(OSError):
        path = cache_folder() / name
        with path.open("rb") as file:
            data = file.read(max(os.fstat(file.fileno()).st_size - _CHECKSUM_BYTES, 0))
            intact = file.read() == _checksum(data)
        if intact:
            os.utime(path)
            return data
    return None


def write(name: str, data: bytes | memoryview) -> None:
    """Then other files of its kind go, the longest unused first, until all fit the limit."""
    path = cache_folder() / name
    with atomic(path, durable=True) as partial, partial.open("wb") as file:
        file.writelines([data, _checksum(data)])
    kept = [(other.stat(), other) for other in path.parent.glob("[0-9a-f]" * 32 + path.suffix)]
    total = 0
    for status, other in sorted(kept, key=lambda entry: -entry[0].st_mtime_ns):
        total += status.st_size
        if total > _MOST_BYTES and other != path:
            other.unlink(missing_ok=True)

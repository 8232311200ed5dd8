"""Where compiled models are kept between runs."""

import hashlib
import os
from pathlib import Path

import platformdirs

from uctk.core.files import atomic

_MOST_BYTES = 1 << 30


def folder() -> Path:
    """Engines are native code, so only this user may write here."""
    path = Path(os.environ.get("UCTK_CACHE") or platformdirs.user_cache_dir("uctk"))
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    return path


def key(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def read(name: str) -> bytes:
    os.utime(folder() / name)
    return (folder() / name).read_bytes()


def write(name: str, data: bytes | memoryview) -> None:
    """Then files of its kind go, the longest unused first, until they fit the limit."""
    path, total = folder() / name, 0
    with atomic(path, durable=True) as partial:
        partial.write_bytes(data)
    kept = [(file.stat(), file) for file in path.parent.glob("[0-9a-f]" * 32 + path.suffix)]
    for status, file in sorted(kept, key=lambda entry: -entry[0].st_mtime_ns):
        if (total := total + status.st_size) > _MOST_BYTES:
            file.unlink(missing_ok=True)

"""Writing files so that a reader sees the old one or the new one, never a part."""

import hashlib
import json
import os
import shutil
import sqlite3
import uuid
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import platformdirs

from uctk.core.errors import UctkError

PathLike = str | os.PathLike[str]

STATE_FOLDER = ".uctk"
"""Marks a folder as uctk's output."""
_PARTIAL = ".uctk-partial-"
CURVES = "curves.png"


def temporary_name(name: str) -> str:
    """It keeps the extension, from which some libraries take the format."""
    extension = "".join(Path(name).suffixes[-2:])[-12:]
    return f".{uuid.uuid4().hex}{extension}"


@contextmanager
def atomic(path: Path, scratch: Path | None = None, durable: bool = False) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = (scratch or path.parent) / temporary_name(path.name)
    try:
        yield partial
        if durable:
            with partial.open("rb+") as file:
                os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def check_new(path: Path) -> None:
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise UctkError(f"{path} already exists, and would be replaced. Choose another name.")


def _sweep(parent: Path) -> None:
    """Delete the partial folders of commands that were killed."""
    import filelock  # slow to import

    for folder in parent.glob(f"{_PARTIAL}{'[0-9a-f]' * 32}/"):
        with suppress(filelock.Timeout, OSError), filelock.FileLock(folder / "lock", timeout=0):
            shutil.rmtree(folder)


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Yield a temporary folder that becomes `path` if the block succeeds."""
    import filelock

    check_new(path)
    parent = path.absolute().parent
    _sweep(parent)
    holder = parent / f"{_PARTIAL}{uuid.uuid4().hex}"
    try:
        with filelock.FileLock(holder / "lock"):
            (holder / "content").mkdir()
            yield holder / "content"
            if path.exists():
                path.rmdir()
            (holder / "content").rename(path)
    finally:
        shutil.rmtree(holder, ignore_errors=True)


def write_bytes(path: Path, data: bytes | memoryview) -> None:
    with atomic(path) as partial:
        partial.write_bytes(data)


def encode_json(value: Any) -> bytes:
    return (json.dumps(value, indent=2, allow_nan=False) + "\n").encode()


def write_json(path: Path, value: Any) -> None:
    write_bytes(path, encode_json(value))


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def cache_folder() -> Path:
    """Engines in it are native code, so only this user may write there."""
    path = Path(os.environ.get("UCTK_CACHE") or platformdirs.user_cache_dir("uctk"))
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    return path


def is_damaged(database: Path) -> bool:
    """Whether an SQLite file fails its own check. One that is in use counts as whole."""
    try:
        with closing(sqlite3.connect(database, timeout=0)) as connection:
            return bool(connection.execute("PRAGMA quick_check(1)").fetchone() != ("ok",))
    except sqlite3.Error as error:
        return error.sqlite_errorcode & 0xFF in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)

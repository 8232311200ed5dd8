"""Unpacks a ZIP file of annotations, within limits."""

import shutil
import zipfile
from pathlib import Path

from uctk.core.errors import InputError
from uctk.data.annotations.limits import MEGA

MAX_ENTRIES = 200_000
MAX_EXPANSION = 100
"""The contents may be this many times the ZIP file's size, or one of the next two if that is more."""
ALWAYS_ALLOWED_TEXT = 16 * MEGA
ALWAYS_ALLOWED = 500 * MEGA
_TEXT = (".json", ".xml", ".txt", ".yaml", ".yml", ".names", ".csv")


def _check(entries: list[zipfile.ZipInfo], archive: Path, folder: Path) -> None:
    """zipfile reads no more of an entry than its stated size."""
    if len(entries) > MAX_ENTRIES:
        raise InputError(f"it holds over the limit of {MAX_ENTRIES:,} files. Unpack it yourself")
    text = sum(entry.file_size for entry in entries if entry.filename.lower().endswith(_TEXT))
    total = sum(entry.file_size for entry in entries)
    for size, allowed in ((text, ALWAYS_ALLOWED_TEXT), (total, ALWAYS_ALLOWED)):
        if size > max(allowed, MAX_EXPANSION * archive.stat().st_size):
            raise InputError(
                f"it unpacks to {total // MEGA} MB, over the limit of {MAX_EXPANSION} times its size. "
                "If that is right, unpack it yourself"
            )
    if total > shutil.disk_usage(folder).free / 2:
        raise InputError(f"it unpacks to {total // MEGA} MB, over half the free room for temporary files")


def unpack(archive: Path, folder: Path, encoding: str | None = None) -> None:
    # macOS and Info-ZIP write names in UTF-8 without saying so. The standard's own code page is 437.
    try:
        zipped = zipfile.ZipFile(archive, metadata_encoding=encoding or "utf-8")
    except UnicodeDecodeError:
        zipped = zipfile.ZipFile(archive)
    with zipped:
        _check(zipped.infolist(), archive, folder)
        zipped.extractall(folder)

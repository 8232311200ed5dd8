"""A command's lone output file. It replaces nothing but what the same command last wrote there."""

import contextlib
import hashlib
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from uctk.core.errors import UctkError
from uctk.core.files import cache_folder, sha256, write_bytes


def _receipt(path: Path) -> Path:
    """A lone output's record lies in the cache, so that nothing is left beside it."""
    return cache_folder() / "written" / hashlib.sha256(os.fsencode(path.resolve())).hexdigest()[:32]


def _receipt_text(path: Path, command: str) -> bytes:
    return f"{command} {path.stat().st_size} {sha256(path)}".encode()


def check_output(path: Path, suffix: str, command: str, inputs: Sequence[Path] = ()) -> None:
    """Refuse, before any work, a lone output file that would replace anything but this command's own last."""
    if path.suffix != suffix or path.is_dir():
        raise UctkError(f"The output {path} must be a file whose name ends in {suffix}.")
    if not os.path.lexists(path):
        return
    if path.exists() and any(other.exists() and path.samefile(other) for other in inputs):
        raise UctkError(f"The output {path} is also an input. Choose another name.")
    with contextlib.suppress(OSError):
        if _receipt(path).read_bytes() == _receipt_text(path, command):
            return
    raise UctkError(
        f"{path} already exists, and is not as `uctk {command}` last wrote it. "
        "Choose another name, or delete it."
    )


@contextmanager
def output_file(path: Path, command: str) -> Iterator[None]:
    """Write a lone output file inside this block. It checks again first, and records the file afterwards."""
    check_output(path, path.suffix, command)
    yield
    with contextlib.suppress(OSError):  # Without a record, the next run only asks for another name.
        write_bytes(_receipt(path), _receipt_text(path, command))

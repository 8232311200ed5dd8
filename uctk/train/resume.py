"""The file from which a stopped run goes on."""

import io
import logging
import zipfile
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from uctk.core.errors import first_line
from uctk.core.files import atomic

log = logging.getLogger(__name__)

_PARTS = ("network", "optimizer", "scaler", "history", "best")


class ResumeFile:
    def __init__(self, path: Path) -> None:
        self.path = path

    @cached_property
    def saved(self) -> dict[str, Any] | None:
        """What it held at first. A damaged file counts as none: a run is seeded, so only time is lost."""
        if not self.path.exists():
            return None
        with self.path.open("rb") as file:
            try:
                if zipfile.ZipFile(file).testzip():  # torch.load does not compare the checksums.
                    raise ValueError("a checksum differs")
                file.seek(0)
                saved = torch.load(file, map_location="cpu", weights_only=True)
                return {part: saved[part] for part in _PARTS}
            except MemoryError:
                raise
            except Exception as error:  # zipfile, pickle and torch each have their own kinds
                log.warning("%s is damaged (%s), so training starts again.", self.path, first_line(error))
                return None

    def save(self, state: dict[str, Any]) -> None:
        content = io.BytesIO()
        torch.save(state, content)  # Into a file, it would report a full disk as a failed assertion.
        with atomic(self.path, self.path.parent / "scratch", durable=True) as partial:
            partial.parent.mkdir(exist_ok=True)
            partial.write_bytes(content.getbuffer())

"""Where each input's results lie under OUT."""

import os
import shutil
from dataclasses import dataclass
from pathlib import Path

from uctk.core.errors import UctkError, some
from uctk.core.files import GENERATED_FOLDERS, STATE_FOLDER

SUMMARY_FILES = ("run.json", "scores.csv", "segments.csv", "clips.csv", "metrics.json", "report.html")
_PER_INPUT = {
    "masks": (".png", ""),
    "entropy": (".png", ""),
    "previews": (".jpg", ".mask.png", ".entropy.png", ""),
    "seg": (".dcm", ""),
}


def stem(name: str, frame: int | None) -> str:
    """The input's own extension stays, so that a.png and a.jpg never collide. A clip gets a folder."""
    return name if frame is None else f"{name}/{frame:06d}"


def _delete(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


@dataclass(frozen=True)
class Layout:
    root: Path

    @property
    def scratch(self) -> Path:
        """Files are written here and then moved, so that no half-written one is ever in view."""
        return self.root / STATE_FOLDER / "scratch"

    def claim(self, inputs: set[Path]) -> None:
        """Make sure that nothing of the user's lies where results will go."""
        for path in inputs:
            for folder in GENERATED_FOLDERS:
                if path.resolve().is_relative_to((self.root / folder).resolve()):
                    raise UctkError(
                        f"{path} lies in {self.root / folder}, where results go. Choose another OUT."
                    )
        if not (self.root / STATE_FOLDER).is_dir():
            if self.root.is_file():
                raise UctkError(f"{self.root} is a file. OUT must be a folder.")
            if taken := [
                name for name in (*GENERATED_FOLDERS, *SUMMARY_FILES) if (self.root / name).exists()
            ]:
                raise UctkError(
                    f"{self.root} already has {some(taken)}, which uctk did not write. Choose another OUT."
                )
        (self.root / STATE_FOLDER).mkdir(parents=True, exist_ok=True)

    def clear_scratch(self) -> None:
        _delete(self.scratch)
        self.scratch.mkdir()

    def remove_summaries(self) -> None:
        """While masks change, tables that describe the old ones must not lie beside them."""
        for name in (*SUMMARY_FILES, "figures"):
            _delete(self.root / name)

    def remove_all(self) -> None:
        for name in GENERATED_FOLDERS:
            _delete(self.root / name)

    def remove(self, name: str) -> None:
        """One input's results."""
        for folder, endings in _PER_INPUT.items():
            for ending in endings:
                path = self.root / folder / (name + ending)
                # For the input a.jpg.png, the file masks/a.jpg.png belongs to a.jpg.
                if os.path.lexists(path) and (
                    ending or path.is_dir() or name.lower().endswith((".nii", ".nii.gz"))
                ):
                    _delete(path)

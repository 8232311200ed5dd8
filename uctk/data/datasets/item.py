"""One input of a data set."""

from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True, slots=True)
class Item:
    """One input, as found on disk."""

    root: Path
    name: str
    """Its path from the root, with forward slashes."""
    more_channels: tuple[str, ...] = ()
    masks: tuple[str, ...] = ()
    """Files, or a clip's folders, whose union is the truth. Relative to the root, or absolute."""
    blank: bool = False
    """It has no mask, and the user says that this means it shows nothing."""
    problem: str = ""
    """Why it cannot be used, where the search already knows."""
    shapes: str | None = field(default=None, repr=False)
    """Its annotation as JSON: height, width and the shapes, or those of each frame."""
    legend: str | None = field(default=None, repr=False)
    """What the values in its masks mean, as JSON. It is settled once for a whole data set."""
    review: str | None = None
    """`certified`, `accepted` or `corrected`, where its truth began as a model's output."""
    spacing: tuple[float, float] | None = None
    """Millimetres between rows and between columns, as the user gave them for this very file."""
    default_spacing: tuple[float, float] | None = None
    """The same, to be used only if the file states none."""
    more_slices: tuple[str, ...] = ()
    """The other files of a DICOM series."""
    data_files: tuple[str, ...] = ()
    """Files that hold the voxels, where the input is only a header."""
    predictions: tuple[str, ...] = ()
    """Absolute paths of its saved probability maps, one for each pass."""

    @property
    def labelled(self) -> bool:
        return bool(self.masks or self.blank or self.shapes)

    @property
    def path(self) -> Path:
        return self.root / self.name

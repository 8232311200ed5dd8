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
    """The truth from an annotation format, as JSON: height, width and a list of shapes."""

    @property
    def labelled(self) -> bool:
        return bool(self.masks or self.blank or self.shapes)

    @property
    def path(self) -> Path:
        return self.root / self.name

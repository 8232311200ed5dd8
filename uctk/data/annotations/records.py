"""A set of labels, whatever its format."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import msgspec

from uctk.core.errors import UctkError, some
from uctk.data.readers.scans import split_name
from uctk.data.shapes import Shape

Mark = Literal["model", "certified", "accepted", "corrected", "human"]
"""Where an image's labels come from: a model, with nobody's review; a model, under an audit's certificate;
a model, accepted or corrected by a person; or a person alone."""


class Labelled(msgspec.Struct, omit_defaults=True, forbid_unknown_fields=True):
    """An image's labels. With no shapes it shows nothing, which is not the same as having no labels."""

    name: str
    width: int
    height: int
    shapes: tuple[Shape, ...] = ()
    mark: Mark = "human"
    source: str | None = None
    frame: int | None = None
    """The input and the frame that it was made from, where that is known."""

    @property
    def is_label(self) -> bool:
        """Whether a model may learn from it."""
        return self.mark != "model"

    @property
    def is_reviewed(self) -> bool:
        """Whether a person has seen it, so that a model may be measured against it."""
        return self.mark not in ("model", "certified")

    @property
    def quality(self) -> float:
        """That of its worst shape. Finding nothing may be a miss, so it counts as the worst."""
        return min((shape.score for shape in self.shapes if shape.score is not None), default=0)


@dataclass
class Labels:
    classes: list[str] = field(default_factory=list)
    images: list[Labelled] = field(default_factory=list)
    files: dict[str, Path] = field(default_factory=dict)
    """The image files that were found, by name."""
    paths: dict[str, str] = field(default_factory=dict)
    """Each image's path as the annotations state it, by name."""
    confirmed: set[str] = field(default_factory=set)
    """Images that a person submitted or tagged in a labelling tool."""
    presumed: set[str] = field(default_factory=set)
    """Images that are marked as a model's with no fingerprint to show that nobody has edited them."""
    states_sizes: bool = False
    """Whether the sizes come from the annotations, and so may differ from those of the files."""
    left_out: Counter[str] = field(default_factory=Counter)
    withheld: list[Labelled] = field(default_factory=list)
    """Images that were taken out of `images` because their labels are a model's."""
    stamps: dict[str, str] = field(default_factory=dict)
    """While it is written: the mark of each image that has one, as it goes into a file."""
    read_from: list[Path] = field(default_factory=list)
    temporary: list[Any] = field(default_factory=list, repr=False)
    """Keeps alive the temporary folders that `files` lie in."""

    def by_stem(self) -> dict[str, Labelled]:
        """For formats that name a file of labels after its image, less the extension."""
        stems = {split_name(image.name)[0]: image for image in self.images}
        if lost := [image.name for image in self.images if stems[split_name(image.name)[0]] is not image]:
            raise UctkError(
                f"This format cannot tell {some(lost)} from an image of the same name with another "
                "extension. Rename it, or use coco, cvat or label-studio."
            )
        return stems

"""What flows through the toolkit: scans go in, predictions come out."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Bytes = NDArray[np.uint8]
Box = tuple[int, int, int, int]
"""Left, top, right, bottom, in pixels. Right and bottom are exclusive."""
Status = Literal["ok", "review", "empty", "error"]
STATUSES: tuple[Status, ...] = ("review", "empty", "error", "ok")
"""In the order of the ranked list."""
Kind = Literal["image", "clip", "volume"]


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


@dataclass(frozen=True)
class Geometry:
    shape: tuple[int, int]
    """Height and width of a frame."""
    region: Box | None = None
    """The part that shows anatomy, where the file says."""
    spacing: tuple[float, float] | None = None
    """Millimetres between rows and between columns."""
    thickness: float | None = None
    """Millimetres between slices. Only volumes have it."""


@dataclass(frozen=True)
class Frame:
    index: int
    load: Callable[[], Bytes]
    """Gives (H, W) or (H, W, C) pixels. Readers put off what work they can, for a worker thread."""


@dataclass(frozen=True)
class Scan:
    """Any input: frames plus geometry."""

    kind: Kind
    geometry: Geometry
    frames: Callable[[int], Iterator[Frame]]
    """Takes a stride. Only clips heed it."""
    channels: int | None = None
    """Modalities of a volume. None for a picture, which may be grey or RGB."""
    patient: str | None = field(default=None, repr=False)
    """Keeps a patient on one side of a split. It is never written anywhere."""


@dataclass
class Scores:
    """How far one class's mask can be trusted. Entropies are in nats; None means undefined."""

    name: str
    segment_entropy: float | None = None
    image_entropy: float | None = None
    mutual_information: float | None = None
    soft_dice: float | None = None
    pairwise_dice: float | None = None
    coverage: float | None = None
    """The share of the model's grid that has this class."""
    main_part: float | None = None
    """The share of the mask that lies in each frame's largest connected part."""
    off_centre: float | None = None
    """The squared sideways offset of its centroid, in widths. Sonographers centre their target."""
    predicted_dice: float | None = None
    predicted_dice_low: float | None = None
    predicted_dice_high: float | None = None
    ood_score: float | None = None
    passes: int | None = None
    """Those that were run, flips and members included."""
    status: Status = "review"
    reason: str = ""


@dataclass
class Row(Scores):
    """A line of scores.csv."""

    path: str = ""
    frame: int | None = None
    area_px: int | None = None
    area_mm2: float | None = None
    volume_mm3: float | None = None
    mask: str | None = None
    entropy: str | None = None
    true_px: int | None = None
    dice: float | None = None
    iou: float | None = None
    precision: float | None = None
    recall: float | None = None
    hd95_px: float | None = None
    hd95_mm: float | None = None


@dataclass(frozen=True)
class Segment:
    """One connected component. The box is in the input's own pixels, or voxel indices."""

    name: str
    x: int
    y: int
    width: int
    height: int
    area_px: int
    mean_entropy: float
    area_mm2: float | None = None
    z: int | None = None
    depth: int | None = None
    volume_mm3: float | None = None


@dataclass
class Pooled:
    """The graph's outputs for one frame, on the model's grid."""

    probabilities: Array
    """(K, h, w), background first: the mean over passes."""
    entropy: Array
    """(h, w): the entropy of that mean."""
    mutual_information: Array
    """A scalar: the mean over the grid."""
    overlap: Array
    """(K - 1, P, P): pixels that two passes both give to a class."""
    features: Array | None = field(default=None, repr=False)
    """(D,): statistics of the encoder's maps."""
    gram: Array | None = field(default=None, repr=False)
    """(C, C): the Gram matrix of the decoder's last map, in the first pass."""

"""What every reader gives: frames and their geometry."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

from uctk.core.records import Box, UInt8Array

if TYPE_CHECKING:
    from uctk.data.readers.voxel_grid import VoxelGrid

Kind = Literal["image", "clip", "volume"]
Format = Literal["image", "video", "dicom", "nifti", "metaimage", "nrrd", "unsupported"]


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
    load: Callable[[], UInt8Array]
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
    length: int | None = 1
    """Frames or slices, as the header states. A video may state none, or more than it shows."""
    grid: "VoxelGrid | None" = field(default=None, repr=False)
    """Where its voxels lie in space and in the file. Every volume has one."""
    format: Format = "image"
    """What the file turned out to be, whatever its name says."""

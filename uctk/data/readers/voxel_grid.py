"""The way between a file's voxel order, space, and the (slices, rows, columns) that models see."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from nibabel import affines, orientations

from uctk.core.errors import InputError
from uctk.core.records import Array
from uctk.data.readers.scan import Geometry

LPS_TO_RAS = np.diag([-1.0, -1.0, 1.0, 1.0])
"""DICOM and ITK count towards the patient's left and back, NIfTI towards the right and front."""
AS_STORED = np.array([[2, 1], [1, 1], [0, 1]])
"""The turn that keeps a picture as it is stored: x runs along a row and y down the rows."""
_UNTURNED = np.array([[0, 1], [1, 1], [2, 1]])
# The directions of slices, rows and columns, by the world axis along which slices are taken.
_DIRECTIONS = ("LIP", "PIL", "SPL")
_CLEARLY_COARSER = 1.2


@dataclass(frozen=True)
class Storage:
    """How a file lays out its voxels, and how a result is stored to match."""

    shape: tuple[int, ...]
    """x, y and z."""
    affine: Array
    """From voxel indices to RAS millimetres."""
    save: Callable[[Array, Path, str], None]
    """Writes (x, y, z) values and a description. No free text of the source's header is copied."""
    suffix: str = ""
    """What a result adds to its input's name, where it is in another format."""

    @property
    def is_placed(self) -> bool:
        """Programs that wrap a picture in a volume file leave the origin at zero and the axes at random."""
        return bool(self.affine[:3, 3].any())


@dataclass(frozen=True)
class VoxelGrid:
    storage: Storage
    turn: Array
    """From the stored axes to slices, rows and columns, as a nibabel orientation."""

    @staticmethod
    def anatomical(storage: Storage) -> "VoxelGrid":
        """Slices as a radiologist views them: axial, unless another axis is clearly coarser."""
        stored = orientations.io_orientation(storage.affine)
        world_steps = affines.voxel_sizes(storage.affine)[np.argsort(stored[:, 0])]
        across = 2
        if 1 in storage.shape:
            across = int(stored[np.flatnonzero(np.equal(storage.shape, 1))[-1], 0])
        elif world_steps.max() > _CLEARLY_COARSER * world_steps[2]:
            across = int(world_steps.argmax())
        sliced = orientations.axcodes2ornt(tuple(_DIRECTIONS[across]))
        return VoxelGrid(storage, orientations.ornt_transform(stored, sliced))

    def aligned(self, other: Storage) -> "VoxelGrid":
        """Another file's grid, turned so that its axes run as this one's do."""
        return VoxelGrid(other, orientations.io_orientation(np.linalg.solve(self.affine, other.affine)))

    @cached_property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.storage.shape[axis] for axis in np.argsort(self.turn[:, 0]))

    @cached_property
    def affine(self) -> Array:
        """From (slice, row, column) to RAS millimetres."""
        return self.storage.affine @ orientations.inv_ornt_aff(self.turn, self.storage.shape)

    @property
    def steps(self) -> list[float]:
        """Millimetres between slices, rows and columns."""
        return affines.voxel_sizes(self.affine).tolist()

    @property
    def voxel_mm3(self) -> float:
        return float(abs(np.linalg.det(self.affine[:3, :3])))

    @property
    def geometry(self) -> Geometry:
        thickness, row_step, column_step = self.steps
        return Geometry((self.shape[1], self.shape[2]), None, (row_step, column_step), thickness)

    @property
    def suffix(self) -> str:
        return self.storage.suffix

    def as_slices(self, stored: Array) -> Array:
        """Axes after the third stay as they are."""
        return np.asarray(orientations.apply_orientation(stored, self.turn))

    def as_stored(self, slices: Array) -> Array:
        back = orientations.ornt_transform(_UNTURNED, self.turn)
        return np.asarray(orientations.apply_orientation(slices, back))

    def write(self, slices: Array, path: Path, description: str = "") -> None:
        """Write a mask or map in the input's own voxel order and place.

        `description` is one line of at most 79 ASCII characters.
        """
        self.storage.save(self.as_stored(slices), path, description)

    def check_same(self, other: "VoxelGrid", role: str) -> None:
        """`other` comes from `aligned`."""
        if other.shape != self.shape:
            raise InputError(f"{role} has shape {other.storage.shape}, the volume {self.storage.shape}")
        # The thickness of a single slice is often made up.
        compared = [*(side > 1 for side in self.shape), True]
        if not np.allclose(other.affine[:, compared], self.affine[:, compared], atol=min(self.steps) / 2):
            raise InputError(f"{role} lies elsewhere in space than the volume: their affines differ")

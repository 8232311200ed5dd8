"""What NIfTI, MetaImage and NRRD files have in common. One may hold a picture, a clip or a volume."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
from nibabel import affines

from uctk.core.records import Array, UInt8Array
from uctk.data.readers import limits
from uctk.data.readers.pixels import (
    Scale,
    drop_alpha,
    percentile_scale,
    picture_or_percentile_scale,
    pool,
    spread,
)
from uctk.data.readers.scan import Frame, Geometry, Kind, Scan
from uctk.data.readers.voxel_grid import AS_STORED, Storage, VoxelGrid

_NUMPY_ORDER = np.array([[0, 1], [1, 1], [2, 1]])
_X_AND_Z = np.array([[2, 1], [0, 1], [1, 1]])
_MAX_FRAME_SECONDS = 0.2
_MIN_FRAME_MILLISECONDS = 15


@dataclass(frozen=True)
class VolumeFile:
    """A header, in terms that are the same for all formats."""

    path: Path
    storage: Storage
    depth: int
    """The length of the fourth axis: times, channels, or a segmentation's layers."""
    samples: int
    """3 for RGB, 4 for RGBA, or else 1."""
    load: Callable[[], Array]
    """Gives (x, y, z, depth, samples)."""
    value_bytes: int
    stored_bytes: int
    description: str = ""
    z_is_time: bool = False
    """The header says so."""
    segments: dict[tuple[int, int], str] = field(default_factory=dict)
    """3D Slicer's name for each layer and value."""

    def __post_init__(self) -> None:
        limits.check_voxels(self.count)

    @property
    def count(self) -> int:
        return math.prod(self.storage.shape) * self.depth * self.samples

    def holds_frames(self) -> bool:
        """Whether it is one picture or a series in time, and so has no third axis in space."""
        x, y, z = self.storage.shape
        if 1 in (x, y, z) or self.z_is_time or self.samples > 1:
            return True
        if self.depth > 1:
            return False
        # Echocardiography sets such as CAMUS mark their clips by name alone.
        if self.path.name.lower().partition(".")[0].endswith("_sequence"):
            return True
        # Converters put the frame time where the slice thickness belongs. No scanner cuts such slices.
        *pixel, step = affines.voxel_sizes(self.storage.affine)
        in_seconds = step < min(_MAX_FRAME_SECONDS, 0.8 * min(pixel)) and z < min(x, y)
        in_milliseconds = step > max(_MIN_FRAME_MILLISECONDS, 40 * max(pixel))
        return bool(in_seconds or in_milliseconds)

    def frame_grid(self) -> VoxelGrid:
        """Turns its frames upright."""
        x, y, z = self.storage.shape
        if self.storage.is_placed and 1 in (x, y, z):
            return VoxelGrid.anatomical(self.storage)
        if x == 1 and z > 1:
            return VoxelGrid(self.storage, _NUMPY_ORDER)
        return VoxelGrid(self.storage, _X_AND_Z if y == 1 and z > 1 else AS_STORED)

    def load_frames(self, grid: VoxelGrid) -> Array:
        """(frames, rows, columns, samples)"""
        return np.moveaxis(grid.as_slices(self.load()), 3, 0).reshape(-1, *grid.shape[1:], self.samples)


def _picture(scale: Scale, values: Array) -> UInt8Array:
    pixels = np.ascontiguousarray(scale(values))
    if pixels.shape[2] == 4:
        return drop_alpha(pixels)
    return pixels if pixels.shape[2] == 3 else pixels[..., 0]


def _frames(file: VolumeFile, grid: VoxelGrid, stride: int) -> Iterator[Frame]:
    frames = file.load_frames(grid)
    scale = picture_or_percentile_scale(pool(frames[index] for index in spread(len(frames))))
    for index in range(0, len(frames), stride):
        yield Frame(index, partial(_picture, scale, frames[index]))


def _read_frames(file: VolumeFile) -> Scan:
    grid = file.frame_grid()
    count = grid.shape[0] * file.depth
    limits.check_frames(count)
    spacing = grid.geometry.spacing
    # Writers that do not know the spacing put 1.
    geometry = Geometry(grid.geometry.shape, spacing=None if spacing == (1, 1) else spacing)
    kind: Kind = "clip" if count > 1 else "image"
    return Scan(kind, geometry, partial(_frames, file, grid), length=count, grid=grid)


def _slice(channels: Sequence[Array], scales: Sequence[Scale], index: int) -> UInt8Array:
    return np.stack([scale(channel[index]) for channel, scale in zip(channels, scales, strict=True)], axis=-1)


def slices_of(channels: Sequence[Array], scales: Sequence[Scale]) -> Iterator[Frame]:
    """Each channel is (slices, rows, columns)."""
    for index in range(len(channels[0])):
        yield Frame(index, partial(_slice, channels, scales, index))


def _slices(files: Sequence[VolumeFile], grid: VoxelGrid, stride: int) -> Iterator[Frame]:
    channels: list[Array] = []
    for file in files:
        values = grid.aligned(file.storage).as_slices(file.load())
        channels.extend(np.moveaxis(values.reshape(*grid.shape, -1), 3, 0))
    yield from slices_of(channels, [percentile_scale(channel) for channel in channels])


def _read_volume(files: Sequence[VolumeFile]) -> Scan:
    grid = VoxelGrid.anatomical(files[0].storage)
    limits.check_frames(grid.shape[0])
    for file in files[1:]:
        grid.check_same(grid.aligned(file.storage), f"the channel {file.path.name}")
    channels = sum(file.depth * file.samples for file in files)
    return Scan(
        "volume", grid.geometry, partial(_slices, files, grid), channels, length=grid.shape[0], grid=grid
    )


def read(files: Sequence[VolumeFile]) -> Scan:
    """One input, from one file or from a file for each channel."""
    for file in files:
        limits.check_packing(file.count * file.value_bytes, file.stored_bytes)
    scan = _read_frames(files[0]) if len(files) == 1 and files[0].holds_frames() else _read_volume(files)
    limits.check_size(*scan.geometry.shape)
    return scan

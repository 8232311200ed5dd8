"""A mask that is stored in a volume file, laid on the pixels of its scan."""

from dataclasses import dataclass

import numpy as np

from uctk.core.errors import InputError
from uctk.core.records import Array
from uctk.data.readers import limits
from uctk.data.readers.scan import Scan
from uctk.data.readers.volumes.file import VolumeFile
from uctk.data.readers.voxel_grid import VoxelGrid

_MAX_BYTES_PER_PIXEL = 64
"""A mask packs far better than a scan, so the scan's size is what bounds it."""
_TYPICAL_FRAMES = 100


@dataclass(frozen=True)
class VolumeMask:
    values: Array
    """(frames or slices, H, W, layers), as stored."""
    names: dict[tuple[int, int], str]
    """The class of each layer and value, where the file says."""
    colour: bool = False
    """The last axis is RGB or RGBA."""


def _uncropped(file: VolumeFile, grid: VoxelGrid, role: str) -> Array:
    """3D Slicer may store only the box around the segments."""
    part = grid.aligned(file.storage)
    to_scan = np.linalg.solve(grid.affine, part.affine)
    start = to_scan[:3, 3].round().astype(int)
    stop = start + part.shape
    if not np.allclose(to_scan[:3, :3], np.eye(3), atol=1e-3) or start.min() < 0 or (stop > grid.shape).any():
        raise InputError(f"{role} is not on the scan's grid. Export it with the scan as its reference volume")
    values = part.as_slices(file.load())[..., 0]
    return np.pad(values, [*zip(start, grid.shape - stop, strict=True), (0, 0)])


def _in_space(file: VolumeFile, grid: VoxelGrid, role: str) -> Array:
    """(slices, rows, columns, all further axes)"""
    if file.segments:
        return _uncropped(file, grid, role)
    aligned = grid.aligned(file.storage)
    grid.check_same(aligned, role)
    return aligned.as_slices(file.load()).reshape(*grid.shape, -1)


def _on_frames(file: VolumeFile, scan: Scan, role: str) -> Array:
    grid = file.frame_grid()
    if scan.grid and sorted(scan.grid.shape) == sorted(grid.shape):
        if scan.grid.storage.is_placed and file.storage.is_placed:
            grid = scan.grid.aligned(file.storage)
            scan.grid.check_same(grid, role)
        elif scan.grid.storage.shape == file.storage.shape and not file.storage.is_placed:
            grid = VoxelGrid(file.storage, scan.grid.turn)
    if file.segments or scan.kind == "image":
        return grid.as_slices(file.load()).reshape(*grid.shape, -1)
    return file.load_frames(grid)


def place(file: VolumeFile, scan: Scan) -> VolumeMask:
    role = f"the mask {file.path.name}"
    scan_pixels = (scan.length or _TYPICAL_FRAMES) * scan.geometry.shape[0] * scan.geometry.shape[1]
    if file.count * file.value_bytes > _MAX_BYTES_PER_PIXEL * scan_pixels:
        limits.check_packing(file.count * file.value_bytes, file.stored_bytes)
    if scan.grid and (scan.kind == "volume" or (file.segments and scan.grid.shape[0] == scan.length)):
        values = _in_space(file, scan.grid, role)
    else:
        values = _on_frames(file, scan, role)
    return VolumeMask(values, file.segments, file.samples > 1)

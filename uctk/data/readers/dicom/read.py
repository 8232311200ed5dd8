"""A DICOM file, or a series of them, as a Scan."""

import io
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

import numpy as np
from pydicom import uid

from uctk.core.errors import InputError
from uctk.core.records import Array, UInt8Array
from uctk.data.readers import limits, pixels
from uctk.data.readers.dicom import display, frames, geometry, series
from uctk.data.readers.dicom.file import DicomFile, read_spans
from uctk.data.readers.scan import Frame, Scan

if TYPE_CHECKING:
    from uctk.data.readers.voxel_grid import VoxelGrid


def _sample(file: DicomFile, stream: BinaryIO, count: int, most: int) -> list[Array]:
    """Frames from all over a clip. A damaged one gets its own error row later."""
    decoded = []
    with suppress(InputError):
        for decode in frames.read(file, stream, pixels.spread(count, most)):
            with suppress(Exception):
                decoded.append(decode())
    return decoded or [next(frames.read(file, stream, [0]))()]


def _show(chosen: display.Display, decode: frames.Decode, index: int) -> UInt8Array:
    return decode(jpeg_to_rgb=True) if chosen.is_ybr_jpeg else chosen.show(decode(), index)


def _clip_frames(file: DicomFile, count: int, stride: int) -> Iterator[Frame]:
    with file.open() as stream:
        chosen = display.choose(file, stream, count, cache(partial(_sample, file, stream, count)))
        indices = range(0, count, stride)
        for index, decode in zip(indices, frames.read(file, stream, indices), strict=True):
            yield Frame(index, partial(_show, chosen, decode, index))


def _load_image(file: DicomFile) -> UInt8Array:
    with file.open() as stream:
        samples = next(frames.read(file, stream, [0]))()
        return display.choose(file, stream, 1, lambda most: [samples]).show(samples, 0)


def _open_video(file: DicomFile) -> BinaryIO:
    with file.open() as stream:
        return io.BytesIO(read_spans(stream, [span for spans in file.coded_frames for span in spans]))


def _video_frames(file: DicomFile, video: Scan, stride: int) -> Iterator[Frame]:
    yield from video.frames(stride)
    if sum(file.coded_frames[-1][-1]) == file.size:  # A delimiter follows the last fragment.
        raise InputError("the file is truncated: its video ends early")


def _read_video(file: DicomFile) -> Scan:
    from uctk.data.readers import video

    scan = video.read(partial(_open_video, file))
    scan = replace(scan, frames=partial(_video_frames, file, scan), length=scan.length or file.stated_frames)
    if scan.geometry.shape != file.shape:  # Then the header's regions and scale are for another picture.
        return scan
    return replace(scan, geometry=geometry.of_frames(file, file.stated_frames))


def _grid(shape: tuple[int, ...], lps_affine: Array, as_stored: bool) -> "VoxelGrid":
    """`shape` is (slices, rows, columns). Results are stored as NIfTI."""
    from uctk.data.readers.volumes import nifti
    from uctk.data.readers.voxel_grid import AS_STORED, LPS_TO_RAS, Storage, VoxelGrid

    affine = LPS_TO_RAS @ lps_affine
    storage = Storage(shape[::-1], affine, partial(nifti.save, affine), ".nii.gz")
    return VoxelGrid(storage, AS_STORED) if as_stored else VoxelGrid.anatomical(storage)


def _load_slices(slices: Sequence[series.Slice]) -> Array:
    values = []
    for file, of_file in groupby(slices, lambda each: each.file):
        indices = [each.index for each in of_file]
        with file.open() as stream:
            for index, decode in zip(indices, frames.read(file, stream, indices), strict=True):
                values.append(display.rescaled(file, decode(), index))
    return np.stack(values)


def _volume_frames(slices: Sequence[series.Slice], grid: "VoxelGrid", stride: int) -> Iterator[Frame]:
    """A window counts only if all slices share it. MR scanners fit one to each slice."""
    from uctk.data.readers.volumes.file import slices_of

    values = grid.as_slices(_load_slices(slices).T)
    window, *others = {display.window_of(each.file, each.index) for each in slices}
    scale = display.window_scale(*window) if window and not others else pixels.percentile_scale(values)
    inverted = display.is_inverted(slices[0].file)
    yield from slices_of([values], [(lambda each: ~scale(each)) if inverted else scale])


def _read_volume(files: Sequence[DicomFile], slices: Sequence[series.Slice]) -> Scan:
    height, width = files[0].shape
    voxels = len(slices) * height * width
    limits.check_voxels(voxels)
    limits.check_packing(voxels * int(files[0].header.BitsAllocated) // 8, sum(file.size for file in files))
    grid = _grid((len(slices), height, width), series.affine_of(slices), as_stored=False)
    return Scan(
        "volume", grid.geometry, partial(_volume_frames, slices, grid), 1, length=grid.shape[0], grid=grid
    )


def _read_file(file: DicomFile) -> Scan:
    if file.syntax in uid.MPEGTransferSyntaxes:
        return _read_video(file)
    count = frames.count(file)
    limits.check_frames(count)
    frame_geometry = geometry.of_frames(file, count)
    if count == 1:
        plane = geometry.plane_of(file)
        grid = _grid((1, *file.shape), plane.affine(plane.normal), as_stored=True) if plane else None
        frame = Frame(0, partial(_load_image, file))
        return Scan("image", frame_geometry, lambda stride: iter([frame]), grid=grid)
    slices = series.slices_of([file], count) if "PerFrameFunctionalGroupsSequence" in file.header else None
    if slices and series.is_even(slices):  # Otherwise its frames are a series in time, or several volumes.
        return _read_volume([file], slices)
    return Scan("clip", frame_geometry, partial(_clip_frames, file, count), length=count)


def _open(path: Path) -> DicomFile:
    file = DicomFile(path)
    limits.check_size(*file.shape)
    limits.check_frames(file.stated_frames)
    file.check_inflated_size()
    if file.syntax not in uid.MPEGTransferSyntaxes:
        frames.check_coding(file)
    return file


def read(paths: Sequence[Path]) -> Scan:
    """One file, or the slices that `series.group` put together."""
    files = [_open(path) for path in paths]
    if len(files) == 1:
        scan = _read_file(files[0])
    elif slices := series.slices_of(files, 1):
        scan = _read_volume(files, slices)
    else:
        raise InputError("the slices of its series changed while uctk was running")
    return replace(scan, patient=str(files[0].header.get("PatientID") or "") or None)

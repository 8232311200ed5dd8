"""Slices that make one volume: a file for each, or the frames of an enhanced multi-frame file."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np

from uctk.core.errors import InputError
from uctk.core.records import Array
from uctk.data.readers.dicom.file import DicomFile
from uctk.data.readers.dicom.geometry import Plane, plane_of

_UNEVEN = 0.1
"""The share of a step by which a slice may be out of place."""


@dataclass(frozen=True)
class Slice:
    file: DicomFile
    index: int
    """Of the frame in its file."""
    plane: Plane


@dataclass(frozen=True)
class _Member:
    name: str
    instance: int
    plane: Plane


def _is_grey(file: DicomFile) -> bool:
    return str(file.header.get("PhotometricInterpretation")).startswith("MONOCHROME")


def _stacks(root: Path, names: Sequence[str]) -> Iterator[list[_Member]]:
    """Parallel slices of one series."""
    stacks: dict[tuple[object, ...], list[list[_Member]]] = {}
    for name in names:
        with suppress(Exception):  # A damaged file stays an input of its own, and so gets its error row.
            file = DicomFile(root / name)
            series = file.header.get("SeriesInstanceUID")
            if series and file.stated_frames == 1 and _is_grey(file) and (plane := plane_of(file)):
                member = _Member(name, int(file.header.get("InstanceNumber") or 0), plane)
                of_series = stacks.setdefault((series, file.header.get("PatientID"), file.shape), [])
                parallel = next((stack for stack in of_series if stack[0].plane.is_parallel(plane)), None)
                if parallel is None:
                    of_series.append([member])
                else:
                    parallel.append(member)
    for of_series in stacks.values():
        yield from of_series


def group(root: Path, names: Sequence[str]) -> Iterator[list[str]]:
    """The sorted file names of each volume among the files of one folder.

    Where each place has several slices, as for echoes or heart phases, the nth at each make the nth volume.
    """
    for stack in _stacks(root, names):
        stack.sort(key=lambda member: member.plane.height)
        places = [[stack[0]]]
        for below, member in pairwise(stack):
            if member.plane.height - below.plane.height > 0.015:
                places.append([])
            places[-1].append(member)
        if len(places) == 1:
            continue
        if len({len(place) for place in places}) > 1:
            yield sorted(member.name for member in stack)  # `affine_of` says what is wrong with it.
            continue
        in_order = [sorted(place, key=lambda member: (member.instance, member.name)) for place in places]
        for volume in zip(*in_order, strict=True):
            yield sorted(member.name for member in volume)


def slices_of(files: Sequence[DicomFile], count: int) -> list[Slice] | None:
    """From the lowest to the highest, if the `count` frames of each file are all parallel."""
    slices = []
    for file in files:
        for index in range(count):
            plane = plane_of(file, index)
            if plane is None or not _is_grey(file):
                return None
            slices.append(Slice(file, index, plane))
    if not all(each.plane.is_parallel(slices[0].plane) for each in slices):
        return None
    return sorted(slices, key=lambda each: each.plane.height)


def _gaps(slices: Sequence[Slice]) -> Array:
    return np.diff([each.plane.position for each in slices], axis=0)


def is_even(slices: Sequence[Slice]) -> bool:
    gaps = _gaps(slices)
    step = gaps.mean(axis=0)
    return bool(np.linalg.norm(gaps - step, axis=1).max() < _UNEVEN * abs(step @ slices[0].plane.normal))


def affine_of(slices: Sequence[Slice]) -> Array:
    """From (column, row, slice) to LPS millimetres."""
    gaps = _gaps(slices)
    if not is_even(slices):
        lengths = np.linalg.norm(gaps, axis=1)
        raise InputError(
            f"the {len(slices)} slices of its series are from {lengths.min():.3g} to {lengths.max():.3g} mm "
            "apart, so some are missing or there twice. Export the whole series again"
        )
    return slices[0].plane.affine(gaps.mean(axis=0))

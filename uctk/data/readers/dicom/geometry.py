"""Which part of a DICOM frame shows anatomy, how large a pixel is, and where the frame lies."""

import math
from dataclasses import dataclass

import numpy as np
from pydicom import Dataset

from uctk.core.records import Array, Box
from uctk.data.readers.dicom.file import DicomFile
from uctk.data.readers.scan import Geometry

_SPATIAL_2D = 1  # PS3.3 C.8.5.5.1.1
_CENTIMETRES = 3  # PS3.3 C.8.5.5.1.15
_MIN_REGION_SIDE = 32


def _numbers(attributes: Dataset, keyword: str, count: int) -> tuple[float, ...] | None:
    """None if the element is absent or malformed."""
    try:
        numbers = tuple(map(float, np.ravel(attributes.get(keyword))))
    except (TypeError, ValueError):
        return None
    return numbers if len(numbers) == count and all(map(math.isfinite, numbers)) else None


def _region_box(region: Dataset, height: int, width: int) -> Box | None:
    corners = [region.get(f"RegionLocation{name}") for name in ("MinX0", "MinY0", "MaxX1", "MaxY1")]
    if region.get("RegionSpatialFormat") != _SPATIAL_2D or None in corners:
        return None
    left, top, right, bottom = corners
    # A region outside the frame means that the image was resized, so its scale is wrong too.
    if not (left + _MIN_REGION_SIDE <= right <= width and top + _MIN_REGION_SIDE <= bottom <= height):
        return None
    return left, top, min(right + 1, width), min(bottom + 1, height)


def _valid_spacing(steps: tuple[float, ...] | None) -> tuple[float, float] | None:
    return (steps[0], steps[1]) if steps and all(0 < step < math.inf for step in steps) else None


def pixel_spacing(file: DicomFile, index: int = 0) -> tuple[float, float] | None:
    return _valid_spacing(_numbers(file.frame_attributes(index, "PixelMeasuresSequence"), "PixelSpacing", 2))


def of_frames(file: DicomFile, count: int) -> Geometry:
    """The spacing is given only if all regions, or else all frames, agree on it."""
    boxes = []
    spacings = set()
    for region in file.header.get("SequenceOfUltrasoundRegions") or ():
        if box := _region_box(region, *file.shape):
            boxes.append(box)
            if all(region.get(f"PhysicalUnits{axis}Direction") == _CENTIMETRES for axis in "YX"):
                steps = tuple(abs(region.get(f"PhysicalDelta{axis}") or 0) * 10 for axis in "YX")
                spacings.add(_valid_spacing(steps))
    region_box = None
    if boxes:
        lefts, tops, rights, bottoms = zip(*boxes, strict=True)
        region_box = min(lefts), min(tops), max(rights), max(bottoms)
    else:
        described = len(file.header.get("PerFrameFunctionalGroupsSequence") or [None])
        spacings = {pixel_spacing(file, index) for index in range(min(count, described))}
    return Geometry(file.shape, region_box, spacings.pop() if len(spacings) == 1 else None)


@dataclass(frozen=True)
class Plane:
    """A frame's place in LPS millimetres."""

    position: tuple[float, ...]
    orientation: tuple[float, ...]
    spacing: tuple[float, float]

    @property
    def normal(self) -> Array:
        return np.cross(self.orientation[:3], self.orientation[3:])

    @property
    def height(self) -> float:
        """Along the normal, to a hundredth of a millimetre."""
        return round(float(self.normal @ self.position), 2)

    def is_parallel(self, other: "Plane") -> bool:
        """And of the same scale."""
        ours, theirs = (*self.orientation, *self.spacing), (*other.orientation, *other.spacing)
        return all(math.isclose(a, b, abs_tol=1e-3) for a, b in zip(ours, theirs, strict=True))

    def affine(self, step: Array) -> Array:
        """From (column, row, slice), with `step` from one slice to the next."""
        along_row = np.multiply(self.orientation[:3], self.spacing[1])
        down_column = np.multiply(self.orientation[3:], self.spacing[0])
        return np.vstack([np.column_stack([along_row, down_column, step, self.position]), (0, 0, 0, 1)])


def plane_of(file: DicomFile, index: int = 0) -> Plane | None:
    """In the patient, or for 3D ultrasound in the probe's volume."""
    for space, group in (("Patient", "Sequence"), ("Volume", "VolumeSequence")):
        position = _numbers(file.frame_attributes(index, f"PlanePosition{group}"), f"ImagePosition{space}", 3)
        attributes = file.frame_attributes(index, f"PlaneOrientation{group}")
        orientation = _numbers(attributes, f"ImageOrientation{space}", 6)
        if position and orientation and (spacing := pixel_spacing(file, index)):
            plane = Plane(position, orientation, spacing)
            return plane if math.isclose(np.linalg.norm(plane.normal), 1, abs_tol=0.01) else None
    return None

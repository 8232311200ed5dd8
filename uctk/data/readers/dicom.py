"""DICOM images and cine loops, through pydicom."""

import math
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import pydicom
from pydicom import uid
from pydicom.pixels import apply_color_lut, iter_pixels

from uctk.core.errors import InputError, NoImageError
from uctk.core.records import Array, Box, UInt8Array
from uctk.data.readers import dicom_codecs
from uctk.data.readers.pixels import check_size, normalise, to_uint8
from uctk.data.readers.scan import Frame, Geometry, Scan
from uctk.data.readers.video import check_frames

_SPATIAL_2D, _CENTIMETRES = 1, 3  # PS3.3 C.8.5.5.1.1 and C.8.5.5.1.15
_MIN_REGION_SIDE = 32

# Named, so that results do not depend on which other decoders happen to be installed.
_PLUGINS = dict.fromkeys((uid.JPEGBaseline8Bit, uid.JPEG2000, uid.JPEG2000Lossless), "pillow")
_PLUGINS |= dict.fromkeys(dicom_codecs.SYNTAXES, dicom_codecs.NAME)
dicom_codecs.register()


def _geometry(header: pydicom.Dataset) -> Geometry:
    height, width = int(header.Rows), int(header.Columns)
    check_size(height, width)
    boxes: list[Box] = []
    spacings = set()
    for region in header.get("SequenceOfUltrasoundRegions") or ():
        corners = [region.get(f"RegionLocation{name}") for name in ("MinX0", "MinY0", "MaxX1", "MaxY1")]
        if region.get("RegionSpatialFormat") != _SPATIAL_2D or None in corners:
            continue
        left, top, right, bottom = corners
        # A region outside the frame means that the image was resized, so its scale is wrong too.
        if not (left + _MIN_REGION_SIDE <= right <= width and top + _MIN_REGION_SIDE <= bottom <= height):
            continue
        boxes.append((left, top, min(right + 1, width), min(bottom + 1, height)))
        if all(region.get(f"PhysicalUnits{axis}Direction") == _CENTIMETRES for axis in "YX"):
            spacings.add(tuple(abs(region.get(f"PhysicalDelta{axis}") or 0) * 10 for axis in "YX"))
    if not boxes and header.get("PixelSpacing") and header["PixelSpacing"].VM == 2:
        spacings.add(tuple(map(float, header.PixelSpacing)))
    spacing = None
    if len(spacings) == 1 and all(0 < step < math.inf for step in min(spacings)):
        spacing = min(spacings)[0], min(spacings)[1]
    if not boxes:
        return Geometry((height, width), None, spacing)
    lefts, tops, rights, bottoms = zip(*boxes, strict=True)
    return Geometry((height, width), (min(lefts), min(tops), max(rights), max(bottoms)), spacing)


def _display(pixels: Array, header: pydicom.Dataset) -> UInt8Array:
    """Grey or RGB as a viewer shows it. pydicom has already turned YBR into RGB."""
    colour = header.PhotometricInterpretation
    if colour == "PALETTE COLOR":
        return to_uint8(apply_color_lut(pixels, header)[..., :3])
    bits = int(header.BitsStored)
    if pixels.dtype.kind != "u" or bits < 8 or (bits > 8 and header.get("Modality") in ("MR", "CT")):
        shown = normalise(pixels)
    else:
        shown = to_uint8(pixels, bits if bits < 16 else None)
    return ~shown if colour == "MONOCHROME1" else shown


def _frames(path: Path, header: pydicom.Dataset, count: int, stride: int) -> Iterator[Frame]:
    plugin = _PLUGINS.get(header.file_meta.TransferSyntaxUID, "")
    # Only a deflated file has to be read whole.
    deflated = header.file_meta.TransferSyntaxUID == uid.DeflatedExplicitVRLittleEndian
    source = pydicom.dcmread(path) if deflated else path
    indices = range(0, count, stride)
    decoded = iter_pixels(source, indices=indices if stride > 1 else None, decoding_plugin=plugin)
    for index in indices:
        pixels = next(decoded, None)
        if pixels is None:
            raise InputError(f"the pixel data ends after {index} of {count} frames")
        yield Frame(index, partial(_display, pixels, header))


def read(path: Path) -> Scan:
    header = pydicom.dcmread(path, stop_before_pixels=True)
    kind = header.get("SOPClassUID") or header.file_meta.get("MediaStorageSOPClassUID")
    if "Rows" not in header and (not kind or "Image Storage" in kind.name):
        raise InputError("the DICOM file is truncated: it ends before its image")
    if "Rows" not in header or kind == uid.SegmentationStorage:
        raise NoImageError("a DICOM object with no image")
    count = int(header.get("NumberOfFrames") or 1)
    check_frames(count)
    geometry, patient = _geometry(header), str(header.get("PatientID") or "") or None
    if count > 1:
        return Scan("clip", geometry, partial(_frames, path, header, count), patient=patient)
    only = Frame(0, lambda: next(_frames(path, header, 1, 1)).load())
    return Scan("image", geometry, lambda stride: iter([only]), patient=patient)

"""A DICOM file's header, and where in the file its frames lie."""

import os
import struct
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import BinaryIO

from pydicom import Dataset, uid
from pydicom.dataset import FileMetaDataset
from pydicom.filereader import read_dataset

from uctk.core.errors import InputError, NoImageError
from uctk.data.readers import limits, raw_data

Span = tuple[int, int]
"""An offset and a length."""

_PIXEL_KEYWORDS = {0x7FE00010: "PixelData", 0x7FE00008: "FloatPixelData", 0x7FE00009: "DoubleFloatPixelData"}
_UNDEFINED_LENGTH = 0xFFFFFFFF
_ITEM = b"\xfe\xff\x00\xe0"
_FRAME_STARTS = (b"\xff\xd8\xff", b"\xff\x4f\xff\x51", b"\x00\x00\x00\x0cjP  ")
_START_OF_SCAN = b"\xff\xda"
_JPEG_FAMILIES = {
    b"\xff\xc0": uid.JPEGBaseline8Bit,
    b"\xff\xc1": uid.JPEGExtended12Bit,
    b"\xff\xc3": uid.JPEGLossless,
    b"\xff\xf7": uid.JPEGLSLossless,
}
_SEGMENTATIONS = "1.2.840.10008.5.1.4.1.1.66."


@dataclass(frozen=True)
class PixelElement:
    keyword: str
    vr: str | None
    offset: int
    """Of its value."""
    length: int | None
    """None where the frames are encapsulated."""


def _read_file_meta(file: BinaryIO) -> FileMetaDataset:
    """Older archives leave out the preamble, or all of it."""
    start = file.read(132)
    file.seek(132 if start[128:] == b"DICM" else 4 if start.startswith(b"DICM") else 0)
    meta = read_dataset(file, False, True, stop_when=lambda tag, vr, length: tag.group != 2)
    return FileMetaDataset(meta)


def _syntax_of_first_element(file: BinaryIO) -> uid.UID:
    start = file.read(6)
    file.seek(-len(start), os.SEEK_CUR)
    if not start[4:].isalpha():
        return uid.ImplicitVRLittleEndian
    return uid.ExplicitVRLittleEndian if start[0] else uid.ExplicitVRBigEndian


def _read_header(file: BinaryIO, syntax: uid.UID) -> tuple[Dataset, PixelElement | None]:
    elements = []

    def at_pixels(tag: int, vr: str | None, length: int) -> bool:
        if tag in _PIXEL_KEYWORDS:
            stated = None if length == _UNDEFINED_LENGTH else length
            elements.append(PixelElement(_PIXEL_KEYWORDS[tag], vr, file.tell(), stated))
        return bool(elements)

    implicit = syntax == uid.ImplicitVRLittleEndian
    header = read_dataset(file, implicit, syntax != uid.ExplicitVRBigEndian, stop_when=at_pixels)
    return header, elements[0] if elements else None


def _read_deflated_header(file: BinaryIO, syntax: uid.UID) -> tuple[Dataset, PixelElement | None]:
    most = limits.MAX_DEFLATED_HEADER_BYTES
    start = raw_data.unpack(file, "deflate", most)
    if len(start.getbuffer()) < most:
        return _read_header(start, syntax)
    with suppress(EOFError, OSError):  # As pydicom reports a sequence that is cut short.
        header, element = _read_header(start, syntax)
        if element:
            return header, element
    raise InputError(f"its deflated header is over the limit of {most // 10**6} MB. Store it uncompressed")


class DicomFile:
    """Reads the header at once and the pixels on request."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with path.open("rb") as file:
            self.size = os.fstat(file.fileno()).st_size
            meta = _read_file_meta(file)
            self.syntax = uid.UID(meta.get("TransferSyntaxUID") or _syntax_of_first_element(file))
            self._start = file.tell()
            self._is_deflated = self.syntax == uid.DeflatedExplicitVRLittleEndian
            read_header = _read_deflated_header if self._is_deflated else _read_header
            self.header, element = read_header(file, self.syntax)
        self.header.file_meta = meta
        self.element = self._check_image(element)
        if self.element.length is None and self.syntax in uid.UncompressedTransferSyntaxes:
            self.syntax = self._syntax_of_first_frame()

    def _syntax_of_first_frame(self) -> uid.UID:
        """Where the file meta that named it is lost. One syntax stands for each family of codings."""
        with self.open() as file:
            frame = read_spans(file, self.coded_frames[0])
        if frame.startswith(_FRAME_STARTS[1:]):
            return uid.JPEG2000
        markers = frame.partition(_START_OF_SCAN)[0] if frame.startswith(_FRAME_STARTS[0]) else b""
        return next((syntax for marker, syntax in _JPEG_FAMILIES.items() if marker in markers), self.syntax)

    def _check_image(self, element: PixelElement | None) -> PixelElement:
        sop_class = self.header.get("SOPClassUID") or self.header.file_meta.get("MediaStorageSOPClassUID")
        if str(sop_class).startswith(_SEGMENTATIONS):
            raise NoImageError("a DICOM object with no image")
        if element and self.header.get("Rows") is not None and self.header.get("Columns") is not None:
            return element
        if not sop_class:
            raise InputError("the file is empty, truncated or not DICOM")
        has_rows = "Rows" in self.header and sop_class != uid.MRSpectroscopyStorage
        if has_rows or "Image Storage" in uid.UID(sop_class).name:
            raise InputError("the DICOM file is truncated: it ends before its image")
        raise NoImageError("a DICOM object with no image")

    @property
    def shape(self) -> tuple[int, int]:
        return int(self.header.Rows), int(self.header.Columns)

    @property
    def stated_frames(self) -> int:
        return max(int(self.header.get("NumberOfFrames") or 1), 1)

    def frame_attributes(self, index: int, sequence: str) -> Dataset:
        """An enhanced file's functional group for one frame. Other files have the same at their top level."""
        per_frame = self.header.get("PerFrameFunctionalGroupsSequence") or []
        shared = self.header.get("SharedFunctionalGroupsSequence") or []
        for groups in (*per_frame[index : index + 1], *shared):
            if groups.get(sequence):
                return groups[sequence][0]
        return self.header

    def check_inflated_size(self) -> None:
        if self._is_deflated:
            length = self.element.length or 0
            if length > limits.MAX_INFLATED_BYTES:
                raise InputError(
                    f"its deflated pixels unpack to {length / 1e6:.0f} MB, over the limit of "
                    f"{limits.MAX_INFLATED_BYTES // 10**6} MB. Store it uncompressed or as JPEG-LS"
                )
            limits.check_packing(length, self.size)

    def open(self) -> BinaryIO:
        """A stream in which the offsets of `element` hold."""
        if not self._is_deflated:
            return self.path.open("rb")
        with self.path.open("rb") as file:
            file.seek(self._start)
            return raw_data.unpack(file, "deflate", self.element.offset + (self.element.length or 0))

    def _fragments(self, file: BinaryIO) -> Iterator[Span]:
        """The first is the table of offsets. The last may be cut short."""
        file.seek(self.element.offset)
        while len(item := file.read(8)) == 8 and item.startswith(_ITEM):
            offset = file.tell()
            (length,) = struct.unpack("<I", item[4:])
            yield offset, min(length, self.size - offset)
            file.seek(offset + length)

    @cached_property
    def coded_frames(self) -> list[list[Span]]:
        """The fragments of each frame, by their first bytes: counts and tables of offsets are often wrong."""
        frames: list[list[Span]] = []
        with self.open() as file:
            fragments = self._fragments(file)
            next(fragments, None)
            for count, fragment in enumerate(fragments):
                limits.check_frames(count)
                if not frames or self.syntax == uid.RLELossless or file.read(8).startswith(_FRAME_STARTS):
                    frames.append([])
                frames[-1].append(fragment)
        return frames


def read_spans(file: BinaryIO, spans: list[Span]) -> bytes:
    parts = []
    for offset, length in spans:
        file.seek(offset)
        parts.append(file.read(length))
    return b"".join(parts)

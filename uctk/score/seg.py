"""Masks as DICOM SEG, through highdicom.

A SEG refers to its source by UID. It names no patient unasked.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import highdicom
import numpy as np
from pydicom import Dataset, uid
from pydicom.sr.codedict import codes
from pydicom.valuerep import format_number_as_ds

from uctk import __version__
from uctk.core.errors import InputError, first_line
from uctk.core.records import UInt8Array
from uctk.data.datasets.item import Item
from uctk.data.readers.dicom import series
from uctk.data.readers.dicom.file import DicomFile
from uctk.data.readers.dicom.geometry import Plane, plane_of
from uctk.data.readers.scan import Scan
from uctk.data.readers.scans import scan_files

_REFERENCES = ("SOPClassUID", "SOPInstanceUID", "StudyInstanceUID", "SeriesInstanceUID")
_PATIENT_AND_STUDY = (
    "PatientID",
    "PatientName",
    "PatientBirthDate",
    "PatientSex",
    "AccessionNumber",
    "StudyID",
    "StudyDate",
    "StudyTime",
    "ReferringPhysicianName",
)
"""These must be present, and may be empty."""
_OPTIONAL_PATIENT_AND_STUDY = ("IssuerOfPatientID", "StudyDescription")
_LOSSY_SYNTAXES = (
    uid.JPEGBaseline8Bit,
    uid.JPEGExtended12Bit,
    uid.JPEGLSNearLossless,
    *uid.MPEGTransferSyntaxes,
)
_SERIES_NUMBER = 300


@dataclass(frozen=True)
class _Source:
    """One segmented frame."""

    file: DicomFile
    frame: int | None
    """None unless its file has several."""
    plane: Plane | None


def _volume_sources(item: Item, frames_in_a_file: int) -> list[_Source]:
    files = [DicomFile(item.root / name) for name in scan_files(item)]
    slices = series.slices_of(files, frames_in_a_file) or []
    return [_Source(each.file, each.index if len(files) == 1 else None, each.plane) for each in slices]


def _frame_source(item: Item, scan: Scan, frame: int | None) -> _Source:
    """Ultrasound has no place in the patient, yet 3D Slicer reads no SEG without one. So it gets a frame
    of reference of its own, at whose origin it lies. A clip's frames lie 1 mm apart."""
    file = DicomFile(item.path)
    if "FrameOfReferenceUID" in file.header:
        return _Source(file, frame, plane_of(file, frame or 0))
    own_plane = Plane((0, 0, frame or 0), (1, 0, 0, 0, 1, 0), scan.geometry.spacing or (1, 1))
    return _Source(file, frame, plane_of(file, frame or 0) or own_plane)


def _decimals(numbers: Sequence[float]) -> list[str]:
    return [format_number_as_ds(float(number)) for number in numbers]


def _stand_in(source: _Source, number: int, shape: tuple[int, int], thickness: float) -> Dataset:
    """What highdicom gets for a frame. It would copy the patient, and it refuses cine loops that have no
    frame of reference, as well as retired SOP classes."""
    real = source.file.header
    if missing := [keyword for keyword in _REFERENCES if not real.get(keyword)]:
        raise InputError(f"no DICOM SEG can refer to it: it has no {missing[0]}. Leave out --dicom-seg")
    header = Dataset()
    for keyword in _PATIENT_AND_STUDY:
        setattr(header, keyword, None)
    header.SOPClassUID = uid.UltrasoundImageStorage
    header.SOPInstanceUID = f"2.25.{number}"
    header.StudyInstanceUID = real.StudyInstanceUID
    header.SeriesInstanceUID = real.SeriesInstanceUID
    header.Modality = real.get("Modality") or "OT"
    header.Rows, header.Columns = shape
    if source.plane:
        own_space = uid.generate_uid(entropy_srcs=[real.SeriesInstanceUID, "frame of reference"])
        header.FrameOfReferenceUID = real.get("FrameOfReferenceUID") or own_space
        header.ImagePositionPatient = _decimals(source.plane.position)
        header.ImageOrientationPatient = _decimals(source.plane.orientation)
        header.PixelSpacing = _decimals(source.plane.spacing)
        header.SliceThickness = format_number_as_ds(thickness)
    return header


def _reference(file: DicomFile) -> Dataset:
    reference = Dataset()
    reference.ReferencedSOPClassUID = file.header.SOPClassUID
    reference.ReferencedSOPInstanceUID = file.header.SOPInstanceUID
    return reference


def _refer_to_sources(segmentation: Dataset, source_of: dict[str, _Source]) -> None:
    """In place of their stand-ins, by whose UIDs they are listed."""
    files = dict.fromkeys(source.file for source in source_of.values())
    segmentation.SourceImageSequence = [_reference(file) for file in files]
    segmentation.ReferencedSeriesSequence[0].ReferencedInstanceSequence = [_reference(file) for file in files]
    groups = (*segmentation.SharedFunctionalGroupsSequence, *segmentation.PerFrameFunctionalGroupsSequence)
    derivations = [derivation for group in groups for derivation in group.get("DerivationImageSequence", ())]
    images = [derivation.SourceImageSequence[0] for derivation in derivations]
    # Frames share these items, so all are looked up before any is changed.
    sources = [source_of[image.ReferencedSOPInstanceUID] for image in images]
    for image, source in zip(images, sources, strict=True):
        image.update(_reference(source.file))
        if source.frame is not None:
            image.ReferencedFrameNumber = source.frame + 1


def _copy_from_source(segmentation: Dataset, file: DicomFile, keep_patient: bool) -> None:
    segmentation.PatientOrientation = None
    segmentation.ContentCreatorName = None
    if file.header.get("LossyImageCompression") == "01" or file.syntax in _LOSSY_SYNTAXES:
        segmentation.LossyImageCompression = "01"
        for keyword in ("LossyImageCompressionRatio", "LossyImageCompressionMethod"):
            if file.header.get(keyword):
                segmentation.add(file.header[keyword])
    if keep_patient:
        for keyword in (*_PATIENT_AND_STUDY, *_OPTIONAL_PATIENT_AND_STUDY):
            if file.header.get(keyword):
                # As text, so that it is encoded anew in the SEG's own character set.
                setattr(segmentation, keyword, str(file.header.get(keyword)))


def _segments(classes: Sequence[str], model_hash: str) -> list[highdicom.seg.SegmentDescription]:
    algorithm = highdicom.AlgorithmIdentificationSequence(
        "uctk", codes.DCM.ArtificialIntelligence, model_hash[:16]
    )
    tissue = codes.SCT.Tissue
    return [
        highdicom.seg.SegmentDescription(number, name, tissue, tissue, "AUTOMATIC", algorithm)
        for number, name in enumerate(classes, start=1)
    ]


def write_segmentation(
    item: Item,
    scan: Scan,
    frame: int | None,
    labels: UInt8Array,
    classes: Sequence[str],
    model_hash: str,
    output: Path,
    keep_patient: bool = False,
) -> None:
    """The mask of a DICOM image, of one frame of a clip, or of a whole volume."""
    if scan.kind == "volume":
        assert scan.grid is not None
        labels = scan.grid.as_stored(labels).T
        sources = _volume_sources(item, 1 if item.more_slices else len(labels))
        thickness = float(np.linalg.norm(scan.grid.storage.affine[:3, 2]))
    else:
        sources = [_frame_source(item, scan, frame)]
        thickness = float(sources[0].file.header.get("SliceThickness") or 1)
    shape = labels.shape[-2], labels.shape[-1]
    stand_ins = [
        _stand_in(source, number, shape, thickness) for number, source in enumerate(sources, start=1)
    ]

    # A PACS keeps one object for a UID, so the same mask must get the same one, and another mask another.
    first = sources[0].file
    run = [first.header.SeriesInstanceUID, model_hash, str(keep_patient)]
    content = [first.header.SOPInstanceUID, str(frame), hashlib.sha256(labels.tobytes()).hexdigest()]
    try:
        segmentation = highdicom.seg.Segmentation(
            source_images=stand_ins,
            pixel_array=np.ascontiguousarray(labels),
            segmentation_type="BINARY",
            segment_descriptions=_segments(classes, model_hash),
            series_instance_uid=uid.generate_uid(entropy_srcs=run),
            series_number=_SERIES_NUMBER,
            sop_instance_uid=uid.generate_uid(entropy_srcs=run + content),
            instance_number=(frame or 0) + 1,
            manufacturer="uctk",
            manufacturer_model_name="uctk",
            software_versions=__version__,
            device_serial_number="0",
            omit_empty_frames=bool(labels.any()),
            specific_character_set="ISO_IR 192",
        )
    except (AttributeError, ValueError, TypeError) as error:
        raise InputError(f"no DICOM SEG can be made for it: {first_line(error)}") from error
    stand_in_uids = (header.SOPInstanceUID for header in stand_ins)
    _refer_to_sources(segmentation, dict(zip(stand_in_uids, sources, strict=True)))
    _copy_from_source(segmentation, first, keep_patient)
    segmentation.save_as(output)

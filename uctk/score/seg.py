"""Masks as DICOM SEG, through highdicom. It refers to its source by UID and names no patient."""

from collections.abc import Sequence
from pathlib import Path

import highdicom
import pydicom
from pydicom.sr.codedict import codes
from pydicom.uid import UltrasoundImageStorage, generate_uid

from uctk import __version__
from uctk.core.errors import InputError, first_line
from uctk.core.records import UInt8Array

_KEPT = (
    "SOPClassUID",
    "SOPInstanceUID",
    "StudyInstanceUID",
    "SeriesInstanceUID",
    "Modality",
    "Rows",
    "Columns",
)
_GEOMETRY = (
    "FrameOfReferenceUID",
    "ImagePositionPatient",
    "ImageOrientationPatient",
    "PixelSpacing",
    "SliceThickness",
)
_REQUIRED_BUT_EMPTY = (
    "PatientID", "PatientName", "PatientBirthDate", "PatientSex", "AccessionNumber", "StudyID", "StudyDate",
    "StudyTime", "ReferringPhysicianName",
)  # fmt: skip


def _stand_in(source: pydicom.Dataset) -> pydicom.Dataset:
    """What highdicom gets for a source. It would copy the patient, and it refuses cine loops that
    have no frame of reference, as well as retired SOP classes."""
    header = pydicom.Dataset()
    placed = all(source.get(keyword) for keyword in _GEOMETRY)
    for keyword in _KEPT + _GEOMETRY * placed:
        setattr(header, keyword, getattr(source, keyword))
    for keyword in _REQUIRED_BUT_EMPTY:
        setattr(header, keyword, None)
    header.SOPClassUID = UltrasoundImageStorage
    return header


def write_seg(
    path: Path, frame: int | None, labels: UInt8Array, classes: Sequence[str], model_hash: str, output: Path
) -> None:
    """The mask of the DICOM image at `path`, or of one of its frames."""
    source = pydicom.dcmread(path, stop_before_pixels=True)
    algorithm = highdicom.AlgorithmIdentificationSequence(
        "uctk", codes.DCM.ArtificialIntelligence, model_hash[:16]
    )
    tissue = codes.SCT.Tissue
    try:
        header = _stand_in(source)
        segments = [
            highdicom.seg.SegmentDescription(number, name, tissue, tissue, "AUTOMATIC", algorithm)
            for number, name in enumerate(classes, start=1)
        ]
        segmentation = highdicom.seg.Segmentation(
            source_images=[header],
            pixel_array=labels,
            segmentation_type="BINARY",
            segment_descriptions=segments,
            series_instance_uid=generate_uid(entropy_srcs=[header.SeriesInstanceUID, model_hash, "series"]),
            series_number=300,
            sop_instance_uid=generate_uid(entropy_srcs=[header.SOPInstanceUID, model_hash, str(frame)]),
            instance_number=(frame or 0) + 1,
            manufacturer="uctk",
            manufacturer_model_name="uctk",
            software_versions=__version__,
            device_serial_number="0",
            omit_empty_frames=bool(labels.any()),
        )
    except (AttributeError, ValueError, TypeError) as error:
        raise InputError(f"no DICOM SEG can be made for it: {first_line(error)}") from error
    for element in segmentation.iterall():
        if element.keyword == "ReferencedSOPClassUID":
            element.value = source.SOPClassUID
    if frame is not None:
        for group in segmentation.PerFrameFunctionalGroupsSequence:
            group.DerivationImageSequence[0].SourceImageSequence[0].ReferencedFrameNumber = frame + 1
    segmentation.save_as(output)

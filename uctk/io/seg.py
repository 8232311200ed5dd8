"""Masks as DICOM SEG, through highdicom. It refers to its source by UID and names no patient."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import highdicom
import numpy as np
import pydicom
from PIL import Image
from pydicom.sr.codedict import codes
from pydicom.uid import generate_uid

from uctk import __version__
from uctk.errors import InputError, first_line

_KEPT = (
    "SOPClassUID", "SOPInstanceUID", "StudyInstanceUID", "SeriesInstanceUID", "Modality", "Rows", "Columns",
    "NumberOfFrames", "FrameOfReferenceUID", "ImagePositionPatient", "ImageOrientationPatient",
    "PixelSpacing", "SliceThickness", "LossyImageCompression",
)  # fmt: skip
_REQUIRED_BUT_EMPTY = (
    "PatientID", "PatientName", "PatientBirthDate", "PatientSex", "AccessionNumber", "StudyID", "StudyDate",
    "StudyTime", "ReferringPhysicianName",
)  # fmt: skip


def _anonymous(path: Path) -> pydicom.Dataset:
    """highdicom copies the patient and the study from its source, so it gets one that has neither."""
    header = pydicom.dcmread(path, stop_before_pixels=True, specific_tags=list(_KEPT))
    for keyword in _REQUIRED_BUT_EMPTY:
        setattr(header, keyword, None)
    return header


def write_seg(
    source: Path, masks: Mapping[int, Path], classes: Sequence[str], model_hash: str, output: Path
) -> None:
    """`masks` are the PNG files of the frames that were scored."""
    header = _anonymous(source)
    labels = np.zeros((int(header.get("NumberOfFrames") or 1), header.Rows, header.Columns), np.uint8)
    for index, path in masks.items():
        with Image.open(path) as mask:
            labels[index] = np.minimum(np.asarray(mask), len(classes))
    algorithm = highdicom.AlgorithmIdentificationSequence(
        "uctk", codes.DCM.ArtificialIntelligence, model_hash[:16]
    )
    segments = [
        highdicom.seg.SegmentDescription(
            number, name, codes.SCT.Tissue, codes.SCT.Tissue, "AUTOMATIC", algorithm
        )
        for number, name in enumerate(classes, start=1)
    ]
    try:
        segmentation = highdicom.seg.Segmentation(
            source_images=[header],
            pixel_array=labels,
            segmentation_type="BINARY",
            segment_descriptions=segments,
            series_instance_uid=generate_uid(entropy_srcs=[header.SeriesInstanceUID, model_hash, "series"]),
            series_number=300,
            sop_instance_uid=generate_uid(entropy_srcs=[header.SOPInstanceUID, model_hash, str(list(masks))]),
            instance_number=1,
            manufacturer="uctk",
            manufacturer_model_name="uctk",
            software_versions=__version__,
            device_serial_number="0",
            omit_empty_frames=bool(labels.any()),
        )
    except (AttributeError, ValueError, TypeError) as error:
        raise InputError(f"no DICOM SEG can be made for it: {first_line(error)}") from error
    segmentation.save_as(output)

"""Which scanner made a DICOM file, and in which month. Neither comes from a tag about the patient."""

import re
from pathlib import Path

from uctk.data.readers.dicom.file import DicomFile

_DATES = ("AcquisitionDateTime", "AcquisitionDate", "ContentDate", "SeriesDate", "StudyDate")
_MONTH = re.compile(r"([12]\d{3})[.-]?(0[1-9]|1[0-2])")  # ACR-NEMA wrote dots.


def acquisition(path: Path) -> dict[str, str | None]:
    """The `scanner` and the `month`, each None where the file does not say."""
    header = DicomFile(path).header

    def text(keyword: str) -> str:
        return " ".join(str(header.get(keyword) or "").split())

    model = text("ManufacturerModelName")
    dates = (_MONTH.match(text(keyword)) for keyword in _DATES)
    return {
        "scanner": model or text("Manufacturer") or None,
        "month": next((f"{date[1]}-{date[2]}" for date in dates if date), None),
    }

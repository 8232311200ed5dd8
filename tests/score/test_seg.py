import json
import socket
import subprocess
import urllib.request

import highdicom
import imagecodecs
import numpy as np
import pydicom
import pytest
from pydicom import uid

from tests.data.readers.support import CINE, IMAGE, needs, write_coded, write_enhanced, write_series
from tests.support import write_dicom
from uctk import InputError
from uctk.data.datasets.item import Item
from uctk.data.readers.scans import open_scan
from uctk.score.seg import write_segmentation

LABELS = np.digitize(CINE, [40, 70]).astype(np.uint8)
LABELS[2] = 0
CLASSES = ("Läsion", "囊肿")
SAGITTAL = (0, 1, 0, 0, 0, -1)


def segment(paths, frame, labels, keep_patient=False):
    """`labels` lie as the files' frames are stored."""
    first, *others = sorted(path.name for path in paths)
    item = Item(paths[0].parent, first, more_slices=tuple(others))
    scan, output = open_scan(item), paths[0].parent.parent / "seg.dcm"
    if scan.kind == "volume":
        labels = scan.grid.as_slices(labels.T)
    write_segmentation(item, scan, frame, labels, CLASSES, "ab" * 32, output, keep_patient)
    return output


SOURCES = {
    "image": lambda path: ([write_dicom(path, IMAGE, region=(10, 20, 99, 79))], None, LABELS[0]),
    "nothing found": lambda path: ([write_dicom(path, IMAGE)], None, LABELS[2]),
    "tracked": lambda path: ([write_dicom(path, IMAGE, FrameOfReferenceUID="1.2.3")], None, LABELS[0]),
    "lossy": lambda path: (
        [write_coded(path, [imagecodecs.jpeg8_encode(IMAGE)], uid.JPEGBaseline8Bit)],
        None,
        LABELS[0],
    ),
    "cine": lambda path: ([write_dicom(path, CINE, frames=6)], 3, LABELS[3]),
    "series": lambda path: (write_series(path.parent, CINE, orientation=SAGITTAL), None, LABELS),
    "enhanced": lambda path: ([write_enhanced(path, CINE, [0, 3, 6, 9, 12, 15])], None, LABELS),
}


@pytest.mark.parametrize("source", SOURCES)
def test_each_mask_refers_to_its_own_frame_and_names_no_patient(tmp_path, source):
    paths, frame, labels = SOURCES[source](tmp_path / "in/a.dcm")
    output = segment(paths, frame, labels)
    segmentation = highdicom.seg.segread(output)
    uids = [pydicom.dcmread(path).SOPInstanceUID for path in paths]
    options = {"combine_segments": True, "assert_missing_frames_are_empty": True}
    if source in ("cine", "enhanced"):
        stored = segmentation.get_pixels_by_source_frame(uids[0], [4] if frame else range(1, 7), **options)
    else:
        stored = segmentation.get_pixels_by_source_instance(uids, **options)
    assert (stored == labels).all() and b"SECRET" not in output.read_bytes()
    assert tuple(each.SegmentLabel for each in segmentation.SegmentSequence) == CLASSES
    assert segmentation.LossyImageCompression == ("01" if source == "lossy" else "00")


@needs("dciodvfy")
@pytest.mark.parametrize("keep_patient", [False, True])
@pytest.mark.parametrize("source", SOURCES)
def test_the_validator_finds_no_error(tmp_path, source, keep_patient):
    output = segment(*SOURCES[source](tmp_path / "in/a.dcm"), keep_patient)
    lines = subprocess.run(["dciodvfy", output], capture_output=True, text=True).stderr.splitlines()
    assert "Segmentation" in lines and [line for line in lines if line.startswith("Error")] == []


def test_a_mask_keeps_its_uid_until_it_changes(tmp_path):
    paths = [write_dicom(tmp_path / "in/a.dcm", IMAGE)]
    uids = [
        pydicom.dcmread(segment(paths, None, LABELS[index], keep_patient)).SOPInstanceUID
        for index, keep_patient in [(0, False), (0, False), (1, False), (0, True)]
    ]
    assert uids[0] == uids[1] and len(set(uids)) == 3


def test_a_source_with_no_study_is_an_error(tmp_path):
    with pytest.raises(InputError, match="no StudyInstanceUID"):
        segment([write_dicom(tmp_path / "in/a.dcm", IMAGE, StudyInstanceUID=None)], None, LABELS[0])


@pytest.fixture
def orthanc(tmp_path):
    """Asks an archive of the test's own. It answers only this machine, and its DICOM port is closed."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    folders = dict.fromkeys(("StorageDirectory", "IndexDirectory"), str(tmp_path / "archive"))
    settings = {"HttpPort": port, "HttpBindAddresses": ["127.0.0.1"], "RemoteAccessAllowed": False}
    (tmp_path / "orthanc.json").write_text(json.dumps({"DicomServerEnabled": False, **settings, **folders}))
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def ask(route, data=None):
        with opener.open(f"http://127.0.0.1:{port}/{route}", data, timeout=30) as answer:
            return json.load(answer)

    with subprocess.Popen(
        ["Orthanc", tmp_path / "orthanc.json"], stderr=subprocess.PIPE, text=True
    ) as server:
        try:
            assert any("Orthanc has started" in line for line in server.stderr)
            yield ask
        finally:
            server.kill()


@needs("Orthanc")
def test_a_pacs_files_it_with_its_source_on_request(tmp_path, orthanc):
    tags = {"SpecificCharacterSet": "ISO_IR 100", "PatientName": "Prüfung^Émile", "StudyDate": "20200102"}
    source = write_dicom(tmp_path / "in/a.dcm", IMAGE, **tags)
    original = orthanc("instances", source.read_bytes())
    kept = orthanc("instances", segment([source], None, LABELS[0], keep_patient=True).read_bytes())
    anonymous = orthanc("instances", segment([source], None, LABELS[0]).read_bytes())
    assert (kept["ParentPatient"], kept["ParentStudy"]) == (
        original["ParentPatient"],
        original["ParentStudy"],
    )
    assert orthanc(f"instances/{kept['ID']}/simplified-tags")["PatientName"] == tags["PatientName"]
    assert anonymous["ParentPatient"] != original["ParentPatient"]

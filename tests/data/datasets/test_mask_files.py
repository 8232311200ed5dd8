import nibabel
import nrrd
import numpy as np
import pytest
from pydicom import uid

from tests.data.datasets.support import BOTH, FIRST, HEIGHT, SECOND, WIDTH, assert_truth, speckle, truth
from tests.support import cli, save, table, write_dicom, write_video, write_volume
from uctk import InputError, UctkError
from uctk.data.datasets.discover import discover
from uctk.data.readers.scans import scan_files
from uctk.settings import InputSettings

TWO = ("benign", "malignant")


def write_nifti(path, frames):
    nibabel.save(nibabel.Nifti1Image(np.asarray(frames).T, np.diag([-1, -1, 1, 1])), path)


def write_mhd(path, pixels):
    raw = path.with_suffix(".raw")
    raw.write_bytes(pixels.tobytes())
    header = f"ObjectType = Image\nNDims = 2\nDimSize = {WIDTH} {HEIGHT}\nElementType = MET_UCHAR\n"
    path.write_text(f"{header}ElementDataFile = {raw.name}\n")


def test_a_dicom_image_is_compared_with_a_nifti_mask(tmp_path, model):
    write_dicom(tmp_path / "in/a.dcm", speckle())
    write_nifti(tmp_path / "in/a_mask.nii.gz", [FIRST])
    assert_truth(truth(tmp_path / "in"), FIRST)
    cli("evaluate", tmp_path / "in", "--model", model, "-o", tmp_path / "out")
    assert [row["true_px"] for row in table(tmp_path / "out/scores.csv")] == [str(FIRST.sum())]


def test_images_and_masks_may_each_have_any_format(tmp_path):
    write_mhd(tmp_path / "a.mhd", speckle())
    save(tmp_path / "a_gt.png", BOTH)
    save(tmp_path / "b.png", speckle())
    write_mhd(tmp_path / "b_gt.mhd", BOTH)
    assert_truth(truth(tmp_path, TWO), BOTH, BOTH)
    listing = discover(tmp_path, InputSettings())
    assert [scan_files(item) for item in listing.items] == [("a.mhd", "a.raw"), ("b.png",)]
    assert listing.left_out == {"masks": 2}


def test_a_video_has_a_volume_of_masks_as_long_as_itself(tmp_path):
    write_video(tmp_path / "a.avi", [speckle(seed) for seed in range(3)])
    write_nifti(tmp_path / "a_mask.nii.gz", [FIRST, 2 * SECOND, BOTH])
    assert_truth(truth(tmp_path, TWO, frame=1), 2 * SECOND)
    write_nifti(tmp_path / "a_mask.nii.gz", [FIRST, BOTH])
    with pytest.raises(InputError, match="has 2 frame"):
        truth(tmp_path, TWO)


def test_slicer_segments_are_matched_by_name(tmp_path):
    space = {"space": "left-posterior-superior", "space directions": np.eye(3), "space origin": np.zeros(3)}
    nrrd.write(str(tmp_path / "a.nrrd"), np.stack([speckle(seed) for seed in range(3)]).T, dict(space))
    for index, name in enumerate(("Malignant", "benign")):
        space |= {
            f"Segment{index}_Name": name,
            f"Segment{index}_LabelValue": index + 1,
            f"Segment{index}_Layer": 0,
        }
    nrrd.write(str(tmp_path / "a.seg.nrrd"), np.stack([0 * BOTH, BOTH, 0 * BOTH]).T, space)
    assert_truth(truth(tmp_path, TWO, frame=1), 2 * FIRST + SECOND)
    with pytest.raises(UctkError, match="'Malignant'"):
        truth(tmp_path, ("benign", "cyst"))


@pytest.mark.parametrize("mask", ["case1_mask.nii.gz", "labels/case1.nii.gz", "case1/mask.nii.gz"])
def test_a_series_has_the_mask_that_is_named_after_its_folder(tmp_path, mask):
    tags = {"SeriesInstanceUID": uid.generate_uid(), "SOPClassUID": uid.MRImageStorage, "Modality": "MR"}
    tags |= {"ImageOrientationPatient": [1, 0, 0, 0, 1, 0], "PixelSpacing": [0.5, 0.5]}
    for index in range(3):
        position = [-10, -20, 30 + 3 * index]
        write_dicom(tmp_path / f"case1/{index}.dcm", speckle(index), ImagePositionPatient=position, **tags)
    write_volume(tmp_path / mask, [FIRST, 2 * SECOND, BOTH])
    assert_truth(truth(tmp_path, TWO, frame=1), 2 * SECOND)

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk

from tests.data.readers.support import CINE, IMAGE, write_enhanced, write_series
from tests.support import frames_of, write_dicom
from uctk import InputError
from uctk.data.datasets.item import Item
from uctk.data.readers.scans import group_series, is_volume, open_scan, read_volume_mask, scan_files

SLICES = CINE.astype(np.uint16) * 5
OBLIQUE = (0.8, 0.6, 0, 0, 0, -1)


def volumes_in(folder):
    groups = group_series(folder, [path.name for path in folder.iterdir()])
    return [Item(folder, first, more_slices=others) for first, others in groups.items()]


def slices_of(item):
    return np.stack([frame.load() for frame in open_scan(item).frames(1)])


@pytest.mark.parametrize(
    "orientation", [(1, 0, 0, 0, 1, 0), (0, 1, 0, 0, 0, -1), (-1, 0, 0, 0, 1, 0), OBLIQUE]
)
def test_a_series_is_the_volume_that_itk_makes_of_it(tmp_path, orientation):
    paths = write_series(tmp_path / "in", SLICES, orientation=orientation)
    converted = sitk.ReadImage(paths)
    sitk.WriteImage(converted, tmp_path / "a.nii")
    sitk.WriteImage(converted > 400, tmp_path / "mask.nrrd")
    (item,) = volumes_in(tmp_path / "in")
    scan, (expected_scan, expected) = open_scan(item), frames_of(tmp_path / "a.nii")
    assert is_volume(item) and (slices_of(item) == expected).all()
    assert scan.geometry.spacing == pytest.approx(expected_scan.geometry.spacing)
    assert scan.grid.voxel_mm3 == pytest.approx(0.6, rel=1e-4)

    mask = read_volume_mask(tmp_path / "mask.nrrd", scan).values[..., 0]
    scan.grid.write(mask, tmp_path / f"result{scan.grid.suffix}")
    written, source = nibabel.load(tmp_path / "result.nii.gz"), nibabel.load(tmp_path / "a.nii")
    assert (written.get_fdata() == (source.get_fdata() > 400)).all()
    assert written.affine == pytest.approx(source.affine, abs=1e-3)


def test_one_folder_may_hold_several_series_and_ultrasound(tmp_path):
    first = write_series(tmp_path, SLICES, prefix="a")
    second = write_series(tmp_path, SLICES[:3], prefix="b")
    write_series(tmp_path, SLICES[:3], heights=[0, 0, 0], prefix="in time")
    write_dicom(tmp_path / "us1", IMAGE, SeriesInstanceUID="1.2.3")
    write_dicom(tmp_path / "us2", IMAGE, SeriesInstanceUID="1.2.3")
    (tmp_path / "damaged.dcm").write_bytes(first[0].read_bytes()[:300])
    assert [scan_files(item) for item in volumes_in(tmp_path)] == [
        tuple(sorted(path.name for path in paths)) for paths in (first, second)
    ]


@pytest.mark.parametrize("heights", [[0, 3, 6, 0, 3, 6], [0, 0, 3, 3, 6, 6]])
def test_each_phase_is_a_volume(tmp_path, heights):
    paths = write_series(tmp_path, SLICES, heights)
    phases = (paths[:3], paths[3:]) if heights[1] else (paths[::2], paths[1::2])
    assert {frozenset(scan_files(item)) for item in volumes_in(tmp_path)} == {
        frozenset(path.name for path in phase) for phase in phases
    }


@pytest.mark.parametrize("heights", [[0, 3, 6, 12, 15, 18], [0, 3, 3, 6, 9, 12]])
def test_a_missing_or_doubled_slice_is_an_error(tmp_path, heights):
    write_series(tmp_path, SLICES, heights)
    with pytest.raises(InputError, match="missing or there twice"):
        open_scan(*volumes_in(tmp_path))


def test_a_window_that_all_slices_share_is_applied(tmp_path):
    tags = {"RescaleSlope": 0.2, "RescaleIntercept": -100, "WindowCenter": 28, "WindowWidth": 256}
    write_series(tmp_path, SLICES, **tags)
    assert (slices_of(*volumes_in(tmp_path))[..., 0] == CINE).all()


def test_enhanced_frames_are_a_volume_only_if_they_lie_side_by_side(tmp_path):
    write_series(tmp_path / "series", SLICES)
    scan, slices = frames_of(write_enhanced(tmp_path / "a.dcm", SLICES[::-1], [15, 12, 9, 6, 3, 0]))
    assert (scan.kind, scan.geometry.spacing, scan.geometry.thickness) == ("volume", (0.5, 0.4), 3)
    assert (slices == slices_of(*volumes_in(tmp_path / "series"))).all()
    for heights in (None, [2] * 6, [0, 3, 6, 0, 3, 6]):
        scan, frames = frames_of(write_enhanced(tmp_path / "a.dcm", SLICES, heights))
        assert (scan.kind, scan.geometry.spacing, len(frames)) == ("clip", (0.5, 0.4), 6)


def test_the_mask_of_one_slice_is_placed_by_its_affine(tmp_path):
    (path,) = write_series(tmp_path, SLICES[:1], orientation=OBLIQUE)
    sitk.WriteImage(sitk.ReadImage(path) > 400, tmp_path / "mask.nii")
    nibabel.save(nibabel.as_closest_canonical(nibabel.load(tmp_path / "mask.nii")), tmp_path / "turned.nii")
    for name in ("mask.nii", "turned.nii"):
        assert (
            read_volume_mask(tmp_path / name, frames_of(path)[0]).values[0, ..., 0] == (SLICES[0] > 400)
        ).all()

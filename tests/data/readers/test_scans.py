"""A folder of every kind of file, from the command line."""

import sys
from pathlib import Path

import highdicom
import nibabel
import numpy as np
import pytest
from PIL import Image

import uctk
from tests.data.readers.support import CINE, IMAGE, ffmpeg, needs, write_itk, write_nifti, write_series
from tests.support import cli, frames_of, save, small_phantom, table, write_dicom
from uctk.data.readers.scans import sniff

TRUTH = np.stack([small_phantom(seed)[1] for seed in (1, 2, 3, 5, 6, 7)])


def agreement(folder, name, reference="a.png"):
    first, second = (np.asarray(Image.open(folder / f"masks/{each}.png")) > 0 for each in (name, reference))
    return 2 * (first & second).sum() / (first.sum() + second.sum())


@needs("ffmpeg")
def test_a_picture_gives_the_same_mask_in_every_format(model, tmp_path):
    source, out = tmp_path / "in", tmp_path / "out"
    for name in ("a.png", "b.webp", "c.jfif"):
        save(source / name, IMAGE, quality=95)
    exact = [write_itk(source / name, IMAGE).name for name in ("d.mha", "e.mhd", "f.nrrd", "g.nhdr", "h.nii")]
    clips = ["i.wmv", "j.mkv", "k.webm", "l.mpg"]
    for name in clips:
        ffmpeg("-b:v", "5M", "-pix_fmt", "yuv420p", source / name, frames=CINE[:2])
    assert "other files" not in cli("score", source, "--model", model, "-o", out)
    assert len(table(out / "scores.csv")) == 3 + len(exact) + 2 * len(clips)
    assert [agreement(out, name) for name in exact] == [1] * len(exact)
    assert (
        min(agreement(out, name) for name in ("b.webp", "c.jfif", *(f"{clip}/000000" for clip in clips)))
        > 0.9
    )


def test_what_looks_like_a_scan_and_is_not_read_is_an_error_row(model, tmp_path):
    save(tmp_path / "in/a.png", IMAGE)
    files = {
        "b.heic": b"\0\0\0\x18ftypheic",
        "c.vol": b"KRETZFILE",
        "d.dcm.gz": b"",
        "e.wmv": b"",
        "f": b"\x89PNG\r\n",
    }
    for name, data in {**files, "notes.txt": b"BMI 22", "code.ts": b"let a = 1"}.items():
        (tmp_path / "in" / name).write_bytes(data)
    assert "2 other files" in cli("score", tmp_path / "in", "--model", model, "-o", tmp_path / "out", code=1)
    errors = {
        row["path"]: row["reason"] for row in table(tmp_path / "out/scores.csv") if row["status"] == "error"
    }
    assert errors.keys() == files.keys()
    assert (
        "Save it as PNG" in errors["b.heic"]
        and "as DICOM" in errors["c.vol"]
        and "Unpack" in errors["d.dcm.gz"]
    )


@pytest.mark.parametrize(
    "start", [b"", b"GE scanner notes\n" * 99, b"G" * 2000, bytes(2000), b"%PDF-1.7", b"PK\3\4"]
)
def test_other_files_are_no_inputs(tmp_path, start):
    (tmp_path / "file").write_bytes(start)
    assert sniff(tmp_path / "file") is None


def test_a_series_is_scored_as_its_nifti_is(model, tmp_path):
    source, out = tmp_path / "in", tmp_path / "out"
    write_series(source / "case", CINE)
    affine = nibabel.affines.from_matvec(np.diag([-0.4, -0.5, 3]), [10, 20, 30])
    write_nifti(source / "same.nii.gz", CINE.T, affine)
    for name in ("case_mask.nii.gz", "same_mask.nii.gz"):
        write_nifti(source / name, TRUTH.T, affine)
    cli("evaluate", source, "--model", model, "-o", out, "--dicom-seg", "--seg-keep-patient")
    series, same = sorted(table(out / "scores.csv"), key=lambda row: row["path"])
    assert (series["path"], series["dice"]) == ("case/IM0", same["dice"]) and float(same["dice"]) > 0.5
    written = nibabel.load(out / series["mask"])
    assert (written.get_fdata() == nibabel.load(out / same["mask"]).get_fdata()).all()
    assert float(series["volume_mm3"]) == pytest.approx(written.get_fdata().sum() * 0.6)
    segmentation = highdicom.seg.segread(out / "seg/case/IM0.dcm")
    assert (
        segmentation.pixel_array.sum() == written.get_fdata().sum() and segmentation.PatientID == "SECRET-ID"
    )


def test_volume_files_are_masks_of_pictures_and_clips(model, tmp_path):
    source = write_dicom(tmp_path / "in/a.dcm", IMAGE).parent
    write_nifti(source / "a_mask.nii.gz", TRUTH[:1].T)
    write_itk(source / "b_sequence.mhd", CINE)
    write_itk(source / "b_sequence_gt.mhd", TRUTH)
    cli("evaluate", source, "--model", model, "-o", tmp_path / "out")
    areas = {(row["path"], row["frame"]): int(row["true_px"]) for row in table(tmp_path / "out/scores.csv")}
    of_clip = {("b_sequence.mhd", str(index)): mask.sum() for index, mask in enumerate(TRUTH)}
    assert areas == {("a.dcm", ""): TRUTH[0].sum(), **of_clip}


def test_an_ordinary_png_passes_through_two_readers_and_its_decoder(tmp_path):
    path, files = save(tmp_path / "a.png", IMAGE), set()
    sys.setprofile(lambda frame, event, argument: files.add(Path(frame.f_code.co_filename)))
    try:
        frames_of(path)
    finally:
        sys.setprofile(None)
    assert {file.name for file in files if Path(uctk.__file__).parent in file.parents} == {
        "scans.py",
        "image.py",
        "pictures.py",
    }

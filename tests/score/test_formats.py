"""Clips, DICOM and volumes, through every command."""

import gzip

import highdicom
import nibabel
import numpy as np
import pytest
from medpy.metric import binary
from PIL import Image
from pydicom import uid

import uctk
from tests.support import (
    TINY,
    cli,
    outputs,
    save,
    small_phantom,
    table,
    write_dicom,
    write_video,
    write_volume,
)
from uctk.settings import TrainSettings

IMAGES, MASKS = (np.stack(part) for part in zip(*map(small_phantom, (1, 2, 3, 5, 6)), strict=True))


def test_dicom_is_cropped_measured_and_anonymous(model, tmp_path):
    screen = np.pad(IMAGES, ((0, 0), (30, 10), (50, 20)), constant_values=20)
    region = (50, 30, 50 + 111, 30 + 95)
    write_dicom(tmp_path / "in/IM1", screen[0], region=region)
    write_dicom(tmp_path / "in/cine.dcm", screen, frames=5, region=region)
    write_dicom(tmp_path / "in/DICOMDIR", None, SOPClassUID=uid.MediaStorageDirectoryStorage)
    out = tmp_path / "out"
    assert "1 no image" in cli(
        "score", tmp_path / "in", "--model", model, "-o", out, "--dicom-seg", "--stride", 2
    )

    found = {(row["path"], row["frame"]): row for row in table(out / "scores.csv")}
    assert set(found) == {("IM1", ""), ("cine.dcm", "0"), ("cine.dcm", "2"), ("cine.dcm", "4")}
    mask = np.pad(uctk.load(model, device="cpu").predict(IMAGES[0]).mask, ((30, 10), (50, 20)))
    assert (np.asarray(Image.open(out / "masks/IM1.png")) == mask * 255).all()
    assert float(found["IM1", ""]["area_mm2"]) == pytest.approx(mask.sum() * 0.1)
    assert [(row["path"], row["frames"]) for row in table(out / "clips.csv")] == [("cine.dcm", "3")]
    assert (highdicom.seg.segread(out / "seg/IM1.dcm").pixel_array == mask).all()
    third = highdicom.seg.segread(out / "seg/cine.dcm/000002.dcm")
    (source,) = third.PerFrameFunctionalGroupsSequence[0].DerivationImageSequence[0].SourceImageSequence
    assert (source.ReferencedFrameNumber, source.ReferencedSOPClassUID) == (
        3,
        uid.UltrasoundMultiFrameImageStorage,
    )
    assert (third.pixel_array * 255 == np.asarray(Image.open(out / "masks/cine.dcm/000002.png"))).all()
    assert not any(b"SECRET" in path.read_bytes() for path in out.rglob("*") if path.is_file())


def test_a_clip_is_compared_on_the_frames_that_have_masks(model, tmp_path):
    write_video(tmp_path / "in/clip.avi", list(IMAGES))
    for index in (1, 3):
        save(tmp_path / f"in/clip_mask/frame_{index:06d}.png", MASKS[index])
    cli("evaluate", tmp_path / "in", "--model", model, "-o", tmp_path / "out")
    dice = {int(row["frame"]): row["dice"] for row in table(tmp_path / "out/scores.csv")}
    assert [bool(dice[index]) for index in range(5)] == [False, True, False, True, False] and float(
        dice[1]
    ) > 0.7


def test_a_volume_is_scored_whole_whatever_its_orientation(model, tmp_path):
    source, out = tmp_path / "in", tmp_path / "out"
    write_volume(source / "a.nii.gz", IMAGES.astype(int) * 7 - 300)
    write_volume(source / "a_gt.nii.gz", MASKS)
    for suffix in ("", "_gt"):
        turned = nibabel.load(source / f"a{suffix}.nii.gz").as_reoriented([[2, -1], [0, 1], [1, -1]])
        turned.header["descrip"] = b"SECRET"
        nibabel.save(turned, source / f"b{suffix}.nii.gz")
    cli("evaluate", source, "--model", model, "-o", out)

    a, b = table(out / "scores.csv")
    assert (
        all(a[key] == b[key] for key in ("segment_entropy", "dice", "hd95_mm", "volume_mm3"))
        and float(a["dice"]) > 0.6
    )
    for row in (a, b):
        written, truth = (
            nibabel.load(out / row["mask"]),
            nibabel.load(source / row["path"].replace(".nii", "_gt.nii")),
        )
        assert (written.affine == truth.affine).all() and b"SECRET" not in gzip.decompress(
            (out / row["mask"]).read_bytes()
        )
        assert float(row["dice"]) == pytest.approx(
            binary.dc(written.get_fdata(), truth.get_fdata()), abs=1e-5
        )
        assert float(row["hd95_mm"]) == pytest.approx(
            binary.hd95(written.get_fdata(), truth.get_fdata(), truth.header.get_zooms()), rel=1e-4
        )
        assert float(row["volume_mm3"]) == pytest.approx(written.get_fdata().sum() * 0.75)

    write_volume(source / "a_gt.nii.gz", MASKS, steps=(-0.5, 0.5, 3))
    assert "affines differ" in cli("evaluate", source, "--model", model, "-o", out, code=1)


def test_volumes_of_two_channels_train_calibrate_and_score(tmp_path, model):
    for patient in range(24):
        folder = tmp_path / ("data" if patient < 12 else "others")
        images, masks = (
            np.stack(part) for part in zip(*(small_phantom(3 * patient + i) for i in range(3)), strict=True)
        )
        write_volume(folder / f"imagesTr/p{patient}_0000.nii.gz", images)
        write_volume(folder / f"imagesTr/p{patient}_0001.nii.gz", 255 - images)
        write_volume(folder / f"labelsTr/p{patient}.nii.gz", masks + masks * (np.arange(112) > 56))
    recipe = TrainSettings(**TINY, size=(64,), spacing=0.8, epochs=12, learning_rate=1e-2, device="cpu")
    summary = uctk.train_model(tmp_path / "data", tmp_path / "run", recipe)
    spec = uctk.load(tmp_path / "run/model.onnx", device="cpu").spec
    assert (spec.channels, len(spec.classes), spec.spacing, summary.metrics["rows"]) == (2, 2, 0.8, 4)
    report = uctk.calibrate_model(tmp_path / "others", tmp_path / "c.onnx", tmp_path / "run/model.onnx")
    assert report.groups == 12
    assert "2 channel(s) and the model takes 1" in cli(
        "score", tmp_path / "data", "--model", model, "-o", tmp_path / "out", code=1
    )


def test_clips_train_and_calibrate(tmp_path, model):
    for clip in range(10):
        images, masks = zip(*(small_phantom(4 * clip + i) for i in (1, 2)), strict=True)
        write_dicom(tmp_path / f"data/{clip}.dcm", np.stack(images), frames=2, PatientID=str(clip))
        save(
            tmp_path / f"data/{clip}_mask.tif",
            masks[0],
            save_all=True,
            append_images=[Image.fromarray(masks[1])],
        )
    assert (
        uctk.calibrate_model(tmp_path / "data", tmp_path / "c.onnx", model).classes["lesion"].fit.cases == 10
    )
    summary = uctk.train_model(
        tmp_path / "data", tmp_path / "run", TrainSettings(**TINY, size=(64,), epochs=1, device="cpu")
    )
    assert summary.metrics["rows"] == 4 and not any(
        b"SECRET" in data for data in outputs(tmp_path / "run").values()
    )


@pytest.mark.parametrize("kind", ["dicom", "video", "pngsuite"])
def test_every_real_file_is_scored(shared, model, tmp_path, kind):
    folder = shared / "data/formats" / kind
    cli("score", folder, "--model", model, "-o", tmp_path, "--stride", 5, "--dicom-seg")
    assert {row["path"] for row in table(tmp_path / "scores.csv")} == {path.name for path in folder.iterdir()}

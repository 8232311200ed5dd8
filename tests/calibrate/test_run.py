"""What `uctk calibrate` leaves out, what it keeps, and what it refuses to claim."""

import itertools
import shutil

import numpy as np
import pytest
from msgspec.structs import replace

import uctk
from tests.support import cli, save, small_phantom, table, write_dicom, write_phantoms
from uctk.calibrate.audit import store_audit_threshold
from uctk.calibrate.cases import collect
from uctk.calibrate.fallback import no_looser
from uctk.calibrate.run import uncalibrated
from uctk.core.calibration import QualityFit
from uctk.core.model_file import ModelFile
from uctk.core.parallel import silent
from uctk.core.records import IGNORE
from uctk.data.datasets.discover import discover
from uctk.data.datasets.masks import GroundTruth, LabelDecoder
from uctk.settings import CalibrateSettings, GroupSettings, InputSettings, RuntimeSettings

EASY = ("--min-dice", 0.3, "--risk", 0.3)


def accepted(folder, model, output):
    said = cli("score", folder, "--model", model, "-o", output, "--no-report")
    return {row["path"] for row in table(output / "scores.csv") if row["status"] == "ok"}, said


def test_a_failed_calibration_accepts_nothing_new_and_claims_nothing(calibrated, tmp_path):
    before = ModelFile.read(calibrated)
    strict = replace(before.spec.calibration.quality["lesion"], threshold=0.15)
    fits = replace(before.spec.calibration, quality={"lesion": strict})
    before.spec = replace(before.spec, calibration=fits, adaptive_calibration=fits)
    before.write(tmp_path / "before.onnx")
    data = write_phantoms(tmp_path / "data", range(12))
    for seed in range(12, 24):  # another scanner
        image, mask = small_phantom(seed)
        save(data / f"p{seed}.png", image // 2)
        save(data / f"p{seed}_mask.png", mask * 255)
    said = cli(
        "calibrate",
        data,
        "--model",
        tmp_path / "before.onnx",
        "-o",
        tmp_path / "after.onnx",
        "--one-per-patient",
    )
    assert all(
        part in said for part in ("NOT CERTIFIED", "bad among them", "earlier reference", "ore patients")
    )
    after = ModelFile.read(tmp_path / "after.onnx").spec
    for calibration in (after.calibration, after.adaptive_calibration):
        fit = calibration.quality["lesion"]
        assert (fit.threshold, fit.is_certified, calibration.ood) == (0.15, False, fits.ood)
    now, said = accepted(data, tmp_path / "after.onnx", tmp_path / "now")
    assert now == accepted(data, tmp_path / "before.onnx", tmp_path / "then")[0]
    assert "not certified" in said and "Certified" not in said


def test_no_mix_of_thresholds_gives_a_looser_one():
    fits = [None] + [
        QualityFit("a", (), (), None, "segment_entropy", t, 1) for t in (None, 0.1, 0.15, 0.3, 1)
    ]
    for new, old in itertools.product(fits[1:], fits):
        kept = no_looser(new, old)
        limits = [fit.threshold for fit in (new, old) if fit and fit.threshold]
        assert (kept.threshold or 0.2, kept.is_certified) == (min([*limits, 0.2]), False)
    on_dice = QualityFit("a", ("soft_dice",), (1, 2), None, "predicted_dice", 0.8, 900)
    assert no_looser(fits[2], on_dice) == replace(on_dice, basis="uncertified")


def test_training_images_are_left_out_with_their_patients_under_any_name(trained, model, tmp_path):
    sides = {row["path"]: row["split"] for row in table(trained / "split.csv")}
    used = [name for name, side in sides.items() if side == "train"]
    data = write_phantoms(tmp_path / "data", range(14))
    for patient, name in enumerate(used[:2]):
        save(data / f"p{patient}-other.jpg", small_phantom(int(name[1:-4]))[0], quality=80)
        shutil.copy(trained.parent / "data" / f"{name[:-4]}_mask.png", data / f"p{patient}-other_mask.png")
    said = cli("calibrate", data, "--model", model, "-o", tmp_path / "m.onnx", "--group-pattern", r"p(\d+)")
    assert "trained on 2 of these" in said and "2 more show the same patients" in said
    assert "12 independent cases" in said
    report = uctk.calibrate_model(trained.parent / "data", tmp_path / "own.onnx", model)
    assert (report.left_out, report.groups) == (48, 12)
    (tmp_path / "used.csv").write_text("\n".join(["path", *used]))
    command = ["calibrate", trained.parent / "data", "--files", tmp_path / "used.csv", "--model", model]
    assert "leaves 0 independent" in cli(*command, "-o", tmp_path / "none.onnx", code=2)
    assert not (tmp_path / "none.onnx").exists()


def test_nothing_is_certified_until_something_names_the_patients(model, tmp_path):
    data = write_phantoms(tmp_path / "data", range(1, 16))
    command = ["calibrate", data, "--model", model, "-o", tmp_path / "m.onnx", *EASY]
    said = cli(*command)
    assert "NOT CERTIFIED" in said and "--one-per-patient" in said and "Certified" not in said
    assert not ModelFile.read(tmp_path / "m.onnx").spec.calibration.quality["lesion"].is_certified
    assert "Certified on" in cli(*command, "--one-per-patient")
    for seed in range(1, 25):
        image, mask = small_phantom(seed)
        write_dicom(tmp_path / f"dicom/{seed}.dcm", image, PatientID=f"SECRET{seed // 2}")
        save(tmp_path / f"dicom/{seed}_mask.png", mask * 255)
    settings = CalibrateSettings(min_dice=0.3, risk=0.3)
    report = uctk.calibrate_model(tmp_path / "dicom", tmp_path / "d.onnx", model, settings)
    assert report.groups == 13 and report.calibration.quality["lesion"].is_certified
    assert b"SECRET" not in (tmp_path / "d.onnx").read_bytes()


def test_a_patients_table_may_list_other_files_too(model, phantoms, tmp_path):
    (tmp_path / "t.csv").write_text("path,patient\n" + "".join(f"p{n}.png,{min(n, 10)}\n" for n in range(30)))
    groups = GroupSettings(groups=str(tmp_path / "t.csv"))
    assert uctk.calibrate_model(phantoms, tmp_path / "m.onnx", model, groups=groups).groups == 11


@pytest.mark.parametrize(("command", "name"), [("calibrate", "m.onnx"), ("duplicates", "pairs.csv")])
def test_a_file_of_the_users_is_not_replaced(phantoms, tmp_path, command, name):
    (tmp_path / name).write_text("mine")
    assert "already exists" in cli(command, phantoms, "-o", tmp_path / name, code=2)
    assert (tmp_path / name).read_text() == "mine"


def test_ignored_pixels_count_in_no_dice_and_no_temperature(model, phantoms, monkeypatch):
    loaded = uncalibrated(ModelFile.read(model), RuntimeSettings())
    mask = uctk.load(model, device="cpu").predict(phantoms / "p1.png").mask
    truth = mask.copy()
    truth[: round(np.argwhere(mask)[:, 0].mean())] = IGNORE
    monkeypatch.setattr(GroundTruth, "labels", lambda self, index: truth)
    items = [
        item for item in discover(phantoms, InputSettings(), labelled=True).items if item.name == "p1.png"
    ]
    (case,) = collect(loaded, items, 1, LabelDecoder.of(["lesion"], InputSettings()), silent).cases
    assert case.dice == [pytest.approx(1, abs=0.005)] and set(case.pixels[-1]) == {0, 1}


@pytest.mark.parametrize("score", ["segment_entropy", "predicted_dice"])
def test_an_audits_threshold_is_applied_and_not_called_certified(
    model, calibrated, phantoms, tmp_path, score
):
    source = calibrated if score == "predicted_dice" else model
    scores = {
        f"p{n}.png": uctk.load(source, device="cpu").predict(phantoms / f"p{n}.png").scores[0]
        for n in (1, 2, 3)
    }
    ranked = sorted(scores, key=lambda name: getattr(scores[name], score), reverse=score == "predicted_dice")
    threshold = np.mean([getattr(scores[name], score) for name in ranked[:2]])
    arguments = score, float(threshold), 0.1, 200
    with pytest.raises(uctk.UctkError, match="not the model that made"):
        store_audit_threshold(source, tmp_path / "m.onnx", "other", *arguments)
    store_audit_threshold(source, tmp_path / "m.onnx", ModelFile.read(source).hash, *arguments)
    ok, said = accepted(phantoms, tmp_path / "m.onnx", tmp_path / "out")
    assert ok & set(ranked) == {ranked[0]} and "not certified" in said and "Certified" not in said


def test_saved_probabilities_are_certified_and_a_later_failure_keeps_their_threshold(tmp_path):
    data, maps = write_phantoms(tmp_path / "data", range(1, 80)), tmp_path / "maps"
    maps.mkdir()
    bad = {f"p{seed}.png" for seed in range(60, 80)}
    for seed in range(1, 80):
        mask = small_phantom(seed)[1] > 0
        sureness = 0.999 - seed / 4000 - 0.2 * (seed >= 60)
        np.save(maps / f"p{seed}.npy", (np.roll(mask, 48, 0) if seed >= 60 else mask) * sureness)
    command = ["calibrate", data, "--predictions", maps, "--one-per-patient"]
    assert "Certified on 79" in cli(*command, "-o", tmp_path / "fit.json")
    later = ["--calibration", tmp_path / "fit.json", "--risk", 0.01, "-o", tmp_path / "later.json"]
    assert "NOT CERTIFIED" in cli(*command, *later)
    oks = []
    for name, claim in (("fit", "Certified on 79"), ("later", "not certified")):
        options = ["--predictions", maps, "--calibration", tmp_path / f"{name}.json", "--no-report"]
        assert claim in cli("score", data, "-o", tmp_path / name, *options)
        oks.append({row["path"] for row in table(tmp_path / name / "scores.csv") if row["status"] == "ok"})
    assert oks[0] == oks[1] and 29 <= len(oks[0]) < 59 and not oks[0] & bad


def test_the_bundled_model_knows_its_training_images(shared, tmp_path):
    (tmp_path / "some.csv").write_text("path\n" + "".join(f"case{n:03}.jpg\n" for n in range(2, 5)))
    command = [
        "calibrate",
        shared / "data/breast",
        "--files",
        tmp_path / "some.csv",
        "-o",
        tmp_path / "m.onnx",
    ]
    assert "trained on 3 of these" in cli(*command, code=2)


def test_a_fit_for_views_replaces_the_plain_one_only_if_it_certifies(calibrated, phantoms, tmp_path):
    before = ModelFile.read(calibrated).spec
    command = [
        "calibrate",
        phantoms,
        "--model",
        calibrated,
        "-o",
        tmp_path / "m.onnx",
        "--views",
        "--one-per-patient",
    ]
    assert "earlier calibration stays" in cli(*command)
    kept = ModelFile.read(tmp_path / "m.onnx").spec.calibration
    assert kept.quality == {"lesion": replace(before.calibration.quality["lesion"], basis="uncertified")}
    assert (kept.views, kept.passes, kept.ood) == (False, before.draws, before.calibration.ood)
    cli(*command, "--min-dice", 0.3, "--risk", 0.5)
    assert ModelFile.read(tmp_path / "m.onnx").spec.draws == before.draws
    with_views = uctk.load(tmp_path / "m.onnx", device="cpu", views=True)
    assert with_views.calibration.quality["lesion"].is_certified

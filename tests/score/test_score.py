import json
import os
import shutil

import numpy as np
import pytest
from medpy.metric import binary
from PIL import Image
from sklearn.metrics import log_loss

import uctk
from tests.support import cli, outputs, save, small_phantom, table, write_phantoms
from uctk.inference.model import Batcher

IMAGE, MASK = small_phantom(1)


def rows(out):
    return {row["path"]: row for row in table(out / "scores.csv")}


def test_a_messy_folder(model, tmp_path):
    source, out = tmp_path / "in", tmp_path / "in/out"
    long_name, odd_name = "n" * 250 + ".png", os.fsdecode(b"latin\xe9.png")
    for name in ("a.png", "a.jpg", "a.jpg.png", "deep/er/ü.TIF", "=cmd.bmp", long_name, odd_name):
        save(source / name, IMAGE)
    save(source / "a_mask.png", MASK)
    save(source / "flat.png", np.full((30, 50), 150, np.uint8))
    (source / "cut.png").write_bytes((source / "a.png").read_bytes()[:900])
    (source / "gone.png").symlink_to("nowhere.png")
    before = outputs(source)
    for _ in range(2):  # The second run must not take the first one's results for inputs.
        said = cli("score", source, "--model", model, "-o", out, code=1)
    found = rows(out)
    assert "1 masks" in said and "cut.png" in said and len(found) == 10
    assert {name for name, row in found.items() if row["status"] == "error"} == {
        "cut.png",
        "gone.png",
        long_name,
    }
    assert "truncated" in found["cut.png"]["reason"] and found["cut.png"]["segment_entropy"] == ""
    assert (found["flat.png"]["status"], found["flat.png"]["segment_entropy"]) == ("empty", "")
    assert (
        found["./=cmd.bmp"]["segment_entropy"]
        == found["deep/er/ü.TIF"]["segment_entropy"]
        == found["a.png"]["segment_entropy"]
    )
    assert len({found[name]["mask"] for name in ("a.png", "a.jpg", "a.jpg.png")}) == 3
    assert {name: data for name, data in outputs(source).items() if not name.startswith("out/")} == before

    direct = uctk.load(model, device="cpu").predict(IMAGE)
    assert (np.asarray(Image.open(out / found["a.png"]["mask"])) == direct.mask * 255).all()
    assert (
        np.abs(
            np.asarray(Image.open(out / found["a.png"]["entropy"])) * np.log(2) / 255 - direct.entropy
        ).max()
        < 0.005
    )
    assert (
        sum(int(s["area_px"]) for s in table(out / "segments.csv") if s["path"] == "a.png")
        == direct.mask.sum()
    )


def test_the_rule_can_change_without_scoring_again(model, phantoms, tmp_path):
    cli("score", phantoms, "--model", model, "-o", tmp_path, "--review-share", 0.25)
    masks = [row for row in table(tmp_path / "scores.csv") if row["segment_entropy"]]
    entropies = [float(row["segment_entropy"]) for row in masks]
    assert entropies == sorted(entropies, reverse=True)
    assert [row["status"] for row in masks] == ["review"] * 3 + ["ok"] * (len(masks) - 3)
    said = cli("score", phantoms, "--model", model, "-o", tmp_path, "--review-above", np.mean(entropies[4:6]))
    run = json.loads((tmp_path / "run.json").read_text())
    assert (run["counts"]["review"], run["scored_now"], run["backend"]) == (5, 0, "openvino")
    assert masks[0]["path"] in said and "not certified" in said


def test_evaluate_agrees_with_other_libraries(model, tmp_path):
    write_phantoms(tmp_path / "in/x", range(3))
    write_phantoms(tmp_path / "in/y", range(3, 8))
    save(tmp_path / "in/unlabelled.png", IMAGE)
    assert "unlabelled.png" in cli("evaluate", tmp_path / "in", "--model", model, "-o", tmp_path / "out")
    metrics, loaded = json.loads((tmp_path / "out/metrics.json").read_text()), uctk.load(model, device="cpu")
    pairs = [(loaded.predict(image), mask) for image, mask in map(small_phantom, range(8))]
    dice = [binary.dc(found.mask, mask) for found, mask in pairs]
    assert metrics["dice"] == pytest.approx(np.mean(dice), abs=1e-4)
    assert metrics["by_folder"]["x"]["dice"] == pytest.approx(np.mean(dice[:3]), abs=1e-4)
    assert metrics["nll"] == pytest.approx(
        np.mean([log_loss(m.ravel(), f.probabilities[1].ravel()) for f, m in pairs]), rel=0.01
    )
    assert (
        metrics["nll_box"] > metrics["nll"]
        and metrics["intervals"]["dice"][0] < metrics["dice"] < metrics["intervals"]["dice"][1]
    )
    assert rows(tmp_path / "out")["unlabelled.png"]["dice"] == ""
    assert len(list((tmp_path / "out/figures").glob("*.png"))) == 3

    cli("evaluate", tmp_path / "in", "--model", model, "-o", tmp_path / "blank", "--unpaired", "empty")
    assert "another command" in cli(
        "score", tmp_path / "in", "--model", model, "-o", tmp_path / "out", code=2
    )
    assert rows(tmp_path / "blank")["unlabelled.png"]["dice"] == "0"


def test_evaluate_survives_having_nothing_to_compare(model, tmp_path):
    save(tmp_path / "in/a.png", IMAGE)
    save(tmp_path / "in/a_mask.png", MASK[:50])
    assert "is 112x50 and the image is 112x96" in cli(
        "evaluate", tmp_path / "in", "--model", model, "-o", tmp_path / "out", code=1
    )
    assert json.loads((tmp_path / "out/metrics.json").read_text())["dice"] is None


def test_several_classes_get_a_row_each(multiclass, tmp_path):
    save(tmp_path / "in/a.png", IMAGE)
    save(tmp_path / "in/a_mask.png", MASK * 2)
    cli("evaluate", tmp_path / "in", "--model", multiclass, "-o", tmp_path / "out")
    found = {row["class"]: row for row in table(tmp_path / "out/scores.csv")}
    labels = np.asarray(Image.open(tmp_path / "out/masks/a.png.png"))
    assert [int(found[name]["area_px"]) for name in ("a", "'=b")] == np.bincount(labels.ravel(), minlength=3)[
        1:
    ].tolist()
    assert float(found["'=b"]["dice"]) == pytest.approx(binary.dc(labels == 2, MASK), abs=1e-5)


def test_nan_is_an_error_row(model, phantoms, tmp_path, monkeypatch):
    right = Batcher.__call__

    def spoiled(self, image):
        model_outputs = right(self, image)
        model_outputs.probabilities[1, 0, 0] = np.nan
        return model_outputs

    monkeypatch.setattr(Batcher, "__call__", spoiled)
    cli("score", phantoms, "--model", model, "-o", tmp_path, code=1)
    assert all(row["status"] == "error" and "NaN" in row["reason"] for row in rows(tmp_path).values())


def test_the_users_own_masks_are_never_overwritten(model, tmp_path):
    save(tmp_path / "data/a.png", IMAGE)
    save(tmp_path / "data/masks/a.png.png", MASK)
    assert "did not write" in cli(
        "score", tmp_path / "data", "--model", model, "-o", tmp_path / "data", code=2
    )
    cli("score", tmp_path / "data", "--model", model, "-o", tmp_path / "out")
    for command in (
        ["score", tmp_path / "out/masks"],
        ["evaluate", tmp_path / "data", "--masks", tmp_path / "out/masks", "--unreviewed", "accept"],
    ):
        assert "where results go" in cli(
            *command, "--model", model, "-o", tmp_path / "out", "--overwrite", code=2
        )


def test_a_run_that_cannot_start_says_one_line(model, phantoms, tmp_path):
    (tmp_path / "empty").mkdir()
    shutil.copy(phantoms / "p1.png", tmp_path / "picture.onnx")
    for arguments, cause in [
        ([tmp_path / "empty", "--model", model], "holds no images"),
        ([tmp_path / "absent", "--model", model], "does not exist"),
        ([phantoms, "--model", tmp_path / "absent.onnx"], "does not exist"),
        ([phantoms, "--model", tmp_path / "picture.onnx"], "not an ONNX file"),
        ([phantoms, "--model", model, "--passes", 100_000], "<= 256"),
        ([phantoms, "--model", model, "--review-above", "nan"], "cannot be nan"),
    ]:
        said = cli("score", *arguments, "-o", tmp_path / "out", code=2)
        assert cause in said and len(said.splitlines()) == 1
    assert not (tmp_path / "out").exists()

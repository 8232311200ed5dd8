"""All that users stored with the first release opens whole and gives the same results."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import uctk
from tests.support import cli, table, write_phantoms
from uctk.score.results import Results

NUMBERS = ("segment_entropy", "image_entropy", "soft_dice", "predicted_dice", "ood_score", "area_px")


def rows_of(folder):
    return {(row["path"], row["frame"]): row for row in table(Path(folder, "scores.csv"))}


def assert_same_rows(found, expected):
    """To within what another processor's rounding may move."""
    assert found.keys() == expected.keys()
    for key, row in expected.items():
        assert found[key]["status"] == row["status"]
        for name in NUMBERS:
            value = float(found[key].get(name) or 0)
            assert value == pytest.approx(float(row.get(name) or 0), rel=5e-3, abs=1e-4)


@pytest.mark.parametrize("backend", ["openvino", "onnxruntime", "torch"])
def test_a_calibrated_model_gives_the_same_results(version_1, backend):
    command = ["score", "archive", "--model", "calibrated.onnx", "--backend", backend, "--device", "cpu"]
    assert "Certified" in cli(*command, "-o", "again")
    assert_same_rows(rows_of("again"), rows_of("finished"))
    for row in rows_of("finished").values():
        found, expected = (np.asarray(Image.open(Path(out, row["mask"]))) for out in ("again", "finished"))
        assert (found != expected).sum() <= 2


@pytest.mark.parametrize("out", ["finished", "half-finished"])
def test_results_resume(version_1, out):
    expected = rows_of("finished")
    uctk.score_folder("archive", out, "calibrated.onnx")
    assert_same_rows(rows_of(out), expected)
    assert all(Path(out, row["mask"]).exists() for row in expected.values())
    assert not list(Path(out).rglob("*.new.*"))


def test_a_run_exports_the_same_model(version_1):
    cli("export", "run", "-o", "again.onnx")
    found, expected = (
        uctk.load(path, device="cpu").predict("archive/stills/p1.png")
        for path in ("again.onnx", "run/model.onnx")
    )
    assert np.abs(found.probabilities - expected.probabilities).max() < 1e-3


def test_a_run_adapts_with_its_buffer_and_is_measured_on_its_own_task(version_1):
    before = json.loads(Path("run/metrics.json").read_bytes())["dice"]
    write_phantoms(Path("new"), range(700, 710))
    cli(
        "adapt",
        "run",
        "new",
        "-o",
        "adapted",
        "--epochs",
        1,
        "--learning-rate",
        1e-6,
        "--batchnorm",
        "frozen",
    )
    first, again, _ = table(Path("adapted/tasks.csv"))
    assert float(first["dice"]) == pytest.approx(before, abs=1e-5)
    assert float(again["dice"]) == pytest.approx(before, abs=0.01)


def test_a_stopped_run_resumes(version_1):
    Path("settings.toml").write_bytes(Path("stopped-run/settings.toml").read_bytes())
    assert "Resuming after epoch 1" in cli(
        "train", "training", "-o", "stopped-run", "--config", "settings.toml"
    )
    assert len(table(Path("stopped-run/history.csv"))) == 2


def test_a_project_keeps_its_labels_and_goes_on(version_1):
    reports = {name: table(Path("project", name)) for name in ("rounds.csv", "models.csv")}
    status = uctk.project_status("project")
    assert (status.reviewed, status.waiting) == (10, 4)
    for name, rows in reports.items():
        assert all(
            old.items() <= new.items() for old, new in zip(rows, table(Path("project", name)), strict=True)
        )
    cli("annotate", "export", "project", "--to", "coco", "-o", "again")
    found, expected = (
        {image.name: image.shapes for image in uctk.read_labels(path).images}
        for path in ("again", "project-labels")
    )
    assert found == expected
    cli("annotate", "import", "project", "project/rounds/002/batch", "--accept")
    cli("annotate", "retrain", "project", "--epochs", 1)
    assert "Wrote 3 image(s)" in cli("annotate", "propose", "project", "--size", 3)
    assert uctk.project_status("project").reviewed == 14


def test_a_decisions_table_names_its_images(version_1):
    cli("score", "archive", "--model", "calibrated.onnx", "--files", "decisions.csv", "-o", "decided")
    assert {path for path, _ in rows_of("decided")} == {row["path"] for row in table(Path("decisions.csv"))}


def test_finished_results_are_not_scored_again_and_an_edit_in_them_is_kept(version_1):
    mask = np.array(Image.open("finished/masks/stills/p1.png.png"))
    Image.fromarray(np.roll(mask, 3, axis=1)).save("finished/masks/stills/p1.png.png")
    edited = Path("finished/masks/stills/p1.png.png").read_bytes()
    assert {row.path: row.status for row in Results("finished").rows}["stills/p3.png"] == "review"
    run = uctk.score_folder("archive", "finished", "calibrated.onnx").run
    assert (run["scored_now"], run["kept"]) == (0, ["masks/stills/p1.png.png"])

    cli("score", "archive", "--model", "run/model.onnx", "-o", "finished", "--overwrite")
    assert Path("finished/masks/stills/p1.png.png").read_bytes() == edited
    assert [path.name for path in Path("finished").rglob("*.new.*")] == ["p1.png.new.png"]

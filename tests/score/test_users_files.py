"""Nothing of the user's is lost, and nothing of uctk's stays damaged."""

import json
import random
import shutil
import signal

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image

import uctk
from tests.score.victim import victim
from tests.support import cli, outputs, save, small_phantom, table, write_phantoms, write_video
from uctk.cli import main
from uctk.data.model_masks import is_model_mask
from uctk.score.results import Results
from uctk.settings import OutputSettings


@pytest.fixture
def scans(tmp_path):
    return write_phantoms(tmp_path / "scans", (1, 2, 3))


def correct(path):
    """As a person would in an editor. Gives the file's new bytes."""
    mask = np.array(Image.open(path))
    mask[:9, :9] = 255
    return save(path, mask).read_bytes()


@pytest.mark.parametrize("options", [(), ("--overwrite",), ("--overwrite", "--passes", 4)])
def test_files_that_the_user_put_in_out_stay(model, scans, tmp_path, options):
    cli("score", scans, "-o", tmp_path, "--model", model)
    mine = ("figures/fig1.svg", "metrics.json", "clips.csv", "masks/drawn.png", "masks/p1.png/000001.png")
    for name in mine:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("mine")
    cli("score", scans, "-o", tmp_path, "--model", model, *options)
    cli("evaluate", scans, "-o", tmp_path, "--model", model, *options)
    assert [(tmp_path / name).read_text() for name in mine] == ["mine"] * len(mine)
    assert json.loads((tmp_path / "metrics.new.json").read_bytes())["rows"] == 3


def test_a_training_run_is_no_place_for_results(trained, scans, tmp_path):
    run = shutil.copytree(trained, tmp_path / "run")
    before = outputs(run)
    assert "is a training run" in cli("score", scans, "-o", run, "--model", run / "model.onnx", code=2)
    assert outputs(run) == before


def test_a_corrected_mask_is_kept_and_reported(model, scans, tmp_path):
    out = tmp_path / "out"
    uctk.score_folder(scans, out, model)
    corrected = correct(out / "masks/p1.png.png")
    for path in scans.iterdir():
        path.chmod(0o640)
    (scans / "p2.png").touch()
    said = cli("score", scans, "-o", out, "--model", model)
    run = json.loads((out / "run.json").read_bytes())
    assert (run["scored_now"], run["kept"]) == (0, ["masks/p1.png.png"])
    assert "you changed" in said and "masks/p1.png.png" in said

    save(scans / "p1.png", small_phantom(50)[0])
    cli("score", scans, "-o", out, "--model", model, "--overwrite")
    assert (out / "masks/p1.png.png").read_bytes() == corrected
    row = next(row for row in table(out / "scores.csv") if row["path"] == "p1.png")
    assert row["mask"] == "masks/p1.png.new.png"
    assert np.count_nonzero(Image.open(out / row["mask"])) == int(row["area_px"])


def test_other_pixels_under_the_same_size_and_time_are_scored_again(model, tmp_path):
    path = save(tmp_path / "in/a.bmp", small_phantom(1)[0])
    uctk.score_folder(path.parent, tmp_path / "out", model)
    other = save(tmp_path / "other.bmp", small_phantom(2)[0])
    shutil.copystat(path, other)
    shutil.copy2(other, path)
    assert uctk.score_folder(path.parent, tmp_path / "out", model).run["scored_now"] == 1


@pytest.mark.parametrize(
    "name", ["masks/p1.png.png", "entropy/p2.png.png", "previews/p3.png.jpg", "scores.csv"]
)
@pytest.mark.parametrize("left", [None, 0, 0.5])
def test_a_result_that_is_missing_or_cut_short_is_made_again(model, scans, tmp_path, name, left):
    out = tmp_path / "out"
    uctk.score_folder(scans, out, model)
    before = outputs(out)
    (out / name).unlink()
    if left is not None:
        (out / name).write_bytes(before[name][: int(left * len(before[name]))])
    assert uctk.score_folder(scans, out, model).run["kept"] == []
    assert outputs(out) == before


@pytest.mark.parametrize("damaged", ["journal.sqlite", "*.sqlite"])
def test_a_damaged_journal_is_named_and_overwrite_recovers(model, scans, tmp_path, damaged):
    command = ["score", scans, "-o", tmp_path / "out", "--model", model]
    cli(*command)
    corrected = correct(tmp_path / "out/masks/p1.png.png")
    before = outputs(tmp_path / "out")
    for path in (tmp_path / "out/.uctk").glob(damaged):
        path.write_bytes(path.read_bytes()[:4096] + b"\xff" * (path.stat().st_size - 4096))
    said = cli(*command, code=2)
    assert "damaged" in said and "--overwrite" in said and "disk" not in said
    cli(*command, "--overwrite")
    after = outputs(tmp_path / "out")
    assert after["masks/p1.png.png"] == corrected and "run.new.json" not in after
    assert (
        len(table(tmp_path / "out" / ("scores.new.csv" if "scores.new.csv" in after else "scores.csv"))) == 3
    )
    assert damaged != "journal.sqlite" or after == before


def test_a_models_mask_is_known_wherever_it_is_copied_until_it_is_changed(model, scans, tmp_path):
    uctk.score_folder(scans, tmp_path / "out", model)
    copy = shutil.copytree(tmp_path / "out/masks", tmp_path / "labels") / "p1.png.png"
    assert is_model_mask(copy) and not is_model_mask(scans / "p1_mask.png")
    correct(copy)
    correct(tmp_path / "out/masks/p1.png.png")
    assert not is_model_mask(copy) and not is_model_mask(tmp_path / "out/masks/p1.png.png")


def test_an_override_outlasts_a_rerun_and_lapses_with_its_mask(model, scans, tmp_path):
    def statuses():
        return {row["path"]: row["status"] for row in table(tmp_path / "out/scores.csv")}

    command = ["score", scans, "-o", tmp_path / "out", "--model", model, "--review-above", 0.7]
    cli(*command)
    results = Results(tmp_path / "out")
    accepted = {row.key: ("ok", "accepted") for row in results.rows if row.path != "p3.png"}
    results.set_statuses(accepted, others="not covered", note="Two were accepted.")
    assert "Two were accepted." in cli(*command)
    assert statuses() == {"p1.png": "ok", "p2.png": "ok", "p3.png": "review"}

    correct(tmp_path / "out/masks/p1.png.png")
    save(scans / "p2.png", small_phantom(50)[0])
    assert results.changes(results.rows).keys() == accepted.keys()
    assert "2 mask(s) have changed" in cli(*command)
    assert set(statuses().values()) == {"review"}


def test_a_segment_has_the_entropy_of_its_row(calibrated, tmp_path):
    image = small_phantom(1)[0]
    save(tmp_path / "in/one.png", image.repeat(3, 0).repeat(3, 1))
    save(tmp_path / "in/two.png", np.hstack([image, small_phantom(2)[0]]).repeat(4, 0).repeat(2, 1))
    cli("score", tmp_path / "in", "-o", tmp_path / "out", "--model", calibrated)
    segments = table(tmp_path / "out/segments.csv")
    assert len(segments) > 2
    for row in table(tmp_path / "out/scores.csv"):
        parts = np.array(
            [(s["mean_entropy"], s["area_px"]) for s in segments if s["path"] == row["path"]], float
        )
        mean = np.average(parts[:, 0], weights=parts[:, 1])
        assert mean == pytest.approx(float(row["segment_entropy"]), rel=1e-4 if len(parts) == 1 else 0.03)


PLACES = (
    "notes.txt", "pairs.csv", "c.onnx", "sheet.png", "labels/mine.json", "out/metrics.json", "out/clips.csv",
    "out/scores.new.csv", "out/figures/reliability.png", "out/figures/mine.svg", "out/masks/p9.png.png",
    "out/masks/p1.png.new.png", "out/masks/clip.avi/000009.png", "out/previews/p1.png.truth.png",
    "out/review/1/mine.txt", "out/seg/a.dcm", "out/entropy/mine/deep.png", "out/.hidden",
)  # fmt: skip


@pytest.mark.parametrize("seed", range(3))
def test_no_sequence_of_commands_and_kills_touches_a_file_of_the_users(model, calibrated, tmp_path, seed):
    rng = random.Random(seed)
    scans = write_phantoms(tmp_path / "scans", range(11))
    write_video(scans / "clip.avi", [small_phantom(n)[0] for n in (21, 22)])
    out = tmp_path / "out"
    uctk.score_folder(scans, out, model)
    mine = {}

    def add_or_edit_a_file():
        results = sorted(name for name in outputs(out) if f"out/{name}" not in mine)
        name = f"out/{rng.choice(results)}" if results and rng.random() < 0.5 else rng.choice(PLACES)
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        if name.endswith(".png"):
            save(tmp_path / name, np.frombuffer(rng.randbytes(96 * 112), np.uint8).reshape(96, 112))
        else:
            (tmp_path / name).write_bytes(rng.randbytes(rng.randint(1, 3000)))
        mine[name] = (tmp_path / name).read_bytes()

    def change_an_input():
        path = scans / f"p{rng.randrange(11)}.png"
        if path.exists() and rng.random() < 0.5:
            path.rename(path.with_suffix(".away"))
        else:
            save(path, small_phantom(rng.randrange(100))[0])

    def random_command():
        options = [(), ("--no-report",), ("--passes", 4), ("--export-review", "coco", "--review-above", 0)]
        scoring = [rng.choice(["score", "evaluate"]), scans, "-o", out, *rng.choice(options)]
        scoring += [
            "--model",
            rng.choice([model, calibrated]),
            *rng.choice([[], ["--overwrite"], ["--overwrite"]]),
        ]
        others = [
            ["duplicates", scans, "-o", tmp_path / "pairs.csv"],
            ["calibrate", scans, "--model", model, "-o", tmp_path / "c.onnx"],
            ["augmentations", scans, "-o", tmp_path / "sheet.png"],
            ["convert", scans, "--to", "coco", "-o", tmp_path / "labels"],
        ]
        return scoring if rng.random() < 0.75 else rng.choice(others)

    for step in range(16):
        for change in (add_or_edit_a_file, add_or_edit_a_file, change_an_input):
            change()
        if step % 4 == 1:
            assert "Traceback" not in victim(rng.randrange(400), signal.SIGKILL, *random_command()).stderr
        else:
            CliRunner().invoke(main, list(map(str, random_command())), catch_exceptions=False)
        assert {name: (tmp_path / name).read_bytes() for name in mine} == mine
    assert uctk.score_folder(scans, out, model, outputs=OutputSettings(overwrite=True)).counts
    assert {name: (tmp_path / name).read_bytes() for name in mine} == mine

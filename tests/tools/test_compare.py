"""`uctk compare`."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image

import uctk
from tests.review.browsers import look, paths
from tests.support import cli, outputs, save, table, write_video, write_volume

SQUARE = np.pad(np.ones((10, 10), bool), 15)
NOTHING = np.zeros_like(SQUARE)
NAMES = [f"{patient}_{view}" for patient in "pqrs" for view in range(5)]


def write_run(root, name, command, maps, *options, source="in"):
    (root / f"maps-{name}").mkdir()
    for stem, probabilities in maps.items():
        np.save(root / f"maps-{name}" / stem, probabilities)
    cli(command, root / source, "--predictions", root / f"maps-{name}", "-o", root / name, *options)


def write_images(folder, truths):
    for index, (name, truth) in enumerate(truths.items()):
        save(folder / f"{name}.png", np.random.default_rng(index).integers(0, 255, (40, 40), np.uint8))
        save(folder / f"{name}_mask.png", truth)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """B is right everywhere. A is off in all views of patient p, by more each time, and unsure of q_0."""
    root = tmp_path_factory.mktemp("runs")
    write_images(root / "in", dict.fromkeys(NAMES, SQUARE) | {"normal": NOTHING})
    right = dict.fromkeys(NAMES, SQUARE * 0.99) | {"normal": NOTHING * 0.0}
    off = (
        right
        | {f"p_{view}": np.roll(SQUARE, view + 2, 0) * 0.99 for view in range(5)}
        | {"q_0": SQUARE * 0.7}
    )
    write_run(root, "a", "evaluate", off, "--classes", "old")
    write_run(root, "b", "evaluate", right, "--no-report")
    write_run(root, "unlabelled", "score", off, "--no-report")
    return root


def test_with_labels_the_difference_is_b_less_a(runs, tmp_path):
    said = cli("compare", runs / "a", runs / "b", "-o", tmp_path)
    comparison = json.loads((tmp_path / "comparison.json").read_text())
    assert comparison["dice_difference"] == pytest.approx(2 / 21)
    assert "B is better" in said
    differences = comparison["differences"]
    assert differences["dice_where_present"]["difference"] == pytest.approx(2 / 20)
    assert differences["bad_share_of_accepted"]["difference"] == pytest.approx(-3 / 19)
    for side in "ab":
        metrics = json.loads((runs / side / "metrics.json").read_text())
        for name in ("dice", "hd95_px", "ece_box", "false_alarm_share"):
            assert differences[name][side] == pytest.approx(metrics[name])
    assert uctk.compare_runs(runs / "b", runs / "a", tmp_path)["dice_difference"] == pytest.approx(-2 / 21)


def test_one_patients_views_do_not_prove_it(runs, tmp_path):
    said = cli("compare", runs / "a", runs / "b", "-o", tmp_path, "--group-pattern", "^(.)")
    assert "Neither is shown to be better" in said
    assert "of 5 patient(s)" in said
    assert json.loads((tmp_path / "comparison.json").read_text())["dice_difference_interval"][0] == 0


def test_finding_nothing_among_normals_is_not_simply_better(tmp_path):
    truths = {str(index): SQUARE if index < 6 else NOTHING for index in range(40)}
    write_images(tmp_path / "in", truths)
    write_run(tmp_path, "a", "evaluate", dict.fromkeys(truths, SQUARE * 0.99), "--no-report")
    write_run(tmp_path, "b", "evaluate", dict.fromkeys(truths, SQUARE * 0.3), "--no-report")
    said = cli("compare", tmp_path / "a", tmp_path / "b", "-o", tmp_path / "out")
    assert "B is better in mean Dice" in said
    assert "Where there is something to find, A is shown to be better." in said


def test_the_patients_that_evaluate_knew_are_kept(runs, tmp_path):
    options = "--predictions", runs / "maps-b", "--group-pattern", "^(.)", "--no-report"
    cli("evaluate", runs / "in", "-o", tmp_path / "b", *options)
    assert uctk.compare_runs(runs / "a", tmp_path / "b", tmp_path / "out")["patients"] == 5


def test_without_labels_disagreements_come_worst_first(runs, tmp_path):
    comparison = uctk.compare_runs(runs / "unlabelled", runs / "b", tmp_path)
    assert (comparison["dice_difference"], comparison["masks_differ"]) == (None, 5)
    assert comparison["status_changes"] == {"review to ok": 1}
    rows = table(tmp_path / "comparison.csv")
    expected = [("p_4", 0.4), ("p_3", 0.5), ("p_2", 0.6), ("p_1", 0.7), ("p_0", 0.8), ("q_0", 1)]
    assert [(row["path"][:-4], float(row["agreement"])) for row in rows[:6]] == expected
    assert len(rows) == 21
    assert len(list((tmp_path / "previews").glob("*.jpg"))) == 6  # Neither run has previews.
    assert np.array_equal(Image.open(tmp_path / "previews/p_4.png.other.png"), np.roll(SQUARE, 6, 0) * 255)
    assert np.array_equal(Image.open(tmp_path / "previews/p_4.png.mask.png"), SQUARE * 255)


def test_only_the_same_images_and_truths_are_compared(runs, tmp_path):
    shutil.copytree(runs / "in", tmp_path / "in")
    save(tmp_path / "in/r_0.png", np.full((40, 40), 7, np.uint8))
    save(tmp_path / "in/r_1_mask.png", SQUARE | np.roll(SQUARE, 3))
    for ending in (".png", "_mask.png"):
        (tmp_path / f"in/r_2{ending}").rename(tmp_path / f"in/moved{ending}")
        (tmp_path / f"in/r_3{ending}").unlink()
    maps = dict.fromkeys([*NAMES, "moved", "normal"], SQUARE * 0.99)
    write_run(tmp_path, "b", "evaluate", maps)
    save(tmp_path / "b/masks/p_0.png.png", NOTHING)
    comparison = uctk.compare_runs(runs / "a", tmp_path / "b", tmp_path / "out")
    assert comparison["left_out"] == {"with another image under the same name": 1, "only in A": 1}
    counts = [comparison[key] for key in ("rows", "labelled_rows", "other_truth", "masks_unknown")]
    assert counts == [19, 18, 1, 1]


def test_a_volume_shows_the_slice_that_differs_most(tmp_path):
    slices = np.stack([SQUARE] * 4)
    write_volume(tmp_path / "in/v.nii.gz", slices * 100)
    for name, kept in (("a", [1, 1, 0, 1]), ("b", [0.7, 1, 1, 1])):
        write_volume(
            tmp_path / f"maps-{name}/v.nii.gz", slices * 0.99 * np.array(kept)[:, None, None], dtype="f4"
        )
        cli("score", tmp_path / "in", "--predictions", tmp_path / f"maps-{name}", "-o", tmp_path / name)
    assert uctk.compare_runs(tmp_path / "a", tmp_path / "b", tmp_path / "out")["mean_agreement"] == 6 / 7
    pictures = {path.name: np.asarray(Image.open(path)) for path in (tmp_path / "out/previews").iterdir()}
    assert pictures["v.nii.gz.jpg"].shape == (40, 40)
    assert (pictures["v.nii.gz.mask.png"].sum(), pictures["v.nii.gz.other.png"].sum()) == (25500, 0)


def test_nothing_but_an_earlier_comparison_is_replaced(runs, tmp_path):
    before = outputs(runs / "a")
    assert "is no comparison" in cli("compare", runs / "a", runs / "b", "-o", runs / "a", code=2)
    assert "holds no results" in cli("compare", runs / "in", runs / "b", "-o", tmp_path, code=2)
    cli("compare", runs / "a", runs / "b", "-o", tmp_path)
    (tmp_path / "comparison.csv").write_text("my notes")
    assert "0 mask(s) differ" in cli("compare", runs / "a", runs / "a", "-o", tmp_path)
    assert (tmp_path / "comparison.csv").read_text() == "my notes"
    assert not (tmp_path / "previews").exists()
    assert outputs(runs / "a") == before


def test_the_page_lists_the_disagreements_with_both_outlines(runs, tmp_path, open_tab):
    uctk.compare_runs(runs / "b", runs / "a", tmp_path)
    page = open_tab((tmp_path / "report.html").as_uri())
    assert paths(page) == [f"{name}.png" for name in ("p_4", "p_3", "p_2", "p_1", "p_0", "q_0")]
    assert "A is better" in page.text_content("#summary")
    assert "A says ok and B review" in page.locator("main .reason").last.text_content()
    look(page)
    for layer in ("scan", "mask", "original", "truth"):
        assert page.locator("article").first.locator(f".layer.{layer} img").count() == 1


def test_classes_are_matched_by_name_in_clips_and_failures_are_listed(tmp_path):
    write_video(tmp_path / "in/clip.avi", [SQUARE.astype(np.uint8)] * 2)
    write_images(tmp_path / "in", {"still": NOTHING})
    cyst = np.roll(SQUARE, 12, 0)

    def frames(*masks):
        maps = np.stack(masks) * 0.99
        return np.concatenate([1 - maps.sum(0, keepdims=True), maps])

    for name, classes, masks in (("a", "mass,cyst", (SQUARE, cyst)), ("b", "cyst,mass", (cyst, SQUARE))):
        maps = tmp_path / f"maps-{name}"
        (maps / "clip").mkdir(parents=True)
        np.save(maps / "clip/0", frames(*masks))
        np.save(maps / "clip/1", frames(*masks) if name == "a" else frames(NOTHING, SQUARE))
        np.save(maps / "still", frames(*masks) if name == "b" else np.zeros(3))
        options = "--predictions", maps, "--classes", classes, "-o", tmp_path / name
        cli("score", tmp_path / "in", *options, code=int(name == "a"))
    uctk.compare_runs(tmp_path / "a", tmp_path / "b", tmp_path / "out")
    rows = table(tmp_path / "out/comparison.csv")
    listed = [(row["path"], row["frame"], row["class"], row["agreement"], row["status_a"]) for row in rows]
    assert listed[:3] == [
        ("clip.avi", "1", "cyst", "0", "ok"),
        ("still.png", "", "cyst", "", "error"),
        ("still.png", "", "mass", "", "error"),
    ]
    assert [row["agreement"] for row in rows[3:]] == ["1"] * 3
    other = Image.open(tmp_path / "out/previews/clip.avi/000001.other.png")
    assert np.array_equal(other, cyst + 2 * SQUARE)
    assert [row["error_share"] for row in uctk.scores_by_group(tmp_path / "a").rows] == [0.5, 0.5]

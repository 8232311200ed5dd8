"""`--predictions`: maps from any program, in place of a model."""

import json

import nibabel
import numpy as np
import pytest
from medpy.metric import binary
from PIL import Image
from scipy import stats

import uctk
from tests.support import cli, save, small_phantom, table, write_phantoms, write_video, write_volume

SEEDS = (1, 2, 3)


def soft(seed, blur=2.0):
    from scipy.ndimage import gaussian_filter

    return np.rint(gaussian_filter(small_phantom(seed)[1].astype(float), blur) * 255).astype(np.float32) / 255


def rows(out):
    return {(row["path"], row["class"]): row for row in table(out / "scores.csv")}


@pytest.fixture
def scans(tmp_path):
    return write_phantoms(tmp_path / "scans/a", SEEDS).parent


def write_maps(folder, write, make=soft):
    (folder / "a").mkdir(parents=True)
    for seed in SEEDS:
        write(folder / f"a/p{seed}", make(seed))
    return folder


WRITERS = {
    "one class": np.save,
    "half precision": lambda path, p: np.save(path, p.astype(np.float16)),
    "channels first": lambda path, p: np.save(path, np.stack([1 - p, p])),
    "channels last": lambda path, p: np.save(path, np.dstack([1 - p, p])),
    "a batch of one": lambda path, p: np.save(path, p[None, None]),
    "the input's extension": lambda path, p: np.save(f"{path}.png.npy", p),
    "nnU-Net": lambda path, p: np.savez_compressed(path, probabilities=np.stack([1 - p, p])[:, None]),
    "8 bits": lambda path, p: save(path.with_suffix(".png"), np.rint(p * 255).astype(np.uint8)),
    "16 bits": lambda path, p: save(path.with_suffix(".png"), np.rint(p * 65535).astype(np.uint16)),
    "NIfTI": lambda path, p: nibabel.save(nibabel.Nifti1Image(p.T, np.eye(4)), f"{path}.nii.gz"),
}


@pytest.mark.parametrize("kind", WRITERS)
def test_a_map_scores_the_same_however_it_is_saved(scans, tmp_path, kind):
    cli(
        "evaluate",
        scans,
        "--predictions",
        write_maps(tmp_path / "maps", WRITERS[kind]),
        "-o",
        tmp_path / "out",
    )
    for seed in SEEDS:
        row = rows(tmp_path / "out")[f"a/p{seed}.png", "foreground"]
        p = soft(seed)
        inside = p[p > 0.5]
        assert np.array_equal(np.asarray(Image.open(tmp_path / "out" / row["mask"])) > 0, p > 0.5)
        assert float(row["segment_entropy"]) == pytest.approx(
            stats.entropy([inside, 1 - inside]).mean(), abs=1e-3
        )
        assert float(row["dice"]) == pytest.approx(binary.dc(p > 0.5, small_phantom(seed)[1]), abs=1e-5)
    assert json.loads((tmp_path / "out/metrics.json").read_bytes())["ece"] > 0
    assert (tmp_path / "out/report.html").exists()


def test_each_folder_is_a_pass_and_a_changed_map_is_read_again(scans, tmp_path):
    folders = [
        write_maps(scans / f"fold{n}", np.save, lambda s, n=n: np.roll(soft(s), 3 * n, 1)) for n in (0, 1)
    ]
    assert uctk.score_folder(scans, tmp_path / "out", predictions=folders).run["inputs"] == 3
    row = rows(tmp_path / "out")["a/p1.png", "foreground"]
    each = np.stack([soft(1), np.roll(soft(1), 3, 1)])
    mean = each.mean(0)
    information = stats.entropy([mean, 1 - mean]).mean() - stats.entropy([each, 1 - each]).mean()
    assert row["passes"] == "2"
    assert float(row["pairwise_dice"]) == pytest.approx(binary.dc(*(each > 0.5)), abs=1e-5)
    assert float(row["mutual_information"]) == pytest.approx(information, rel=1e-3)
    np.save(folders[1] / "a/p2.npy", soft(2))
    assert uctk.score_folder(scans, tmp_path / "out", predictions=folders).run["scored_now"] == 1


def test_a_hard_mask_gives_dice_and_is_never_ok_until_a_second_one_agrees(scans, tmp_path):
    def write(path, mask):
        save(path.with_suffix(".png"), mask * np.uint8(255))

    first = write_maps(tmp_path / "first", write, lambda seed: small_phantom(seed)[1])
    second = write_maps(
        tmp_path / "second", write, lambda seed: np.roll(small_phantom(seed)[1], 20 * (seed == 3), 1)
    )
    cli("evaluate", scans, "--predictions", first, "-o", tmp_path / "one")
    assert {(r["status"], r["dice"], r["segment_entropy"]) for r in rows(tmp_path / "one").values()} == {
        ("review", "1", "")
    }
    assert json.loads((tmp_path / "one/metrics.json").read_bytes())["ece"] is None
    cli("score", scans, "--predictions", first, "--predictions", second, "-o", tmp_path / "two")
    worst, *others = table(tmp_path / "two/scores.csv")
    mask = small_phantom(3)[1]
    assert (worst["path"], worst["status"]) == ("a/p3.png", "review")
    assert float(worst["pairwise_dice"]) == pytest.approx(binary.dc(mask, np.roll(mask, 20, 1)), abs=1e-5)
    assert {(row["status"], row["pairwise_dice"]) for row in others} == {("ok", "1")}


@pytest.mark.parametrize("reader", ["SimpleITKIO", "NibabelIOWithReorient"])
def test_nnunets_volumes_give_its_masks_voxel_for_voxel(tmp_path, reader):
    image = nibabel.load(
        write_volume(tmp_path / "plain.nii.gz", np.stack([small_phantom(s)[0] for s in SEEDS]))
    )
    image = image.as_reoriented([[2, -1], [0, 1], [1, -1]])
    (tmp_path / "imagesTs").mkdir()
    nibabel.save(image, tmp_path / "imagesTs/case_0000.nii.gz")
    p = np.random.default_rng(0).dirichlet([0.3] * 3, image.shape).astype(np.float32)
    seen = nibabel.Nifti1Image(p, image.affine)
    if reader.endswith("Reorient"):
        seen = nibabel.as_closest_canonical(seen)
    folder = tmp_path / "predicted"
    folder.mkdir()
    np.savez_compressed(folder / "case.npz", probabilities=np.asarray(seen.dataobj).T)
    nibabel.save(nibabel.Nifti1Image(np.zeros(image.shape, np.uint8), image.affine), folder / "case.nii.gz")
    (folder / "dataset.json").write_text(json.dumps({"labels": {"background": 0, "cyst": 2, "kidney": 1}}))
    (folder / "plans.json").write_text(json.dumps({"image_reader_writer": reader}))
    cli("score", tmp_path / "imagesTs", "--predictions", folder, "-o", tmp_path / "out")
    assert np.array_equal(nibabel.load(tmp_path / "out/masks/case_0000.nii.gz").dataobj, p.argmax(3))
    assert int(rows(tmp_path / "out")["case_0000.nii.gz", "cyst"]["area_px"]) == (p.argmax(3) == 2).sum()


def test_a_clip_takes_one_array_or_a_folder_of_frames(tmp_path):
    write_video(tmp_path / "in/clip.avi", [small_phantom(seed)[0] for seed in SEEDS])
    (tmp_path / "frames/clip").mkdir(parents=True)
    (tmp_path / "whole").mkdir()
    np.save(tmp_path / "whole/clip.npy", np.stack([soft(seed) for seed in SEEDS]))
    for index, seed in enumerate(SEEDS):
        np.save(tmp_path / f"frames/clip/{index:06d}.npy", soft(seed))
    for name in ("whole", "frames"):
        cli("score", tmp_path / "in", "--predictions", tmp_path / name, "-o", tmp_path / f"{name}-out")
        areas = {int(row["frame"]): int(row["area_px"]) for row in table(tmp_path / f"{name}-out/scores.csv")}
        assert areas == {index: (soft(seed) > 0.5).sum() for index, seed in enumerate(SEEDS)}


def test_smaller_maps_are_stretched_only_on_request(scans, tmp_path):
    maps = write_maps(tmp_path / "maps", np.save, lambda seed: soft(seed)[1::2, 1::2])
    said = cli("evaluate", scans, "--predictions", maps, "-o", tmp_path / "out", code=2)
    assert "(48, 56)" in said and "--stretch" in said and len(said.splitlines()) == 1
    cli("evaluate", scans, "--predictions", maps, "-o", tmp_path / "out", "--stretch")
    assert json.loads((tmp_path / "out/metrics.json").read_bytes())["dice"] > 0.9


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        (soft(2) * 12 - 6, "sigmoid or softmax"),
        (soft(2) * np.nan, "nan"),
        (np.stack([soft(2)] * 2), "do not add up to 1"),
        (soft(2).T, "has shape (112, 96)"),
        (np.array([{}]), "cannot be read"),
        (None, "has no prediction named a/p2"),
    ],
)
def test_a_map_that_does_not_fit_is_an_error_row(scans, tmp_path, values, cause):
    maps = write_maps(tmp_path / "maps", np.save)
    (maps / "a/p2.npy").unlink()
    if values is not None:
        np.save(maps / "a/p2.npy", values)
    cli("score", scans, "--predictions", maps, "-o", tmp_path / "out", code=1)
    errors = [row for row in table(tmp_path / "out/scores.csv") if row["status"] == "error"]
    assert [row["path"] for row in errors] == ["a/p2.png"] and cause in errors[0]["reason"]


def test_options_that_do_not_go_together_are_named(scans, model, tmp_path):
    maps = write_maps(tmp_path / "maps", np.save)
    for options, cause in (
        (["--predictions", maps, "--model", model], "no model runs"),
        (["--predictions", maps, "--predictions", maps], "once"),
        (["--predictions", maps, "--classes", "a,b"], "1 foreground class"),
        (["--predictions", maps / "a"], "mirror the inputs"),
        (["--stretch"], "are for --predictions"),
    ):
        assert cause in cli("score", scans, "-o", tmp_path / "out", *options, code=2)
    assert not (tmp_path / "out").exists()

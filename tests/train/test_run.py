"""A run's folder: what it holds, what it leaves alone, and what it remembers."""

import errno
import json
import shutil
import sqlite3
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from msgspec.structs import replace

import uctk
from tests.support import TINY, cli, frames_of, random_smp, save, small_phantom, table, write_phantoms
from uctk.core.model_file import ModelFile
from uctk.core.ownership import OwnedFolder
from uctk.core.parallel import silent
from uctk.data.annotations.write import write_labels
from uctk.data.datasets.seen import were_seen
from uctk.nn.checkpoint import load_trained
from uctk.settings import AdaptSettings, GroupSettings, InputSettings, TrainSettings
from uctk.train import batches, members
from uctk.train.buffer import ReplayBuffer
from uctk.train.dataset import load_dataset

ONE_EPOCH = TrainSettings(**TINY, size=(64,), epochs=1, batch_size=4, classes=("lesion",), device="cpu")
ADAPT = AdaptSettings(epochs=1, batch_size=4, device="cpu")


def seen_by(run, folder):
    data = load_dataset([folder], (), ONE_EPOCH, InputSettings(), silent)
    seen = were_seen(data.hashes, load_trained(run)[0].training_images)
    return {item.name for item, was_seen in zip(data.items, seen, strict=True) if was_seen}


def side(run, name):
    return {row["path"] for row in table(run / "split.csv") if row["split"] == name}


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    """A run with the default augmentation, on the folder `old` beside it."""
    root = tmp_path_factory.mktemp("first")
    uctk.train_model(write_phantoms(root / "old", range(10)), root / "run", ONE_EPOCH)
    return root / "run"


@pytest.fixture
def no_export(first, monkeypatch):
    """An export takes most of a tiny run's time, so the first run's stands in."""
    monkeypatch.setattr(members, "build_model", lambda paths: ModelFile.read(first / "model.onnx"))


def test_a_run_holds_hashes_and_no_image(first):
    assert seen_by(first, first.parent / "old") == side(first, "train")
    files = [path.relative_to(first) for path in first.rglob("*") if path.suffix in (".npz", ".png", ".jpg")]
    assert {path.parent.as_posix() for path in files} == {
        ".",
        "validation/masks",
        "validation/entropy",
        "validation/figures",
    }
    assert [path.name for path in files if len(path.parts) == 1] == ["curves.png"]
    assert len(ReplayBuffer.read(first).exemplars) == 8


def test_exporting_a_run_gives_its_model(first, tmp_path):
    cli("export", first, "-o", tmp_path / "again.onnx")
    again, model = ModelFile.read(tmp_path / "again.onnx"), ModelFile.read(first / "model.onnx")
    assert model.spec.flips and model.spec.draws == 5
    assert model.spec.training_images == load_trained(first)[0].training_images
    assert (again.hash, again.spec.training_images) == (model.hash, model.spec.training_images)


def test_running_again_keeps_the_users_files(first, no_export, tmp_path):
    run = shutil.copytree(first, tmp_path / "run")
    mine = [
        "metrics.json",
        "model.onnx",
        "curves.png",
        "split.csv",
        "history.csv",
        "settings.toml",
        "notes.txt",
    ]
    mine += ["validation/masks/drawn.png", "validation/scores.csv", "buffer.json"]
    for name in mine:
        (run / name).write_text("mine")
    summary = uctk.train_model(first.parent / "old", run, replace(ONE_EPOCH, buffer_size=0))
    assert [(run / name).read_text() for name in mine] == ["mine"] * len(mine)
    assert summary.metrics["dice"] == json.loads((first / "metrics.json").read_text())["dice"]
    (run / "checkpoint.safetensors").write_text("mine")
    with pytest.raises(uctk.UctkError, match="not as this run wrote it"):
        uctk.train_model(first.parent / "old", run, ONE_EPOCH)


@pytest.mark.parametrize("name", ["training.json", "member-1.json"])
def test_a_damaged_record_is_named(first, tmp_path, name):
    run = shutil.copytree(first, tmp_path / "run")
    (run / ".uctk" / name).write_text('{"a')
    with pytest.raises(uctk.UctkError, match=f"{name} is damaged"):
        uctk.train_model(first.parent / "old", run, ONE_EPOCH)


def test_a_full_disk_is_a_message(first, tmp_path, monkeypatch):
    write_bytes = Path.write_bytes

    def full(path, data):
        if path.suffix == ".pt":
            raise OSError(errno.ENOSPC, "No space left on device", str(path))
        return write_bytes(path, data)

    monkeypatch.setattr(Path, "write_bytes", full)
    command = ["train", first.parent / "old", "-o", tmp_path / "run", "--config", first / "settings.toml"]
    assert "Make room" in cli(*command, code=2)
    assert not list(tmp_path.rglob("*.pt"))

    def full_record(*_):
        raise sqlite3.OperationalError("database or disk is full")

    monkeypatch.setattr(OwnedFolder, "place", full_record)
    assert "disk is full. Make room" in cli(*command, code=2)


def test_adapting_finds_moved_data_and_remembers_both_tasks(first, no_export, tmp_path):
    old, new = first.parent / "old", write_phantoms(tmp_path / "new", range(20, 26))
    moved = Path(shutil.move(old, tmp_path / "moved"))
    try:
        with pytest.raises(uctk.UctkError, match=r"8 of the 8 exemplars.*--old-data"):
            uctk.adapt_model(first, new, tmp_path / "run", ADAPT)
        settings = replace(ADAPT, old_data=(str(moved),), buffer_images=True)
        assert (
            uctk.adapt_model(first, new, tmp_path / "run", settings).metrics["backward_transfer"] is not None
        )
    finally:
        shutil.move(moved, old)
    assert seen_by(tmp_path / "run", old) == side(first, "train")
    assert seen_by(tmp_path / "run", new) == side(tmp_path / "run", "train")
    stored = ReplayBuffer.read(tmp_path / "run").frames
    originals = load_dataset([old, new], (), ONE_EPOCH, InputSettings(), silent).frames
    assert len(stored) == 13 and all((originals == frame).all((1, 2, 3)).any() for frame in stored)


@pytest.mark.parametrize("role", ["init", "teacher"])
def test_what_an_earlier_model_saw_is_never_held_out(first, no_export, tmp_path, role):
    data = write_phantoms(tmp_path / "data", range(3, 13))
    uctk.train_model(data, tmp_path / "run", replace(ONE_EPOCH, seed=1, validation=0.9, **{role: str(first)}))
    assert side(tmp_path / "run", "val") == {f"p{n}.png" for n in range(3, 13)} - side(first, "train")
    assert seen_by(tmp_path / "run", first.parent / "old") == side(first, "train")


def test_no_image_counts_as_unseen_by_a_checkpoint_from_elsewhere(first, no_export, tmp_path):
    foreign = random_smp(in_channels=1, decoder_channels=TINY["decoder_channels"])
    torch.save(foreign.state_dict(), tmp_path / "unet.pth")
    command = [
        "train",
        first.parent / "old",
        "--config",
        first / "settings.toml",
        "--init",
        tmp_path / "unet.pth",
    ]
    said = cli(*command, "-o", tmp_path / "run")
    assert "may have been trained on" in said and "held-out data" not in said
    assert len(seen_by(tmp_path / "run", first.parent / "old")) == 10


@pytest.mark.parametrize("changes", [{"flips": False}, {"classes": ("left_kidney",)}])
def test_a_model_with_sides_never_sees_a_mirror(first, no_export, tmp_path, monkeypatch, changes):
    asked, augment = set(), batches.augment

    def watched(*arguments, flips):
        asked.add(flips)
        return augment(*arguments, flips=flips)

    monkeypatch.setattr(batches, "augment", watched)
    uctk.train_model(first.parent / "old", tmp_path / "run", replace(ONE_EPOCH, **changes))
    if "flips" in changes:
        uctk.adapt_model(
            tmp_path / "run", write_phantoms(tmp_path / "new", range(20, 25)), tmp_path / "next", ADAPT
        )
    assert {load_trained(path)[0].flips for path in tmp_path.glob("*/checkpoint.safetensors")} == {False}
    assert asked == {False}


def test_an_ignored_border_is_no_class(tmp_path):
    for seed in (1, 2, 3):
        image, mask = small_phantom(seed)
        labels = (mask > 0).astype(np.uint8)
        labels[:24] = 255
        save(tmp_path / f"images/{seed}.png", image)
        save(tmp_path / f"masks/{seed}.png", labels)
    data = load_dataset([tmp_path / "images"], (), replace(ONE_EPOCH, classes=None), InputSettings(), silent)
    assert data.areas.shape == (3, 2) and (data.areas.sum(1) == 48 * 64).all()


def test_an_accepted_set_keeps_its_marks_and_certified_masks_measure_nothing(no_export, tmp_path):
    labels = uctk.read_labels(write_phantoms(tmp_path / "data", range(1, 16)), classes=["lesion"])
    marks = {
        image.name: ("certified", "accepted", "corrected")[i % 3] for i, image in enumerate(labels.images)
    }
    labels.images = [replace(image, mark=marks[image.name]) for image in labels.images]
    write_labels(labels, tmp_path / "set.json", "coco")
    groups = GroupSettings(group_pattern=r"(\d)\.png")  # p1 and p11 are one patient.
    settings = replace(ONE_EPOCH, validation=0.6)
    uctk.train_model(
        tmp_path / "data", tmp_path / "run", settings, masks=tmp_path / "set.json", groups=groups
    )
    assert {row["path"]: row["mark"] for row in table(tmp_path / "run/split.csv")} == marks
    held = side(tmp_path / "run", "val")
    measured = {row["path"] for row in table(tmp_path / "run/validation/scores.csv")}
    assert measured == {name for name in held if marks[name] != "certified"} != held
    counts = load_trained(tmp_path / "run")[0].provenance["marks"]
    assert counts == Counter(marks[name] for name in side(tmp_path / "run", "train"))


def test_an_earlier_tasks_held_out_images_stay_so_or_lose_that_name(first, no_export, tmp_path):
    both = write_phantoms(tmp_path / "both", range(30))
    summary = uctk.adapt_model(first, both, tmp_path / "run", ADAPT)
    assert side(first, "val") < side(tmp_path / "run", "val") and summary.metrics["not_held_out"] == []
    rows = [f"p{n}.png,{'val' if n > 25 else 'train'}" for n in range(30)]
    (tmp_path / "split.csv").write_text("\n".join(["path,split", *rows]))
    summary = uctk.adapt_model(
        first, both, tmp_path / "typed", replace(ADAPT, split=str(tmp_path / "split.csv"))
    )
    assert summary.metrics["not_held_out"] == ["old"]


def test_training_and_scoring_give_the_network_the_same_image(first, tmp_path):
    settings = replace(ONE_EPOCH, resize="bilinear", antialias=True, pad=True, clahe=True)
    uctk.train_model(first.parent / "old", tmp_path / "run", settings)
    spec = load_trained(tmp_path / "run")[0]
    data = load_dataset([first.parent / "old"], (), settings, InputSettings(), silent)
    model = uctk.load(tmp_path / "run/model.onnx", device="cpu")
    scan, (pixels,) = frames_of(data.items[1].path)
    assert (data.frames[1, :1] == model.prepare(pixels, scan.geometry)[0]).all()
    assert spec.preprocessing == model.spec.preprocessing == settings.preprocessing
    assert not data.frames[1, 1, :4].any()


def test_they_agree_on_a_z_score_too(first, tmp_path):
    settings = replace(ONE_EPOCH, resize="bilinear", antialias=True, pad=True, clahe=True, normalise="zscore")
    uctk.train_model(first.parent / "old", tmp_path / "run", settings)
    spec, (network,) = load_trained(tmp_path / "run")
    data = load_dataset([first.parent / "old"], (), settings, InputSettings(), silent)
    model = uctk.load(tmp_path / "run/model.onnx", device="cpu")
    scan, (pixels,) = frames_of(data.items[1].path)
    entering = []
    network.model.encoder.register_forward_pre_hook(lambda _, inputs: entering.append(inputs[0]))
    network(torch.tensor(data.frames[1:2, :1]))
    assert np.allclose(entering[0][0], model.prepare(pixels, scan.geometry)[0] / 255, atol=1e-4)
    assert spec.preprocessing == model.spec.preprocessing == settings.preprocessing
    assert not data.frames[1, 1, :4].any() and abs(entering[0].std() - 1) < 1e-3

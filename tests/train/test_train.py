import contextlib
import json
import shutil
import tomllib

import numpy as np
import pytest
import safetensors.torch
import torch
from msgspec.structs import replace

import uctk
from tests.support import ENCODER, TINY, cli, random_smp, save, small_phantom, table, write_phantoms
from uctk.core.ownership import OwnedFolder
from uctk.core.parallel import silent
from uctk.core.records import IGNORE
from uctk.nn import network
from uctk.nn.checkpoint import read_tensors
from uctk.nn.passes import probabilities
from uctk.settings import InputSettings, TrainSettings
from uctk.train import batches, loop, losses, networks, split
from uctk.train.dataset import Dataset, load_dataset
from uctk.train.members import train_member

QUICK = TrainSettings(
    **TINY, size=(64,), epochs=3, batch_size=4, augment=("basic", "ultrasound", "scanner"), device="cpu"
)


def dataset(*folders, settings=QUICK):
    return load_dataset(folders, (), settings, InputSettings(), silent)


def fit(folder, loaded, settings, progress=silent):
    """The weights of one member that is trained on all but the first four images."""
    spec = networks.describe(loaded, settings)
    start = networks.first_start(spec, settings, loaded)
    with OwnedFolder(folder) as owned:
        train_member(owned, 0, start, spec, loaded, np.arange(12) < 4, settings, progress)
    return read_tensors(folder / "checkpoint.safetensors")[0]


def test_a_run_learns_and_leaves_its_records(trained):
    assert json.loads((trained / "metrics.json").read_text())["dice"] > 0.7
    held = {row["path"] for row in table(trained / "split.csv") if row["split"] == "val"}
    assert held == {row["path"] for row in table(trained / "validation/scores.csv")} and len(held) == 12
    assert len(table(trained / "history.csv")) == 25 and (trained / "curves.png").exists()
    assert tomllib.loads((trained / "settings.toml").read_text())["encoder"] == ENCODER
    plain = random_smp(in_channels=1, decoder_channels=TINY["decoder_channels"])
    assert not plain.load_state_dict(
        safetensors.torch.load_file(trained / "checkpoint.safetensors")
    ).missing_keys


def test_frozen_stages_keep_their_weights_and_the_others_learn(tmp_path):
    write_phantoms(tmp_path / "data", range(12))
    loaded = dataset(tmp_path / "data")
    settings = replace(QUICK, encoder="resnet18", decoder_channels=(16, 8, 8, 8), frozen_stages=2, epochs=1)
    torch.manual_seed(settings.seed)
    start = networks.new_network(networks.describe(loaded, settings), "none").model
    weights = fit(tmp_path / "run", loaded, settings)
    kept = {name.split(".")[1] for name, old in start.named_parameters() if torch.equal(old, weights[name])}
    assert kept == {"conv1", "bn1", "layer1", "layer4"}  # With four widths, the last is never run.
    with pytest.raises(uctk.UctkError, match="this encoder has only 4"):
        fit(tmp_path / "deeper", loaded, replace(settings, frozen_stages=5))


def stop_in_the_third_epoch(step, done, total):
    if done == 5:
        raise KeyboardInterrupt


def cut_short(content):
    return content[: len(content) // 2]


def zero_some_weights(content):
    return content[: len(content) // 2] + bytes(4096) + content[len(content) // 2 + 4096 :]


@pytest.mark.parametrize(("damage", "steps_left"), [(bytes, 2), (cut_short, 6), (zero_some_weights, 6)])
def test_a_stopped_run_resumes_to_the_same_weights(phantoms, tmp_path, damage, steps_left):
    loaded, steps = dataset(phantoms), []
    with pytest.raises(KeyboardInterrupt):
        fit(tmp_path / "a", loaded, QUICK, stop_in_the_third_epoch)
    state = tmp_path / "a/.uctk/member-1.pt"
    state.write_bytes(damage(state.read_bytes()))
    a = fit(tmp_path / "a", loaded, QUICK, lambda step, done, total: steps.append(done))
    b = fit(tmp_path / "b", loaded, QUICK)
    assert steps == list(range(7 - steps_left, 7)) and all(torch.equal(a[key], b[key]) for key in a)


def test_a_run_that_began_without_fp16_resumes_with_it(phantoms, tmp_path, monkeypatch):
    loaded, steps = dataset(phantoms), []
    monkeypatch.setattr(loop, "half_type", lambda device: None)
    with pytest.raises(KeyboardInterrupt):
        fit(tmp_path, loaded, QUICK, stop_in_the_third_epoch)
    monkeypatch.setattr(loop, "half_type", lambda device: torch.float16)
    monkeypatch.setattr(loop.Trainer, "_autocast", lambda self: contextlib.nullcontext())
    fit(tmp_path, loaded, QUICK, lambda step, done, total: steps.append(done))
    assert steps == [5, 6]


def test_an_ensemble_is_distilled_from_two_datasets_with_a_settings_file(trained, tmp_path):
    sources = [
        write_phantoms(tmp_path / name, seeds) for name, seeds in (("x", range(5)), ("y", range(5, 10)))
    ]
    settings = f'encoder = "{ENCODER}"\nencoder-weights = "none"\n'
    settings += 'size = 32\nepochs = 9\nmembers = 2\nloss = "dice"'
    (tmp_path / "s.toml").write_text(settings, encoding="utf-8-sig")
    command = [
        "train",
        *sources,
        "-o",
        tmp_path / "run",
        "--config",
        tmp_path / "s.toml",
        "--teacher",
        trained,
        "--dropout-sites",
        "segnet",
    ]
    cli(*command, "--epochs", 1)
    spec = uctk.load(tmp_path / "run/model.onnx", device="cpu").spec
    assert (len(spec.members), spec.size, spec.dropout_sites, len(table(tmp_path / "run/history.csv"))) == (
        2,
        (32, 32),
        "segnet",
        2,
    )
    first, second = (
        read_tensors(path)[0]["segmentation_head.0.weight"]
        for path in (tmp_path / "run").glob("*.safetensors")
    )
    assert not torch.equal(first, second)
    assert "another epochs" in cli(*command, code=2)
    assert "Epoch" not in cli(
        "train", *sources, "-o", tmp_path / "run", "--config", tmp_path / "run/settings.toml"
    )


@pytest.mark.parametrize(
    ("text", "cause"),
    [("epocs = 3", "epocs"), ('epochs = "many"', "epochs cannot be"), ("epochs 3", "not TOML")],
)
def test_a_bad_settings_file_is_named(phantoms, tmp_path, text, cause):
    (tmp_path / "s.toml").write_text(text)
    assert cause in cli("train", phantoms, "-o", tmp_path / "run", "--config", tmp_path / "s.toml", code=2)


def test_every_bad_file_is_named_before_training(tmp_path):
    image, mask = small_phantom(1)
    for name, pixels in {
        "images/ok": image,
        "masks/ok": mask,
        "images/alone": image,
        "masks/stray": mask,
        "images/odd": image,
        "masks/odd": mask.T,
    }.items():
        save(tmp_path / f"{name}.png", pixels)
    said = cli("train", tmp_path / "images", "-o", tmp_path / "run", code=2)
    assert all(
        part in said
        for part in ("3 file(s)", "alone.png: no mask", "stray.png: no image", "odd.png is 96x112")
    )
    assert "not a training run" in cli("train", tmp_path / "images", "-o", tmp_path / "masks", code=2)


def test_missing_encoder_weights_are_an_error(phantoms, tmp_path, monkeypatch):
    create = network.smp.create_model

    def offline(arch, encoder, weights, *arguments, **options):
        if weights:
            raise OSError("no connection")
        return create(arch, encoder, weights, *arguments, **options)

    monkeypatch.setattr(network.smp, "create_model", offline)
    assert "no connection" in cli("train", phantoms, "-o", tmp_path / "run", "--encoder", ENCODER, code=2)


def test_encoder_weights_load_from_a_classifiers_file(phantoms, tmp_path):
    import timm

    classifier = timm.create_model("test_convnext").state_dict()
    torch.save(classifier, tmp_path / "w.pth")
    spec = networks.describe(dataset(phantoms), replace(QUICK, encoder="tu-test_convnext"))
    encoder = networks.new_network(spec, str(tmp_path / "w.pth")).model.encoder.model
    torch.testing.assert_close(encoder.stem_0.weight, classifier["stem.0.weight"].sum(1, keepdim=True))
    with pytest.raises(uctk.UctkError, match="does not fit"):
        networks.new_network(networks.describe(dataset(phantoms), QUICK), str(tmp_path / "w.pth"))


@pytest.mark.parametrize("seed", range(10))
def test_a_split_never_parts_a_group(phantoms, seed):
    groups = np.random.default_rng(seed).integers(7, size=12)
    held = split.held_out(dataset(phantoms), groups, replace(QUICK, seed=seed, validation=0.3))
    assert 0 < held.sum() <= 6 and not set(groups[held]) & set(groups[~held])


def test_a_typed_split_is_followed_except_where_it_leaks(phantoms, tmp_path):
    loaded = dataset(shutil.copytree(phantoms, tmp_path / "in"))
    lines = [f"{item.name};{'Val' if index < 3 else 'train'}" for index, item in enumerate(loaded.items)]
    (tmp_path / "s.csv").write_text("\n".join(["Path;Split", *lines]))
    held = split.held_out(
        loaded, np.array([0, 1, 5, *range(3, 12)]), replace(QUICK, split=str(tmp_path / "s.csv"))
    )
    assert np.flatnonzero(held).tolist() == [0, 1]
    with pytest.raises(uctk.UctkError, match="1 group"):
        split.held_out(loaded, np.zeros(12, int), QUICK)


def test_rare_classes_are_drawn_more_and_empty_frames_are_kept():
    areas = np.array([[9, 7, 0]] * 16 + [[15, 0, 1]] + [[16, 0, 0]] * 4)
    frames = np.arange(21, dtype=np.uint8)[:, None, None, None] * np.ones((2, 4, 4), np.uint8)
    drawer = batches.Batches(
        Dataset([], frames, np.arange(21), areas), np.arange(21), replace(QUICK, augment=("none",)), 0
    )
    drawn = np.bincount(np.concatenate(list(drawer.epoch(0, 1)))[:, 0, 0, 0])
    assert drawn.tolist() == [1] * 16 + [4] + [1] * 4


@pytest.mark.parametrize("unseen", [0, 1])
def test_a_new_network_expects_each_class_as_often_as_the_masks_show_it(phantoms, unseen):
    settings, loaded = QUICK, dataset(phantoms)
    loaded.areas = np.pad(loaded.areas, ((0, 0), (0, unseen)))
    made, _ = networks.first_start(networks.describe(loaded, settings), settings, loaded)(False)
    expected = probabilities(made.model.segmentation_head[0].bias[None, :, None, None]).ravel().tolist()
    assert expected[1] == pytest.approx(loaded.frames[:, -1].mean(), rel=0.01) and min(expected) > 1e-4


def test_the_best_epoch_can_be_kept(phantoms, tmp_path, monkeypatch):
    settings, loaded, seen = replace(QUICK, keep="best"), dataset(phantoms), []

    def validate(self, *_):
        seen.append(self.network.model.segmentation_head[0].weight.clone())
        return {"val_loss": 0, "val_dice": (0.1, 0.9, 0.5)[len(seen) - 1]}

    monkeypatch.setattr(loop.Trainer, "validate", validate)
    kept = fit(tmp_path, loaded, settings)["segmentation_head.0.weight"]
    assert [torch.equal(kept, weights) for weights in seen] == [False, True, False]


def test_only_the_gate_learns_from_images_that_show_nothing(phantoms):
    settings, loaded = replace(QUICK, gate=True), dataset(phantoms)
    with pytest.raises(uctk.UctkError, match="some images that do not show it"):
        networks.describe(loaded, settings)
    loaded.areas[0, 1] = 0
    made, objective = networks.first_start(networks.describe(loaded, settings), settings, loaded)(False)
    images = torch.tensor(loaded.frames[:2, :1])
    objective(made.train(), images, torch.zeros(2, 64, 64)).backward()
    assert made.model.segmentation_head[0].weight.grad is None
    assert made.model.classification_head[3].weight.grad.any()
    with torch.no_grad():
        made.model.classification_head[3].bias -= 1000
        assert made(images).logits.max() < -900 < made(images).segmentation.min()


@torch.no_grad()
def test_a_presence_calibration_caps_the_mask_in_use_only(phantoms):
    settings, loaded = replace(QUICK, gate=True), dataset(phantoms)
    loaded.areas[0, 1] = 0
    spec = networks.describe(loaded, settings)
    plain = networks.new_network(spec, "none")
    options = plain.member.options | {network.PRESENCE_CALIBRATION: [0.25, -9]}
    calibrated = networks.new_network(
        replace(spec, members=(replace(plain.member, options=options),)), "none"
    )
    calibrated.load_state_dict(plain.state_dict())
    images = torch.tensor(loaded.frames[:2, :1])
    output = calibrated.eval()(images)
    assert torch.allclose(output.presence, 0.25 * plain.eval()(images).presence - 9)
    assert (output.logits <= output.presence).all()
    assert torch.equal(calibrated.train()(images).presence, plain.train()(images).presence)


def test_losses_match_their_definitions():
    torch.manual_seed(0)
    logits, labels = torch.randn(2, 1, 8, 8), torch.randint(2, (2, 8, 8))
    labels[1] = 0
    target, p = losses.one_hot(labels, 2), logits[:, 0].sigmoid()
    bce = torch.nn.functional.binary_cross_entropy
    by_batch, by_image = (
        1 - (2 * (a * b).sum() + 1) / (a.sum() + b.sum() + 1) for a, b in ((p, labels), (p[0], labels[0]))
    )
    expected = bce(p, labels.float()) + (by_batch + by_image) / 2
    assert losses.segmentation_loss(logits, target, "ce+dice") == pytest.approx(float(expected), rel=1e-5)


@pytest.mark.gpu
def test_training_on_cuda(phantoms, tmp_path):
    assert uctk.train_model(phantoms, tmp_path, replace(QUICK, device="cuda")).metrics["rows"] > 0


@pytest.mark.parametrize("kind", ["ce", "dice"])
def test_ignored_pixels_are_as_if_they_were_not_there(kind):
    torch.manual_seed(0)
    logits, labels = torch.randn(2, 3, 8, 8, requires_grad=True), torch.randint(3, (2, 8, 8))
    labels[..., 5:] = IGNORE
    target = losses.softened(losses.one_hot(labels, 3), torch.randn(2, 3, 8, 8).softmax(1), 0.5)
    loss = losses.segmentation_loss(logits, target, kind)
    assert loss.item() == pytest.approx(
        losses.segmentation_loss(logits[..., :5], target[..., :5], kind).item()
    )
    loss.backward()
    assert logits.grad[..., :5].all() and not logits.grad[..., 5:].any()
    assert losses.shows_a_class(torch.tensor([[[0, IGNORE]], [[2, IGNORE]]])).tolist() == [False, True]

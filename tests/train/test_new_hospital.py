"""Training on from a model file, on a frozen encoder, and without labels."""

import json

import numpy as np
import pytest
import torch
from msgspec.structs import replace

import uctk
from tests.support import cli, save, small_phantom, table, write_phantoms
from uctk.core.errors import UctkError
from uctk.core.files import sha256
from uctk.core.model_file import BUNDLED, ModelFile
from uctk.core.spec import Preprocessing
from uctk.data.preprocess import ResizeTransform
from uctk.data.readers.scan import Geometry
from uctk.metrics.overlap import Confusion
from uctk.nn.checkpoint import load_trained
from uctk.nn.vit_head import TokenEncoder
from uctk.settings import GroupSettings, TrainSettings
from uctk.train import members
from uctk.train.origin import input_settings_of

BRIEF = TrainSettings(epochs=1, batch_size=4, learning_rate=1e-6, device="cpu", buffer_size=0)


@pytest.fixture
def no_export(model, monkeypatch):
    """An export takes most of a tiny run's time."""
    monkeypatch.setattr(members, "build_model", lambda paths: ModelFile.read(model))


def mean_dice(path, seeds, change=lambda image: image):
    spec, networks = load_trained(path)
    dice = []
    for image, truth in (small_phantom(seed) for seed in seeds if seed % 4):
        transform = ResizeTransform.of(Geometry(image.shape), spec.size, None)
        with torch.no_grad():
            logits = networks[0](torch.from_numpy(transform.resize_image(change(image), 1))[None]).logits
        dice.append(Confusion.of(logits[0, 0].numpy() > 0, transform.resize_labels(truth) > 0).dice)
    return np.mean(dice)


def test_init_takes_network_size_and_weights_from_a_model_file(model, phantoms, tmp_path, no_export):
    uctk.train_model(phantoms, tmp_path, replace(BRIEF, init=str(model)))
    old, new = ModelFile.read(model).spec, load_trained(tmp_path)[0]
    assert (new.members, new.size, new.classes) == (old.members, (64, 64), ("lesion",))
    assert mean_dice(tmp_path, range(600, 612)) > mean_dice(model, range(600, 612)) - 0.1
    with pytest.raises(UctkError, match="Leave out --encoder"):
        uctk.train_model(phantoms, tmp_path / "other", replace(BRIEF, init=str(model), encoder="resnet18"))


def test_the_bundled_model_learns_several_classes(tmp_path, monkeypatch, multiclass):
    for seed in range(1, 8):
        image, truth = small_phantom(4 * seed + 1)
        save(tmp_path / f"data/{seed}.png", image)
        save(tmp_path / f"data/{seed}_mask.png", ((truth > 0) * (1 + seed % 2)).astype(np.uint8))
    monkeypatch.setattr(members, "build_model", lambda paths: ModelFile.read(multiclass))
    uctk.train_model(tmp_path / "data", tmp_path / "run", replace(BRIEF, init="bundled", classes=("a", "=b")))
    spec, networks = load_trained(tmp_path / "run")
    bundled = load_trained(BUNDLED)[1]
    assert (spec.size, spec.channels, len(networks)) == ((160, 160), 1, len(bundled))
    for network, old in zip(networks, bundled, strict=True):
        assert (network.member.logits, network.model.classification_head) == (3, None)
        for weight, old_weight in zip(*(n.model.encoder.parameters() for n in (network, old)), strict=True):
            assert torch.allclose(weight, old_weight, atol=1e-4)


def test_adapt_takes_a_model_file_and_leaves_it_alone(model, phantoms, tmp_path, no_export):
    before = sha256(model)
    assert "Wrote" in cli("adapt", model, phantoms, "-o", tmp_path, "--epochs", 1, "--device", "cpu")
    assert load_trained(tmp_path)[0].provenance["adapted_from"] == before == sha256(model)


def test_frames_are_prepared_with_steps_that_train_has_no_option_for(model):
    steps = Preprocessing(pad="corner", bgr=True, clahe=3.0, before_resize=("pad",))
    assert input_settings_of(replace(ModelFile.read(model).spec, preprocessing=steps)).preprocessing == steps


def test_a_frozen_encoder_runs_once_for_each_copy_and_joins_an_ensemble(trained, tmp_path, monkeypatch):
    encoded = []
    tokens = TokenEncoder.tokens

    def counted(self, x):
        if self.cache:
            encoded.append(len(x))
        return tokens(self, x)

    monkeypatch.setattr(TokenEncoder, "tokens", counted)
    data = write_phantoms(tmp_path / "data", range(700, 740))
    recipe = TrainSettings(frozen=True, encoder="tu-test_vit", encoder_weights="none", size=(64,), copies=2)
    recipe = replace(recipe, epochs=16, classes=("lesion",), augment=("scanner",), mirror_passes=False)
    summary = uctk.train_model(data, tmp_path / "run", replace(recipe, device="cpu"))
    assert sum(encoded) <= 2 * 32 + 8 + 2  # Two copies of each training image, and the held-out ones.
    assert summary.metrics["dice"] > 0.4
    uctk.export_model([trained / "model.onnx", tmp_path / "run"], tmp_path / "pair.onnx")
    pair = uctk.load(tmp_path / "pair.onnx")
    assert [member.arch for member in pair.spec.members] == ["unet", "vit_head"]
    assert pair.predict(small_phantom(601)[0]).mask.any()


def washed_out(image):
    return (image * 0.45 + 110).astype(np.uint8)


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    root = tmp_path_factory.mktemp("archive")
    for seed in range(800, 860):
        save(root / f"p{seed // 3}_{seed}.png", washed_out(small_phantom(seed)[0]))
    (root / "p0_broken.png").write_bytes(b"\x89PNG\r\n\x1a\n")
    return root


def test_without_labels_a_model_learns_another_scanner(calibrated, archive, tmp_path):
    before = sha256(calibrated)
    options = ("--no-labels", "--group-pattern", r"p(\d+)_", "--device", "cpu", "--steps", 20)
    assert "not calibrated" in cli("adapt", calibrated, archive, "-o", tmp_path, *options)
    assert sha256(calibrated) == before
    assert ModelFile.read(tmp_path / "model.onnx").spec.calibration is None
    old, new = (
        mean_dice(path, range(900, 930), washed_out) for path in (calibrated, tmp_path / "model.onnx")
    )
    assert old < 0.5 < 0.85 < new

    report, moved = json.loads((tmp_path / "metrics.json").read_text()), table(tmp_path / "moved.csv")
    held = {row["path"] for row in table(tmp_path / "split.csv") if row["split"] == "val"}
    assert {row["path"] for row in moved} == held
    patients = {name.split("_")[0] for name in held}
    assert held == {path.name for path in archive.iterdir() if path.name.split("_")[0] in patients}
    assert (report["held_out"], report["fitted_to"]) == (len(held), 60 - len(held))
    assert report["after"]["masks"] == sum(float(row["area_fraction_after"]) > 0 for row in moved)
    with pytest.raises(UctkError, match="Choose another folder"):
        uctk.adapt_without_labels(tmp_path, archive, tmp_path)


def test_without_labels_too_few_images_or_patients_are_refused(model, archive, tmp_path):
    with pytest.raises(UctkError, match="5 usable image"):
        uctk.adapt_without_labels(model, write_phantoms(tmp_path / "few", range(5)), tmp_path / "run")
    with pytest.raises(UctkError, match="none can be held out"):
        uctk.adapt_without_labels(model, archive, tmp_path / "run", groups=GroupSettings(group_pattern="(p)"))
    assert not (tmp_path / "run").exists()

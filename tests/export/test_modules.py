"""The user's own PyTorch network, however it comes and whatever it gives."""

import json
import zipfile

import numpy as np
import pytest
import torch
from torch.nn import functional

import uctk
from tests.export.networks import unet, write_onnx
from tests.support import cli, random_smp, small_phantom
from uctk.core.uncertainty import dropout_masks
from uctk.export.exporter import build_model
from uctk.inference.model import Model
from uctk.settings import ExportSettings

IMAGE = np.ascontiguousarray(small_phantom(1)[0][20:52, 30:62])
X = (torch.tensor(IMAGE)[None, None] / 255 - 0.449) / 0.226
NETWORK = "tests.export.networks:UNet"


def probabilities(source, **settings):
    return Model(build_model(source, ExportSettings(size=(32,), **settings))).predict(IMAGE).probabilities


def save_program(model, path):
    torch.export.save(
        torch.export.export(model, (X.repeat(2, 1, 1, 1),), dynamic_shapes=[{0: torch.export.Dim.AUTO}]), path
    )


@torch.no_grad()
def with_its_own_dropout(model, draws):
    """Written out: channels of the bottom at 0.4, then single values of the merged map at 0.2."""
    rates = np.repeat([0.4, 0.2], [16, 8 * 16 * 16])
    passes = []
    for masks in torch.from_numpy(dropout_masks(rates, len(rates), draws, 0)):
        first = model.first(X)
        second = model.second(functional.max_pool2d(first, 2))
        bottom = model.bottom(functional.max_pool2d(second, 2)) * masks[:16, None, None]
        merged = model.merge(torch.cat([second, model.up(bottom)], 1)) * masks[16:].reshape(8, 16, 16)
        passes.append(model.head(model.last(torch.cat([functional.interpolate(merged, 32), first], 1))))
    return (4 * torch.cat(passes)).sigmoid().mean(0)[0].numpy()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["module", "state dict", "pickle", "TorchScript", "program"])
def test_every_kind_of_source_runs_with_its_own_dropout(tmp_path, kind):
    model, path, settings = unet(dropout=0.4), tmp_path / "a.pt", {}
    if kind == "state dict":
        torch.save(
            {"weights": {f"net.module.{key}": value for key, value in model.state_dict().items()}}, path
        )
        settings = {"network": NETWORK, "arch_options": '{"dropout": 0.4}'}
    elif kind == "pickle":
        torch.save(model, path)
    elif kind == "TorchScript":
        torch.jit.trace(model, X).save(path)
    elif kind == "program":
        save_program(model, path := tmp_path / "a.pt2")
    if kind in ("pickle", "TorchScript"):
        assert "--trust" in cli("export", path, "-o", tmp_path / "m.onnx", code=2)
        settings = {"trust": True}
    found = probabilities(model.train() if kind == "module" else path, passes=3, **settings)
    assert model.training == (kind == "module")
    np.testing.assert_allclose(found[1], with_its_own_dropout(model.eval(), 3), atol=1e-4)


@pytest.mark.parametrize(
    ("ending", "classes"),
    [
        ("tuple", 1),
        ("dict", 3),
        ("sigmoid", 1),
        ("softmax", 3),
        ("squeezed", 1),
        ("channels-last", 3),
        ("half-size", 2),
    ],
)
@torch.no_grad()
def test_every_form_of_output_gives_the_same_probabilities(ending, classes):
    logits = unet(classes=classes)(X)
    if ending == "half-size":
        logits = functional.interpolate(functional.avg_pool2d(logits, 2), 32, mode="bilinear")
    expected = logits.sigmoid() if classes == 1 else logits.softmax(1)
    found = probabilities(unet(classes=classes, ending=ending), dropout=0)
    np.testing.assert_allclose(found[-classes:], expected[0], atol=1e-4)


@torch.no_grad()
def test_a_multi_label_network_goes_one_channel_at_a_time():
    model = unet(classes=2, ending="sigmoid")
    with pytest.raises(uctk.UctkError, match=r"2 sigmoid outputs.*--channel 0 to 1"):
        probabilities(model)
    np.testing.assert_allclose(probabilities(model, channel=1, dropout=0)[1], model(X)[0, 1], atol=1e-4)


@pytest.mark.filterwarnings("ignore")
def test_a_script_with_loops_and_lists():
    plain = random_smp("linknet")
    found = probabilities(torch.jit.script(plain), dropout=0, mean=(0.449,), std=(0.226,))
    np.testing.assert_allclose(found[1], plain(X.repeat(1, 3, 1, 1)).sigmoid()[0, 0].detach(), atol=1e-4)


def test_dropout_goes_on_the_deepest_map_or_where_it_is_named():
    usual, named = (
        build_model(unet(), ExportSettings(size=(32,), dropout_at=names)) for names in (None, ("bottom",))
    )
    assert (usual.spec.dropout_sites, named.spec.dropout_sites, usual.spec.dropout_width) == (
        "bottleneck",
        "named",
        16,
    )
    first, second = (Model(file).predict(IMAGE) for file in (usual, named))
    assert first.mutual_information == pytest.approx(second.mutual_information, rel=1e-3)


@pytest.mark.parametrize(
    ("make", "settings", "cause"),
    [
        (lambda: torch.nn.Conv3d(1, 1, 3), {}, "3D network.*--predictions"),
        (lambda: unet(classes=2, ending="labels"), {}, "gives labels"),
        (lambda: unet(ending="sorted"), {}, "CumSum.*--predictions"),
        (lambda: torch.nn.Sequential(unet(), torch.nn.Flatten()), {}, "no map of the image"),
        (unet, {"size": (34,)}, "Check --size"),
        (unet, {"dropout_at": ("middle",)}, "no module middle"),
        (dict, {}, "a path or an nn.Module"),
    ],
)
def test_a_network_that_cannot_be_used_is_named(make, settings, cause):
    with pytest.raises(uctk.UctkError, match=cause):
        build_model(make(), ExportSettings(**{"size": (32,)} | settings))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ([], "--network"),
        (["--network", "UNet"], "pkg.module:factory"),
        (["--network", "nowhere:UNet"], "No module named"),
        (["--network", NETWORK, "--arch-options", '{"depth": 3}'], "depth"),
        (["--network", NETWORK, "--arch-options", '{"classes": 3}'], "such as head.weight"),
    ],
)
def test_a_wrong_network_gets_one_line(tmp_path, options, cause):
    torch.save(unet().state_dict(), tmp_path / "a.pth")
    said = cli("export", tmp_path / "a.pth", "-o", tmp_path / "m.onnx", *options, code=2)
    assert cause in said and len(said.splitlines()) == 1


def test_a_program_is_read_as_data(tmp_path):
    save_program(unet().train(), tmp_path / "training.pt2")
    assert "training mode" in cli("export", tmp_path / "training.pt2", "-o", tmp_path / "m.onnx", code=2)
    with zipfile.ZipFile(tmp_path / "training.pt2") as old, zipfile.ZipFile(tmp_path / "a.pt2", "w") as new:
        for name in old.namelist():
            new.writestr(
                name, old.read(name).replace(b"torch.ops.aten.relu.default", b"torch.nn.functional.relu")
            )
    said = cli("export", tmp_path / "a.pt2", "-o", tmp_path / "m.onnx", code=2)
    assert "calls torch.nn.functional.relu" in said and "--trust" in said


@pytest.mark.parametrize("backend", ["openvino", "onnxruntime", "torch"])
def test_an_ensemble_of_unlike_members_is_their_mean(tmp_path, backend):
    members = {
        "a": ({"shape": (1, 1, 32, 32)}, {"normalise": "zscore", "resize": "bilinear"}),
        "b": ({"shape": (1, 3, 48, 48)}, {"pad": True, "clahe": True, "mean": [0.5], "std": [1.0]}),
    }
    image, alone = small_phantom(1)[0][:48], []
    for name, (file, settings) in members.items():
        write_onnx(tmp_path / f"{name}.onnx", **file)
        lines = [
            f"{key} = {json.dumps(value)}" for key, value in (settings | {"source": f"{name}.onnx"}).items()
        ]
        (tmp_path / f"{name}.toml").write_text("\n".join(lines))
        alone.append(Model(build_model(tmp_path / f"{name}.toml", ExportSettings(dropout=0))).predict(image))
    cli("export", tmp_path / "a.toml", tmp_path / "b.toml", "--dropout", 0, "-o", tmp_path / "m.onnx")
    found = uctk.load(tmp_path / "m.onnx", backend=backend, device="cpu").predict(image)
    expected = (alone[0].probabilities + alone[1].probabilities) / 2
    # The ensemble resamples each map twice, which blurs it a little.
    assert (
        found.passes == 2
        and np.abs(found.probabilities - expected).mean()
        < 0.25 * np.abs(alone[0].probabilities - expected).mean()
    )

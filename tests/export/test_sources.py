import argparse
import collections
import os

import pytest
import safetensors.torch
import torch
from msgspec.structs import replace

import uctk
from tests.support import ENCODER, cli, random_smp
from uctk.export.sources.opening import open_sources
from uctk.settings import ExportSettings

SETTINGS = ExportSettings(encoder=ENCODER, size=(64,))


def opened(path, **changes):
    ((source, _),) = open_sources(path, replace(SETTINGS, **changes))
    return source


def has_weights(source, weights):
    return all(torch.equal(value, weights[key]) for key, value in source.module.state_dict().items())


def prefixed(weights, prefix):
    return {prefix + key: value for key, value in weights.items()}


SAVERS = {
    "bare.pth": torch.save,
    "parallel.pth": lambda weights, path: torch.save(prefixed(weights, "module."), path),
    "compiled.pt": lambda weights, path: torch.save(
        {"model_state_dict": prefixed(weights, "_orig_mod."), "epoch": 3}, path
    ),
    "old.pth": lambda weights, path: torch.save(weights, path, _use_new_zipfile_serialization=False),
    "lightning.ckpt": lambda weights, path: torch.save(
        {
            "state_dict": prefixed(weights, "model.") | {"loss.weight": torch.ones(2)},
            "hyper_parameters": argparse.Namespace(rate=0.1, folder=path),
        },
        path,
    ),
    "other-key.pth": lambda weights, path: torch.save(
        {
            "run": {"best": weights},
            "log": collections.defaultdict(list, a=[1]),
            "last": collections.deque([2]),
        },
        path,
    ),
    "marks-inside.pth": lambda weights, path: torch.save(
        {
            key.replace(".", "._orig_mod.", 1).replace("blocks.1.", "blocks.1.module."): v
            for key, v in weights.items()
        },
        path,
    ),
    "weights.safetensors": safetensors.torch.save_file,
}


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("name", SAVERS)
def test_checkpoints_load_as_users_save_them(tmp_path, name, channels):
    weights = random_smp(in_channels=channels, classes=4, decoder_channels=(16, 16, 8, 8, 4)).state_dict()
    SAVERS[name](weights, tmp_path / name)
    source = opened(tmp_path / name)
    assert (source.channels, source.arch) == (channels, "unet") and has_weights(source, weights)


@pytest.mark.parametrize("zipped", [True, False])
def test_a_whole_pickled_smp_model_gives_its_weights_without_trust(tmp_path, zipped):
    model = random_smp("unetplusplus", decoder_interpolation="bilinear")
    torch.save(model, tmp_path / "whole.pth", _use_new_zipfile_serialization=zipped)
    source = opened(tmp_path / "whole.pth")
    assert (source.arch, source.options) == ("unetplusplus", {"decoder_interpolation": "bilinear"})
    assert has_weights(source, model.state_dict())


def test_keys_of_an_older_smp_load(tmp_path):
    weights = random_smp("deeplabv3").state_dict()
    names = {"decoder.aspp.": "decoder.0.", "decoder.conv.": "decoder.1.", "decoder.bn.": "decoder.2."}
    old = dict(weights)
    for new_name, old_name in names.items():
        old = {key.replace(new_name, old_name): value for key, value in old.items()}
    torch.save(old, tmp_path / "old.pth")
    assert old.keys() != weights.keys() and has_weights(opened(tmp_path / "old.pth"), weights)


@pytest.mark.parametrize("layout", ["beside", "inside"])
def test_raw_or_ema_weights_can_be_chosen(tmp_path, layout):
    raw, ema = (random_smp(seed=seed).state_dict() for seed in (0, 1))
    saved = {"model_ema": ema, "state_dict": raw}
    if layout == "inside":
        saved = {"state_dict": prefixed(ema, "ema_model.module.") | prefixed(raw, "net.")}
    torch.save(saved, tmp_path / "a.pth")
    assert has_weights(opened(tmp_path / "a.pth"), raw)
    assert has_weights(opened(tmp_path / "a.pth", weights="ema"), ema)
    options = ["--encoder", ENCODER, "--size", 64, "--passes", 2, "-o", tmp_path / "m.onnx"]
    assert "Taking the raw weights" in cli("export", tmp_path / "a.pth", *options)


def test_of_several_equal_models_one_must_be_named(tmp_path):
    student, teacher = (random_smp(seed=seed).state_dict() for seed in (0, 1))
    torch.save({"student": student, "teacher": teacher}, tmp_path / "a.pth")
    for wanted, cause in ((None, "several models"), ("ema", "no ema weights")):
        with pytest.raises(uctk.UctkError, match=f"{cause}.*student, teacher"):
            opened(tmp_path / "a.pth", weights=wanted)
    assert has_weights(opened(tmp_path / "a.pth", weights="teacher"), teacher)


@pytest.mark.parametrize("name", ["saved", "whole.pth"])
def test_two_sigmoid_outputs_are_not_taken_for_a_softmax(tmp_path, name):
    model = random_smp(classes=2, activation="sigmoid")
    model.save_pretrained(tmp_path / "saved")
    torch.save(model, tmp_path / "whole.pth")
    said = cli(
        "export", tmp_path / name, "--encoder", ENCODER, "--size", 64, "-o", tmp_path / "m.onnx", code=2
    )
    assert "2 sigmoid outputs" in said and "--channel 0 to 1" in said


def test_the_architecture_and_saved_statistics_are_found(tmp_path):
    statistics = {"mean": torch.full((1, 3, 1, 1), 0.5), "std": torch.full((1, 3, 1, 1), 0.25)}
    torch.save(prefixed(random_smp("fpn").state_dict(), "model.") | statistics, tmp_path / "a.ckpt")
    source = opened(tmp_path / "a.ckpt")
    assert (source.arch, source.statistics) == ("fpn", {"mean": [0.5] * 3, "std": [0.25] * 3})


def test_pickled_code_never_runs(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"state_dict": MakesFolder()}, tmp_path / "code.pth")
    torch.save(torch.nn.Conv2d(1, 1, 1), tmp_path / "whole.pth")
    torch.save({"state_dict": MakesFolder()}, tmp_path / "old.pth", _use_new_zipfile_serialization=False)
    for name, remedy in (("code.pth", "state_dict()"), ("old.pth", "state_dict()"), ("whole.pth", "--trust")):
        assert remedy in cli(
            "export", tmp_path / name, "--encoder", ENCODER, "-o", tmp_path / "m.onnx", code=2
        )
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ([], "--encoder"),
        (["--encoder", "resnet1800"], "Unknown encoder"),
        (["--encoder", "tu-nothing"], "Unknown encoder"),
        (["--encoder", "resnet18", "--arch", "unet"], "Check --encoder. Its encoder is one of timm"),
        (["--encoder", ENCODER, "--arch", "fpn"], "Check --arch"),
        (["--encoder", ENCODER, "--arch", "vnet"], "Unknown architecture"),
        (["--encoder", ENCODER, "--size", "16"], ">= 32"),
        (["--encoder", ENCODER, "--mean", "0.1,0.2"], "2 values"),
        (["--encoder", ENCODER, "--mean", "123"], "scale of 0 to 1"),
        (["--encoder", ENCODER, "--dropout", "1"], "dropout cannot be"),
        (["--encoder", ENCODER, "--dropout", "0", "--passes", "5"], "all passes are the same"),
        (["--encoder", ENCODER, "--precision", "int8"], "--images"),
    ],
)
def test_a_wrong_setting_gets_one_line(tmp_path, options, cause):
    torch.save(random_smp().state_dict(), tmp_path / "a.pth")
    said = cli("export", tmp_path / "a.pth", "-o", tmp_path / "m.onnx", *options, code=2)
    assert cause in said and len(said.splitlines()) == 1
    assert not (tmp_path / "m.onnx").exists()

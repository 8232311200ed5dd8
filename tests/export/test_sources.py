import argparse
import os

import pytest
import safetensors.torch
import torch

from tests.support import ENCODER, cli, random_smp
from uctk.export.sources import assemble
from uctk.nn import checkpoint
from uctk.settings import ExportSettings

SETTINGS = ExportSettings(encoder=ENCODER, size=(64,))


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
    "weights.safetensors": safetensors.torch.save_file,
}


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("name", SAVERS)
def test_checkpoints_load_as_users_save_them(tmp_path, name, channels):
    weights = random_smp(in_channels=channels, classes=4, decoder_channels=(16, 16, 8, 8, 4)).state_dict()
    SAVERS[name](weights, tmp_path / name)
    spec, (network,) = assemble(checkpoint.read(tmp_path / name), SETTINGS)
    assert (spec.channels, len(spec.classes), spec.members[0].arch) == (channels, 3, "unet")
    assert all(torch.equal(value, weights[key]) for key, value in network.model.state_dict().items())


def test_the_architecture_and_saved_statistics_are_found(tmp_path):
    statistics = {"mean": torch.full((1, 3, 1, 1), 0.5), "std": torch.full((1, 3, 1, 1), 0.25)}
    torch.save(prefixed(random_smp("fpn").state_dict(), "model.") | statistics, tmp_path / "a.ckpt")
    (member,) = assemble(checkpoint.read(tmp_path / "a.ckpt"), SETTINGS)[0].members
    assert (member.arch, member.mean, member.std) == ("fpn", (0.5,) * 3, (0.25,) * 3)


def test_pickled_code_never_runs(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"state_dict": MakesFolder()}, tmp_path / "code.pth")
    torch.save(torch.nn.Conv2d(1, 1, 1), tmp_path / "whole.pth")
    for name in ("code.pth", "whole.pth"):
        assert "state_dict()" in cli(
            "export", tmp_path / name, "--encoder", ENCODER, "-o", tmp_path / "m.onnx", code=2
        )
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ([], "--encoder"),
        (["--encoder", "resnet1800"], "Unknown encoder"),
        (["--encoder", "tu-nothing"], "Unknown encoder"),
        (["--encoder", "resnet18", "--arch", "unet"], "Check --encoder"),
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

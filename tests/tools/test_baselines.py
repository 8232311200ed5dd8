import numpy as np
import pytest

import uctk
from tests.export.networks import unet, write_onnx
from tests.support import cli
from uctk.core.model_file import ModelFile
from uctk.data.simulate import probe_inputs
from uctk.inference.backends.openvino import open_runtime
from uctk.inference.backends.session import SessionConfig
from uctk.settings import BenchSettings, ExportSettings
from uctk.tools.bench.baselines import Baselines


@pytest.mark.parametrize("kind", ["a run", "an ONNX file"])
def test_the_baselines_do_the_same_job(trained, model, tmp_path, kind):
    source = trained
    if kind == "an ONNX file":
        source = write_onnx(tmp_path / "plain.onnx")
        model = uctk.export_model(source, tmp_path / "m.onnx").path
    config = SessionConfig(ModelFile.read(model), 4)
    images = probe_inputs(1, config.model.spec)
    expected = open_runtime(config).streams[0](images)["entropy"]
    methods = dict(
        Baselines.of(config.model.spec, BenchSettings(checkpoint=str(source))).methods(config, "cpu")
    )
    assert " loop" in next(iter(methods)) and "tiled ONNX, openvino" in methods
    for make in methods.values():
        assert np.abs(make()(images)[1] - expected).max() < 1e-3


def test_the_bundled_model_is_timed_beside_its_baselines():
    said = cli("bench", "--device", "cpu", "--no-folder", "--seconds", 0.001, "--passes", 4)
    assert all(name in said for name in ("PyTorch loop", "tiled ONNX, openvino", "uctk openvino int8"))


def test_any_network_is_timed_beside_its_baselines(tmp_path):
    import torch

    torch.save(unet().state_dict(), tmp_path / "a.pth")
    network = "tests.export.networks:UNet"
    uctk.export_model(tmp_path / "a.pth", tmp_path / "m.onnx", ExportSettings(size=(32,), network=network))
    command = ["bench", "--model", tmp_path / "m.onnx", "--device", "cpu", "--no-folder", "--seconds", 0.001]
    assert "give this model's source" in cli(*command)
    assert "PyTorch loop" in cli(*command, "--checkpoint", tmp_path / "a.pth", "--network", network)

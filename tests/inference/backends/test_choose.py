import ctypes
import dataclasses
from types import SimpleNamespace

import numpy as np
import pytest

import uctk
from tests.support import cli, small_phantom, table
from uctk.core.model_file import ModelFile
from uctk.core.spec import EarlyExit
from uctk.inference.backends import choose, gpu
from uctk.inference.backends.session import OUTPUTS, Runtime, SessionConfig
from uctk.inference.early_exit import decide
from uctk.inference.model import Model
from uctk.settings import ReviewSettings, RuntimeSettings

T4 = gpu.Gpu("Tesla T4", "7.5", "535.183", 15360, 10, 1590, 5000, 40)


@pytest.fixture
def without_cudnn(monkeypatch):
    """Each GPU backend opens, and fails at its first convolution."""
    open_on_cpu = choose.open_backend

    def stream(images):
        raise RuntimeError("libcudnn.so.9: cannot open shared object file")

    def open_backend(config, backend, device):
        if device == "cuda":
            return Runtime(backend, device, "", [stream])
        return open_on_cpu(config, backend, device)

    monkeypatch.setattr(choose, "find_gpu", lambda: T4)
    monkeypatch.setattr(choose, "open_backend", open_backend)


def test_auto_passes_over_a_backend_whose_first_run_fails(without_cudnn, model, phantoms, tmp_path):
    said = cli("score", phantoms, "--model", model, "-o", tmp_path, "--no-report")
    assert "Passing over torch on cuda" in said and "libcudnn" in said and "openvino on cpu" in said
    assert "error" not in {row["status"] for row in table(tmp_path / "scores.csv")}
    with pytest.raises(uctk.UctkError, match=r"torch failed on cuda: libcudnn.*uctk doctor"):
        uctk.load(model, device="cuda")


def test_a_gpu_is_compared_with_dense_passes_as_it_runs_them(model, monkeypatch):
    config = SessionConfig(ModelFile.read(model), 3)
    runtime, opened = choose.open_backend(config, "openvino", "cpu"), []
    monkeypatch.setattr(choose, "open_backend", lambda config, *_: opened.append(config) or runtime)
    choose.check_against_cpu(runtime, dataclasses.replace(config, region="any"))
    assert [config.region for config in opened] == [None]


def test_a_folder_run_sleeps_while_it_waits_and_a_loaded_model_changes_no_flag(fake_gpu, model, monkeypatch):
    flags = []
    driver = SimpleNamespace(
        cuInit=lambda _: 0,
        cuDeviceGet=lambda *_: 0,
        cuDevicePrimaryCtxSetFlags_v2=lambda _, value: flags.append(value),
    )
    monkeypatch.setattr(gpu, "ctypes", SimpleNamespace(**vars(ctypes) | {"CDLL": lambda _: driver}))
    uctk.load(model, backend="tensorrt").predict(small_phantom(1)[0])
    assert flags == []
    Model(ModelFile.read(model), RuntimeSettings(backend="tensorrt"), concurrent=True).start()
    assert flags == [pytest.importorskip("cuda.bindings.driver").CUctx_flags.CU_CTX_SCHED_BLOCKING_SYNC]


def adaptive_predictions(path, backend, batch_size):
    """With a limit that the first image lies on."""
    images = [small_phantom(seed)[0] for seed in range(1, 8)]
    review = ReviewSettings(review_above=uctk.load(path, device="cpu").predict(images[0]).segment_entropy)
    device = "cuda" if backend == "tensorrt" else "cpu"
    settings = RuntimeSettings(passes=3, backend=backend, device=device, batch_size=batch_size)
    early_exit = EarlyExit(3, 0.8, 1.25, 1)
    model = Model(ModelFile.read(path), settings, outputs=OUTPUTS, review=review, early_exit=early_exit)
    return list(model.predict_many(images))


@pytest.mark.parametrize("backend", ["openvino", "onnxruntime", "torch", "tensorrt"])
def test_every_backend_exits_early_on_the_same_images_in_batches(request, model, backend):
    expected = adaptive_predictions(model, "openvino", 1)
    assert {prediction.passes for prediction in expected} == {1, 3}
    if backend == "tensorrt":
        request.getfixturevalue("fake_gpu")
    for prediction, reference in zip(adaptive_predictions(model, backend, 2), expected, strict=True):
        assert prediction.passes == reference.passes
        for name in OUTPUTS:
            np.testing.assert_allclose(
                getattr(prediction.outputs, name),
                getattr(reference.outputs, name),
                rtol=1e-3,
                atol=3 if name == "overlap" else 1e-3,
            )


def test_a_model_that_knows_its_band_measures_nothing_on_any_backend():
    file = ModelFile.read(None)
    settings = RuntimeSettings(backend="onnxruntime", batch_size=8, adaptive=True)
    assert decide(file, settings, calibrate=pytest.fail) == file.spec.early_exit is not None

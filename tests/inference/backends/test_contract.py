"""What every backend must do."""

import numpy as np
import pytest

import uctk
from uctk.core.model_file import ModelFile
from uctk.data.simulate import probe_images
from uctk.inference.backends.choose import BACKENDS, installed, open_backend
from uctk.inference.backends.session import OUTPUTS, SessionConfig

ALL = [
    *((backend, "cpu") for backend in BACKENDS["cpu"]),
    ("tensorrt", "fake"),
    *(pytest.param((backend, "cuda"), marks=pytest.mark.gpu) for backend in BACKENDS["cuda"]),
]


@pytest.fixture(params=ALL, ids="-".join)
def start(request):
    backend, device = request.param
    if device == "fake":
        request.getfixturevalue("fake_gpu")
    elif not installed(backend):
        pytest.skip(f"{backend} is not installed")
    return lambda config: open_backend(config, backend, device)


def reference(file, passes, images):
    stream = open_backend(SessionConfig(file, passes, outputs=OUTPUTS), "openvino", "cpu").streams[0]
    results = [stream(image[None]) for image in images]
    return {name: np.concatenate([result[name] for result in results]) for name in OUTPUTS}


@pytest.mark.parametrize(("which", "passes"), [("model", 7), ("multiclass", 1), ("ensemble", 1)])
def test_results_do_not_depend_on_backend_batch_or_order(start, request, which, passes):
    file = ModelFile.read(request.getfixturevalue(which))
    images = probe_images(4, file.spec.channels, file.spec.size)
    expected = reference(file, passes, images)
    streams = start(SessionConfig(file, passes, batch=3, outputs=OUTPUTS, concurrent=True)).streams
    # All calls come before any check, so a result that a later call overwrites is caught.
    for order, found in [
        (order, stream(images[order])) for stream in streams for order in ([3, 1, 0], [2], [0, 2])
    ]:
        for name in OUTPUTS:
            assert found[name].dtype == np.float32
            np.testing.assert_allclose(
                found[name], expected[name][order], rtol=1e-3, atol=3 if name == "overlap" else 1e-3
            )


@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_reduced_precisions_stay_close(start, request, model, reduced, precision):
    config, images = (
        SessionConfig(ModelFile.read(reduced[precision]), 10, batch=2),
        probe_images(2, 1, (64, 64)),
    )
    if precision == "int8" and "torch" in request.node.name:
        with pytest.raises(uctk.UctkError, match="does not run int8"):
            start(config)
        return
    difference = (
        start(config).streams[0](images)["probabilities"]
        - reference(ModelFile.read(model), 10, images)["probabilities"]
    )
    assert 0 < np.abs(difference).mean() < 2e-3


def test_openvino_has_run_once_before_threads_can_race_to_be_first(model, monkeypatch):
    from uctk.inference.backends import openvino

    calls = []
    monkeypatch.setattr(openvino, "_run", lambda *arguments: calls.append(arguments))
    assert (
        len(
            openvino.open_runtime(SessionConfig(ModelFile.read(model), 2, concurrent=True, threads=2)).streams
        )
        == 2
    )
    assert len(calls) == 1

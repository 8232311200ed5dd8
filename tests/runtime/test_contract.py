"""What every backend must do."""

import numpy as np
import pytest

import uctk
from uctk.io.modelfile import ModelFile
from uctk.parallel import ordered_map
from uctk.runtime.batcher import Batcher
from uctk.runtime.choose import BACKENDS, installed, open_backend
from uctk.runtime.plan import OUTPUTS, Plan, Runtime
from uctk.simulate import probe_images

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
    return lambda plan: open_backend(plan, backend, device)


def reference(file, passes, images):
    lane = open_backend(Plan(file, passes, outputs=OUTPUTS), "openvino", "cpu").lanes[0]
    results = [lane(image[None]) for image in images]
    return {name: np.concatenate([result[name] for result in results]) for name in OUTPUTS}


@pytest.mark.parametrize(("which", "passes"), [("model", 7), ("multiclass", 1), ("ensemble", 1)])
def test_results_do_not_depend_on_backend_batch_or_order(start, request, which, passes):
    file = ModelFile.read(request.getfixturevalue(which))
    images = probe_images(4, file.spec.channels, file.spec.size)
    expected = reference(file, passes, images)
    lanes = start(Plan(file, passes, batch=3, outputs=OUTPUTS, concurrent=True)).lanes
    # All calls come before any check, so a result that a later call overwrites is caught.
    for order, found in [
        (order, lane(images[order])) for lane in lanes for order in ([3, 1, 0], [2], [0, 2])
    ]:
        for name in OUTPUTS:
            assert found[name].dtype == np.float32
            np.testing.assert_allclose(
                found[name], expected[name][order], rtol=1e-3, atol=3 if name == "overlap" else 1e-3
            )


@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_reduced_precisions_stay_close(start, request, model, reduced, precision):
    plan, images = Plan(ModelFile.read(reduced[precision]), 10, batch=2), probe_images(2, 1, (64, 64))
    if precision == "int8" and "torch" in request.node.name:
        with pytest.raises(uctk.UctkError, match="does not run int8"):
            start(plan)
        return
    difference = (
        start(plan).lanes[0](images)["probabilities"]
        - reference(ModelFile.read(model), 10, images)["probabilities"]
    )
    assert 0 < np.abs(difference).mean() < 2e-3


def test_threads_get_their_own_results_and_errors():
    sizes = []

    def lane(images):
        sizes.append(len(images))
        if (images == 255).any():
            raise uctk.UctkError("broken")
        return dict.fromkeys(OUTPUTS, images.astype(float))

    batcher = Batcher(Runtime("", "", "", [lane, lane]), batch=4)
    found = ordered_map(lambda n: batcher(np.full(1, n, np.uint8)).entropy[0], range(200), threads=12)
    assert list(found) == list(range(200)) and sum(sizes) == 200 and max(sizes) <= 4
    for _ in range(3):
        with pytest.raises(uctk.UctkError, match="broken"):
            batcher(np.full(1, 255, np.uint8))


def test_openvino_has_run_once_before_threads_can_race_to_be_first(model, monkeypatch):
    from uctk.runtime import openvino

    calls = []
    monkeypatch.setattr(openvino, "_run", lambda *arguments: calls.append(arguments))
    assert len(openvino.open_runtime(Plan(ModelFile.read(model), 2, concurrent=True, threads=2)).lanes) == 2
    assert len(calls) == 1

import gc
import inspect
import json
import re
import weakref
from functools import partial

import numpy as np
import onnx
import pytest
import torch

import uctk
from tests.support import cli, random_smp, small_phantom, table
from uctk.core.model_file import ModelFile
from uctk.data.simulate import probe_inputs
from uctk.export import exporter
from uctk.export.exporter import convert
from uctk.inference.backends import choose, engine
from uctk.inference.backends.gpu import Gpu, find_gpu
from uctk.inference.backends.session import SessionConfig
from uctk.inference.model import Model
from uctk.settings import ExportSettings
from uctk.tools.bench import run as bench
from uctk.tools.bench import sweep

rtx = pytest.importorskip("tensorrt_rtx")
from tests.inference.backends import fake_gpu as fake  # noqa: E402

T4 = Gpu("Fake", "7.5", "580.1", 16000, 10, 1590, 5000, 40)
IMAGE = small_phantom(1)[0]


def for_a_t4(config):
    config.num_compute_capabilities = 1
    assert config.set_compute_capability(rtx.ComputeCapability.SM75, 0)


@pytest.fixture(scope="module")
def full_size(tmp_path_factory):
    path = tmp_path_factory.mktemp("b2") / "b2.pth"
    torch.save(random_smp(encoder="tu-efficientnet_b2", size=256).state_dict(), path)
    uctk.export_model(path, path.with_suffix(".onnx"), ExportSettings("unet", "tu-efficientnet_b2"))
    return path.with_suffix(".onnx")


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
@pytest.mark.parametrize("which", ["full_size", "multiclass", "ensemble"])
def test_engines_build_for_a_t4(request, which, precision):
    file = ModelFile.read(request.getfixturevalue(which))
    if precision != "fp32":
        file = convert(file, precision, probe_inputs(2, file.spec))
    built, _ = engine.build_engine(rtx, SessionConfig(file, file.spec.draws, 4), target=for_a_t4)
    assert len(built) > 100_000


def test_the_bundled_model_builds_for_a_t4():
    model = Model(ModelFile.read(None))
    built, _ = engine.build_engine(
        rtx, SessionConfig(model.file, model.draws, 8, model.config.outputs), target=for_a_t4
    )
    assert len(built) > 100_000


def test_an_int8_engine_leaves_no_convolution_in_fp32(reduced):
    graph = onnx.load_model_from_string(engine.engine_graph(ModelFile.read(reduced["int8"])))
    onnx.checker.check_model(graph, full_check=True)
    inferred = onnx.shape_inference.infer_shapes(graph).graph
    types = {value.name: value.type.tensor_type.elem_type for value in inferred.value_info}
    dequantised = {node.output[0] for node in inferred.node if node.op_type == "DequantizeLinear"}
    convs = [node for node in inferred.node if node.op_type == "Conv"]
    others = [node for node in convs if not dequantised.issuperset(node.input[:2])]
    assert len(others) < len(convs)
    assert {types[node.output[0]] for node in others} == {onnx.TensorProto.FLOAT16}


def test_an_export_is_fp16_where_there_is_a_gpu_and_it_is_safe(model, phantoms, monkeypatch):
    exact = ModelFile.read(model)
    images = exporter.sample_images(phantoms, exact.spec)
    monkeypatch.setattr(exporter, "prepare", lambda *_: [])
    monkeypatch.setattr(exporter, "exact_model", lambda *_: exact)
    monkeypatch.setattr(exporter, "probe_inputs", lambda *_: images)
    assert exporter.build_model(model).spec.precision == "fp32"
    monkeypatch.setattr(exporter, "find_gpu", lambda: T4)
    assert exporter.build_model(model).spec.precision == "fp16"
    assert exporter.build_model(model, ExportSettings(precision="fp32")).spec.precision == "fp32"
    monkeypatch.setattr(exporter.parity, "MIN_MASK_DICE", 1.1)
    assert exporter.build_model(model).spec.precision == "fp32"


def test_a_graph_that_cannot_be_parsed_gives_the_cause(model):
    file = ModelFile.read(model)
    next(node for node in file.proto.graph.node if node.op_type == "Relu").op_type = "Mystery"
    with pytest.raises(uctk.UctkError, match=r"could not parse.*Mystery"):
        engine.build_engine(rtx, SessionConfig(file, 2), target=for_a_t4)


def public(cls):
    return {name: member for name, member in vars(cls).items() if not name.startswith("_")}


def test_the_fakes_have_the_real_names_and_arguments():
    classes = [(fake.Cudart, fake.real), (fake.TensorRT, rtx)]
    classes += [
        (cls, getattr(rtx, cls.__name__)) for cls in (fake.Runtime, fake.ICudaEngine, fake.IExecutionContext)
    ]
    for own, real in classes:
        for name, member in public(own).items():
            genuine = getattr(real, name)
            if inspect.isfunction(member):  # The bindings give their signatures only as text.
                signatures = re.findall(rf"{name}\((.*)\)", genuine.__doc__)
                ours = ".*".join(list(inspect.signature(member).parameters)[1:])
                assert any(re.search(ours, signature) for signature in signatures), (name, signatures)


def test_a_folder_scores_as_on_the_cpu_and_all_memory_comes_back(fake_gpu, calibrated, phantoms, tmp_path):
    assert "tensorrt on cuda" in cli(
        "score", phantoms, "--model", calibrated, "--backend", "tensorrt", "-o", tmp_path / "gpu"
    )
    cli("score", phantoms, "--model", calibrated, "--device", "cpu", "-o", tmp_path / "cpu")
    gpu, cpu = (
        [
            (r["path"], r["status"], round(float(r["ood_score"]), 2))
            for r in table(tmp_path / d / "scores.csv")
        ]
        for d in ("gpu", "cpu")
    )
    gc.collect()
    assert gpu == cpu and fake_gpu.cudart._launches > 0 and fake_gpu.cudart._held() == 0


@pytest.fixture
def bench_on_gpu(monkeypatch, model):
    """The command, on a machine with a GPU and TensorRT alone."""
    for module in (bench, sweep):
        monkeypatch.setattr(module, "find_gpu", lambda: T4)
        monkeypatch.setattr(module, "installed", lambda name: name == "tensorrt")
    return ["bench", "--model", model, "--no-baselines", "--no-folder", "--seconds", 0.001]


def test_the_gpu_sweep_covers_batches_and_passes(fake_gpu, bench_on_gpu, tmp_path, monkeypatch):
    monkeypatch.setattr(sweep, "interleave", partial(sweep.interleave, rounds=1, warm_up_calls=0))
    command = [*bench_on_gpu, "--passes", 2]
    said = cli(*command, "--json", tmp_path / "b.json")
    assert "Fake, driver 580.1" in said and "1590" in said and fake_gpu.cudart._held() == 0
    swept = [
        (row["batch"], row["passes"]) for row in json.loads((tmp_path / "b.json").read_text())["latency"]
    ]
    assert swept == [(1, 2), (8, 2), (32, 2), (8, 6)] and len(fake_gpu.builds) == 4
    assert "4 setting(s)" in cli(*command, "--time-limit", 1e-9)


def test_the_sweep_holds_one_method_at_a_time_and_keeps_what_it_has(bench_on_gpu, tmp_path, monkeypatch):
    resident = weakref.WeakSet()

    class Method:
        def __init__(self, config, backend, device):
            assert not resident
            resident.add(self)
            self.config, self.calls = config, 0

        def __call__(self, images):
            self.calls += 1
            if len(images) == 32 and self.calls > 4:
                raise MemoryError("out of memory")
            if self.config.draws == 30:
                raise KeyboardInterrupt

    monkeypatch.setattr(sweep, "_stream", Method)
    assert "batch 32, 10 passes is left out" in cli(*bench_on_gpu, "--json", tmp_path / "b.json", code=130)
    kept = json.loads((tmp_path / "b.json").read_text())
    assert [row["batch"] for row in kept["latency"]] == [1, 8]
    assert kept["failed"] == ["uctk tensorrt fp32, batch 32, 10 passes: out of memory"]


def test_it_runs_without_a_cuda_graph(fake_gpu, model):
    fake_gpu.cudart._can_capture = False
    found = uctk.load(model, backend="tensorrt").predict(IMAGE)
    assert found.segment_entropy == pytest.approx(
        uctk.load(model, device="cpu").predict(IMAGE).segment_entropy, abs=1e-4
    )
    assert fake_gpu.cudart._launches == 0


def test_one_engine_serves_every_usual_way_of_running_a_model(fake_gpu, model, phantoms, tmp_path):
    on_gpu = ("--model", model, "--backend", "tensorrt")
    cli("engine", model)
    uctk.load(model, backend="tensorrt", views=True).predict(IMAGE)
    cli("score", phantoms / "p1.png", "-o", tmp_path / "one", *on_gpu)
    cli("calibrate", phantoms, "-o", tmp_path / "m.onnx", "--adaptive", *on_gpu)
    assert uctk.load(tmp_path / "m.onnx", backend="tensorrt").predict(IMAGE).mask.any()
    assert len(fake_gpu.builds) == 1


def test_an_engine_that_cannot_be_cached_still_runs(fake_gpu, model, monkeypatch):
    monkeypatch.setenv("UCTK_CACHE", str(model / "not a folder"))
    assert uctk.load(model, backend="tensorrt").predict(IMAGE).mask.any()


def test_engines_are_cached_by_model_gpu_and_version(fake_gpu, model, multiclass):
    assert "cached as" in cli("engine", model)
    uctk.load(model, backend="tensorrt")
    uctk.load(multiclass, backend="tensorrt")
    assert fake_gpu.builds == [b"", b"timings"]
    fake_gpu.cudart._name = b"Another"
    uctk.load(model, backend="tensorrt")
    fake_gpu.trt.__version__ = "10.12.0"
    uctk.load(model, backend="tensorrt")
    for path in fake_gpu.cache.glob("*.engine"):
        path.write_bytes(b"damaged")
    uctk.load(model, backend="tensorrt")
    assert fake_gpu.builds[2:] == [b"", b"", b"timings"]
    fake_gpu.trt.__version__ = "10.3.0"
    with pytest.raises(uctk.UctkError, match="too old"):
        uctk.load(model, backend="tensorrt")


@pytest.mark.parametrize(
    "call",
    [
        "cudaMalloc",
        "cudaMallocHost",
        "cudaMemcpyAsync",
        "cudaStreamSynchronize",
        "cudaGraphInstantiate",
        "cudaGraphLaunch",
    ],
)
def test_each_cuda_failure_is_named(fake_gpu, model, monkeypatch, call):
    monkeypatch.setattr(fake_gpu.cudart, call, lambda *_: (fake.FAILED, None))
    with pytest.raises(uctk.UctkError, match=f"{call} with cudaErrorMemoryAllocation"):
        uctk.load(model, backend="tensorrt")


@pytest.mark.parametrize(
    "call", ["set_optimization_profile_async", "set_input_shape", "set_tensor_address", "execute_async_v3"]
)
def test_each_tensorrt_failure_is_named(fake_gpu, model, monkeypatch, call):
    monkeypatch.setattr(fake.IExecutionContext, call, lambda *_: False)
    with pytest.raises(uctk.UctkError, match="TensorRT could not"):
        uctk.load(model, backend="tensorrt")


@pytest.mark.parametrize(("error", "cause"), [(0.05, "differ by up to"), (np.nan, "NaN")])
def test_a_gpu_that_disagrees_with_the_cpu_is_refused(model, error, cause):
    config = SessionConfig(ModelFile.read(model), 3)
    runtime = choose.open_backend(config, "openvino", "cpu")
    right = runtime.streams[0]
    runtime.streams = [lambda images: {name: values + error for name, values in right(images).items()}]
    with pytest.raises(uctk.UctkError, match=cause):
        choose.check_against_cpu(runtime, config)


@pytest.mark.skipif(find_gpu() is not None, reason="there is a GPU")
@pytest.mark.parametrize(
    ("backend", "cause"),
    [
        ("onnxruntime", "only the CPU"),
        ("torch", "finds no GPU"),
        ("tensorrt", "pip install"),
        ("openvino", "does not run"),
        ("auto", "no GPU"),
    ],
)
def test_asking_for_cuda_never_gets_the_cpu(model, backend, cause):
    with pytest.raises(uctk.UctkError, match=cause):
        uctk.load(model, backend=backend, device="cuda")

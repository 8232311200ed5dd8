"""Plain ONNX files: each kind of operator is batched right, and what cannot be is refused."""

import subprocess
import sys

import numpy as np
import onnx
import pytest
import torch
from onnx.helper import make_node

import uctk
from tests.export.networks import write_onnx
from tests.support import ENCODER, cli, random_smp
from uctk.core.split import dependants
from uctk.data.simulate import probe_inputs
from uctk.export.exporter import build_model
from uctk.export.graph.batching import RULES
from uctk.inference.backends.choose import open_backend
from uctk.inference.backends.session import SessionConfig
from uctk.inference.backends.torch_ops import OPERATORS
from uctk.settings import ExportSettings

RANDOM = np.random.default_rng(0)


def floats(*shape):
    return RANDOM.normal(0, 0.3, shape).astype(np.float32)


def chain(*steps):
    """Nodes from `a` to `b`. A step is an operator, its attributes, and the inputs after the last result."""
    nodes, constants, last = [], {}, "a"
    for index, (op_type, attributes, *more) in enumerate(steps):
        names = [given if isinstance(given, str) else f"c{index}_{i}" for i, given in enumerate(more)]
        constants |= {
            name: given for name, given in zip(names, more, strict=True) if not isinstance(given, str)
        }
        result = "b" if index == len(steps) - 1 else f"t{index}"
        nodes.append(make_node(op_type, [last, *names], [result], **attributes))
        last = result
    return nodes, constants


BACK = ("Reshape", {}, [1, 8, 16, 16])
MIDDLES = {
    "transposed across the batch": chain(
        ("Transpose", {"perm": [1, 0, 2, 3]}), ("Softmax", {"axis": 0}), BACK
    ),
    "squeezed and sliced": chain(
        ("Squeeze", {}, [0]), ("Slice", {}, [2], [6], [0]), ("Tile", {}, [2, 1, 1]), ("Unsqueeze", {}, [0])
    ),
    "stacked with a shared map": chain(("Concat", {"axis": 0}, "deep"), ("ReduceMax", {}, [0])),
    "windows with a bias each": chain(("Reshape", {}, [4, 2, 256]), ("Add", {}, floats(4, 1, 256)), BACK),
    "a scalar of each image": chain(("ReduceMean", {"keepdims": 0}), ("Mul", {}, "a")),
    "a token in front": chain(
        ("Concat", {"axis": 1}, floats(1, 1, 16, 16)), ("Gather", {"axis": 1}, list(range(1, 9)))
    ),
    "picked by index": chain(("Reshape", {}, [8, 256]), ("GatherND", {}, [[7 - i] for i in range(8)]), BACK),
    "attention on a shared map": chain(("MatMul", {}, "deep"), ("Tanh", {})),
    "einsum": chain(("Einsum", {"equation": "bchw,dc->bdhw"}, floats(8, 8))),
    "pooled and spread": chain(("GlobalAveragePool", {}), ("Expand", {}, [1, 8, 16, 16])),
    "resized by odd factors": chain(
        ("Resize", {"mode": "linear"}, "", "", [1, 8, 11, 7]), ("Resize", {}, "", "", [1, 8, 16, 16])
    ),
    "padded on one side": chain(
        ("Conv", {"auto_pad": "SAME_UPPER"}, floats(8, 8, 2, 2)),
        ("Pad", {"mode": "reflect"}, [0, 0, 1, 0, 0, 0, 0, 1]),
        ("MaxPool", {"kernel_shape": [2, 2]}),
    ),
}


def around(nodes):
    return [make_node("Relu", ["deep"], ["a"]), *nodes, make_node("Add", ["b", "a"], ["mixed"])]


def assert_torch_agrees(model):
    config, images = SessionConfig(model, 3, batch=2), probe_inputs(2, model.spec)
    first, second = (open_backend(config, name, "cpu").streams[0](images) for name in ("openvino", "torch"))
    np.testing.assert_allclose(first["probabilities"], second["probabilities"], atol=1e-4)


@pytest.mark.parametrize("name", MIDDLES)
def test_a_graph_for_one_image_runs_passes_of_several(tmp_path, name):
    nodes, constants = MIDDLES[name]
    model = build_model(
        write_onnx(tmp_path / "a.onnx", around(nodes), constants), ExportSettings(dropout_at=("a",))
    )
    assert model.spec.provenance["difference_from_torch"] < 1e-4 and model.spec.dropout_width == 8
    assert_torch_agrees(model)


@pytest.mark.parametrize(
    ("coordinates", "rounding", "folds"),
    [
        ("asymmetric", "floor", True),
        ("half_pixel", "round_prefer_ceil", True),
        ("half_pixel", "floor", False),
    ],
)
def test_an_upsample_is_folded_only_if_it_repeats_pixels(tmp_path, coordinates, rounding, folds):
    modes = {"coordinate_transformation_mode": coordinates, "nearest_mode": rounding}
    nodes, constants = chain(
        ("Resize", modes, "", np.array([1, 1, 2, 2], np.float32)),
        ("Concat", {"axis": 1}, "x"),
        ("Conv", {"pads": [1] * 4}, floats(8, 9, 3, 3), floats(8)),
        ("AveragePool", {"kernel_shape": [2, 2], "strides": [2, 2]}),
    )
    model = build_model(
        write_onnx(tmp_path / "a.onnx", around(nodes), constants), ExportSettings(dropout_at=("a",))
    )
    repeated = dependants(model.proto.graph, "dropout")
    kernels = {tensor.name: tuple(tensor.dims) for tensor in model.proto.graph.initializer}
    convs = [node for node in model.proto.graph.node if node.op_type == "Conv"]
    assert [kernels[node.input[1]] for node in convs if node.output[0] in repeated] == [
        (32, 8, 2, 2) if folds else (8, 8, 3, 3)
    ]
    assert_torch_agrees(model)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("arch", "encoder", "channels"), [("unet", "mit_b0", 256), ("deeplabv3", ENCODER, 96)]
)
def test_the_deepest_map_is_found_in_a_file_from_torchs_older_exporter(tmp_path, arch, encoder, channels):
    network = random_smp(arch, encoder, **({"decoder_channels": 8} if arch == "deeplabv3" else {}))
    padded = torch.nn.Sequential(torch.nn.ZeroPad2d((0, 4, 0, 4)), network)
    torch.onnx.export(padded, (torch.zeros(1, 3, 60, 60),), tmp_path / "a.onnx", dynamo=False)
    assert network.encoder.out_channels[-1] == channels == build_model(tmp_path / "a.onnx").spec.dropout_width


def test_the_torch_backend_has_every_operator_that_export_takes():
    assert RULES.keys() <= OPERATORS.keys()


@pytest.mark.parametrize(("opset", "op_type"), [(9, "Relu"), (13, "Relu"), (20, "Gelu"), (23, "Relu")])
def test_older_and_newer_opsets_with_free_sides(tmp_path, opset, op_type):
    middle = [make_node(op_type, ["deep"], ["mixed"])]
    path = write_onnx(tmp_path / "a.onnx", middle, opset=opset, shape=("n", 3, "h", "w"))
    model = build_model(path, ExportSettings(size=(32, 48)))
    assert (model.proto.opset_import[0].version, model.spec.input_shape) == (18, (3, 32, 48))


def test_a_files_own_dropout_is_used_by_element(tmp_path):
    middle = [make_node("Dropout", ["deep", "ratio", "training"], ["mixed"])]
    path = write_onnx(tmp_path / "a.onnx", middle, {"ratio": np.float32(0.25), "training": True})
    spec = build_model(path).spec
    assert (spec.dropout_sites, spec.dropout, spec.dropout_width) == ("own", 0.25, 8 * 16 * 16)


def test_bytes_with_channels_last_go_in_and_come_out(tmp_path):
    plain = onnx.load(write_onnx(tmp_path / "plain.onnx", shape=(1, 3, 32, 32)))
    graph, kinds = plain.graph, onnx.TensorProto
    graph.node.insert(0, make_node("Transpose", ["float"], ["x"], perm=[0, 3, 1, 2]))
    graph.node.insert(0, make_node("Cast", ["bytes"], ["float"], to=kinds.FLOAT))
    graph.node.append(make_node("Transpose", ["y"], ["last"], perm=[0, 2, 3, 1]))
    graph.input[0].CopyFrom(onnx.helper.make_tensor_value_info("bytes", kinds.UINT8, (1, 32, 32, 3)))
    graph.output[0].CopyFrom(onnx.helper.make_tensor_value_info("last", kinds.FLOAT, (1, 32, 32, 1)))
    onnx.save(plain, tmp_path / "keras.onnx")
    image = RANDOM.integers(0, 4, (32, 32, 3), np.uint8)
    uctk.export_model(tmp_path / "keras.onnx", tmp_path / "a.onnx", ExportSettings(dropout=0))
    uctk.export_model(
        tmp_path / "plain.onnx", tmp_path / "b.onnx", ExportSettings(mean=(0,), std=(1 / 255,), dropout=0)
    )
    first, second = (uctk.load(tmp_path / name).predict(image).probabilities for name in ("a.onnx", "b.onnx"))
    np.testing.assert_allclose(first, second, atol=1e-4)


def test_it_needs_no_torch(tmp_path):
    absent = "import sys; sys.modules.update(torch=None, segmentation_models_pytorch=None)"
    command = [sys.executable, "-c", f"{absent}; from uctk.cli import main; main()", "export"]
    done = subprocess.run(
        [*command, write_onnx(tmp_path / "a.onnx"), "-o", tmp_path / "m.onnx"], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert "Assumed: area resizing, no padding, no CLAHE, mean 0.449" in done.stdout + done.stderr


@pytest.mark.parametrize(
    ("file", "options", "cause"),
    [
        (
            {"middle": [make_node("CumSum", ["deep", "axis"], ["mixed"])], "constants": {"axis": 3}},
            [],
            "CumSum",
        ),
        ({"middle": [make_node("Mystery", ["deep"], ["mixed"], domain="lab")]}, [], "Mystery"),
        ({"middle": [make_node("RandomUniformLike", ["deep"], ["mixed"])]}, [], "eval mode"),
        ({"shape": (1, 1, 32, 32, 32)}, [], "3D network"),
        ({}, ["--size", 64], "only images of 32,32"),
        ({}, ["--dropout-at", "nothing"], "no tensor or node nothing"),
        ({}, ["--dropout-sites", "own"], "no dropout layer"),
        ({}, ["--dropout-sites", "skips"], "--dropout-at"),
        ({}, ["--head", "z"], "no output z"),
    ],
)
def test_a_graph_that_cannot_be_used_gets_one_line(tmp_path, file, options, cause):
    said = cli("export", write_onnx(tmp_path / "a.onnx", **file), "-o", tmp_path / "m.onnx", *options, code=2)
    assert cause in said and len(said.splitlines()) == 1
    assert not (tmp_path / "m.onnx").exists()


@pytest.mark.parametrize("keep", [0, 100])
def test_a_file_that_is_cut_short_is_named(tmp_path, keep):
    path = write_onnx(tmp_path / "a.onnx")
    path.write_bytes(path.read_bytes()[:keep])
    assert "a.onnx" in cli("export", path, "-o", tmp_path / "m.onnx", code=2)

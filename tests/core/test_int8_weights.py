import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from uctk.core.int8_weights import pack, unpack


def linear(kind, dtype):
    """A layer of 300 inputs whose 256 outputs differ a thousandfold in scale. One is dead."""
    weight = np.random.default_rng(0).standard_normal((256, 300)) * np.geomspace(1e-2, 10, 256)[:, None]
    weight[7] = 0
    nodes = {
        "MatMul": [helper.make_node("MatMul", ["x", "w"], ["y"])],
        "Gemm": [helper.make_node("Gemm", ["x", "w"], ["y"], transB=1)],
        "Transpose": [
            helper.make_node("Transpose", ["w"], ["t"]),
            helper.make_node("MatMul", ["x", "t"], ["y"]),
        ],
    }[kind]
    stored = numpy_helper.from_array((weight.T if kind == "MatMul" else weight).astype(dtype), "w")
    x, y = (helper.make_tensor_value_info(name, stored.data_type, [None, None]) for name in "xy")
    return helper.make_model(helper.make_graph(nodes, "linear", [x], [y], [stored]))


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
@pytest.mark.parametrize("kind", ["MatMul", "Gemm", "Transpose"])
def test_packed_weights_are_small_and_keep_each_output(kind, dtype):
    plain = linear(kind, dtype)
    packed = pack(plain)
    onnx.checker.check_model(packed, full_check=True)
    assert packed.ByteSize() < 1.05 * plain.ByteSize() / np.dtype(dtype).itemsize
    exact, rounded, restored = (
        ReferenceEvaluator(model).run(None, {"x": np.eye(300, dtype=dtype)})[0].astype(float)
        for model in (plain, packed, unpack(packed))
    )
    assert (np.abs(rounded - exact) <= np.abs(exact).max(0) / 200).all()
    assert np.array_equal(rounded, restored)
    assert [tensor.name for tensor in unpack(packed).graph.initializer] == ["w"]

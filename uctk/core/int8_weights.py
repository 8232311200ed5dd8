"""Large matrices stored as int8, which makes a transformer's file small. The arithmetic stays as it is.

A packed weight is two initializers and the Cast and Mul that give it back, so the file is still plain ONNX.
"""

import copy

import numpy as np
import onnx
from onnx import helper, numpy_helper

from uctk.core.records import Array

_VALUES, _SCALE = ":int8", ":int8_scale"
_LEVELS = 127
_SMALLEST = 1 << 16


def _input_axis(reader: onnx.NodeProto) -> int | None:
    """The axis of a matrix that its product sums over. None if the reader is no linear layer."""
    is_transposed = any(attribute.name == "transB" and attribute.i for attribute in reader.attribute)
    return {"MatMul": 0, "Gemm": int(is_transposed), "Transpose": 1}.get(reader.op_type)


def to_int8(weight: Array, input_axis: int) -> tuple[Array, Array]:
    """The values, and for each output the scale that multiplies them."""
    largest = np.abs(weight).max(input_axis, keepdims=True).astype(np.float32)
    scale = (largest / _LEVELS).clip(np.finfo(weight.dtype).tiny).astype(weight.dtype)
    return np.rint(weight / scale.astype(np.float32)).clip(-_LEVELS, _LEVELS).astype(np.int8), scale


def pack(proto: onnx.ModelProto) -> onnx.ModelProto:
    """A copy whose linear layers have a scale for each output."""
    proto = copy.deepcopy(proto)
    graph = proto.graph
    readers = {name: node for node in graph.node for name in node.input}
    for tensor in list(graph.initializer):
        name = tensor.name
        axis = _input_axis(readers[name]) if name in readers else None
        if axis is None or len(tensor.dims) != 2 or np.prod(tensor.dims) < _SMALLEST:
            continue
        values, scale = to_int8(numpy_helper.to_array(tensor), axis)
        cast = helper.make_node("Cast", [name + _VALUES], [f"{name}:cast"], to=tensor.data_type)
        graph.node.insert(0, helper.make_node("Mul", [cast.output[0], name + _SCALE], [name]))
        graph.node.insert(0, cast)
        tensor.CopyFrom(numpy_helper.from_array(values, name + _VALUES))
        graph.initializer.append(numpy_helper.from_array(scale, name + _SCALE))
    return proto


def unpack(proto: onnx.ModelProto) -> onnx.ModelProto:
    """A copy with plain weights, or the model itself if none is packed."""
    if not any(tensor.name.endswith(_VALUES) for tensor in proto.graph.initializer):
        return proto
    proto = copy.deepcopy(proto)
    graph = proto.graph
    stored = {tensor.name: tensor for tensor in graph.initializer}
    names = [name.removesuffix(_VALUES) for name in stored if name.endswith(_VALUES)]
    for name in names:
        values, scale = (numpy_helper.to_array(stored[name + suffix]) for suffix in (_VALUES, _SCALE))
        weight = (values * scale.astype(np.float32)).astype(scale.dtype)
        stored[name + _VALUES].CopyFrom(numpy_helper.from_array(weight, name))
    for index in reversed(range(len(graph.initializer))):
        if graph.initializer[index].name.endswith(_SCALE):
            del graph.initializer[index]
    for index in reversed(range(len(graph.node))):
        if any(name.endswith((_VALUES, _SCALE)) for name in graph.node[index].input):
            del graph.node[index]
    return proto

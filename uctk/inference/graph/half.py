"""Between fp32 and fp16."""

import copy

import numpy as np
import onnx
import onnx_ir as ir
from onnx import numpy_helper
from onnx_ir.passes import common

from uctk.inference.graph.edit import Builder, ancestors, array_of, descendants, inputs_of, tidy

_FLOAT, _HALF = ir.DataType.FLOAT, ir.DataType.FLOAT16
_LAYERS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
_LARGEST = float(np.finfo(np.float16).max)


def _tensor_inputs(node: ir.Node) -> list[tuple[int, ir.Value]]:
    """Those in fp32, with their positions. A resize's scales must stay in it."""
    inputs = node.inputs[:1] if node.op_type == "Resize" else node.inputs
    return [(i, value) for i, value in enumerate(inputs) if value is not None and value.dtype == _FLOAT]


def _networks(graph: ir.Graph) -> list[ir.Node]:
    """All from a network's first layer to its last, with what rearranges their weights.

    In an int8 graph that ends before the first quantised layer.
    """
    moving = descendants(graph, graph.inputs)
    quantised = descendants(graph, [node.outputs[0] for node in graph if node.op_type == "QuantizeLinear"])
    layers = [
        node.outputs[0]
        for node in graph
        if node.op_type in _LAYERS and not moving.issuperset(inputs_of(node))
        if node.outputs[0] not in quantised
    ]
    leading = ancestors(graph, layers)
    inside = descendants(graph, layers) & leading
    return [
        node for node in graph if any(v in inside or (v in leading and v not in moving) for v in node.outputs)
    ]


def to_half(proto: onnx.ModelProto) -> onnx.ModelProto:
    """The networks in fp16. The pooling stays in fp32, since fp16 rounds confident pixels to exactly 1."""
    model = ir.from_proto(copy.deepcopy(proto))  # Its tensors are views, and renaming one writes through.
    common.ShapeInferencePass(strict_mode=False, data_prop=False)(model)
    graph = model.graph
    build = Builder(graph, infer_shapes=False)
    nodes = _networks(graph)
    inside = set(nodes)
    halves: dict[ir.Value, ir.Value] = {}
    for node in nodes:
        for position, value in _tensor_inputs(node):
            if value.producer() in inside:
                continue
            if value not in halves and (array := array_of(value)) is not None:
                name = str(value.name)
                value.name = f"{name}:fp32"
                rounded = np.asarray(array.clip(-_LARGEST, _LARGEST), np.float16)
                halves[value] = ir.Value(name=name, const_value=ir.Tensor(rounded, name=name))
                graph.register_initializer(halves[value])
            elif value not in halves:
                halves[value] = build("Cast", value, to=_HALF)
            node.replace_input_with(position, halves[value])
        for value in node.outputs:
            if value.dtype != _FLOAT:
                continue
            if node.op_type == "Cast":
                node.attributes["to"] = ir.AttrInt64("to", _HALF)
            if node.op_type == "ConstantOfShape":
                fill = node.attributes["value"].as_tensor().numpy() if node.attributes else np.zeros(1)
                node.attributes["value"] = ir.AttrTensor("value", ir.Tensor(fill.astype(np.float16)))
            if outside := [use for use in value.uses() if use.node not in inside]:
                restored = build("Cast", value, to=_FLOAT)
                for user, position in outside:
                    user.replace_input_with(position, restored)
    tidy(graph)
    converted = ir.to_proto(model)
    del converted.graph.value_info[:]
    return converted


def _widen(tensor: onnx.TensorProto) -> None:
    if tensor.data_type == _HALF:
        tensor.CopyFrom(
            numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float32), tensor.name)
        )


def to_single(proto: onnx.ModelProto) -> onnx.ModelProto:
    """A copy in fp32. Masks that are counted in fp16 stay so."""
    proto = copy.deepcopy(proto)
    graph = proto.graph
    del graph.value_info[:]
    masks = {node.output[0] for node in graph.node if node.op_type == "GreaterOrEqual"}
    for tensor in graph.initializer:
        _widen(tensor)
    for value in (*graph.input, *graph.output):
        if value.type.tensor_type.elem_type == _HALF:
            value.type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    for node in graph.node:
        for attribute in node.attribute:
            _widen(attribute.t)
            if attribute.name == "to" and attribute.i == _HALF and node.input[0] not in masks:
                attribute.i = _FLOAT
    return proto

"""int8 for the repeated part, as the symmetric Q/DQ nodes that OpenVINO and TensorRT both take."""

import copy

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper, numpy_helper
from onnx_ir.passes import common

from uctk.core.errors import UctkError
from uctk.core.model_file import ModelFile
from uctk.core.records import Array
from uctk.core.split import dependants
from uctk.inference.backends.session import MOVES, SessionConfig

_LEVELS = 127
_CALIBRATION_PASSES = 2


def _repeated_convs(model: ModelFile) -> list[onnx.NodeProto]:
    """The decoders' dense convolutions that differ between passes. Encoders lose too much in int8."""
    graph = model.proto.graph
    weights = {tensor.name for tensor in graph.initializer}
    encoders = set(model.spec.split.deepest if model.spec.split else ())
    for node in reversed(graph.node):
        if encoders.intersection(node.output):
            encoders.update(node.input)
    varying = dependants(graph, "dropout" if model.spec.dropout_width else "image")
    return [
        node
        for node in graph.node
        if node.op_type == "Conv" and node.input[1] in weights
        if node.output[0] in varying and node.output[0] not in encoders
        if all(attribute.i == 1 for attribute in node.attribute if attribute.name == "group")
    ]


def _ranges(model: ModelFile, names: list[str], images: Array) -> dict[str, float]:
    """Each tensor's largest magnitude, averaged over images so that one outlier does not set it."""
    from uctk.inference.backends.openvino import compile_graph

    probe = copy.deepcopy(model.proto)
    del probe.graph.output[:]
    for name in names:
        probe.graph.node.append(helper.make_node("Abs", [name], [f"{name}.abs"]))
        probe.graph.node.append(helper.make_node("ReduceMax", [f"{name}.abs"], [f"{name}.top"], keepdims=0))
        probe.graph.output.append(helper.make_tensor_value_info(f"{name}.top", onnx.TensorProto.FLOAT, []))
    config = SessionConfig(
        ModelFile(probe, model.spec), _CALIBRATION_PASSES, outputs=tuple(f"{n}.top" for n in names)
    )
    request = compile_graph(config, stream_count=1).create_infer_request()
    tops = [[float(top) for top in request.infer(config.feed(image[None])).values()] for image in images]
    return dict(zip(names, np.maximum(np.mean(tops, 0) + np.std(tops, 0), 1e-6).tolist(), strict=True))


def quantise(model: ModelFile, images: Array) -> onnx.ModelProto:
    proto = copy.deepcopy(model.proto)
    graph = proto.graph
    convs = _repeated_convs(ModelFile(proto, model.spec))
    if not convs:
        raise UctkError("This network has no convolution that int8 would speed up. Use fp16.")
    producers = {name: node for node in graph.node for name in node.output}
    weights = {tensor.name: tensor for tensor in graph.initializer}

    def origin(name: str) -> str:
        """The tensor before any shuffle and crop, which then move bytes instead of floats."""
        return origin(producers[name].input[0]) if producers[name].op_type in MOVES else name

    origins = {conv.input[0]: origin(conv.input[0]) for conv in convs}
    ranges = _ranges(model, sorted(set(origins.values())), images)

    def pair(name: str, top: Array) -> list[onnx.NodeProto]:
        scale, zero = f"{name}.scale", f"{name}.zero"
        graph.initializer.append(numpy_helper.from_array(np.asarray(top / _LEVELS, np.float32), scale))
        graph.initializer.append(numpy_helper.from_array(np.zeros(top.shape, np.int8), zero))
        return [
            helper.make_node("QuantizeLinear", [name, scale, zero], [f"{name}.q"], f"{name}.q", axis=0),
            helper.make_node(
                "DequantizeLinear", [f"{name}.q", scale, zero], [f"{name}.dq"], f"{name}.dq", axis=0
            ),
        ]

    tops = {name: np.array(ranges[source]) for name, source in (origins | {s: s for s in ranges}).items()}
    for name in dict.fromkeys(conv.input[1] for conv in convs):
        tops[name] = (
            np.abs(numpy_helper.to_array(weights[name])).reshape(weights[name].dims[0], -1).max(1).clip(1e-12)
        )
    nodes = [node for name in tops if name in weights for node in pair(name, tops[name])]
    for node in graph.node:
        node.input[:] = [
            f"{name}.dq" if name in tops and node.op_type != "Shape" else name for name in node.input
        ]
        nodes += [node, *(added for name in node.output if name in tops for added in pair(name, tops[name]))]
    nodes = copy.deepcopy(nodes)
    del graph.node[:]
    graph.node.extend(nodes)
    return proto


def without_quantisation(proto: onnx.ModelProto) -> onnx.ModelProto:
    """A copy. An int8 file holds its weights from before quantisation."""
    proto = copy.deepcopy(proto)
    for node in proto.graph.node:
        if node.op_type in ("QuantizeLinear", "DequantizeLinear"):
            node.CopyFrom(helper.make_node("Identity", node.input[:1], node.output))
    model = ir.from_proto(proto)
    common.IdentityEliminationPass()(model)
    common.RemoveUnusedNodesPass()(model)
    return ir.to_proto(model)

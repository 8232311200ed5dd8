"""int8 for the repeated part, as the symmetric Q/DQ nodes that OpenVINO and TensorRT both take."""

import copy

import numpy as np
import onnx
from onnx import helper, numpy_helper

from uctk.core.errors import UctkError
from uctk.core.model_file import ModelFile
from uctk.core.records import Array, UInt8Array
from uctk.inference.backends.openvino import compile_graph
from uctk.inference.backends.session import MOVES, SessionConfig

_LEVELS = 127
_CALIBRATION_PASSES = 2


def _repeated_convs(model: ModelFile) -> list[onnx.NodeProto]:
    """The decoders' dense convolutions that differ between passes. Encoders lose too much in int8."""
    weights = {t.name for t in model.proto.graph.initializer if ".encoder." not in t.name}
    varying, convs = {"dropout" if model.spec.dropout_width else "image"}, []
    for node in model.proto.graph.node:
        if node.op_type != "Shape" and varying.intersection(node.input):
            varying.update(node.output)
            dense = all(a.i == 1 for a in node.attribute if a.name == "group")
            if node.op_type == "Conv" and dense and node.input[1] in weights:
                convs.append(node)
    return convs


def _ranges(model: ModelFile, names: list[str], images: UInt8Array) -> dict[str, float]:
    """Each tensor's largest magnitude, averaged over images so that one outlier does not set it."""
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


def quantise(model: ModelFile, images: UInt8Array) -> onnx.ModelProto:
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
        tops[name] = np.abs(numpy_helper.to_array(weights[name])).max((1, 2, 3)).clip(1e-12)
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

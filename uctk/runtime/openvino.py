"""OpenVINO on the CPU, the default backend."""

from functools import partial
from typing import Any

import numpy as np
import onnx
import openvino as ov
from onnx import numpy_helper
from openvino import opset13 as ops

from uctk.parallel import cores
from uctk.records import Array, Bytes
from uctk.runtime.plan import MOVES, Plan, Runtime

_MOST_STREAMS = 4  # Each holds its own activations.
_NARROW = 32


def _readers(node: Any) -> list[Any]:
    nodes = (reader.get_node() for reader in node.output(0).get_target_inputs())
    return [reader for reader in nodes if reader.get_type_name() != "ShapeOf"]


def _replace(node: Any, new: Any) -> None:
    for reader in node.output(0).get_target_inputs():
        reader.replace_source_output(new.output(0))


def _broadcast_in_four_dimensions(node: Any) -> None:
    """With one image its axis can go. Five dimensions would force the data out of channels-last."""
    shapes = [list(source.get_shape()) for source in node.input_values()]
    if all(len(shape) == 5 and shape[1] == 1 for shape in shapes):
        flat = [
            ops.reshape(v, [s[0], *s[2:]], False) for v, s in zip(node.input_values(), shapes, strict=True)
        ]
        combine = ops.add if node.get_type_name() == "Add" else ops.multiply
        _replace(node, ops.reshape(combine(*flat), list(node.get_output_shape(0)), False))


def _shuffle_by_rows(node: Any) -> None:
    """OpenVINO's pixel shuffle crawls on a few int8 channels. Split and concat copy whole rows."""
    n, channels, height, width = node.get_output_shape(0)
    crop = node
    while [kind.get_type_name() for kind in _readers(crop)] == ["Slice"]:
        crop = _readers(crop)[0]
    cropped = list(crop.get_output_shape(0)) == [n, channels, height - 2, width - 2]
    if cropped and channels <= _NARROW and node.get_attributes()["mode"] == "blocks_first":
        cells = ops.reshape(
            ops.transpose(node.input_value(0), [0, 2, 3, 1]), [n, height // 2, width // 2, 2, -1], False
        )
        rows = ops.reshape(
            ops.concat(ops.split(cells, 3, 2).outputs(), 2), [n, height, width, channels], False
        )
        inner = ops.slice(rows, [1, 1], [height - 1, width - 1], [1, 1], [1, 2])
        _replace(crop, ops.transpose(inner, [0, 3, 1, 2]))


def _unsign(graph: onnx.GraphProto) -> None:
    """The same int8 arithmetic in the form that x86 wants: VNNI multiplies unsigned activations."""
    makers = {name: node for node in graph.node for name in node.output}
    stored = {tensor.name: tensor for tensor in graph.initializer}
    for node in [node for node in graph.node if node.op_type == "DequantizeLinear"]:
        quantiser = makers[node.input[0]]
        source = makers.get(quantiser.input[0])
        if source is not None and source.op_type == "Relu":
            top = numpy_helper.to_array(stored[node.input[1]]) * np.float32(127)
            limits = {f"{source.name}.low": top * np.float32(0), f"{source.name}.high": top}
            graph.initializer.extend(numpy_helper.from_array(np.array(v), name) for name, v in limits.items())
            source.op_type = "Clip"
            source.input.extend(limits)
            stored[node.input[2]].data_type = onnx.TensorProto.UINT8
        elif source is not None and source.op_type in MOVES:  # It was quantised before it moved.
            for idle in (quantiser, node):
                idle.CopyFrom(onnx.helper.make_node("Identity", idle.input[:1], idle.output))


def compile_graph(plan: Plan, streams: int) -> Any:
    core = ov.Core()
    proto = plan.pruned()
    _unsign(proto.graph)
    model = core.read_model(proto.SerializeToString())
    model.reshape({name: list(shape) for name, shape in plan.shapes.items()})
    for node in model.get_ordered_ops():
        kind = node.get_type_name()
        if kind in ("Add", "Multiply") and node.get_output_partial_shape(0).is_static:
            _broadcast_in_four_dimensions(node)
        elif kind == "DepthToSpace" and plan.model.spec.precision == "int8":
            _shuffle_by_rows(node)
    options = {
        "INFERENCE_PRECISION_HINT": "f32",  # Left alone, OpenVINO takes bf16 where the CPU has it.
        "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,
        "NUM_STREAMS": streams,
        "INFERENCE_NUM_THREADS": plan.threads or 0,
        "ENABLE_CPU_PINNING": False,  # Decoding and writing share the cores.
    }
    return core.compile_model(model, "CPU", options)


def _run(plan: Plan, request: Any, images: Bytes) -> dict[str, Array]:
    results = request.infer(plan.feed(images)).values()
    return {name: values[: len(images)] for name, values in zip(plan.outputs, results, strict=True)}


def open_runtime(plan: Plan) -> Runtime:
    streams = min(plan.threads or cores(), _MOST_STREAMS) if plan.concurrent else 1
    compiled = compile_graph(plan, streams)
    lanes = [partial(_run, plan, compiled.create_infer_request()) for _ in range(streams)]
    if streams > 1:
        # OpenVINO's bindings set themselves up in the first call, and deadlock if two threads make it.
        lanes[0](plan.blank()["image"])
    return Runtime("openvino", "cpu", ov.__version__, list(lanes))

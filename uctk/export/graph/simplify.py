"""Brings any exporter's graph to one form: opset 18, fixed shapes, and no work on constants left."""

import logging
import math

import onnx
import onnx.inliner
import onnx.version_converter
import onnx_ir as ir
from onnx_ir.passes import common

from uctk.core.errors import UctkError, first_line
from uctk.inference.backends.session import OPSET
from uctk.inference.graph.edit import (
    input_array,
    inputs_of,
    replace,
    shape_of,
    tidy,
)

IR_VERSION = 10
_FOLD_LIMIT = 1 << 26
_FILL_LIMIT = 1 << 18
_ROUNDS = 4
_COPIES = ("Identity", "Reshape", "Expand", "Tile", "Resize", "Concat")
"""They change nothing if they do not change the shape."""


def _lower_opset(proto: onnx.ModelProto) -> onnx.ModelProto:
    """onnx's converter rarely goes down. Since 18, operators have gained little but types and options."""
    newer = {
        (node.domain, node.op_type)
        for node in proto.graph.node
        if node.op_type == "GroupNormalization" or not onnx.defs.has(node.op_type, OPSET)
    }
    if newer:  # Such as Gelu. The standard defines them by older operators.
        typed = onnx.shape_inference.infer_shapes(proto)
        proto = onnx.inliner.inline_selected_functions(typed, list(newer), inline_schema_functions=True)
    for node in proto.graph.node:
        if node.domain or not onnx.defs.has(node.op_type, OPSET):
            continue
        known = onnx.defs.get_schema(node.op_type, OPSET).attributes
        for attribute in list(node.attribute):
            is_idle = attribute.name in ("saturate", "round_mode") or set(attribute.ints) == {1}
            if attribute.name not in known and is_idle:
                node.attribute.remove(attribute)
            elif node.op_type == "GridSample" and attribute.s in (b"linear", b"cubic"):
                attribute.s = b"bi" + attribute.s
    return proto


def at_our_opset(proto: onnx.ModelProto) -> ir.Model:
    if proto.functions:
        proto = onnx.inliner.inline_local_functions(proto)
    version = next((entry.version for entry in proto.opset_import if entry.domain in ("", "ai.onnx")), OPSET)
    try:
        if version < OPSET:
            proto = onnx.version_converter.convert_version(proto, OPSET)
        elif version > OPSET:
            proto = _lower_opset(proto)
    except (RuntimeError, onnx.version_converter.ConvertError) as error:
        raise UctkError(
            f"its opset {version} cannot be converted ({first_line(error)}). Export it with opset {OPSET}"
        ) from error
    model = ir.from_proto(proto)
    model.ir_version = IR_VERSION
    model.opset_imports[""] = OPSET
    # Old exporters list the weights among the inputs.
    inputs = [value for value in model.graph.inputs if not value.is_initializer()]
    model.graph.inputs.clear()
    model.graph.inputs.extend(inputs)
    return model


def fold_constants(model: ir.Model) -> None:
    """A weight that is only rearranged for its layer is left so. It keeps its name and layout."""
    from onnxscript import optimizer

    weights = {value for value in model.graph.initializers.values() if value.dtype == ir.DataType.FLOAT}

    def should_fold(node: ir.Node) -> bool | None:
        if node.op_type == "ConstantOfShape" and (shape := input_array(node, 0)) is not None:
            return bool(
                math.prod(shape) <= _FILL_LIMIT
            )  # Left alone it never is, and paddings are made of it.
        rearranges = node.op_type in ("Transpose", "Reshape", "Unsqueeze") and node.inputs[0] in weights
        if rearranges and all(user.op_type in ("MatMul", "Gemm", "Mul", "Add") for user in node.successors()):
            return False
        return None

    logging.getLogger("onnxscript").setLevel(logging.ERROR)
    optimizer.fold_constants(
        model, onnx_shape_inference=True, input_size_limit=_FOLD_LIMIT, should_fold=should_fold
    )
    common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    common.RemoveUnusedNodesPass()(model)


def has_fixed_shape(value: ir.Value) -> bool:
    return value.dtype is not None and value.shape is not None and value.shape.is_static()


def _changes_nothing(node: ir.Node) -> bool:
    if not node.inputs or node.inputs[0] is None or shape_of(node.inputs[0]) != shape_of(node.outputs[0]):
        return False
    if node.op_type == "Pad":
        pads = input_array(node, 1)
        return pads is not None and not pads.any()
    if node.op_type == "Slice":
        steps = input_array(node, 4)
        return steps is None or bool((steps > 0).all())
    if node.op_type == "Cast":
        return node.inputs[0].dtype == node.outputs[0].dtype
    return node.op_type in _COPIES


def simplify(model: ir.Model) -> None:
    """In place. The inputs have fixed shapes, and all else gets one, unless it depends on the pixels."""
    graph = model.graph
    graph.sort()
    for node in graph:
        for value in node.outputs:
            value.shape = None
    for _ in range(_ROUNDS):
        fold_constants(model)
        if all(has_fixed_shape(value) for node in graph for value in node.outputs):
            break
        common.ShapeInferencePass(strict_mode=False)(model)
    for node in list(graph):
        if not all(map(has_fixed_shape, [*inputs_of(node), *node.outputs])):
            continue
        if node.op_type == "Concat":  # Some encoders give maps without channels.
            parts = [part for part in inputs_of(node) if math.prod(shape_of(part))] or inputs_of(node)
            node.resize_inputs(len(parts))
            for position, part in enumerate(parts):
                node.replace_input_with(position, part)
        if _changes_nothing(node):
            replace(node.outputs[0], inputs_of(node)[0])
    tidy(graph)

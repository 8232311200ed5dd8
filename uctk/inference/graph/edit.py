"""Reading and extending an onnx-ir graph."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from uctk.core.records import Array
from uctk.inference.backends.session import OPSET

_SMALL = 16  # values. Constants up to this size are settings, and one copy serves every node.


def shape_of(value: ir.Value) -> tuple[int, ...]:
    assert value.shape is not None
    return value.shape.numpy()


def array_of(value: ir.Value | None) -> Array | None:
    """Its contents, if it is a constant."""
    return None if value is None or value.const_value is None else value.const_value.numpy()


def inputs_of(node: ir.Node) -> list[ir.Value]:
    """Those that are given."""
    return [value for value in node.inputs if value is not None]


def input_array(node: ir.Node, position: int) -> Array | None:
    return array_of(node.inputs[position]) if position < len(node.inputs) else None


def attributes_of(node: ir.Node) -> dict[str, Any]:
    return {
        name: list(given.value) if isinstance(given.value, tuple) else given.value
        for name, given in node.attributes.items()
    }


def made_by(value: ir.Value, *op_types: str) -> ir.Node | None:
    node = value.producer()
    return node if node is not None and node.op_type in op_types else None


def only_consumer(value: ir.Value) -> ir.Node | None:
    consumers = value.consumers()
    return consumers[0] if len(consumers) == 1 and not value.is_graph_output() else None


def descendants(graph: ir.Graph, values: Iterable[ir.Value]) -> set[ir.Value]:
    """The values and all that depends on them."""
    reached = set(values)
    for node in graph:
        if reached.intersection(node.inputs):
            reached.update(node.outputs)
    return reached


def ancestors(graph: ir.Graph, values: Iterable[ir.Value]) -> set[ir.Value]:
    """The values and all that they depend on."""
    reached = set(values)
    for node in reversed(graph):
        if reached.intersection(node.outputs):
            reached.update(inputs_of(node))
    return reached


def tidy(graph: ir.Graph) -> None:
    """Put the nodes in order, and drop the nodes and constants that no output needs."""
    graph.sort()
    needed = ancestors(graph, graph.outputs)
    graph.remove([node for node in graph if needed.isdisjoint(node.outputs)], safe=True)
    for name in [name for name, value in graph.initializers.items() if value not in needed]:
        del graph.initializers[name]


def replace(old: ir.Value, new: ir.Value) -> None:
    old.replace_all_uses_with(new, replace_graph_outputs=True)


def new_input(name: str, element: ir.DataType, shape: Sequence[int | str]) -> ir.Value:
    return ir.Value(name=name, type=ir.TensorType(element), shape=ir.Shape(shape))


class Builder:
    """Adds nodes at the end of a graph. `tidy` then moves them to their places."""

    def __init__(self, graph: ir.Graph, infer_shapes: bool = True) -> None:
        self.graph = graph
        self._infer_shapes = infer_shapes
        self._settings: dict[object, ir.Value] = {}
        self._names = {value.name for node in graph for value in node.outputs} | set(graph.initializers)
        self._count = 0

    def _unused(self, name: str) -> str:
        unused = name
        while unused in self._names:
            self._count += 1
            unused = f"{name}_{self._count}"
        self._names.add(unused)
        return unused

    def constant(self, values: Any, name: str | None = None) -> ir.Value:
        """Python's floats become float32, and its integers int64."""
        array = np.asarray(values)
        if array.dtype == np.float64 and not isinstance(values, np.ndarray):
            array = array.astype(np.float32)
        key = (array.dtype, array.shape, array.tobytes()) if name is None and array.size <= _SMALL else None
        if key in self._settings:
            return self._settings[key]
        tensor = ir.Tensor(array if array.flags.c_contiguous else array.copy())
        value = new_input(self._unused(name or "constant"), tensor.dtype, array.shape)
        value.const_value = tensor
        self.graph.register_initializer(value)
        if key is not None:
            self._settings[key] = value
        return value

    def node(self, op_type: str, inputs: Sequence[Any], attributes: dict[str, Any], outputs: int) -> ir.Node:
        """An input that is neither a value nor None becomes a constant."""
        values = [x if x is None or isinstance(x, ir.Value) else self.constant(x) for x in inputs]
        node = ir.node(op_type, values, attributes, num_outputs=outputs)
        for value in node.outputs:
            value.name = self._unused(op_type.lower())
        node.name = node.outputs[0].name
        self.graph.append(node)
        if self._infer_shapes:
            _infer(node)
        return node

    def __call__(self, op_type: str, *inputs: Any, **attributes: Any) -> ir.Value:
        return self.node(op_type, inputs, attributes, 1).outputs[0]


def _infer(node: ir.Node) -> None:
    types, settings = {}, {}
    for value in inputs_of(node):
        assert value.name is not None and value.dtype is not None
        types[value.name] = onnx.helper.make_tensor_type_proto(value.dtype, shape_of(value))
        if value.const_value is not None and value.const_value.size <= _SMALL:
            settings[value.name] = ir.serde.serialize_tensor(value.const_value)
    schema = onnx.defs.get_schema(node.op_type, OPSET)
    inferred = onnx.shape_inference.infer_node_outputs(schema, ir.serde.serialize_node(node), types, settings)
    for value in node.outputs:
        value.type = ir.serde.deserialize_type_proto_for_type(inferred[str(value.name)])
        value.shape = ir.serde.deserialize_type_proto_for_shape(inferred[str(value.name)])

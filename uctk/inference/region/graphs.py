"""A model's graph, cut into ONNX graphs of fixed shapes. Maps pass between them with channels last."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from uctk.inference.region.chain import Chain, Link, Shape


def _channels_last(name: str) -> str:
    return f"{name}.nhwc"


class Cutter:
    def __init__(self, proto: onnx.ModelProto, chain: Chain) -> None:
        self._proto = proto
        self._shapes = chain.shapes
        self._producers = {name: node for node in proto.graph.node for name in node.output}
        self._stored = {tensor.name: tensor for tensor in proto.graph.initializer}

    def _type(self, name: str) -> int:
        """That of a tensor between two graphs."""
        for value in self._proto.graph.input:
            if value.name == name:
                return int(value.type.tensor_type.elem_type)
        node = self._producers[name]
        return (
            self._stored[node.input[2]].data_type if node.op_type == "QuantizeLinear" else TensorProto.FLOAT
        )

    def _input(self, name: str, shape: Shape) -> onnx.ValueInfoProto:
        return helper.make_tensor_value_info(name, self._type(name), shape)

    def _map_input(self, name: str, shape: Shape) -> tuple[onnx.ValueInfoProto, onnx.NodeProto]:
        """`shape` has its channels last."""
        given = helper.make_tensor_value_info(_channels_last(name), self._type(name), shape)
        return given, helper.make_node("Transpose", [given.name], [name], perm=[0, 3, 1, 2])

    def _map_output(self, name: str) -> list[onnx.NodeProto]:
        nodes, source = [], name
        while len(self._shapes[source]) > 4 and self._producers[source].op_type == "Reshape":
            source = self._producers[source].input[0]
        if len(self._shapes[source]) > 4:
            shape = numpy_helper.from_array(np.array([-1, *self._shapes[name][-3:]], np.int64))
            nodes.append(helper.make_node("Constant", [], [f"{name}.shape"], value=shape))
            nodes.append(helper.make_node("Reshape", [source, f"{name}.shape"], [f"{name}.nchw"]))
            source = f"{name}.nchw"
        return [*nodes, helper.make_node("Transpose", [source], [_channels_last(name)], perm=[0, 2, 3, 1])]

    def _model(
        self, inputs: Sequence[onnx.ValueInfoProto], nodes: Iterable[onnx.NodeProto], outputs: Sequence[str]
    ) -> onnx.ModelProto:
        """With those of the nodes and weights that lie between the inputs and the outputs."""
        given = {value.name for value in inputs}
        needed, kept = set(outputs), []
        for node in reversed(list(nodes)):
            if needed.intersection(node.output) - given:
                kept.append(node)
                needed.update(node.input)
        graph = helper.make_graph(
            kept[::-1],
            self._proto.graph.name,
            inputs,
            [helper.make_empty_tensor_value_info(name) for name in outputs],
            [tensor for name, tensor in self._stored.items() if name in needed],
        )
        return helper.make_model(
            graph, opset_imports=self._proto.opset_import, ir_version=self._proto.ir_version
        )

    def whole(
        self, inputs: Mapping[str, Shape], outputs: Sequence[str], maps: Sequence[str]
    ) -> onnx.ModelProto:
        """A part that sees the whole image. It gives `outputs` as they are, and then `maps`."""
        nodes = [*self._proto.graph.node, *(node for name in maps for node in self._map_output(name))]
        given = [self._input(name, shape) for name, shape in inputs.items()]
        return self._model(given, nodes, [*outputs, *map(_channels_last, maps)])

    def _link_nodes(self, link: Link) -> list[onnx.NodeProto]:
        """Each reads the one before it. The input brings its own padding."""
        nodes, previous = [], link.source
        for name in link.nodes:
            node = onnx.NodeProto()
            node.CopyFrom(self._producers[name])
            if node.op_type == "Reshape":
                node = helper.make_node("Identity", [previous], [name])
            elif not set(node.input).intersection((link.source, *link.nodes)):
                node.input[0] = previous  # It read a shuffle or a crop.
            for attribute in node.attribute:
                if attribute.name == "pads":
                    attribute.ints[:] = [0] * 4
            nodes.append(node)
            previous = name
        return nodes

    def tile(self, link: Link, passes: int, size: tuple[int, int]) -> onnx.ModelProto:
        """From the source's pixels under so many cells, and the skips' cells, to the result's."""
        window = [axis.input_size(cells) for axis, cells in zip(link.axes, size, strict=True)]
        shapes = {link.source: (passes, *window, link.channels)}
        shapes |= {name: (1, *size, self._shapes[name][-3]) for name in link.skips}
        inputs, transposes = zip(*(self._map_input(*entry) for entry in shapes.items()), strict=True)
        replaced = {*shapes, *link.nodes}
        constants = [node for node in self._proto.graph.node if replaced.isdisjoint(node.output)]
        result = helper.make_node(
            "Transpose", [link.result], [_channels_last(link.result)], perm=[0, 2, 3, 1]
        )
        return self._model(inputs, [*constants, *transposes, *self._link_nodes(link), result], result.output)

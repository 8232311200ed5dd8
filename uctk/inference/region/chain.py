"""The convolutions at the end of a pass that can run on a part of the image, found from the graph.

The chain goes back from a pass's probabilities for as long as each operator looks only at nearby pixels
of one tensor. So it ends at attention, instance normalisation, a resize or a dropout mask.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

from uctk.core.model_file import ModelFile
from uctk.core.records import Array
from uctk.core.split import dependants

Shape = tuple[int, ...]

_ACTIVATIONS = ("Relu", "LeakyRelu", "PRelu", "Elu", "Clip", "Tanh", "Sigmoid", "HardSwish", "Softplus")
_POINTWISE = ("Add", "Sub", "Mul", "Div", *_ACTIVATIONS)
_QUANTISATION = ("QuantizeLinear", "DequantizeLinear")
_LARGEST_SHAPE_CONSTANT = 16


class Axis(NamedTuple):
    """A link's geometry along the rows, or along the columns."""

    kernel: int
    """With its dilation."""
    stride: int
    padding: int
    cells: int
    """Positions of the kernel."""
    scale: int
    """Output pixels for each cell."""
    crop: int
    """Output pixels that are dropped at the start."""
    size: int
    """Output pixels that are kept."""

    def input_size(self, cells: int) -> int:
        return (cells - 1) * self.stride + self.kernel


@dataclass(frozen=True)
class Link:
    """One convolution, and the work on single pixels that follows it."""

    source: str
    channels: int
    """Of the convolution's input."""
    result: str
    nodes: tuple[str, ...]
    """By their outputs, in order. The shuffle and crop between two links are not among them."""
    skips: tuple[str, ...]
    """Maps of one value for each cell, that all passes share."""
    axes: tuple[Axis, Axis]
    shuffle: int
    """The block size of the pixel shuffle that is left to do."""
    cell_work: int
    """Multiply-adds for one cell of one pass."""

    @property
    def work(self) -> int:
        return self.cell_work * self.axes[0].cells * self.axes[1].cells


@dataclass(frozen=True)
class Chain:
    links: tuple[Link, ...]
    starts: tuple[str, ...]
    """The shared tensors from which each pass gets to the first link."""
    shapes: Mapping[str, Shape]
    """Of the graph's tensors, for one image and one pass."""
    other_work: int
    """Multiply-adds of the convolutions that each pass repeats before the chain."""


def _attributes(node: onnx.NodeProto) -> dict[str, Any]:
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}


def _shapes(proto: onnx.ModelProto, inputs: Mapping[str, Shape]) -> dict[str, Shape]:
    """Those that are known. The weights are left out, since copying them would take most of the time."""
    graph = proto.graph
    types = {value.name: value.type.tensor_type.elem_type for value in graph.input}
    given = [helper.make_tensor_value_info(name, types[name], shape) for name, shape in inputs.items()]
    constants = []
    for tensor in graph.initializer:
        given.append(helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))
        if math.prod(tensor.dims) <= _LARGEST_SHAPE_CONSTANT:
            constants.append(tensor)
    skeleton = helper.make_model(
        helper.make_graph(graph.node, graph.name, given, [], constants), opset_imports=proto.opset_import
    )
    inferred = onnx.shape_inference.infer_shapes(skeleton, data_prop=True).graph
    shapes = {
        value.name: tuple(dim.dim_value for dim in value.type.tensor_type.shape.dim)
        for value in (*inferred.input, *inferred.value_info)
        if value.type.tensor_type.HasField("shape")
    }
    return {name: shape for name, shape in shapes.items() if all(shape)}


class _Finder:
    def __init__(self, proto: onnx.ModelProto, inputs: Mapping[str, Shape]) -> None:
        graph = proto.graph
        self.shapes = _shapes(proto, inputs)
        self._producers = {name: node for node in graph.node for name in node.output}
        self._stored = {tensor.name: tensor for tensor in graph.initializer}
        self._repeated = dependants(graph, "dropout")
        self._varying = self._repeated | dependants(graph, "image")

    def _values(self, name: str) -> Array:
        return numpy_helper.to_array(self._stored[name]) if name in self._stored else np.array(np.nan)

    def _is_idle_reshape(self, node: onnx.NodeProto) -> bool:
        """One that only parts or joins the axes of images and passes."""
        if node.op_type != "Reshape":
            return False
        before, after = self.shapes.get(node.input[0], ()), self.shapes.get(node.output[0], ())
        return min(len(before), len(after)) >= 4 and before[-3:] == after[-3:]

    def _is_uniform(self, name: str) -> bool:
        """Whether it is a constant, and the same at each pixel."""
        if not name:
            return True
        shape = self.shapes.get(name)
        is_constant = name not in self._varying
        return is_constant and shape is not None and len(shape) <= 4 and math.prod(shape[-2:]) == 1

    def _is_skip(self, name: str, node: onnx.NodeProto) -> bool:
        shape = self.shapes.get(name, ())
        return name not in self._repeated and len(shape) >= 4 and shape == self.shapes[node.output[0]]

    def _crop(self, node: onnx.NodeProto) -> list[int] | None:
        """A slice's first row and column."""
        if len(node.input) != 4 or self._values(node.input[3]).tolist() != [2, 3]:
            return None
        starts = self._values(node.input[1])
        return starts.tolist() if (starts >= 0).all() else None

    def _is_local(self, node: onnx.NodeProto, source: str) -> bool:
        others = [name for name in node.input if name != source]
        attributes = _attributes(node)
        if node.op_type in _POINTWISE:
            return self.shapes[source][-3:] == self.shapes[node.output[0]][-3:] and all(
                self._is_uniform(name) or self._is_skip(name, node) for name in others
            )
        if node.op_type in _QUANTISATION:
            scale, zero = (self._values(name) for name in others)
            return scale.size == 1 and not zero.any()
        if node.op_type == "Conv":
            has_fixed_pads = attributes.get("auto_pad", b"NOTSET") == b"NOTSET"
            return has_fixed_pads and len(self.shapes[source]) == 4 and self._varying.isdisjoint(others)
        if node.op_type == "Slice":
            return self._crop(node) is not None
        if node.op_type == "Softmax":
            return attributes.get("axis") == 1 and len(self.shapes[source]) == 4
        if node.op_type == "DepthToSpace":
            return bool(attributes.get("mode", b"DCR") == b"DCR")
        return self._is_idle_reshape(node)

    def _source(self, node: onnx.NodeProto) -> str | None:
        """Its one input that differs between passes."""
        inputs = node.input[:1] if node.op_type == "Reshape" else node.input
        sources = self._repeated.intersection(inputs)
        return sources.pop() if len(sources) == 1 else None

    def pass_result(self) -> str | None:
        """Each pass's probabilities, from which the graph's are pooled. Foreground alone, or all classes."""
        node = self._producers["probabilities"]
        for op_type in ("Concat", "Unsqueeze", "ReduceMean", "Reshape"):
            if node.op_type != op_type:
                return None
            node = self._producers[node.input[-1 if op_type == "Concat" else 0]]
        return str(node.input[0] if node.op_type == "Split" else node.output[0])

    def local_nodes(self, name: str) -> Iterator[onnx.NodeProto]:
        """Backwards from a tensor."""
        while node := self._producers.get(name):
            source = self._source(node)
            if source not in self.shapes or name not in self.shapes or not self._is_local(node, source):
                return
            yield node
            name = source

    def _skips(self, nodes: list[onnx.NodeProto]) -> tuple[str, ...]:
        return tuple(
            name
            for node in nodes
            if node.op_type in _POINTWISE
            for name in node.input
            if name not in self._repeated and not self._is_uniform(name)
        )

    def link(self, nodes: list[onnx.NodeProto], moves: list[onnx.NodeProto]) -> Link | None:
        """From its nodes, and the shuffle and crop after them. None if they come in an unknown order."""
        kinds = [node.op_type for node in nodes]
        first_shuffle = kinds.index("DepthToSpace") if "DepthToSpace" in kinds else len(kinds)
        known_moves: tuple[list[str], ...] = ([], ["DepthToSpace"], ["Slice"], ["DepthToSpace", "Slice"])
        if "Slice" in kinds or self._skips(nodes[first_shuffle:]):
            return None
        if [node.op_type for node in moves] not in known_moves or min(map(_block_size, (nodes, moves))) > 1:
            return None
        conv = nodes[kinds.index("Conv")]
        attributes, weight = _attributes(conv), self.shapes[conv.input[1]]
        crop = self._crop(moves[-1]) if moves and moves[-1].op_type == "Slice" else None
        rows, columns = (
            Axis(
                kernel=(weight[2 + axis] - 1) * attributes.get("dilations", (1, 1))[axis] + 1,
                stride=attributes.get("strides", (1, 1))[axis],
                padding=attributes.get("pads", (0, 0))[axis],
                cells=self.shapes[conv.output[0]][2 + axis],
                scale=_block_size([*nodes, *moves]),
                crop=crop[axis] if crop else 0,
                size=self.shapes[[*nodes, *moves][-1].output[0]][axis - 2],
            )
            for axis in range(2)
        )
        return Link(
            source=nodes[0].input[0],
            channels=self.shapes[conv.input[0]][1],
            result=nodes[-1].output[0],
            nodes=tuple(node.output[0] for node in nodes),
            skips=self._skips(nodes),
            axes=(rows, columns),
            shuffle=_block_size(moves),
            cell_work=math.prod(weight),
        )

    def nearest_ancestors(self, name: str, candidates: Sequence[str]) -> tuple[str, ...]:
        """Those of the candidates that a tensor is made from, with no other in between."""
        needed = {name}
        for output, node in reversed(self._producers.items()):
            if output in needed and output not in candidates:
                needed.update(node.input)
        return tuple(candidate for candidate in candidates if candidate in needed)

    def repeated_work(self) -> int:
        return sum(
            math.prod(self.shapes.get(node.input[1], ())) * math.prod(self.shapes.get(name, ())[2:])
            for name, node in self._producers.items()
            if node.op_type in ("Conv", "ConvTranspose") and name in self._repeated
        )


def _block_size(nodes: list[onnx.NodeProto]) -> int:
    return math.prod(_attributes(node)["blocksize"] for node in nodes if node.op_type == "DepthToSpace")


def _take_link(backwards: list[onnx.NodeProto]) -> tuple[list[onnx.NodeProto], list[onnx.NodeProto]]:
    """Removes the last link's nodes. Gives them in order, and the moves that come before its convolution.

    Links meet at a quantised tensor where there is one, so that bytes pass between them.
    """
    end = [node.op_type for node in backwards].index("Conv") + 1
    stop = end
    while stop < len(backwards) and backwards[stop].op_type in (*_QUANTISATION, "DepthToSpace", "Slice"):
        stop += 1
    while stop > end and backwards[stop - 1].op_type == "QuantizeLinear":
        stop -= 1
    between = backwards[end:stop][::-1]
    nodes = [node for node in between if node.op_type in _QUANTISATION] + backwards[:end][::-1]
    del backwards[:stop]
    return nodes, [node for node in between if node.op_type not in _QUANTISATION]


def find_chain(model: ModelFile) -> Chain | None:
    """None if no convolution can run on a part of the image."""
    spec = model.spec
    if not spec.dropout_width or spec.passes_per_draw > 1:
        return None
    finder = _Finder(model.proto, {"image": (1, *spec.input_shape), "dropout": (1, spec.dropout_width)})
    result = finder.pass_result()
    backwards = list(finder.local_nodes(result)) if result else []
    links: list[Link] = []
    moves: list[onnx.NodeProto] = []
    complete = 0
    while any(node.op_type == "Conv" for node in backwards):
        nodes, earlier_moves = _take_link(backwards)
        if (link := finder.link(nodes, moves)) is None:
            break
        links.insert(0, link)
        if not earlier_moves:  # The chain starts from a map as the graph has it.
            complete = len(links)
        moves = earlier_moves
    links = links[len(links) - complete :]
    if not links:
        return None
    starts = finder.nearest_ancestors(links[0].source, model.shared_tensors)
    if not finder.shapes.keys() >= set(starts):
        return None
    other_work = finder.repeated_work() - sum(link.work for link in links)
    return Chain(tuple(links), starts, finder.shapes, other_work)

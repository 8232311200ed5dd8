"""One pass of a network over one image, and the maps in it that uctk needs."""

import math
from dataclasses import dataclass

import onnx
import onnx_ir as ir

from uctk.core.errors import UctkError
from uctk.inference.graph.edit import (
    Builder,
    ancestors,
    descendants,
    inputs_of,
    new_input,
    shape_of,
)

_WEIGHTED = ("Conv", "ConvTranspose", "MatMul", "Gemm")
_FEWEST_CHANNELS = 4  # Thinner maps are attention or logits, and not an encoder's.


@dataclass
class PlainGraph:
    """All shapes are fixed. The inputs are a normalised (1, C, H, W) image and a mask for each dropout site.
    The outputs are the (1, L, H, W) result, the decoder's last map, and the encoder's maps, deepest last.
    """

    model: ir.Model
    rates: list[float]
    """Of each dropout site."""
    gives_probabilities: bool = False
    """Or else logits."""

    @property
    def graph(self) -> ir.Graph:
        return self.model.graph

    @property
    def masks(self) -> list[ir.Value]:
        return list(self.graph.inputs)[1:]

    @property
    def widths(self) -> list[int]:
        return [math.prod(shape_of(mask)) for mask in self.masks]

    def to_proto(self) -> onnx.ModelProto:
        return ir.to_proto(self.model)


def add_dropout(build: Builder, value: ir.Value, shape: tuple[int, ...]) -> ir.Value:
    """Multiply a tensor by a new mask, for all that read it. Gives the mask."""
    mask = new_input(f"uctk_mask_{len(build.graph.inputs)}", ir.DataType.FLOAT, shape)
    build.graph.inputs.append(mask)
    readers = list(value.uses())
    dropped = build("Mul", value, mask)
    for node, position in readers:
        node.replace_input_with(position, dropped)
    return mask


def channel_mask_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    return *shape[:2], *[1] * (len(shape) - 2)


def _area(value: ir.Value) -> int:
    return math.prod(shape_of(value)[2:])


def _enlarges(node: ir.Node) -> bool:
    is_resampling = node.op_type in ("Resize", "ConvTranspose", "DepthToSpace")
    return is_resampling and _area(node.outputs[0]) > _area(inputs_of(node)[0])


def _encoder_stages(graph: ir.Graph, decoder: set[ir.Value]) -> list[ir.Value]:
    """Outputs of the convolutions that mix pixels, on the encoder's main way down.

    A pooled branch has no such convolution. One that shrinks a map for attention leads back to a larger map.
    """
    moving = descendants(graph, graph.inputs[:1])
    leads_to: dict[ir.Value, int] = {}  # the area of the largest map that is convolved later
    stages = []
    for node in reversed(graph):
        if not decoder.isdisjoint(node.outputs):
            continue
        result, area = node.outputs[0], max(leads_to.get(value, 0) for value in node.outputs)
        if node.op_type == "Conv" and result in moving and len(shape_of(result)) == 4:
            mixes_pixels = min(shape_of(inputs_of(node)[1])[2:]) > 1
            if mixes_pixels and shape_of(result)[1] >= _FEWEST_CHANNELS and _area(result) >= max(area, 2):
                stages.append(result)
            area = max(area, _area(inputs_of(node)[0]))
        for value in inputs_of(node):
            leads_to[value] = max(leads_to.get(value, 0), area)
    return stages[::-1]


def _deepest_map(graph: ir.Graph) -> ir.Value | None:
    """The last map at the lowest resolution, before any is enlarged, that all of that level goes through."""
    moving = descendants(graph, graph.inputs[:1])
    enlarged = [node.outputs[0] for node in graph if node.outputs[0] in moving and _enlarges(node)]
    decoder = descendants(graph, enlarged)
    if not (stages := _encoder_stages(graph, decoder)):
        return None
    deepest = first = min(stages, key=_area)
    output = graph.outputs[0]
    unread = {first: len(first.uses())}
    for node in graph:
        read = [value for value in inputs_of(node) if value in unread]
        for value in read:
            unread[value] -= 1
            if not unread[value]:
                del unread[value]
        if read:
            unread |= {value: len(value.uses()) for value in node.outputs if value.uses()}
        if read and len(unread) == 1 and (only := next(iter(unread))) not in decoder:
            shape = shape_of(only)
            if shape[2:] == shape_of(first)[2:] and shape[1] > min(shape_of(output)[1:]):
                deepest = only
    return deepest


def find_maps(graph: ir.Graph) -> None:
    """Add the decoder's last map and the encoder's maps to a graph that has only its result as an output."""
    deepest = _deepest_map(graph)
    if deepest is None:
        raise UctkError("it has no convolution over the image. Score its saved outputs with --predictions")
    moving, encoder = descendants(graph, graph.inputs[:1]), ancestors(graph, [deepest])
    layers = [
        node for node in graph if node.op_type in ("Conv", "ConvTranspose") and node.inputs[0] in moving
    ]
    skips = [
        value
        for node in graph
        for value in node.outputs
        if value in encoder and value in moving and value is not deepest
        if len(shape_of(value)) == 4 and any(encoder.isdisjoint(user.outputs) for user in value.consumers())
    ]
    graph.outputs.extend([inputs_of(layers[-1])[0], *skips, deepest])


def ends_in_activation(graph: ir.Graph) -> bool:
    """Whether a sigmoid or a softmax lies between the last layers and the result."""
    pending, seen = [graph.outputs[0]], set()
    while pending:
        node = pending.pop().producer()
        if node is None or node in seen or node.op_type in _WEIGHTED:
            continue
        if node.op_type in ("Sigmoid", "HardSigmoid", "Softmax", "Exp"):
            return True
        seen.add(node)
        pending += inputs_of(node)
    return False

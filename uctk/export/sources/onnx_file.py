"""A plain ONNX file. It needs no torch."""

import copy
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from uctk.core.errors import UctkError, first_line, some
from uctk.core.records import Array
from uctk.export.graph.batching import check_operators
from uctk.export.graph.plain import add_dropout, channel_mask_shape
from uctk.export.graph.simplify import at_our_opset, simplify
from uctk.export.sources.base import Dropout, Size, Source, Traced, refuse_3d
from uctk.inference.graph.edit import (
    Builder,
    input_array,
    inputs_of,
    new_input,
    replace,
    shape_of,
    tidy,
)
from uctk.inference.graph.half import to_single
from uctk.settings import ExportSettings

_MOST_COLOURS = 4


def compile_plain(proto: onnx.ModelProto, shapes: list[list[int]] | None = None) -> Any:
    """A graph on OpenVINO, with none of uctk's changes."""
    import openvino

    core = openvino.Core()
    model = core.read_model(proto.SerializeToString())
    if shapes:
        model.reshape(dict(enumerate(shapes)))
    return core.compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})


def read_onnx(path: Path) -> onnx.ModelProto:
    try:
        proto = onnx.load(path, "protobuf")
    except (DecodeError, OSError, onnx.checker.ValidationError, ValueError) as error:
        raise UctkError(f"{path} cannot be read as ONNX, or is cut short: {first_line(error)}") from error
    if not proto.graph.node:
        raise UctkError(f"{path} holds no network.")
    return proto


def _dropout_nodes(graph: ir.Graph) -> list[tuple[ir.Node, float]]:
    nodes = []
    for node in graph:
        if node.op_type == "Dropout":
            ratio = input_array(node, 1)
            if ratio is None and len(inputs_of(node)) > 1:
                constant = ir.convenience.get_const_tensor(inputs_of(node)[1])
                ratio = None if constant is None else constant.numpy()
            nodes.append((node, 0.5 if ratio is None else float(ratio)))
    return nodes


class OnnxSource(Source):
    def __init__(self, path: Path, proto: onnx.ModelProto, settings: ExportSettings) -> None:
        weights = {tensor.name for tensor in proto.graph.initializer}
        inputs = [value for value in proto.graph.input if value.name not in weights]
        if len(inputs) != 1:
            names = some([value.name for value in inputs])
            raise UctkError(f"{path} has {len(inputs)} inputs ({names}). Export it with the image alone.")
        kind = inputs[0].type.tensor_type
        sides = [axis.dim_value if axis.dim_value > 0 else None for axis in kind.shape.dim] or [None] * 4
        if len(sides) == 5:
            raise refuse_3d(str(path))
        if len(sides) != 4:
            raise UctkError(
                f"{path} takes {len(sides)} axes, and not a batch of images. Export it for (1, C, H, W)."
            )
        self._channels_last = (sides[3] or _MOST_COLOURS + 1) <= _MOST_COLOURS
        channels, height, width = (sides[3], *sides[1:3]) if self._channels_last else sides[1:]
        channels = channels or settings.channels
        if channels is None:
            raise UctkError(f"{path} does not say how many channels it takes. Give --channels.")
        super().__init__(str(path), path.name, channels)
        self.size = (height, width) if height and width else None
        self._takes_bytes = kind.elem_type == onnx.TensorProto.UINT8
        if self._takes_bytes:
            self.statistics = {"mean": [0], "std": [1 / 255]}
        self._proto = to_single(proto)
        self._compiled: dict[Size, Any] = {}

    def _input_shape(self, size: Size) -> list[int]:
        if self.size not in (None, size):
            assert self.size is not None
            raise UctkError(
                f"{self.name} takes only images of {self.size[0]},{self.size[1]}. "
                "Leave out --size, or export it again for that size."
            )
        return [1, *size, self.channels] if self._channels_last else [1, self.channels, *size]

    def _compile(self, size: Size) -> Any:
        shape = self._input_shape(size)
        proto = copy.deepcopy(self._proto)
        for node in proto.graph.node:
            if node.op_type == "Dropout":
                del node.input[2:]  # Its training mode.
        try:
            return compile_plain(proto, [shape])
        except RuntimeError as error:
            self.trace(size, self._proto.graph.output[0].name, Dropout("none"))  # It may know the cause.
            raise UctkError(
                f"{self.name} does not run on one image of {size[0]},{size[1]}: "
                f"{str(error).strip().splitlines()[-1][:200]} Check --size, or export it for one image."
            ) from error

    def run(self, image: Array) -> dict[str, Array]:
        size = image.shape[2], image.shape[3]
        if size not in self._compiled:
            self._compiled = {size: self._compile(size)} | dict(list(self._compiled.items())[:1])
        if self._takes_bytes:
            image = image.round().clip(0, 255).astype(np.uint8)
        given = np.ascontiguousarray(image.transpose(0, 2, 3, 1)) if self._channels_last else image
        results = self._compiled[size]([given]).values()
        return {output.name: result for output, result in zip(self._proto.graph.output, results, strict=True)}

    def _take_image(self, build: Builder, size: Size) -> None:
        """Give the graph the input that all plain graphs have."""
        given = build.graph.inputs[0]
        self._input_shape(size)
        value = build.graph.inputs[0] = new_input("uctk_image", ir.DataType.FLOAT, [1, self.channels, *size])
        if self._channels_last:
            value = build("Transpose", value, perm=[0, 2, 3, 1])
        if self._takes_bytes:
            value = build("Round", value)
        replace(given, value)

    def _named(self, graph: ir.Graph, name: str) -> ir.Value:
        for node in graph:
            if name in (node.name, node.outputs[0].name):
                return node.outputs[0]
        examples = some([str(node.outputs[0].name) for node in graph if node.op_type == "Conv"][-3:])
        raise UctkError(f"it has no tensor or node {name} for --dropout-at. Its names are like {examples}")

    def _add_dropout(self, build: Builder, dropout: Dropout) -> list[float]:
        """The masks get their shapes later, when those of the tensors are known."""
        rates = []
        for node, ratio in _dropout_nodes(build.graph):
            if dropout.uses_own_layers and ratio:
                add_dropout(build, node.outputs[0], ())
                rates.append(dropout.rate or ratio)
            replace(node.outputs[0], inputs_of(node)[0])
        for name in dropout.names:
            add_dropout(build, self._named(build.graph, name), ())
            rates.append(dropout.added_rate)
        return rates

    def trace(self, size: Size, head: str, dropout: Dropout) -> Traced:
        try:
            model = at_our_opset(copy.deepcopy(self._proto))
            graph = model.graph
            chosen = [output for output in graph.outputs if output.name == head]
            graph.outputs.clear()
            graph.outputs.extend(chosen)
            build = Builder(graph, infer_shapes=False)
            self._take_image(build, size)
            rates = self._add_dropout(build, dropout)
            tidy(graph)
            simplify(model)
            check_operators(graph)
        except UctkError as error:
            raise UctkError(f"{self.name} cannot be exported: {str(error).rstrip('.')}.") from error
        for mask in graph.inputs[1:]:
            for product in mask.consumers():
                shape = shape_of(product.outputs[0])
                mask.shape = ir.Shape(channel_mask_shape(shape) if dropout.names else shape)
        return Traced(model, rates)

"""Exact rewrites of one pass that leave less work, above all in the part that each pass repeats.

- BatchNorm folds into the convolution before it.
- A convolution over a concatenation is a sum of convolutions, and those over parts that no dropout
  mask reaches run once.
- A 2x upsample, nearest or transposed, and a 3x3 convolution are a 2x2 convolution at the low resolution
  with four times the outputs, a pixel shuffle and a crop.
- A 1x1 convolution goes before a resize, where there are fewer pixels.
- A convolution with few outputs leaves vector lanes idle, so it computes a block of pixels at once.

Channels of a shuffle are in ONNX's DCR order: row phase, column phase, channel. A new weight is named
after the one that it is made from.
"""

import dataclasses
import functools
import itertools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from uctk.core.records import Array
from uctk.export.graph.plain import PlainGraph
from uctk.inference.graph.edit import (
    Builder,
    attributes_of,
    descendants,
    input_array,
    inputs_of,
    made_by,
    only_consumer,
    replace,
    shape_of,
    tidy,
)

_VECTOR_LANES = 16
_FEWEST_HEAD_INPUTS = 4


@dataclass
class _Conv:
    """A 2D convolution, plain or transposed, whose weights are constants."""

    node: ir.Node
    name: str
    weight: Array
    bias: Array
    attributes: dict[str, Any]

    @staticmethod
    def of(node: ir.Node | None, op_type: str = "Conv") -> "_Conv | None":
        if node is None or node.op_type != op_type:
            return None
        weight, bias = input_array(node, 1), input_array(node, 2)
        if weight is None or weight.ndim != 4 or (bias is None and len(inputs_of(node)) > 2):
            return None
        if bias is None:
            bias = np.zeros(shape_of(node.outputs[0])[1], np.float32)
        return _Conv(node, str(inputs_of(node)[1].name), weight, bias, attributes_of(node))

    @property
    def input(self) -> ir.Value:
        return inputs_of(self.node)[0]

    @property
    def output(self) -> ir.Value:
        return self.node.outputs[0]

    @property
    def is_dense(self) -> bool:
        return bool(self.attributes.get("group", 1) == 1)

    def has(self, kernel: int, stride: int, padding: int) -> bool:
        given = self.attributes
        pads = given.get("pads", [0] * 4)
        if given.get("auto_pad", "").startswith("SAME"):
            pads = [(kernel - stride + 1) // 2] * 4
        return (
            self.is_dense
            and self.weight.shape[2:] == (kernel, kernel)
            and given.get("strides", [1, 1]) == [stride, stride]
            and given.get("dilations", [1, 1]) == [1, 1]
            and pads == [padding] * 4
        )


def _fold_batchnorm(build: Builder, norm: ir.Node) -> None:
    source = inputs_of(norm)[0]
    conv = _Conv.of(source.producer()) or _Conv.of(source.producer(), "ConvTranspose")
    statistics = [values for i in range(1, 5) if (values := input_array(norm, i)) is not None]
    if conv is None or only_consumer(source) is not norm or len(statistics) < 4:
        return
    is_transposed = conv.node.op_type == "ConvTranspose"
    if is_transposed and not conv.is_dense:
        return
    gain, shift, mean, variance = statistics
    scale = gain / np.sqrt(variance + np.float32(attributes_of(norm).get("epsilon", 1e-5)))
    weight = conv.weight * scale.reshape((1, -1, 1, 1) if is_transposed else (-1, 1, 1, 1))
    stored = inputs_of(conv.node)[1]
    if len(stored.uses()) == 1:
        stored.const_value = ir.Tensor(weight, name=stored.name)
    else:
        conv.node.replace_input_with(1, build.constant(weight, conv.name))
    conv.node.resize_inputs(3)
    conv.node.replace_input_with(2, build.constant((conv.bias - mean) * scale + shift, f"{conv.name}:bias"))
    replace(norm.outputs[0], source)


@dataclass
class _Part:
    """Some of a convolution's input channels."""

    value: ir.Value
    start: int
    stop: int


def _concatenated(value: ir.Value) -> list[ir.Value]:
    node = made_by(value, "Concat")
    if node is None or attributes_of(node)["axis"] % 4 != 1:
        return [value]
    return [part for joined in inputs_of(node) for part in _concatenated(joined)]


def _parts(value: ir.Value) -> list[_Part]:
    values = _concatenated(value)
    edges = [0, *itertools.accumulate(shape_of(part)[1] for part in values)]
    return [_Part(part, *span) for part, span in zip(values, itertools.pairwise(edges), strict=True)]


def _doubles(node: ir.Node) -> bool:
    images, _, height, width = shape_of(node.outputs[0])
    small = shape_of(inputs_of(node)[0])
    return (small[0], small[2] * 2, small[3] * 2) == (images, height, width)


def _is_nearest_doubling(node: ir.Node | None) -> bool:
    """Whether each pixel becomes a block of 2x2, which not every way of rounding gives."""
    if node is None or node.op_type != "Resize" or not _doubles(node):
        return False
    given = attributes_of(node)
    coordinates = given.get("coordinate_transformation_mode", "half_pixel")
    rounding = given.get("nearest_mode", "round_prefer_floor")
    if coordinates in ("asymmetric", "tf_half_pixel_for_nn"):
        repeats = rounding == "floor" or (coordinates, rounding) == ("asymmetric", "round_prefer_floor")
    else:
        repeats = "half_pixel" in coordinates and rounding.startswith("round")
    return bool(repeats and given.get("mode", "nearest") == "nearest")


def _upsampled_kernel(weight: Array, transposed: Array | None) -> Array:
    """(4 out, in, 2, 2) from (out, mid, 3, 3), and from a transposed convolution's (in, mid, 2, 2).

    Phase p of position i is the pixel 2i + p - 1. Its tap u reads the pixel 2 (i - 1) + (p + u).
    """
    inputs = weight.shape[1] if transposed is None else len(transposed)
    kernel = np.zeros((2, 2, len(weight), inputs, 2, 2), np.float32)
    for p, q, u, v in itertools.product(range(2), range(2), range(3), range(3)):
        (row, row_phase), (column, column_phase) = divmod(p + u, 2), divmod(q + v, 2)
        tap = np.ascontiguousarray(weight[:, :, u, v])
        if transposed is not None:
            tap = tap @ np.ascontiguousarray(transposed[:, :, row_phase, column_phase]).T
        kernel[p, q, :, :, row, column] += tap
    return kernel.reshape(-1, inputs, 2, 2)


class _Splitter:
    """Makes one dense convolution a sum of terms that each do as little as they can."""

    def __init__(self, build: Builder, conv: _Conv, repeated: set[ir.Value]) -> None:
        self._build = build
        self._conv = conv
        self._repeated = repeated
        self._parts = _parts(conv.input)
        self._upsampled = [part for part in self._parts if self._folds(part)]
        """If there are any, all terms are summed before the shuffle."""
        self._bias: Array | None = conv.bias

    def _folds(self, part: _Part) -> bool:
        source = part.value.producer()
        if source is None or not self._conv.has(kernel=3, stride=1, padding=1):
            return False
        transposed = _Conv.of(source, "ConvTranspose")
        if transposed is None:
            return _is_nearest_doubling(source)
        if not (transposed.has(kernel=2, stride=2, padding=0) and _doubles(source)):
            return False
        _, inputs, height, width = shape_of(transposed.input)
        outputs, middle = len(self._conv.weight), part.stop - part.start
        folded = 16 * inputs * outputs * (height + 1) * (width + 1)
        return folded < (4 * inputs + 36 * outputs) * middle * height * width

    def _resize_before(self, part: _Part) -> ir.Node | None:
        """One that should come after this convolution."""
        resize = made_by(part.value, "Resize")
        if resize is None or not self._conv.has(kernel=1, stride=1, padding=0):
            return None
        small, large = shape_of(inputs_of(resize)[0]), shape_of(part.value)
        saves = math.prod(small) < math.prod(large) and len(self._conv.weight) <= 2 * large[1]
        return resize if saves and small[:2] == large[:2] else None

    def _weight(self, parts: list[_Part]) -> tuple[Array, str]:
        weight = np.concatenate([self._conv.weight[:, part.start : part.stop] for part in parts], 1)
        return weight, f"{self._conv.name}:" + "+".join(f"{part.start}-{part.stop}" for part in parts)

    def _convolve(self, x: ir.Value, weight: Array, name: str, **attributes: Any) -> ir.Value:
        """The first term takes the bias."""
        bias, self._bias = self._bias, None
        inputs = [x, self._build.constant(weight, name)]
        if bias is not None:
            inputs.append(self._build.constant(np.resize(bias, len(weight)), f"{name}:bias"))
        return self._build("Conv", *inputs, **attributes)

    def _full_size_term(self, x: ir.Value, weight: Array, name: str) -> ir.Value:
        if not self._upsampled:
            return self._convolve(x, weight, name, **self._conv.attributes)
        # Padded by one more pixel all round, to line up with the uncropped shuffle.
        return self._build("SpaceToDepth", self._convolve(x, weight, name, pads=[2] * 4), blocksize=2)

    def _terms(self, parts: list[_Part]) -> tuple[list[ir.Value], list[ir.Value]]:
        """Those of some parts, and those that are constant."""
        terms, constants, rest = [], [], []
        for part in parts:
            source = part.value.producer()
            if source is not None and any(part is other for other in self._upsampled):
                weight, name = self._weight([part])
                transposed = _Conv.of(source, "ConvTranspose")
                kernel = _upsampled_kernel(weight, transposed.weight if transposed else None)
                terms.append(self._convolve(inputs_of(source)[0], kernel, f"{name}:up", pads=[1] * 4))
                if transposed and transposed.bias.any():  # It adds less where the kernel meets the padding.
                    ones = self._build("Expand", 1.0, [1, 1, *shape_of(part.value)[2:]])
                    kernel = np.einsum("omuv,m->ouv", weight, transposed.bias)[:, None]
                    constants.append(self._full_size_term(ones, kernel, f"{name}:edge"))
            elif resize := self._resize_before(part):
                small = self._convolve(inputs_of(resize)[0], *self._weight([part]))
                given = {k: v for k, v in attributes_of(resize).items() if k != "axes"}
                terms.append(self._build("Resize", small, None, None, shape_of(self._conv.output), **given))
            else:
                rest.append(part)
        if rest:
            joined = self._build("Concat", *(p.value for p in rest), axis=1) if rest[1:] else rest[0].value
            terms.append(self._full_size_term(joined, *self._weight(rest)))
        return terms, constants

    def rewrite(self) -> None:
        build, replaced = self._build, self._conv.output
        repeated = [part for part in self._parts if part.value in self._repeated]
        shared = [part for part in self._parts if part.value not in self._repeated]
        if not (self._upsampled or (repeated and shared) or any(map(self._resize_before, self._parts))):
            return
        repeated_terms, constants = self._terms(repeated)
        shared_terms, more_constants = self._terms(shared)
        add = functools.partial(build, "Add")
        once = [*shared_terms, *constants, *more_constants]
        total = functools.reduce(
            add, [*repeated_terms, functools.reduce(add, once)] if once else repeated_terms
        )
        if self._upsampled:
            # The activation comes before the shuffle too, so that int8 moves bytes and not floats.
            if (activation := only_consumer(replaced)) and activation.op_type in ("Relu", "LeakyRelu"):
                total = build(activation.op_type, total, **attributes_of(activation))
                replaced = activation.outputs[0]
            total = build("Slice", build("DepthToSpace", total, blocksize=2), [1, 1], [-1, -1], [2, 3])
        if repeated:
            self._repeated.add(total)
        replace(replaced, total)


def _compute_in_blocks(build: Builder, conv: _Conv) -> None:
    outputs, inputs = conv.weight.shape[:2]
    sides = shape_of(conv.output)[2:]
    blocks = [b for b in (4, 2) if b * b * outputs <= _VECTOR_LANES and not any(side % b for side in sides)]
    if not (blocks and inputs >= _FEWEST_HEAD_INPUTS and conv.has(kernel=3, stride=1, padding=1)):
        return
    block = blocks[0]
    shifted = [
        np.pad(conv.weight, [(0, 0), (0, 0), (y, block - 1 - y), (x, block - 1 - x)])
        for y, x in itertools.product(range(block), repeat=2)
    ]
    weight = build.constant(np.concatenate(shifted), f"{conv.name}:blocked")
    bias = build.constant(np.tile(conv.bias, block**2), f"{conv.name}:blocked:bias")
    blocked = build("Conv", conv.input, weight, bias, strides=[block, block], pads=[1] * 4)
    replace(conv.output, build("DepthToSpace", blocked, blocksize=block))


def rewritten(original: PlainGraph) -> PlainGraph:
    plain = dataclasses.replace(original, model=original.model.clone())
    graph = plain.graph
    build = Builder(graph)
    for node in list(graph):
        if node.op_type == "BatchNormalization":
            _fold_batchnorm(build, node)
    tidy(graph)
    repeated = descendants(graph, plain.masks)
    for node in list(graph):
        if (conv := _Conv.of(node)) and conv.is_dense:
            _Splitter(build, conv, repeated).rewrite()
    tidy(graph)
    for node in list(graph):
        if conv := _Conv.of(node):
            _compute_in_blocks(build, conv)
    tidy(graph)
    return plain

"""Copies a graph for one pass over one image into a graph for S passes over N images.

A tensor of shape (d, ...) becomes (N d, ...) if no dropout mask reaches it, so that it is worked out once,
and (S N d, ...) if one does, pass by pass. Most operators never mix along the first axis, and are copied.
For the others the batch gets an axis of its own for a moment.
"""

import enum
import functools
import string
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from uctk.core.errors import UctkError, some
from uctk.export.graph.simplify import has_fixed_shape
from uctk.inference.graph.edit import (
    Builder,
    array_of,
    attributes_of,
    descendants,
    input_array,
    inputs_of,
    shape_of,
)

_ELEMENTWISE = """Abs Add And Cast Ceil Celu Clip Cos Div Elu Equal Erf Exp Floor Greater GreaterOrEqual
    HardSigmoid HardSwish Identity IsNaN LeakyRelu Less LessOrEqual Log Max Min Mish Mul Neg Not Or PRelu Pow
    Reciprocal Relu Round Selu Sigmoid Sign Sin Softplus Softsign Sqrt Sub Sum Tanh Where"""
_PER_IMAGE = """AveragePool BatchNormalization Conv ConvTranspose DepthToSpace Gemm GlobalAveragePool
    GlobalMaxPool InstanceNormalization MaxPool Pad SpaceToDepth"""
_DEFAULT_AXES = {
    "Concat": 0,
    "Gather": 0,
    "LayerNormalization": -1,
    "LogSoftmax": -1,
    "Softmax": -1,
    "Split": 0,
}
_SEVERAL_TENSORS = (*_ELEMENTWISE.split(), "Concat", "Einsum", "GridSample", "MatMul")
"""Of any other operator, only the first input may depend on the image."""


class Varies(enum.Flag):
    NEVER = 0
    BY_IMAGE = 1
    BY_DRAW = 2
    BY_BOTH = 3


@dataclass(frozen=True)
class Batched:
    value: ir.Value
    shape: tuple[int, ...]
    """For one pass over one image."""
    varies: Varies


class Batch:
    """Moves tensors between the layouts of a graph whose inputs have N images and S draws."""

    def __init__(self, build: Builder, image: ir.Value, dropout: ir.Value | None) -> None:
        self.build = build
        self.images = build("Shape", image, start=0, end=1)
        self.draws = build.constant([1]) if dropout is None else build("Shape", dropout, start=0, end=1)

    def sizes(self, *parts: ir.Value | Sequence[int]) -> ir.Value:
        return self.build("Concat", *(part for part in parts if part != ()), axis=0)

    def fold(self, value: ir.Value, shape: tuple[int, ...], varies: Varies) -> Batched:
        """From any layout in which the batch comes first."""
        return Batched(self.build("Reshape", value, [-1, *shape[1:]]), shape, varies)

    def unfold(self, x: Batched, rank: int = 0) -> ir.Value:
        """(batch, *shape), with ones before the shape up to a rank. A constant stays as it is."""
        if not x.varies:
            return x.value
        return self.build("Reshape", x.value, [-1, *[1] * (rank - len(x.shape)), *x.shape])

    def by_draw_and_image(self, x: Batched, shape: tuple[int, ...]) -> ir.Value:
        """(S or 1, N or 1, *shape), which broadcasts without a copy."""
        if x.varies == Varies.BY_BOTH:
            return self.build("Reshape", x.value, self.sizes([-1], self.images, shape))
        return self.build("Reshape", x.value, [*((-1, 1) if x.varies == Varies.BY_DRAW else (1, -1)), *shape])

    def repeat(self, x: Batched, varies: Varies) -> Batched:
        """Copy a tensor for each image or draw that it does not vary by."""
        if x.varies == varies:
            return x
        ones = (1,) * (len(x.shape) - 1)
        if x.varies == Varies.BY_DRAW:
            copies = self.build("Tile", self.unfold(x), self.sizes([1], self.images, ones))
            return self.fold(copies, x.shape, varies)
        value = x.value
        for axis, count in ((Varies.BY_IMAGE, self.images), (Varies.BY_DRAW, self.draws)):
            if axis in varies & ~x.varies:
                value = self.build("Tile", value, self.sizes(count, ones))
        return Batched(value, x.shape, varies)


@dataclass
class _Call:
    """One node, with what its inputs have become."""

    batch: Batch
    node: ir.Node
    inputs: list[Any]

    @property
    def x(self) -> Batched:
        return self.inputs[0]

    @property
    def shape(self) -> tuple[int, ...]:
        return shape_of(self.node.outputs[0])

    @property
    def varies(self) -> Varies:
        return functools.reduce(Varies.__or__, (x.varies for x in self.inputs if x), Varies.NEVER)

    def _add(self, inputs: Sequence[Any], changes: dict[str, Any]) -> list[tuple[ir.Value, tuple[int, ...]]]:
        values = [x.value if isinstance(x, Batched) else x for x in inputs]
        attributes = {k: v for k, v in (attributes_of(self.node) | changes).items() if v is not None}
        added = self.batch.build.node(self.node.op_type, values, attributes, len(self.node.outputs))
        return list(zip(added.outputs, map(shape_of, self.node.outputs), strict=True))

    def copy(self, *inputs: Any, **changes: Any) -> list[Batched]:
        return [Batched(*output, self.varies) for output in self._add(inputs or self.inputs, changes)]

    def copy_unfolded(self, *inputs: Any, **changes: Any) -> list[Batched]:
        return [self.batch.fold(*output, self.varies) for output in self._add(inputs, changes)]

    def aligned(self) -> list[Batched]:
        """Inputs that vary, all repeated to the same batch, and constants as they are."""
        return [self.batch.repeat(x, self.varies) if x.varies else x for x in self.inputs]


def _elementwise(call: _Call) -> list[Batched]:
    rank = len(call.shape)

    def lines_up(x: Batched) -> bool:
        if x.varies:
            return x.varies == call.varies and len(x.shape) == rank and x.shape[:1] == call.shape[:1]
        return len(x.shape) < rank or x.shape[:1] in ((), (1,))

    if all(lines_up(x) for x in call.inputs if x):
        return call.copy()
    kept = slice(1 if call.shape[:1] == (1,) else 0, None)  # A first axis of one needs no place of its own.
    spread = [
        call.batch.by_draw_and_image(x, ((1,) * (rank - len(x.shape)) + x.shape)[kept]) if x.varies else x
        for x in call.inputs
    ]
    return call.copy_unfolded(*spread)


def _reshape(call: _Call) -> list[Batched]:
    return [call.batch.fold(call.x.value, call.shape, call.varies)]


def _along_an_axis(call: _Call) -> list[Batched]:
    inputs = call.inputs
    tensors = len(inputs) if call.node.op_type == "Concat" else 1
    axis = attributes_of(call.node).get("axis", _DEFAULT_AXES[call.node.op_type]) % len(call.x.shape)
    repeated = [call.batch.repeat(x, call.varies) for x in inputs[:tensors]]
    if axis:
        return call.copy(*repeated, *inputs[tensors:])
    return call.copy_unfolded(*map(call.batch.unfold, repeated), *inputs[tensors:], axis=1)


def _along_axes(call: _Call, position: int, default: Sequence[int]) -> list[Batched]:
    """For an operator that has its axes as an input."""
    given = input_array(call.node, position)
    axes = np.array(default if given is None or not given.size else given, np.int64) % len(call.x.shape)
    if 0 not in axes:
        return call.copy()
    before, after = call.inputs[1:position], call.inputs[position + 1 :]
    return call.copy_unfolded(call.batch.unfold(call.x), *before, axes + 1, *after)


def _reduce(call: _Call) -> list[Batched]:
    return [call.x] if call.shape == call.x.shape == () else _along_axes(call, 1, range(len(call.x.shape)))


def _slice(call: _Call) -> list[Batched]:
    return _along_axes(call, 3, range(call.inputs[1].shape[0]))


def _transpose(call: _Call) -> list[Batched]:
    order = attributes_of(call.node).get("perm", list(range(len(call.shape)))[::-1])
    if order[0] == 0:
        return call.copy()
    return call.copy_unfolded(call.batch.unfold(call.x), perm=[0, *(axis + 1 for axis in order)])


def _expand(call: _Call) -> list[Batched]:
    if len(call.x.shape) == len(call.shape) and call.x.shape[0] == call.shape[0]:
        return call.copy(call.x, [1, *call.shape[1:]])
    return call.copy_unfolded(call.batch.unfold(call.x, len(call.shape)), [1, *call.shape])


def _tile(call: _Call) -> list[Batched]:
    if call.x.shape[0] == call.shape[0]:
        return call.copy()
    return call.copy_unfolded(call.batch.unfold(call.x), [1, *np.floor_divide(call.shape, call.x.shape)])


def _resize(call: _Call) -> list[Batched]:
    given = input_array(call.node, 2)
    if given is not None and given.size == len(call.shape):
        return call.copy(call.x, None, given, axes=None)
    scales = np.divide(call.shape, call.x.shape, dtype=np.float32)
    if (scales % 1 == 0).all():
        return call.copy(call.x, None, scales, axes=None)
    sizes = call.batch.sizes(call.batch.build("Shape", call.x.value, start=0, end=1), call.shape[1:])
    return call.copy(call.x, None, None, sizes, axes=None)


def _matmul(call: _Call) -> list[Batched]:
    a, b = call.aligned()
    rank = max(len(a.shape), len(b.shape))
    is_layer = not b.varies and len(b.shape) == 2 <= len(a.shape)
    is_stacked = a.varies and b.varies and len(a.shape) == len(b.shape) > 2 and a.shape[0] == b.shape[0]
    if is_layer or is_stacked:
        return call.copy(a, b)
    if len(b.shape) == 1:  # A column.
        b = Batched(call.batch.build("Reshape", b.value, [-1, 1]), (*b.shape, 1), b.varies)
    return call.copy_unfolded(call.batch.unfold(a, max(rank, 2)), call.batch.unfold(b, max(rank, 2)))


def _einsum(call: _Call) -> list[Batched]:
    equation = attributes_of(call.node)["equation"].replace(" ", "")
    letter = next(letter for letter in string.ascii_letters if letter not in equation)
    operands, result = equation.split("->")
    inputs = call.aligned()
    terms = [letter + term if x.varies else term for term, x in zip(operands.split(","), inputs, strict=True)]
    return call.copy_unfolded(
        *map(call.batch.unfold, inputs), equation=f"{','.join(terms)}->{letter}{result}"
    )


def _gather_nd(call: _Call) -> list[Batched]:
    """The batch goes last, where no index reaches it."""
    build, rank = call.batch.build, len(call.shape)
    last = build("Transpose", call.batch.unfold(call.x), perm=[*range(1, len(call.x.shape) + 1), 0])
    first = build("Transpose", build("GatherND", last, call.inputs[1].value), perm=[rank, *range(rank)])
    return [call.batch.fold(first, call.shape, call.varies)]


def _grid_sample(call: _Call) -> list[Batched]:
    return call.copy(*(call.batch.repeat(x, call.varies) for x in call.inputs))


RULES: dict[str, Callable[[_Call], list[Batched]]] = {
    **dict.fromkeys(_ELEMENTWISE.split(), _elementwise),
    **dict.fromkeys(_PER_IMAGE.split(), _Call.copy),
    **dict.fromkeys(_DEFAULT_AXES, _along_an_axis),
    **dict.fromkeys(("Flatten", "Reshape", "Squeeze", "Unsqueeze"), _reshape),
    **dict.fromkeys(("ReduceL2", "ReduceMax", "ReduceMean", "ReduceMin", "ReduceSum"), _reduce),
    "Einsum": _einsum,
    "Expand": _expand,
    "GatherND": _gather_nd,
    "GridSample": _grid_sample,
    "MatMul": _matmul,
    "Resize": _resize,
    "Slice": _slice,
    "Tile": _tile,
    "Transpose": _transpose,
}


def _objection(node: ir.Node, moving: set[ir.Value]) -> str:
    """What about a node cannot be batched, or nothing."""
    name, given = node.op_type, attributes_of(node)
    if name.startswith("Random") or name == "Bernoulli" or given.get("training_mode"):
        return f"{name} in training mode"
    if moving.isdisjoint(node.inputs):
        return ""
    if node.domain or name not in RULES:
        return name
    if name not in _SEVERAL_TENSORS and not moving.isdisjoint(node.inputs[1:]):
        return f"{name} with weights or indices that depend on the image"
    if name == "MaxPool" and len(node.outputs) > 1:
        return "MaxPool with indices"
    if name == "Einsum" and "->" not in given["equation"]:
        return "Einsum without an explicit result"
    if given.get("transA") or given.get("batch_dims"):
        return f"{name} across the batch"
    if name in ("Pad", "Resize") and all(map(has_fixed_shape, (inputs_of(node)[0], node.outputs[0]))):
        return (
            "" if shape_of(inputs_of(node)[0])[0] == shape_of(node.outputs[0])[0] else f"{name} of the batch"
        )
    return ""


def check_operators(graph: ir.Graph) -> None:
    moving = descendants(graph, graph.inputs)
    if objections := sorted({_objection(node, moving) for node in graph} - {""}):
        remedy = "Export it in eval mode" if "training" in "".join(objections) else "Export it without that"
        raise UctkError(
            f"it uses {some(objections)}, which uctk cannot run in passes. "
            f"{remedy}, or score its saved outputs with --predictions"
        )
    for node in graph:
        if not all(map(has_fixed_shape, node.outputs)):
            raise UctkError(
                f"the shape after its {node.op_type} does not follow from one image of this size. "
                "Check --size, or export it for one image"
            )


def copy_graph(
    batch: Batch, graph: ir.Graph, inputs: Sequence[Batched], constants: dict[ir.Value, Batched], prefix: str
) -> list[Batched]:
    """Gives its outputs. Copies of one graph share their weights through `constants`."""
    for name, value in graph.initializers.items():
        if value not in constants:
            is_weight = value.dtype == ir.DataType.FLOAT and bool(shape_of(value))
            copied = batch.build.constant(array_of(value), prefix + name if is_weight else None)
            constants[value] = Batched(copied, shape_of(value), Varies.NEVER)
    known = constants | dict(zip(graph.inputs, inputs, strict=True))
    for node in graph:
        call = _Call(batch, node, [None if value is None else known[value] for value in node.inputs])
        results = RULES[node.op_type](call) if call.varies else call.copy()
        known.update(zip(node.outputs, results, strict=True))
    return [known[value] for value in graph.outputs]

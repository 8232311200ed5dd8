"""ONNX operators of opset 18 in PyTorch. Each takes a node's inputs in order and its attributes by name."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from onnx import TensorProto
from torch import Tensor
from torch.nn import functional

from uctk.core.errors import UctkError
from uctk.nn.shuffle import depth_to_space, space_to_depth

Sizes = Sequence[int]

SETTINGS_FROM = {
    **dict.fromkeys(("Reshape", "Squeeze", "Unsqueeze", "Slice", "Split", "Expand", "Tile"), 1),
    **dict.fromkeys(("Clip", "Pad", "Resize"), 1),
    **dict.fromkeys(("ReduceMean", "ReduceSum", "ReduceMax", "ReduceMin", "ReduceL2"), 1),
    **dict.fromkeys(("ConstantOfShape", "Range"), 0),
}
"""From this position on, an operator's inputs are settings, and are given to it as Python numbers."""

_TYPES = {
    TensorProto.FLOAT: torch.float32,
    TensorProto.FLOAT16: torch.float16,
    TensorProto.DOUBLE: torch.float64,
    TensorProto.UINT8: torch.uint8,
    TensorProto.INT32: torch.int32,
    TensorProto.INT64: torch.int64,
    TensorProto.BOOL: torch.bool,
}


def _torch_order(pads: Sizes) -> list[int]:
    """ONNX lists all starts and then all ends. torch lists start and end of each axis, last axis first."""
    rank = len(pads) // 2
    return [side for axis in reversed(range(rank)) for side in (pads[axis], pads[rank + axis])]


def _window_pads(x: Tensor, window: Sizes, given: dict[str, Any]) -> list[int]:
    if not given.get("auto_pad", "").startswith("SAME"):
        return list(given.get("pads", [0] * 2 * len(window)))
    ones = [1] * len(window)
    axes = zip(x.shape[2:], window, given.get("strides", ones), given.get("dilations", ones), strict=True)
    totals = [max((taps - 1) * gap + 1 - (side - 1) % stride - 1, 0) for side, taps, stride, gap in axes]
    less, more = [total // 2 for total in totals], [total - total // 2 for total in totals]
    return less + more if given["auto_pad"] == "SAME_UPPER" else more + less


def _padded(x: Tensor, window: Sizes, given: dict[str, Any], fill: float = 0) -> tuple[Tensor, list[int]]:
    """The tensor and the padding left for torch to do, which must be the same on both sides."""
    pads, rank = _window_pads(x, window, given), len(window)
    if pads[:rank] == pads[rank:]:
        return x, pads[:rank]
    return functional.pad(x, _torch_order(pads), value=fill), [0] * rank


def _conv(x: Tensor, weight: Tensor, bias: Tensor | None = None, **given: Any) -> Tensor:
    x, padding = _padded(x, weight.shape[2:], given)
    convolve = functional.conv2d if weight.ndim == 4 else functional.conv1d
    strides, dilations = given.get("strides", 1), given.get("dilations", 1)
    return convolve(x, weight, bias, strides, padding, dilations, given.get("group", 1))


def _conv_transpose(x: Tensor, weight: Tensor, bias: Tensor | None = None, **given: Any) -> Tensor:
    if "output_shape" in given or given.get("auto_pad", "").startswith("SAME"):
        raise UctkError("it does not have transposed convolutions with automatic padding")
    top, left, bottom, right = given.get("pads", (0, 0, 0, 0))
    padding = min(top, bottom), min(left, right)
    strides, dilations, extra = (
        given.get("strides", 1),
        given.get("dilations", 1),
        given.get("output_padding", 0),
    )
    y = functional.conv_transpose2d(
        x, weight, bias, strides, padding, extra, given.get("group", 1), dilations
    )
    rows = slice(top - padding[0], y.shape[2] - bottom + padding[0])
    columns = slice(left - padding[1], y.shape[3] - right + padding[1])
    return y[..., rows, columns]


def _max_pool(x: Tensor, kernel_shape: list[int], ceil_mode: int = 0, **given: Any) -> Tensor:
    x, padding = _padded(x, kernel_shape, given, -math.inf)
    strides, dilations = given.get("strides", 1), given.get("dilations", 1)
    return functional.max_pool2d(x, kernel_shape, strides, padding, dilations, bool(ceil_mode))


def _average_pool(
    x: Tensor, kernel_shape: list[int], ceil_mode: int = 0, count_include_pad: int = 0, **given: Any
) -> Tensor:
    def pool(values: Tensor) -> Tensor:
        values, padding = _padded(values, kernel_shape, given)
        return functional.avg_pool2d(values, kernel_shape, given.get("strides", 1), padding, bool(ceil_mode))

    return pool(x) if count_include_pad else pool(x) / pool(torch.ones_like(x[:1, :1]))


def _source_positions(x: Tensor, axis: int, side: int, scale: float, mode: str) -> Tensor:
    index = torch.arange(side, device=x.device)
    if mode == "align_corners":
        return index * (x.shape[axis] - 1) / max(side - 1, 1)
    if mode == "asymmetric":
        return index / scale
    if mode == "tf_half_pixel_for_nn":
        return (index + 0.5) / scale
    return (index + 0.5) / scale - 0.5


def _resize_axis(x: Tensor, axis: int, positions: Tensor, mode: str, rounding: str) -> Tensor:
    positions = positions.clamp(0, x.shape[axis] - 1)
    if mode == "nearest":
        rounded = {
            "floor": positions.floor(),
            "ceil": positions.ceil(),
            "round_prefer_floor": (positions - 0.5).ceil(),
            "round_prefer_ceil": (positions + 0.5).floor(),
        }
        return x.index_select(axis, rounded[rounding].long())
    weights = positions.frac().to(x.dtype).reshape(-1, *[1] * (x.ndim - axis - 1))
    before, after = (x.index_select(axis, ends.long()) for ends in (positions.floor(), positions.ceil()))
    return before.lerp(after, weights)


def _resize(x: Tensor, roi: Any = None, scales: Any = None, sizes: Any = None, **given: Any) -> Tensor:
    mode, rounding = given.get("mode", "nearest"), given.get("nearest_mode", "round_prefer_floor")
    coordinates = given.get("coordinate_transformation_mode", "half_pixel")
    if sizes:
        size = list(sizes[-2:])
        factors = [size[0] / x.shape[2], size[1] / x.shape[3]]
    else:
        factors = scales[-2:]
        size = [int(x.shape[2] * factors[0]), int(x.shape[3] * factors[1])]
    if (mode, rounding, coordinates) == ("nearest", "floor", "asymmetric"):
        return functional.interpolate(x, size)
    if mode == "cubic" or (mode == "linear" and coordinates != "asymmetric"):
        return functional.interpolate(
            x,
            size,
            mode=f"bi{mode}",
            align_corners=coordinates == "align_corners",
            antialias=bool(given.get("antialias")),
        )
    for axis, side, factor in zip((2, 3), size, factors, strict=True):
        x = _resize_axis(x, axis, _source_positions(x, axis, side, factor, coordinates), mode, rounding)
    return x


def _pad(x: Tensor, pads: Sizes, value: Any = None, axes: Any = None, mode: str = "constant") -> Tensor:
    every = [0] * 2 * x.ndim
    for index, axis in enumerate(axes or range(x.ndim)):
        every[axis % x.ndim] = pads[index]
        every[axis % x.ndim + x.ndim] = pads[index + len(pads) // 2]
    if mode == "constant":
        return functional.pad(x, _torch_order(every), value=value[0] if isinstance(value, list) else value)
    return functional.pad(x, _torch_order(every)[:4], "replicate" if mode == "edge" else mode)


def _slice(x: Tensor, starts: Sizes, ends: Sizes, axes: Any = None, steps: Any = None) -> Tensor:
    axes, steps = axes or range(len(starts)), steps or [1] * len(starts)
    for start, end, axis, step in zip(starts, ends, axes, steps, strict=True):
        taken = range(x.shape[axis])[start:end:step]
        forwards = taken if step > 0 else taken[::-1]
        x = torch.ops.aten.slice(x, axis, forwards.start, forwards.stop, forwards.step)
        if step < 0:
            x = x.flip(axis)
    return x


def _split(x: Tensor, split: Any = None, axis: int = 0, num_outputs: int = 1) -> Sequence[Tensor]:
    return x.split(split, axis) if split else x.chunk(num_outputs, axis)


def _gather(x: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
    taken = x.index_select(axis, indices.flatten() % x.shape[axis])
    axis %= x.ndim
    return taken.reshape((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))


def _reshape(x: Tensor, shape: Sizes, allowzero: int = 0) -> Tensor:
    return x.reshape([side if side or allowzero else x.shape[axis] for axis, side in enumerate(shape)])


def _unsqueeze(x: Tensor, axes: Any) -> Tensor:
    axes = axes if isinstance(axes, list) else [axes]
    return functools.reduce(torch.unsqueeze, sorted(axis % (x.ndim + len(axes)) for axis in axes), x)


def _reduction(reduce: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def run(x: Tensor, axes: Any = None, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Tensor:
        if not axes and noop_with_empty_axes:
            return x
        return reduce(x, dim=axes or list(range(x.ndim)), keepdim=bool(keepdims))

    return run


def _gemm(a: Tensor, b: Tensor, c: Any = None, alpha: float = 1, beta: float = 1, **given: int) -> Tensor:
    product = alpha * (a.T if given.get("transA") else a) @ (b.T if given.get("transB") else b)
    return product if c is None else product + beta * c


def _layer_norm(x: Tensor, scale: Tensor, bias: Any = None, axis: int = -1, **given: Any) -> Tensor:
    return functional.layer_norm(x, x.shape[axis:], scale, bias, given.get("epsilon", 1e-5))


def _batch_norm(x: Tensor, scale: Tensor, bias: Tensor, mean: Tensor, var: Tensor, **given: Any) -> Tensor:
    return functional.batch_norm(x, mean, var, scale, bias, eps=given.get("epsilon", 1e-5))


def _depth_to_space(x: Tensor, blocksize: int, mode: str = "DCR") -> Tensor:
    return depth_to_space(x, blocksize) if mode == "DCR" else functional.pixel_shuffle(x, blocksize)


def _grid_sample(x: Tensor, grid: Tensor, align_corners: int = 0, **given: Any) -> Tensor:
    return functional.grid_sample(x, grid, align_corners=bool(align_corners), **given)


def _constant_of_shape(shape: Sizes, value: Tensor | None = None) -> Tensor:
    return (torch.zeros(()) if value is None else value.reshape(())).expand(shape)


OPERATORS: dict[str, Callable[..., Any]] = {
    "Abs": torch.abs,
    "Add": torch.add,
    "And": torch.logical_and,
    "AveragePool": _average_pool,
    "BatchNormalization": _batch_norm,
    "Cast": lambda x, to: x.to(_TYPES[to]),
    "CastLike": lambda x, like: x.to(like.dtype),
    "Ceil": torch.ceil,
    "Celu": functional.celu,
    "Clip": lambda x, low=None, high=None: x if low is None and high is None else x.clamp(low, high),
    "Concat": lambda *parts, axis: torch.cat(parts, axis),
    "Constant": lambda **value: torch.as_tensor(*value.values()),
    "ConstantOfShape": _constant_of_shape,
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    "Cos": torch.cos,
    "DepthToSpace": _depth_to_space,
    "Div": lambda a, b: a.div(b, rounding_mode=None if a.is_floating_point() else "trunc"),
    "Einsum": lambda *operands, equation: torch.einsum(equation, *operands),
    "Elu": functional.elu,
    "Equal": torch.eq,
    "Erf": torch.erf,
    "Exp": torch.exp,
    "Expand": lambda x, shape: x.expand(torch.broadcast_shapes(x.shape, shape)),
    "Flatten": lambda x, axis=1: x.reshape(math.prod(x.shape[:axis]), -1),
    "Floor": torch.floor,
    "Gather": _gather,
    "GatherND": lambda x, indices, batch_dims=0: x[indices.unbind(-1)],
    "Gemm": _gemm,
    "GlobalAveragePool": lambda x: x.mean(list(range(2, x.ndim)), keepdim=True),
    "GlobalMaxPool": lambda x: x.amax(list(range(2, x.ndim)), keepdim=True),
    "Greater": torch.gt,
    "GreaterOrEqual": torch.ge,
    "GridSample": _grid_sample,
    "HardSigmoid": lambda x, alpha=0.2, beta=0.5: (alpha * x + beta).clamp(0, 1),
    "HardSwish": functional.hardswish,
    "Identity": lambda x: x,
    "InstanceNormalization": lambda x, scale, bias, epsilon=1e-5: functional.group_norm(
        x, x.shape[1], scale, bias, epsilon
    ),
    "IsNaN": torch.isnan,
    "LayerNormalization": _layer_norm,
    "LeakyRelu": lambda x, alpha=0.01: functional.leaky_relu(x, alpha),
    "Less": torch.lt,
    "LessOrEqual": torch.le,
    "Log": torch.log,
    "LogSoftmax": lambda x, axis=-1: x.log_softmax(axis),
    "MatMul": torch.matmul,
    "Max": lambda *operands: functools.reduce(torch.maximum, operands),
    "MaxPool": _max_pool,
    "Min": lambda *operands: functools.reduce(torch.minimum, operands),
    "Mish": functional.mish,
    "Mod": lambda a, b, fmod=0: a.fmod(b) if fmod else a % b,
    "Mul": torch.mul,
    "Neg": torch.neg,
    "Not": torch.logical_not,
    "Or": torch.logical_or,
    "PRelu": lambda x, slope: torch.where(x < 0, x * slope, x),
    "Pad": _pad,
    "Pow": torch.pow,
    "Range": torch.arange,
    "Reciprocal": torch.reciprocal,
    "ReduceL2": _reduction(torch.linalg.vector_norm),
    "ReduceMax": _reduction(torch.amax),
    "ReduceMean": _reduction(torch.mean),
    "ReduceMin": _reduction(torch.amin),
    "ReduceSum": _reduction(torch.sum),
    "Relu": torch.relu,
    "Reshape": _reshape,
    "Resize": _resize,
    "Round": torch.round,
    "Selu": lambda x, alpha=1.6732632, gamma=1.050701: gamma * functional.elu(x, alpha),
    "Shape": lambda x, start=0, end=None: torch.tensor(x.shape[start:end], dtype=torch.int64),
    "Sigmoid": torch.sigmoid,
    "Sign": torch.sign,
    "Sin": torch.sin,
    "Slice": _slice,
    "Softmax": lambda x, axis=-1: x.softmax(axis),
    "Softplus": functional.softplus,
    "Softsign": functional.softsign,
    "SpaceToDepth": lambda x, blocksize: space_to_depth(x, blocksize),
    "Split": _split,
    "Sqrt": torch.sqrt,
    "Squeeze": lambda x, axes=None: x.squeeze() if axes is None else x.squeeze(axes),
    "Sub": torch.sub,
    "Sum": lambda *operands: functools.reduce(torch.add, operands),
    "Tanh": torch.tanh,
    "Tile": lambda x, repeats: x.repeat(repeats),
    "Transpose": lambda x, perm=None: x.permute(perm or list(range(x.ndim))[::-1]),
    "Unsqueeze": _unsqueeze,
    "Where": torch.where,
}

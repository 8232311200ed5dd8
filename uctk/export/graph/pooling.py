"""The graph of a model file: every member, flip and dropout draw, pooled into `ModelOutputs`."""

import functools
import math
from collections.abc import Sequence

import numpy as np
import onnx
import onnx_ir as ir

from uctk.core.spec import Spec
from uctk.core.uncertainty import TINY
from uctk.export.graph.batching import Batch, Batched, Varies, copy_graph
from uctk.export.graph.plain import PlainGraph
from uctk.export.graph.simplify import IR_VERSION
from uctk.inference.backends.session import OPSET
from uctk.inference.graph.edit import Builder, new_input, shape_of, tidy

_GRAM_CHANNELS, _GRAM_PRODUCTS = 64, 1 << 22
_FLOAT, _HALF = ir.DataType.FLOAT, ir.DataType.FLOAT16


class _Passes:
    """Builds each member's passes, from the graph's inputs to its probabilities."""

    def __init__(self, spec: Spec, tiled: bool) -> None:
        self._spec = spec
        self._tiled = tiled
        image = new_input(
            "image", ir.DataType.from_numpy(np.dtype(spec.input_type)), ["images", *spec.input_shape]
        )
        self._dropout = (
            new_input("dropout", _FLOAT, ["passes", spec.dropout_width]) if spec.dropout_width else None
        )
        inputs = [image] if self._dropout is None else [image, self._dropout]
        self.graph = ir.Graph(inputs, [], nodes=[], name="uctk", opset_imports={"": OPSET})
        self.build = Builder(self.graph, infer_shapes=False)
        self.batch = Batch(self.build, image, self._dropout)
        self._pixels = self.build("Cast", image, to=_FLOAT) if spec.input_type == "uint8" else image
        self._varies = Varies.BY_BOTH if spec.dropout_width else Varies.BY_IMAGE
        self._columns_used = 0
        self.maps: list[list[Batched]] = []
        """The decoder's and the encoder's, for each member and flip."""

    def _mirrored(self, x: Batched) -> Batched:
        return Batched(self.build("Slice", x.value, [-1], [-x.shape[3] - 1], [3], [-1]), x.shape, x.varies)

    def _image(self, index: int) -> Batched:
        member, wanted = self._spec.members[index], self._spec.member_input(index)
        pixels = self._pixels
        if len(self._spec.inputs) > 1:
            first, _ = self._spec.member_planes(index)
            pixels = self.build(
                "Slice", pixels, [first, 0, 0], [first + wanted.channels, *wanted.size], [1, 2, 3]
            )
        mean, std = (
            255 * np.array(values, np.float32).reshape(1, -1, 1, 1) for values in (member.mean, member.std)
        )
        normalised = self.build("Mul", self.build("Sub", pixels, mean), 1 / std)
        return Batched(normalised, (1, member.in_channels, *wanted.size), Varies.BY_IMAGE)

    def _next_mask(self, shape: tuple[int, ...]) -> Batched:
        start = self._columns_used
        self._columns_used += math.prod(shape)
        columns = self.build("Slice", self._dropout, [start], [self._columns_used], [1])
        return self.batch.fold(columns, shape, Varies.BY_DRAW)

    def _to_common_size(self, index: int, probabilities: Batched) -> ir.Value:
        build, size = self.build, self._spec.size
        _, content_plane = self._spec.member_planes(index)
        if content_plane is not None:
            corner = build("Slice", self._pixels, [content_plane, 0, 0], [content_plane + 1, 1, 4], [1, 2, 3])
            origin, extent = build.node("Split", [corner], {"axis": 3, "num_outputs": 2}, 2).outputs
            centres = np.stack(np.meshgrid(*((np.arange(side) + 0.5) / side for side in size[::-1])), -1)
            shares = build("Add", origin, build("Mul", extent, centres.astype(np.float32)))
            grid = Batched(build("Sub", build("Mul", shares, 2.0), 1.0), (1, *size, 2), Varies.BY_IMAGE)
            grids = self.batch.repeat(grid, probabilities.varies).value
            return build("GridSample", probabilities.value, grids, padding_mode="border")
        if probabilities.shape[2:] == size:
            return probabilities.value
        sizes = self.batch.sizes(build("Shape", probabilities.value, start=0, end=2), size)
        return build("Resize", probabilities.value, None, None, sizes, mode="linear")

    def add_member(self, index: int, plain: PlainGraph) -> list[Batched]:
        """For each flip, (passes * N, L, H, W) probabilities. A lone channel is the foreground's."""
        image = self._image(index)
        constants: dict[ir.Value, Batched] = {}
        views = []
        for flip in (False, True) if self._spec.flips else (False,):
            inputs = [
                self._mirrored(image) if flip else image,
                *(self._next_mask(shape_of(m)) for m in plain.masks),
            ]
            if self._tiled:
                inputs = [self.batch.repeat(x, self._varies) for x in inputs]
            result, *maps = copy_graph(self.batch, plain.graph, inputs, constants, f"members.{index}.")
            self.maps.append(maps)
            if flip:
                result = self._mirrored(result)
            channels = result.shape[1]
            value = result.value
            if not plain.gives_probabilities:
                value = (
                    self.build("Sigmoid", value) if channels == 1 else self.build("Softmax", value, axis=1)
                )
            common = self._to_common_size(index, Batched(value, result.shape, result.varies))
            view = Batched(common, (1, channels, *self._spec.size), result.varies)
            views.append(self.batch.repeat(view, self._varies))
        return views


def _class_maps(batch: Batch, views: Sequence[Batched]) -> list[ir.Value]:
    """Each class's (P, N, H, W) probabilities, background first."""
    build, channels = batch.build, max(view.shape[1] for view in views)
    values = [
        view.value
        if view.shape[1] == channels
        else build("Concat", build("Sub", 1.0, view.value), view.value, axis=1)
        for view in views
    ]
    joined = values[0] if len(values) == 1 else build("Concat", *values, axis=0)
    by_pass = batch.sizes([-1], batch.images, views[0].shape[2:])
    if channels == 1:
        foreground = build("Reshape", joined, by_pass)
        return [build("Sub", 1.0, foreground), foreground]
    planes = build.node("Split", [joined], {"axis": 1, "num_outputs": channels}, channels).outputs
    return [build("Reshape", plane, by_pass) for plane in planes]


def _mean(build: Builder, x: ir.Value, *axes: int) -> ir.Value:
    return build("ReduceMean", x, axes, keepdims=0)


def _stack(build: Builder, values: Sequence[ir.Value]) -> ir.Value:
    return build("Concat", *(build("Unsqueeze", value, [1]) for value in values), axis=1)


def _entropy(build: Builder, classes: Sequence[ir.Value]) -> ir.Value:
    terms = [build("Mul", p, build("Log", build("Clip", p, TINY))) for p in classes]
    return build("Neg", functools.reduce(functools.partial(build, "Add"), terms))


def _first_pass(batch: Batch, x: Batched) -> ir.Value:
    return x.value if x.varies == Varies.BY_IMAGE else batch.build("Slice", x.value, [0], batch.images, [0])


def _features(batch: Batch, maps: Sequence[Batched]) -> ir.Value:
    """Mean and standard deviation of each channel of the encoder's maps."""
    build, statistics = batch.build, []
    for encoded in maps:
        x = _first_pass(batch, encoded)
        mean = _mean(build, x, 2, 3)
        variance = build("Sub", _mean(build, build("Mul", x, x), 2, 3), build("Mul", mean, mean))
        statistics += [mean, build("Sqrt", build("Relu", variance))]
    return build("Concat", *statistics, axis=1)


# Neither of the next two uses an fp32 matrix product, which TensorRT-RTX cannot build for a T4.


def _gram(batch: Batch, decoded: Batched) -> ir.Value:
    """Over a regular sample of the pixels."""
    build = batch.build
    _, channels, height, width = decoded.shape
    channels = min(channels, _GRAM_CHANNELS)
    step = math.ceil(math.sqrt(channels**2 * height * width / _GRAM_PRODUCTS))
    sample = build(
        "Slice", _first_pass(batch, decoded), [0, 0, 0], [channels, height, width], [1, 2, 3], [1, step, step]
    )
    rows = build("Reshape", sample, [0, channels, 1, -1])
    columns = build("Reshape", sample, [0, 1, channels, -1])
    return _mean(build, build("Mul", rows, columns), 3)


def _overlap(build: Builder, masks: ir.Value) -> ir.Value:
    """(N, P, P) from (P, N, H, W). A row has at most 2048 pixels, which fp16 counts exactly."""
    rows = build("Transpose", build("Cast", masks, to=_HALF), perm=[1, 2, 0, 3])
    counts = build("MatMul", rows, build("Transpose", rows, perm=[0, 1, 3, 2]))
    return build("ReduceSum", build("Cast", counts, to=_FLOAT), [1], keepdims=0)


def pooled_graph(
    spec: Spec, members: Sequence[PlainGraph], tiled: bool = False
) -> tuple[onnx.ModelProto, tuple[str, ...]]:
    """The graph, and the name of each encoder's deepest map in it. If `tiled`, passes share no work."""
    passes = _Passes(spec, tiled)
    build, batch = passes.build, passes.batch
    views = [view for index, plain in enumerate(members) for view in passes.add_member(index, plain)]
    each = _class_maps(batch, views)
    means = [_mean(build, p, 0) for p in each]
    entropy = _entropy(build, means)
    information = _mean(build, build("Sub", entropy, _mean(build, _entropy(build, each), 0)), 1, 2)
    top = functools.reduce(functools.partial(build, "Max"), each)
    overlaps = [_overlap(build, build("GreaterOrEqual", p, top)) for p in each[1:]]
    decoded, *encoded = passes.maps[0]
    gram_side = min(decoded.shape[1], _GRAM_CHANNELS)
    outputs: dict[str, tuple[ir.Value, Sequence[int | str]]] = {
        "probabilities": (_stack(build, means), (len(each), *spec.size)),
        "entropy": (entropy, spec.size),
        "mutual_information": (information, ()),
        "overlap": (_stack(build, overlaps), (len(overlaps), "all_passes", "all_passes")),
        "features": (_features(batch, encoded), (2 * sum(x.shape[1] for x in encoded),)),
        "gram": (_gram(batch, decoded), (gram_side, gram_side)),
    }
    for name, (value, shape) in outputs.items():
        value.name = name
        value.type = ir.TensorType(_FLOAT)
        value.shape = ir.Shape(["images", *shape])
        passes.graph.outputs.append(value)
    tidy(passes.graph)
    proto = ir.to_proto(ir.Model(passes.graph, ir_version=IR_VERSION, producer_name="uctk"))
    del proto.graph.value_info[:]
    return proto, tuple(str(maps[-1].value.name) for maps in passes.maps)

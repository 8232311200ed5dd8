"""OpenVINO on the CPU, the default backend."""

import contextlib
import copy
import dataclasses
import functools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np
import onnx
import openvino as ov
from onnx import numpy_helper
from openvino import opset13 as ops

from uctk import __version__
from uctk.core.parallel import cores
from uctk.core.records import Array
from uctk.inference.backends import cache
from uctk.inference.backends.session import CORE_OUTPUTS, MOVES, Runtime, SessionConfig, Stream
from uctk.inference.region.graphs import Cutter
from uctk.inference.region.links import Call
from uctk.inference.region.passes import Part, RegionPlan, RegionStream

_MOST_STREAMS = 4  # Each holds its own activations.
_NARROW = 32
_TRIFLE = 1e-5


def _consumers(node: Any) -> list[Any]:
    nodes = (consumer.get_node() for consumer in node.output(0).get_target_inputs())
    return [consumer for consumer in nodes if consumer.get_type_name() != "ShapeOf"]


def _replace(node: Any, new: Any) -> None:
    for consumer in node.output(0).get_target_inputs():
        consumer.replace_source_output(new.output(0))


def _broadcast_in_four_dimensions(node: Any) -> None:
    """With one image its axis can go. Five dimensions would force the data out of channels-last."""
    shapes = [list(source.get_shape()) for source in node.input_values()]
    if all(len(shape) == 5 and shape[1] == 1 for shape in shapes):
        flat = [
            ops.reshape(v, [s[0], *s[2:]], False) for v, s in zip(node.input_values(), shapes, strict=True)
        ]
        combine = ops.add if node.get_type_name() == "Add" else ops.multiply
        _replace(node, ops.reshape(combine(*flat), list(node.get_output_shape(0)), False))


def _shuffle_by_rows(node: Any) -> None:
    """OpenVINO's pixel shuffle crawls on a few int8 channels. Split and concat copy whole rows."""
    n, channels, height, width = node.get_output_shape(0)
    crop = node
    while [kind.get_type_name() for kind in _consumers(crop)] == ["Slice"]:
        crop = _consumers(crop)[0]
    cropped = list(crop.get_output_shape(0)) == [n, channels, height - 2, width - 2]
    if cropped and channels <= _NARROW and node.get_attributes()["mode"] == "blocks_first":
        cells = ops.reshape(
            ops.transpose(node.input_value(0), [0, 2, 3, 1]), [n, height // 2, width // 2, 2, -1], False
        )
        rows = ops.reshape(
            ops.concat(ops.split(cells, 3, 2).outputs(), 2), [n, height, width, channels], False
        )
        inner = ops.slice(rows, [1, 1], [height - 1, width - 1], [1, 1], [1, 2])
        _replace(crop, ops.transpose(inner, [0, 3, 1, 2]))


def _unsign(graph: onnx.GraphProto) -> None:
    """The same int8 arithmetic in the form that x86 wants: VNNI multiplies unsigned activations."""
    producers = {name: node for node in graph.node for name in node.output}
    stored = {tensor.name: tensor for tensor in graph.initializer}
    for node in [node for node in graph.node if node.op_type == "DequantizeLinear"]:
        quantiser = producers[node.input[0]]
        source = producers.get(quantiser.input[0])
        if source is not None and source.op_type == "Relu":
            top = numpy_helper.to_array(stored[node.input[1]]) * np.float32(127)
            limits = {f"{source.name}.low": top * np.float32(0), f"{source.name}.high": top}
            graph.initializer.extend(numpy_helper.from_array(np.array(v), name) for name, v in limits.items())
            source.op_type = "Clip"
            source.input.extend(limits)
            stored[node.input[2]].data_type = onnx.TensorProto.UINT8
        elif source is not None and source.op_type in MOVES:  # It was quantised before it moved.
            for idle in (quantiser, node):
                idle.CopyFrom(onnx.helper.make_node("Identity", idle.input[:1], idle.output))


def _requantise(graph: onnx.GraphProto) -> None:
    """OpenVINO runs a convolution in int8 only after a quantiser, which a graph that is given bytes lacks.

    It would remove an exact one too early. One that is off by a trifle changes no byte, and goes later.
    """
    stored = {tensor.name: tensor for tensor in graph.initializer}
    quantised = {node.output[0] for node in graph.node if node.op_type == "QuantizeLinear"}
    for index, node in reversed(list(enumerate(graph.node))):
        if node.op_type == "DequantizeLinear" and node.input[0] not in quantised | stored.keys():
            given, scale, zero = node.input
            near_scale = numpy_helper.to_array(stored[scale]) * np.float32(1 + _TRIFLE)
            graph.initializer.append(numpy_helper.from_array(np.array(near_scale), f"{scale}.near"))
            node.input[0] = f"{given}.again"
            make = onnx.helper.make_node
            graph.node.insert(index, make("QuantizeLinear", [f"{given}.real", scale, zero], [node.input[0]]))
            graph.node.insert(
                index, make("DequantizeLinear", [given, f"{scale}.near", zero], [f"{given}.real"])
            )


def _start_from(model: Any, names: Sequence[str]) -> None:
    """Make inner tensors inputs. What led to them is then dead."""
    outputs = {
        name: out for node in model.get_ordered_ops() for out in node.outputs() for name in out.get_names()
    }
    for name in names:
        given = ops.parameter(outputs[name].get_shape(), outputs[name].get_element_type())
        for consumer in outputs[name].get_target_inputs():
            consumer.replace_source_output(given.output(0))
        model.add_parameters([given])


@functools.cache
def _core() -> Any:
    return ov.Core()


def options(config: SessionConfig, stream_count: int) -> dict[str, Any]:
    return {
        "INFERENCE_PRECISION_HINT": "f32",  # Left alone, OpenVINO takes bf16 where the CPU has it.
        "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,
        "NUM_STREAMS": stream_count,
        "INFERENCE_NUM_THREADS": config.threads or 0,
        "ENABLE_CPU_PINNING": False,  # Decoding and writing share the cores.
    }


def compile_graph(
    config: SessionConfig, stream_count: int, gives: Sequence[str] = (), takes: Sequence[str] = ()
) -> Any:
    """`gives` and `takes` are inner tensors that become further outputs and inputs."""
    proto = config.pruned()
    _unsign(proto.graph)
    model = _core().read_model(proto.SerializeToString())
    model.reshape({name: list(shape) for name, shape in config.shapes.items()})
    model.add_outputs(list(gives))
    _start_from(model, takes)
    return _compile(model, config, stream_count)


def _compile(model: Any, config: SessionConfig, stream_count: int) -> Any:
    for node in model.get_ordered_ops():
        kind = node.get_type_name()
        if kind in ("Add", "Multiply") and node.get_output_partial_shape(0).is_static:
            _broadcast_in_four_dimensions(node)
        elif kind == "DepthToSpace" and config.model.spec.precision == "int8":
            _shuffle_by_rows(node)
    return _core().compile_model(model, "CPU", options(config, stream_count))


def _cached(config: SessionConfig, stream_count: int, part: object, compile_part: Callable[[], Any]) -> Any:
    """Loading a compiled graph takes a fraction of the time of compiling it."""
    core, given = _core(), options(config, stream_count)
    machine = [core.get_property("CPU", name) for name in ("FULL_DEVICE_NAME", "OPTIMIZATION_CAPABILITIES")]
    graph = config.model.graph_hash, config.shapes, config.outputs, part
    name = f"{cache.key(__version__, ov.__version__, machine, cores(), given, graph)}.openvino"
    if stored := cache.read(name):
        with contextlib.suppress(RuntimeError):
            return core.import_model(stored, "CPU", given)
    compiled = compile_part()
    with contextlib.suppress(OSError):  # A cache that cannot be written costs only time.
        cache.write(name, compiled.export_model().getbuffer())
    return compiled


def _cached_graph(
    config: SessionConfig, stream_count: int, gives: Sequence[str] = (), takes: Sequence[str] = ()
) -> Any:
    compile_whole = partial(compile_graph, config, stream_count, gives, takes)
    return _cached(config, stream_count, (gives, takes), compile_whole)


def _call(compiled: Any) -> Call:
    request = compiled.create_infer_request()
    return Call(
        [tensor.data for tensor in request.input_tensors],
        [tensor.data for tensor in request.output_tensors],
        partial(request.infer, share_outputs=True),
    )


def _region_streams(plan: RegionPlan, stream_count: int) -> list[Stream]:
    parts = plan.parts()

    @functools.cache
    def cutter() -> Cutter:
        proto = copy.deepcopy(plan.config.model.proto)
        _unsign(proto.graph)
        return Cutter(proto, plan.chain)

    def compile_part(part: Part, config: SessionConfig, stream_count: int) -> Any:
        proto = part(cutter())
        _requantise(proto.graph)
        return _compile(_core().read_model(proto.SerializeToString()), config, stream_count)

    def load(index: int, config: SessionConfig, stream_count: int) -> Any:
        compile_it = partial(compile_part, parts[index], config, stream_count)
        return _cached(config, stream_count, (plan.key, index), compile_it)

    # A graph with several streams hands each call to a thread of its own, which is slow beside a tile's
    # work. So each stream gets its own copy of the small graphs.
    alone = dataclasses.replace(plan.config, threads=max((plan.config.threads or cores()) // stream_count, 1))
    _core().get_property("CPU", "FULL_DEVICE_NAME")  # The plugin is loaded before two threads ask for it.
    with ThreadPoolExecutor(1) as beside:
        first = beside.submit(load, 0, plan.config, stream_count)
        copies = [[load(index, alone, 1) for index in range(1, len(parts))] for _ in range(stream_count)]
    calls = [[_call(graph) for graph in (first.result(), *graphs)] for graphs in copies]
    calls[0][-1].run()  # See `open_runtime`.
    return [RegionStream(plan, its_calls) for its_calls in calls]


def _request(compiled: Any, config: SessionConfig) -> Any:
    """The dropout masks never change, so they are set once."""
    request = compiled.create_infer_request()
    if config.dropout is not None:
        request.set_tensor("dropout", ov.Tensor(config.dropout))
    return request


def _run(config: SessionConfig, request: Any, images: Array) -> dict[str, Array]:
    batch = images if len(images) == config.batch else config.feed(images)["image"]
    results = request.infer({"image": batch}).values()
    return {name: values[: len(images)] for name, values in zip(config.outputs, results, strict=True)}


def _run_adaptively(config: SessionConfig, first: Any, rest: Any, images: Array) -> dict[str, Array]:
    """`rest` reads the shared tensors where `first` left them."""
    assert config.can_exit is not None
    first.infer({"image": images}, share_outputs=True)
    results = {name: first.get_tensor(name).data[: len(images)].copy() for name in config.outputs}
    if config.can_exit(results["probabilities"][0]):
        # Members and flips alone do not stand for the spread of all passes.
        return results | {"overlap": results["overlap"][..., :1, :1]}
    # Its inputs are the image, the masks, and then the shared tensors.
    shared = dict(enumerate(first.output_tensors[len(config.outputs) :], start=2))
    pooled = rest.infer({0: images, **shared}).values()
    return results | dict(zip(CORE_OUTPUTS, pooled, strict=True))


def _streams(config: SessionConfig, stream_count: int) -> list[Stream]:
    if config.can_exit is None:
        compiled = _cached_graph(config, stream_count)
        return [partial(_run, config, _request(compiled, config)) for _ in range(stream_count)]
    first_pass = dataclasses.replace(config, draws=1, plain=True)
    maps = config.model.shared_tensors
    first = _cached_graph(first_pass, stream_count, gives=maps)
    rest = _cached_graph(dataclasses.replace(config, outputs=CORE_OUTPUTS), stream_count, takes=maps)
    return [
        partial(_run_adaptively, config, _request(first, first_pass), _request(rest, config))
        for _ in range(stream_count)
    ]


def open_runtime(config: SessionConfig) -> Runtime:
    stream_count = min(config.threads or cores(), _MOST_STREAMS) if config.concurrent else 1
    plan = RegionPlan.of(config)
    streams = _region_streams(plan, stream_count) if plan else _streams(config, stream_count)
    if stream_count > 1 and plan is None:
        # OpenVINO's bindings set themselves up in the first call, and deadlock if two threads make it.
        streams[0](config.blank()["image"])
    return Runtime("openvino", "cpu", ov.__version__, streams)

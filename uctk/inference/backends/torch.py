"""PyTorch, running the module that the file was exported from, with the file's own weights."""

import torch
from onnx import numpy_helper

from uctk.core.errors import UctkError
from uctk.core.model_file import ModelFile
from uctk.core.records import Array, UInt8Array
from uctk.inference.backends.session import CORE_OUTPUTS, GPU_STREAMS, OUTPUTS, Runtime, SessionConfig
from uctk.nn.device import pick_device
from uctk.nn.graph import PooledGraph, restore

_WARM_UP_RUNS = 3


def restore_graph(model: ModelFile) -> PooledGraph:
    """In fp32. An int8 file holds its weights from before quantisation."""
    stored = model.proto.graph.initializer
    return restore(model.spec, {t.name: torch.from_numpy(numpy_helper.to_array(t).copy()) for t in stored})


class EagerStream:
    def __init__(self, graph: PooledGraph, config: SessionConfig) -> None:
        self._graph, self._config = graph, config

    @torch.no_grad()
    def __call__(self, images: UInt8Array) -> dict[str, Array]:
        dropout = None if self._config.dropout is None else torch.from_numpy(self._config.dropout)
        results = dict(zip(OUTPUTS, self._graph(torch.tensor(images), dropout), strict=False))
        return {name: results[name].contiguous().numpy() for name in self._config.outputs}


class CapturedStream:
    """One CUDA graph on its own stream, between pinned buffers."""

    @torch.no_grad()
    def __init__(self, graph: PooledGraph, config: SessionConfig) -> None:
        self._module = graph  # The CUDA graph holds only the addresses of its weights.
        self._stream = torch.cuda.Stream()
        self._inputs = {name: torch.from_numpy(values).cuda() for name, values in config.blank().items()}
        self._staged = torch.zeros(config.shapes["image"], dtype=torch.uint8, pin_memory=True)
        self._graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        with torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=False):
            with torch.cuda.stream(self._stream):  # cuDNN picks its kernels here, outside the capture.
                for _ in range(_WARM_UP_RUNS):
                    graph(**self._inputs)
            self._stream.synchronize()
            with torch.cuda.graph(self._graph, stream=self._stream):
                results = dict(zip(OUTPUTS, graph(**self._inputs), strict=False))
                self._results = {name: results[name].contiguous() for name in config.outputs}
        self._pinned = {
            n: torch.empty(t.shape, dtype=t.dtype, pin_memory=True) for n, t in self._results.items()
        }

    def __call__(self, images: UInt8Array) -> dict[str, Array]:
        self._staged.numpy()[: len(images)] = images
        with torch.cuda.stream(self._stream):
            self._inputs["image"].copy_(self._staged, non_blocking=True)
            self._graph.replay()
            for name, result in self._results.items():
                self._pinned[name].copy_(result, non_blocking=True)
        self._stream.synchronize()
        return {name: pinned.numpy()[: len(images)].copy() for name, pinned in self._pinned.items()}


def open_runtime(config: SessionConfig, device: str) -> Runtime:
    precision = config.model.spec.precision
    if precision == "int8":
        raise UctkError("The torch backend does not run int8. Use openvino or tensorrt, or export as fp16.")
    graph = restore_graph(config.model).to(pick_device(device), memory_format=torch.channels_last)  # type: ignore[call-overload]
    graph.describes = config.outputs != CORE_OUTPUTS
    if device == "cpu":
        return Runtime("torch", device, torch.__version__, [EagerStream(graph, config)])
    graph = graph.half() if precision == "fp16" else graph
    streams = GPU_STREAMS if config.concurrent else 1
    return Runtime(
        "torch", device, torch.__version__, [CapturedStream(graph, config) for _ in range(streams)]
    )

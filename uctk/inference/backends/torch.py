"""PyTorch, running the model file's own graph."""

import torch

from uctk.core.errors import UctkError
from uctk.core.records import Array
from uctk.inference.backends.session import GPU_STREAMS, Runtime, SessionConfig, Stream
from uctk.inference.backends.torch_graph import TorchGraph
from uctk.nn.device import pick_device

_WARM_UP_RUNS = 3


class EagerStream:
    def __init__(self, graph: TorchGraph, config: SessionConfig) -> None:
        self._graph, self._config = graph, config

    def __call__(self, images: Array) -> dict[str, Array]:
        inputs = {name: torch.tensor(values) for name, values in self._config.feed(images).items()}
        return {
            name: result[: len(images)].contiguous().numpy() for name, result in self._graph(**inputs).items()
        }


class CapturedStream:
    """One CUDA graph on its own stream, between pinned buffers."""

    @torch.no_grad()
    def __init__(self, graph: TorchGraph, config: SessionConfig) -> None:
        self._module = graph  # The CUDA graph holds only the addresses of its weights.
        self._stream = torch.cuda.Stream()
        self._inputs = {name: torch.from_numpy(values).cuda() for name, values in config.blank().items()}
        self._staged = torch.from_numpy(config.blank()["image"]).pin_memory()
        self._graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        with torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=False):
            with torch.cuda.stream(self._stream):  # cuDNN picks its kernels here, outside the capture.
                for _ in range(_WARM_UP_RUNS):
                    graph(**self._inputs)
            self._stream.synchronize()
            with torch.cuda.graph(self._graph, stream=self._stream):
                self._results = {name: result.contiguous() for name, result in graph(**self._inputs).items()}
        self._pinned = {
            name: torch.empty(result.shape, dtype=result.dtype, pin_memory=True)
            for name, result in self._results.items()
        }

    def __call__(self, images: Array) -> dict[str, Array]:
        self._staged.numpy()[: len(images)] = images
        with torch.cuda.stream(self._stream):
            self._inputs["image"].copy_(self._staged, non_blocking=True)
            self._graph.replay()
            for name, result in self._results.items():
                self._pinned[name].copy_(result, non_blocking=True)
        self._stream.synchronize()
        return {name: pinned.numpy()[: len(images)].copy() for name, pinned in self._pinned.items()}


def open_runtime(config: SessionConfig, device: str) -> Runtime:
    if config.model.spec.precision == "int8":
        raise UctkError("The torch backend does not run int8. Use openvino or tensorrt, or export as fp16.")
    target = pick_device(device)
    examples = {name: torch.from_numpy(values).to(target) for name, values in config.blank().items()}
    graph = TorchGraph(config.pruned().graph, examples, half=device == "cuda")
    if device == "cpu":
        return Runtime("torch", device, torch.__version__, [EagerStream(graph, config)])
    stream_count = GPU_STREAMS if config.concurrent else 1
    streams: list[Stream] = [CapturedStream(graph, config) for _ in range(stream_count)]
    return Runtime("torch", device, torch.__version__, streams)

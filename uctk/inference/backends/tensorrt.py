"""Runs a TensorRT engine. Each stream has its own CUDA stream, so one's copies overlap another's compute."""

import logging
import weakref
from contextlib import ExitStack
from typing import Any

import numpy as np

from uctk.core.records import Array
from uctk.inference.backends.cuda import Cuda, DeviceBuffer, capture
from uctk.inference.backends.engine import cached_engine, failure, load_tensorrt, logger, profiles
from uctk.inference.backends.session import GPU_STREAMS, Runtime, SessionConfig, Stream

log = logging.getLogger(__name__)


class EngineStream:
    """A CUDA graph fixes shapes and addresses, so every call runs a full batch in the same buffers."""

    def __init__(self, trt: Any, runtime: Any, engine: Any, config: SessionConfig) -> None:
        self._trt = trt
        self._config = config
        self._cuda = cuda = Cuda()
        self._parents = engine, runtime  # They must outlive the context.
        owner = ExitStack()
        weakref.finalize(self, owner.close)
        self._stream = cuda("cudaStreamCreateWithFlags", cuda.api.cudaStreamNonBlocking)
        owner.callback(cuda.api.cudaStreamDestroy, self._stream)
        self._context = self._open_context(engine)
        self._buffers = self._bind_buffers(engine, owner)
        for name, values in config.blank().items():
            np.copyto(self._buffers[name].host, values)
            self._buffers[name].upload(self._stream)
        # The first run does set-up work that a capture must not hold.
        self._graph = None
        self._launch()
        cuda("cudaStreamSynchronize", self._stream)
        self._graph = capture(cuda, self._stream, self._enqueue, owner)
        if self._graph is None:
            log.warning("The engine could not be captured as a CUDA graph, and runs without one.")

    def _open_context(self, engine: Any) -> Any:
        context = engine.create_execution_context()
        if context is None:
            raise failure(self._trt, "make an execution context (try a smaller --batch-size)")
        profile = profiles(self._config).index(self._config.shapes)
        if not context.set_optimization_profile_async(profile, int(self._stream)):
            raise failure(self._trt, "select a profile")
        for name, shape in self._config.shapes.items():
            if not context.set_input_shape(name, shape):
                raise failure(self._trt, f"set the shape of {name}")
        return context

    def _bind_buffers(self, engine: Any, owner: ExitStack) -> dict[str, DeviceBuffer]:
        """Each output needs a buffer, though only those that are wanted leave the device."""
        buffers = {}
        for name in map(engine.get_tensor_name, range(engine.num_io_tensors)):
            shape = tuple(self._context.get_tensor_shape(name))
            dtype = self._trt.nptype(engine.get_tensor_dtype(name))
            buffers[name] = DeviceBuffer(self._cuda, shape, dtype, owner)
            if not self._context.set_tensor_address(name, buffers[name].address):
                raise failure(self._trt, f"bind {name}")
        return buffers

    def _enqueue(self) -> bool:
        return bool(self._context.execute_async_v3(int(self._stream)))

    def _launch(self) -> None:
        if self._graph is not None:
            self._cuda("cudaGraphLaunch", self._graph, self._stream)
        elif not self._enqueue():
            raise failure(self._trt, "run the engine")

    def __call__(self, images: Array) -> dict[str, Array]:
        self._buffers["image"].host[: len(images)] = images
        self._buffers["image"].upload(self._stream)
        self._launch()
        for name in self._config.outputs:
            self._buffers[name].download(self._stream)
        self._cuda("cudaStreamSynchronize", self._stream)
        return {name: self._buffers[name].host[: len(images)].copy() for name in self._config.outputs}


def open_runtime(config: SessionConfig) -> Runtime:
    trt = load_tensorrt()
    serialised = cached_engine(config)
    runtime = trt.Runtime(logger(trt))
    engine = runtime.deserialize_cuda_engine(serialised)
    if engine is None:  # This TensorRT does not take what the cache holds.
        engine = runtime.deserialize_cuda_engine(cached_engine(config, rebuild=True))
    if engine is None:
        raise failure(trt, "load the engine")
    stream_count = GPU_STREAMS if config.concurrent else 1
    streams: list[Stream] = [EngineStream(trt, runtime, engine, config) for _ in range(stream_count)]
    return Runtime("tensorrt", "cuda", trt.__version__, streams)

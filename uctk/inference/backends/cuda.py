"""The CUDA runtime, with every return code checked and every resource given back."""

import ctypes
import math
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import numpy as np

from uctk.core.errors import UctkError, require
from uctk.core.records import Array
from uctk.inference.backends.gpu import extra_for


class Cuda:
    def __init__(self) -> None:
        self.api: Any = require("cuda.bindings.runtime", extra_for("tensorrt"), "The tensorrt backend")

    def __call__(self, function: str, *arguments: Any) -> Any:
        """Call a function and give its value, if it has one."""
        error, *values = getattr(self.api, function)(*arguments)
        if error != self.api.cudaError_t.cudaSuccess:
            raise UctkError(f"CUDA failed in {function} with {error.name}. Run `uctk doctor`.")
        return values[0] if values else None

    def device_name(self) -> str:
        """The name and architecture of the GPU in use."""
        properties = self("cudaGetDeviceProperties", self("cudaGetDevice"))
        name = properties.name.partition(b"\0")[0].decode()
        return f"{name} sm{properties.major}{properties.minor}"


class DeviceBuffer:
    """Pinned host memory, and device memory of the same size."""

    def __init__(self, cuda: Cuda, shape: tuple[int, ...], dtype: Any, owner: ExitStack) -> None:
        self._cuda = cuda
        size = math.prod(shape) * np.dtype(dtype).itemsize
        # Releases go unchecked: they also run at exit, when the driver may have shut down.
        self.address = int(cuda("cudaMalloc", size))
        owner.callback(cuda.api.cudaFree, self.address)
        pinned = int(cuda("cudaMallocHost", size))
        owner.callback(cuda.api.cudaFreeHost, pinned)
        self.host: Array = np.frombuffer((ctypes.c_byte * size).from_address(pinned), dtype).reshape(shape)

    def upload(self, stream: Any) -> None:
        kind = self._cuda.api.cudaMemcpyKind.cudaMemcpyHostToDevice
        self._cuda("cudaMemcpyAsync", self.address, self.host.ctypes.data, self.host.nbytes, kind, stream)

    def download(self, stream: Any) -> None:
        kind = self._cuda.api.cudaMemcpyKind.cudaMemcpyDeviceToHost
        self._cuda("cudaMemcpyAsync", self.host.ctypes.data, self.address, self.host.nbytes, kind, stream)


def capture(cuda: Cuda, stream: Any, enqueue: Callable[[], bool], owner: ExitStack) -> Any:
    """The work of `enqueue` as a CUDA graph, or None where it cannot be captured."""
    api = cuda.api
    cuda("cudaStreamBeginCapture", stream, api.cudaStreamCaptureMode.cudaStreamCaptureModeThreadLocal)
    enqueued = enqueue()
    error, graph = api.cudaStreamEndCapture(stream)
    if error != api.cudaError_t.cudaSuccess:
        api.cudaGetLastError()  # Clears it, or the next call would report it.
        return None
    owner.callback(api.cudaGraphDestroy, graph)
    if not enqueued:
        return None
    executable = cuda("cudaGraphInstantiate", graph, 0)
    owner.callback(api.cudaGraphExecDestroy, executable)
    return executable

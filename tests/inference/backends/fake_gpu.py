"""Strict stand-ins for the CUDA runtime and TensorRT.

Work on a stream happens only when the stream is synchronised, and new memory is filled with
rubbish, so a missing copy or wait gives wrong results. Misuse raises. The engine is ONNX Runtime.
"""

import ctypes
import enum
import itertools
import pickle
from types import SimpleNamespace

import numpy as np
import onnxruntime
from cuda.bindings import runtime as real

OK, FAILED = real.cudaError_t.cudaSuccess, real.cudaError_t.cudaErrorMemoryAllocation
TYPES = {"tensor(uint8)": np.uint8, "tensor(float)": np.float32}


def serialise(graph, profiles):
    return b"plan" + pickle.dumps((graph, profiles))


class Cudart:
    cudaError_t, cudaMemcpyKind = real.cudaError_t, real.cudaMemcpyKind
    cudaStreamCaptureMode, cudaStreamNonBlocking = real.cudaStreamCaptureMode, real.cudaStreamNonBlocking

    def __init__(self):
        self._handles = itertools.count(1 << 60, 1 << 32)
        self._device = {}
        self._pinned = {}
        self._streams = {}
        self._graphs = {}
        self._capturing = {}
        self._name = b"Tesla T4"
        self._can_capture = True
        self._launches = 0

    def _enqueue(self, stream, work):
        assert stream in self._streams, "not a stream that was created"
        self._capturing.get(stream, self._streams[stream]).append(work)

    def _held(self):
        return len(self._device) + len(self._pinned) + len(self._streams) + len(self._graphs)

    def cudaGetDevice(self):
        return OK, 0

    def cudaGetDeviceProperties(self, device):
        return OK, SimpleNamespace(name=self._name + b"\0\0", major=7, minor=5)

    def cudaGetLastError(self):
        return (OK,)

    def cudaMalloc(self, size):
        assert not self._capturing and size > 0
        self._device[address := next(self._handles)] = np.full(size, 0xFF, np.uint8)
        return OK, address

    def cudaMallocHost(self, size):
        memory = np.full(size, 0xFF, np.uint8)
        self._pinned[memory.ctypes.data] = memory
        return OK, memory.ctypes.data

    def cudaFree(self, devPtr):
        del self._device[devPtr]
        return (OK,)

    def cudaFreeHost(self, ptr):
        del self._pinned[ptr]
        return (OK,)

    def cudaStreamCreateWithFlags(self, flags):
        self._streams[stream := next(self._handles)] = []
        return OK, stream

    def cudaStreamDestroy(self, stream):
        del self._streams[stream]
        return (OK,)

    def cudaMemcpyAsync(self, dst, src, count, kind, stream):
        up = kind == real.cudaMemcpyKind.cudaMemcpyHostToDevice
        target, source = (
            (self._device[dst], self._pinned[src]) if up else (self._pinned[dst], self._device[src])
        )
        assert count == len(target) == len(source)
        self._enqueue(stream, lambda: ctypes.memmove(target.ctypes.data, source.ctypes.data, count))
        return (OK,)

    def cudaStreamSynchronize(self, stream):
        assert stream not in self._capturing
        while self._streams[stream]:
            self._streams[stream].pop(0)()
        return (OK,)

    def cudaStreamBeginCapture(self, stream, mode):
        assert not self._streams[stream], "capture began with work in flight"
        self._capturing[stream] = []
        return (OK,)

    def cudaStreamEndCapture(self, stream):
        work = self._capturing.pop(stream)
        if not self._can_capture:
            return real.cudaError_t.cudaErrorStreamCaptureInvalidated, None
        self._graphs[graph := next(self._handles)] = work
        return OK, graph

    def cudaGraphInstantiate(self, graph, flags):
        self._graphs[executable := next(self._handles)] = tuple(self._graphs[graph])
        return OK, executable

    def cudaGraphLaunch(self, graphExec, stream):
        assert isinstance(self._graphs[graphExec], tuple), "not instantiated"
        self._launches += 1
        for work in self._graphs[graphExec]:
            self._enqueue(stream, work)
        return (OK,)

    def cudaGraphDestroy(self, graph):
        del self._graphs[graph]
        return (OK,)

    def cudaGraphExecDestroy(self, graphExec):
        del self._graphs[graphExec]
        return (OK,)


class IExecutionContext:
    def __init__(self, engine):
        self._engine = engine
        self._profile = engine._profiles[0]
        self._shapes = {}
        self._addresses = {}
        self._has_run = False

    def set_optimization_profile_async(self, profile_index, stream_handle):
        assert not self._shapes and stream_handle in self._engine._cudart._streams
        self._profile = self._engine._profiles[profile_index]
        return True

    def set_input_shape(self, name, shape):
        assert not self._has_run, "a captured context must not change"
        self._shapes[name] = tuple(shape)
        return self._profile[name] == tuple(shape)

    def get_tensor_shape(self, name):
        assert set(self._engine._inputs) <= set(self._shapes), "output shapes need all input shapes"
        if name not in self._shapes:
            blank = {n: np.ones(self._shapes[n], self._engine._types[n]) for n in self._engine._inputs}
            self._shapes[name] = self._engine._session.run([name], blank)[0].shape
        return self._shapes[name]

    def set_tensor_address(self, name, memory):
        assert not self._has_run and type(memory) is int
        self._addresses[name] = memory
        return True

    def execute_async_v3(self, stream_handle):
        engine, cudart = self._engine, self._engine._cudart
        assert type(stream_handle) is int and set(self._addresses) == set(engine._types)
        assert self._has_run or stream_handle not in cudart._capturing, "the first run must not be captured"
        self._has_run = True
        tensors = {
            n: cudart._device[a].view(engine._types[n]).reshape(self._shapes[n])
            for n, a in self._addresses.items()
        }

        def run():
            wanted = [name for name in tensors if name not in engine._inputs]
            for name, values in zip(
                wanted, engine._session.run(wanted, {n: tensors[n] for n in engine._inputs}), strict=True
            ):
                tensors[name][:] = values

        cudart._enqueue(stream_handle, run)
        return True


class ICudaEngine:
    def __init__(self, cudart, graph, profiles):
        self._cudart = cudart
        self._profiles = profiles
        self._session = onnxruntime.InferenceSession(graph, providers=["CPUExecutionProvider"])
        self._inputs = [tensor.name for tensor in self._session.get_inputs()]
        self._types = {
            t.name: TYPES[t.type] for t in (*self._session.get_outputs(), *self._session.get_inputs())
        }

    @property
    def num_io_tensors(self):
        return len(self._types)

    def get_tensor_name(self, index):
        return list(self._types)[index]

    def get_tensor_dtype(self, name):
        return self._types[name]

    def create_execution_context(self):
        return IExecutionContext(self)


class Runtime:
    _cudart = None

    def __init__(self, logger):
        assert isinstance(logger, TensorRT.ILogger)

    def deserialize_cuda_engine(self, serialized_engine):
        if not serialized_engine.startswith(b"plan"):
            return None
        return ICudaEngine(self._cudart, *pickle.loads(serialized_engine[4:]))


class TensorRT:
    __version__ = "11.4.0"

    class ILogger:
        Severity = enum.IntEnum("Severity", "INTERNAL_ERROR ERROR WARNING", start=0)

    def __init__(self, cudart):
        self.Runtime = type("Runtime", (Runtime,), {"_cudart": cudart})

    @staticmethod
    def nptype(trt_type):
        return trt_type

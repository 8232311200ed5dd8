"""NVIDIA's driver, asked directly, so that no CUDA runtime is needed."""

import contextlib
import ctypes
import os
from dataclasses import dataclass

import pynvml

OLDEST_DRIVER = {12: 535, 13: 580}
"""For the wheels of each version of CUDA."""
_CU_CTX_SCHED_BLOCKING_SYNC = 4


@dataclass(frozen=True)
class Gpu:
    name: str
    capability: str
    driver: str
    memory_mb: int
    used_mb: int
    sm_clock_mhz: int | None
    memory_clock_mhz: int | None
    temperature_c: int | None

    def runs_cuda(self, version: int) -> bool:
        return int(self.driver.split(".")[0]) >= OLDEST_DRIVER[version]


def _optional(query: str, *arguments: object) -> int | None:
    try:
        return int(getattr(pynvml, query)(*arguments))
    except pynvml.NVMLError:  # Virtual and partitioned GPUs do not report everything.
        return None


def find_gpu() -> Gpu | None:
    """The first visible GPU, as it is now."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0].strip()
    if visible in ("", "-1"):
        return None
    try:
        pynvml.nvmlInit()
        if visible.startswith("GPU-"):
            handle = pynvml.nvmlDeviceGetHandleByUUID(visible)
        else:
            handle = pynvml.nvmlDeviceGetHandleByIndex(int(visible) if visible.isdigit() else 0)
        memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
        return Gpu(
            pynvml.nvmlDeviceGetName(handle),
            "{}.{}".format(*pynvml.nvmlDeviceGetCudaComputeCapability(handle)),
            pynvml.nvmlSystemGetDriverVersion(),
            memory.total // 2**20,
            memory.used // 2**20,
            _optional("nvmlDeviceGetClockInfo", handle, pynvml.NVML_CLOCK_SM),
            _optional("nvmlDeviceGetClockInfo", handle, pynvml.NVML_CLOCK_MEM),
            _optional("nvmlDeviceGetTemperature", handle, pynvml.NVML_TEMPERATURE_GPU),
        )
    except pynvml.NVMLError:
        return None


def extra_for(backend: str) -> str:
    """The extra that installs TensorRT or ONNX Runtime for this machine's driver."""
    if (gpu := find_gpu()) and not gpu.runs_cuda(13):
        return "cuda12"
    return "tensorrt" if backend == "tensorrt" else "gpu"


def sleep_while_waiting() -> None:
    """By default a thread that waits for the GPU spins, and so takes a core from decoding.

    The flag belongs to the device's primary context, which TensorRT, ONNX Runtime and torch all use.
    """
    with contextlib.suppress(OSError):  # The backend will say that there is no driver.
        driver = ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
        device = ctypes.c_int()
        if driver.cuInit(0) == 0 and driver.cuDeviceGet(ctypes.byref(device), 0) == 0:
            driver.cuDevicePrimaryCtxSetFlags_v2(device, _CU_CTX_SCHED_BLOCKING_SYNC)

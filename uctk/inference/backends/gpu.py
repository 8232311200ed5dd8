"""What NVIDIA's driver says about the GPU, through NVML, with no CUDA runtime needed."""

import os
from dataclasses import dataclass

import pynvml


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

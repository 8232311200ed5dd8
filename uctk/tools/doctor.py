"""Finds out which backends really work here, by running the bundled model on each."""

import contextlib
import io
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import metadata

from uctk.core.errors import UctkError, first_line
from uctk.core.model_file import ModelFile
from uctk.data.simulate import phantom
from uctk.inference.backends.choose import BACKENDS, installed
from uctk.inference.backends.gpu import OLDEST_DRIVER, extra_for, find_gpu
from uctk.inference.model import Model
from uctk.settings import RuntimeSettings
from uctk.settings.base import Device
from uctk.settings.inference import Backend

_PACKAGES = (
    "uctk",
    "numpy",
    "opencv-python-headless",
    "onnx",
    "openvino",
    "onnxruntime",
    "onnxruntime-gpu",
    "tensorrt",
    "tensorrt-cu12",
    "tensorrt-cu13",
    "cuda-bindings",
    "torch",
    "segmentation-models-pytorch",
    "pydicom",
    "ray",
)


@dataclass(frozen=True)
class Check:
    subject: str
    ok: bool
    detail: str


def versions() -> dict[str, str]:
    """Of the packages that are installed."""
    by_name = {}
    for name in _PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            by_name[name] = metadata.version(name)
    return by_name


def _install_command(backend: str, device: str) -> str:
    if backend == "openvino":
        return "pip install ."
    if backend == "torch":
        return "pip install '.[train]'"
    return f"pip install '.[{extra_for(backend) if device == 'cuda' else backend}]'"


def _check_backend(file: ModelFile, backend: Backend, device: Device) -> Check:
    subject = f"{backend} on {device}"
    if not installed(backend):
        return Check(
            subject, False, f"not installed. In a checkout of uctk: {_install_command(backend, device)}"
        )
    if device == "cuda" and find_gpu() is None:
        return Check(subject, False, "installed, but there is no GPU to try it on")
    try:
        with contextlib.redirect_stdout(io.StringIO()):  # ONNX Runtime prints about missing libraries.
            Model(file, RuntimeSettings(backend=backend, device=device)).predict(phantom(0)[0])
    except UctkError as error:
        return Check(subject, False, str(error).replace("Run `uctk doctor`.", f"Reinstall {backend}."))
    except Exception as error:  # A broken installation can raise anything, and finding that is the job.
        return Check(subject, False, f"{first_line(error)}. Reinstall {backend}.")
    return Check(subject, True, "works, and matches the CPU" if device == "cuda" else "works")


def _cuda_13_packages(by_name: dict[str, str]) -> list[str]:
    """TensorRT has the version of CUDA in its name. The others show it in what they require."""
    names = [name for name in by_name if name.endswith("-cu13")]
    names += [
        name
        for name in ("onnxruntime-gpu", "torch")
        if name in by_name and any("-cu13" in required for required in metadata.requires(name) or [])
    ]
    if by_name.get("cuda-bindings", "").startswith("13."):
        names.append("cuda-bindings")
    return names


def _check_gpu(by_name: dict[str, str]) -> Check:
    gpu = find_gpu()
    if gpu is None:
        advice = "If there is one, install NVIDIA's driver; in Docker, pass --gpus all."
        return Check("GPU", False, f"none found. {advice}")
    description = f"{gpu.name}, SM {gpu.capability}, {gpu.memory_mb} MB, driver {gpu.driver}"
    if not gpu.runs_cuda(12):
        return Check("GPU", False, f"{description}. Upgrade the driver to {OLDEST_DRIVER[12]} or later.")
    if not gpu.runs_cuda(13) and (too_new := _cuda_13_packages(by_name)):
        advice = (
            f"CUDA 13 needs driver {OLDEST_DRIVER[13]}, and these are built for it: {', '.join(too_new)}. "
            "Upgrade the driver, or run pip install '.[cuda12]' in a new environment."
        )
        return Check("GPU", False, f"{description}. {advice}")
    return Check("GPU", True, description)


def diagnose() -> Iterator[Check]:
    by_name = versions()
    if {"onnxruntime", "onnxruntime-gpu"} <= by_name.keys():
        yield Check(
            "onnxruntime wheels",
            False,
            "onnxruntime and onnxruntime-gpu are both installed and overwrite each other. "
            "Run pip uninstall onnxruntime onnxruntime-gpu, then install one.",
        )
    yield _check_gpu(by_name)
    file = ModelFile.read(None)
    for device in ("cpu", "cuda"):
        for backend in BACKENDS[device]:
            yield _check_backend(file, backend, device)

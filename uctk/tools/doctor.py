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
from uctk.inference.backends.gpu import find_gpu
from uctk.inference.model import Model
from uctk.settings import RuntimeSettings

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
_EXTRAS = {"tensorrt": "[tensorrt]", "onnxruntime": "[onnxruntime]", "torch": "[train]", "openvino": ""}
_CUDA_13_DRIVER = 580


@dataclass(frozen=True)
class Check:
    subject: str
    ok: bool
    detail: str


def versions() -> dict[str, str]:
    found = {}
    for name in _PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    return found


def _try(file: ModelFile, backend: str, device: str) -> Check:
    subject = f"{backend} on {device}"
    if not installed(backend):
        extra = "[gpu]" if (backend, device) == ("onnxruntime", "cuda") else _EXTRAS[backend]
        return Check(subject, False, f"not installed. In a checkout of uctk: pip install '.{extra}'")
    if device == "cuda" and find_gpu() is None:
        return Check(subject, False, "installed, but there is no GPU to try it on")
    try:
        with contextlib.redirect_stdout(io.StringIO()):  # ONNX Runtime prints about missing libraries.
            Model(file, RuntimeSettings(backend=backend, device=device)).predict(phantom(0)[0])  # type: ignore[arg-type]
    except Exception as error:  # A broken installation can raise anything, and finding that is the job.
        return Check(
            subject,
            False,
            str(error) if isinstance(error, UctkError) else f"{first_line(error)}. Reinstall {backend}.",
        )
    return Check(subject, True, "works" + (", and matches the CPU" if device == "cuda" else ""))


def diagnose() -> Iterator[Check]:
    if {"onnxruntime", "onnxruntime-gpu"} <= versions().keys():
        yield Check(
            "onnxruntime wheels",
            False,
            "onnxruntime and onnxruntime-gpu are both installed and overwrite each other. "
            "Run pip uninstall onnxruntime onnxruntime-gpu, then install one.",
        )
    if (gpu := find_gpu()) is None:
        yield Check(
            "GPU", False, "none found. If there is one, install NVIDIA's driver; in Docker, pass --gpus all."
        )
    else:
        recent = int(gpu.driver.split(".")[0]) >= _CUDA_13_DRIVER
        advice = "" if recent else f". The CUDA 13 wheels need driver {_CUDA_13_DRIVER} or later: upgrade it."
        yield Check(
            "GPU", recent, f"{gpu.name}, SM {gpu.capability}, {gpu.memory_mb} MB, driver {gpu.driver}{advice}"
        )
    file = ModelFile.read(None)
    for device in ("cpu", "cuda"):
        for backend in BACKENDS[device]:
            yield _try(file, backend, device)

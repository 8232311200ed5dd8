"""Picks a backend, and lets no GPU run before it has matched the CPU."""

import dataclasses
import importlib.util
import logging

import numpy as np

from uctk.errors import UctkError, require
from uctk.metrics.overlap import mask_agreement
from uctk.runtime.gpu import find_gpu
from uctk.runtime.plan import GPU_BATCH, Plan, Runtime
from uctk.settings import RuntimeSettings
from uctk.simulate import probe_images

log = logging.getLogger(__name__)

BACKENDS = {"cuda": ("tensorrt", "onnxruntime", "torch"), "cpu": ("openvino", "onnxruntime", "torch")}
"""For each device, in the order that `auto` tries them."""
_PROBES = 3
# The largest difference in probability, and the largest mean difference.
_TOLERANCE = {"fp32": (0.01, 1e-4), "fp16": (0.25, 3e-3), "int8": (0.5, 1e-2)}


def installed(backend: str) -> bool:
    return importlib.util.find_spec(backend) is not None


def open_backend(plan: Plan, backend: str, device: str) -> Runtime:
    """Each backend is imported only here, so that none is needed until it is used."""
    if backend == "openvino":
        from uctk.runtime import openvino

        return openvino.open_runtime(plan)
    if backend == "onnxruntime":
        from uctk.runtime import onnxruntime

        return onnxruntime.open_runtime(plan, device)
    if backend == "tensorrt":
        from uctk.runtime import tensorrt

        return tensorrt.open_runtime(plan)
    require("segmentation_models_pytorch", "train", "The torch backend")
    from uctk.runtime import torch

    return torch.open_runtime(plan, device)


def check_against_cpu(runtime: Runtime, plan: Plan) -> None:
    spec = plan.model.spec
    single = dataclasses.replace(plan, batch=1, concurrent=False)
    cpu = open_backend(single, next(filter(installed, BACKENDS["cpu"])), "cpu").lanes[0]
    images = probe_images(_PROBES, spec.channels, spec.size)
    expected = np.concatenate([cpu(image[None])["probabilities"] for image in images])
    for lane in runtime.lanes:
        results = [lane(images[start : start + plan.batch]) for start in range(0, _PROBES, plan.batch)]
        found = np.concatenate([result["probabilities"] for result in results])
        error, (most, most_mean) = np.abs(found - expected), _TOLERANCE[spec.precision]
        finite = all(np.isfinite(values).all() for result in results for values in result.values())
        if not (finite and error.max() <= most and error.mean() <= most_mean):
            dice = min(
                (d for pair in zip(found, expected, strict=True) for d in mask_agreement(*pair)), default=1
            )
            raise UctkError(
                f"{runtime.backend} on the GPU does not match the CPU in {spec.precision}: "
                + (
                    f"probabilities differ by up to {error.max():.3g}, mask Dice is {dice:.3f}"
                    if finite
                    else "it gives NaN"
                )
                + ". Export at a higher precision, or use another --backend."
            )


def _open(plan: Plan, settings: RuntimeSettings, backend: str, device: str) -> tuple[Runtime, Plan]:
    usual = GPU_BATCH if device == "cuda" and plan.concurrent else 1
    plan = dataclasses.replace(plan, batch=settings.batch_size or usual)
    runtime = open_backend(plan, backend, device)
    if device == "cuda":
        check_against_cpu(runtime, plan)
    if "auto" in (settings.backend, settings.device):
        log.info("Running with %s on %s.", backend, device)
    return runtime, plan


def candidates(settings: RuntimeSettings) -> list[tuple[str, str]]:
    """Backends and their devices, in the order that they are tried."""
    devices = [settings.device] if settings.device != "auto" else ["cuda", "cpu"]
    if settings.device == "auto" and settings.backend != "tensorrt" and find_gpu() is None:
        devices = ["cpu"]
    options = [
        (backend, device)
        for device in devices
        for backend in BACKENDS[device]
        if backend == settings.backend or (settings.backend == "auto" and installed(backend))
    ]
    if not options and settings.backend == "auto":
        raise UctkError("No GPU backend is installed. Run pip install '.[tensorrt]' or '.[gpu]'.")
    if not options:
        raise UctkError(f"The {settings.backend} backend does not run on {settings.device}.")
    return options


def choose(plan: Plan, settings: RuntimeSettings) -> tuple[Runtime, Plan]:
    """The runtime, and the plan with its batch size. Only `auto` ever falls back, and it says so."""
    options = candidates(settings)
    for backend, device in options[:-1]:
        try:
            return _open(plan, settings, backend, device)
        except UctkError as error:
            log.warning("Passing over %s on %s. %s", backend, device, error)
    return _open(plan, settings, *options[-1])

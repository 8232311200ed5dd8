"""Picks a backend, and lets no GPU run before it has matched the CPU."""

import dataclasses
import importlib.util
import logging

import numpy as np

from uctk.core.errors import UctkError, require
from uctk.data.simulate import probe_inputs
from uctk.inference.backends.gpu import find_gpu
from uctk.inference.backends.session import GPU_BATCH, Runtime, SessionConfig
from uctk.metrics.overlap import mask_agreement
from uctk.settings import RuntimeSettings

log = logging.getLogger(__name__)

BACKENDS = {"cuda": ("tensorrt", "onnxruntime", "torch"), "cpu": ("openvino", "onnxruntime", "torch")}
"""For each device, in the order that `auto` tries them."""
_PROBES = 3
# The largest difference in probability, and the largest mean difference.
_TOLERANCE = {"fp32": (0.01, 1e-4), "fp16": (0.25, 3e-3), "int8": (0.5, 1e-2)}


def installed(backend: str) -> bool:
    return importlib.util.find_spec(backend) is not None


def open_backend(config: SessionConfig, backend: str, device: str) -> Runtime:
    """Each backend is imported only here, so that none is needed until it is used."""
    if backend == "openvino":
        from uctk.inference.backends import openvino

        return openvino.open_runtime(config)
    if backend == "onnxruntime":
        from uctk.inference.backends import onnxruntime

        return onnxruntime.open_runtime(config, device)
    if backend == "tensorrt":
        from uctk.inference.backends import tensorrt

        return tensorrt.open_runtime(config)
    require("torch", "train", "The torch backend")
    from uctk.inference.backends import torch

    return torch.open_runtime(config, device)


def check_against_cpu(runtime: Runtime, config: SessionConfig) -> None:
    spec = config.model.spec
    single = dataclasses.replace(config, batch=1, concurrent=False)
    cpu = open_backend(single, next(filter(installed, BACKENDS["cpu"])), "cpu").streams[0]
    images = probe_inputs(_PROBES, spec)
    expected = np.concatenate([cpu(image[None])["probabilities"] for image in images])
    for stream in runtime.streams:
        results = [stream(images[start : start + config.batch]) for start in range(0, _PROBES, config.batch)]
        probabilities = np.concatenate([result["probabilities"] for result in results])
        error = np.abs(probabilities - expected)
        most, most_mean = _TOLERANCE[spec.precision]
        finite = all(np.isfinite(values).all() for result in results for values in result.values())
        if not (finite and error.max() <= most and error.mean() <= most_mean):
            dice = min(
                (d for pair in zip(probabilities, expected, strict=True) for d in mask_agreement(*pair)),
                default=1,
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


def _open(
    config: SessionConfig, settings: RuntimeSettings, backend: str, device: str
) -> tuple[Runtime, SessionConfig]:
    usual = GPU_BATCH if device == "cuda" and config.concurrent else 1
    config = dataclasses.replace(config, batch=settings.batch_size or usual)
    runtime = open_backend(config, backend, device)
    if device == "cuda":
        check_against_cpu(runtime, config)
    if "auto" in (settings.backend, settings.device):
        log.info("Running with %s on %s.", backend, device)
    return runtime, config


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


def choose(config: SessionConfig, settings: RuntimeSettings) -> tuple[Runtime, SessionConfig]:
    """The runtime, and its config with the batch size. Only `auto` ever falls back, and it says so."""
    options = candidates(settings)
    for backend, device in options[:-1]:
        try:
            return _open(config, settings, backend, device)
        except UctkError as error:
            log.warning("Passing over %s on %s. %s", backend, device, error)
    return _open(config, settings, *options[-1])

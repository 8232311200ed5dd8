"""Picks a backend, and lets no GPU run before it has matched the CPU."""

import dataclasses
import importlib.util
import logging
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from uctk.core.errors import UctkError, first_line, require
from uctk.core.records import Array
from uctk.data.simulate import probe_inputs
from uctk.inference.backends.gpu import extra_for, find_gpu, sleep_while_waiting
from uctk.inference.backends.session import CORE_OUTPUTS, GPU_BATCH, Runtime, SessionConfig
from uctk.metrics.overlap import mask_agreement
from uctk.settings import RuntimeSettings
from uctk.settings.inference import Backend

log = logging.getLogger(__name__)

BACKENDS: dict[str, tuple[Backend, ...]] = {
    "cuda": ("tensorrt", "onnxruntime", "torch"),
    "cpu": ("openvino", "onnxruntime", "torch"),
}
"""For each device, in the order that `auto` tries them."""
_PROBES = 3
# The largest difference in probability, and the largest mean difference.
_TOLERANCE = {"fp32": (0.01, 1e-4), "fp16": (0.25, 3e-3), "int8": (0.5, 1e-2)}


class Chosen(NamedTuple):
    runtime: Runtime
    config: SessionConfig
    """With the batch size."""
    first_pass: Runtime | None = None
    """Of an early exit, unless the streams of `runtime` do both stages themselves."""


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


def _mismatch(results: Sequence[dict[str, Array]], expected: Array, precision: str) -> str:
    """How results differ from the expected probabilities, if that is more than the precision allows."""
    if not all(np.isfinite(values).all() for result in results for values in result.values()):
        return "it gives NaN"
    probabilities = np.concatenate([result["probabilities"] for result in results])
    error = np.abs(probabilities - expected)
    largest_allowed, mean_allowed = _TOLERANCE[precision]
    if error.max() <= largest_allowed and error.mean() <= mean_allowed:
        return ""
    dice = [each for pair in zip(probabilities, expected, strict=True) for each in mask_agreement(*pair)]
    return f"probabilities differ by up to {error.max():.3g}, mask Dice is {min(dice, default=1):.3f}"


def check_against_cpu(runtime: Runtime, config: SessionConfig) -> None:
    """This is also each stream's first run, in which a missing library or a full GPU shows."""
    spec = config.model.spec
    images = probe_inputs(_PROBES, spec)
    batches = [images[start : start + config.batch] for start in range(0, _PROBES, config.batch)]
    results_of_streams = [[stream(batch) for batch in batches] for stream in runtime.streams]
    single = dataclasses.replace(config, batch=1, concurrent=False, region=None)
    cpu = open_backend(single, next(filter(installed, BACKENDS["cpu"])), "cpu").streams[0]
    expected = np.concatenate([cpu(image[None])["probabilities"] for image in images])
    for results in results_of_streams:
        if mismatch := _mismatch(results, expected, spec.precision):
            raise UctkError(
                f"{runtime.backend} on the GPU does not match the CPU in {spec.precision}: {mismatch}. "
                "Export at a higher precision, or use another --backend."
            )


def _open_checked(config: SessionConfig, backend: str, device: str) -> Runtime:
    try:
        runtime = open_backend(config, backend, device)
        if device == "cuda":
            check_against_cpu(runtime, config)
    except UctkError:
        raise
    except Exception as error:  # A broken installation or driver can raise anything.
        raise UctkError(f"{backend} failed on {device}: {first_line(error)}. Run `uctk doctor`.") from error
    return runtime


def _open(config: SessionConfig, settings: RuntimeSettings, backend: str, device: str) -> Chosen:
    feeds_gpu = device == "cuda" and config.concurrent
    if feeds_gpu:
        sleep_while_waiting()
    config = dataclasses.replace(config, batch=settings.batch_size or (GPU_BATCH if feeds_gpu else 1))
    if config.can_exit is None or (backend == "openvino" and config.batch == 1):
        return Chosen(_open_checked(config, backend, device), config)
    # The images that go on are gathered from several batches, and start again from their pixels. To go on
    # from the encoder's maps, those of every image would have to leave the GPU and cross the host.
    first_pass = dataclasses.replace(config, draws=1, plain=True, can_exit=None)
    all_passes = dataclasses.replace(config, outputs=CORE_OUTPUTS, can_exit=None)
    return Chosen(
        _open_checked(all_passes, backend, device), config, _open_checked(first_pass, backend, device)
    )


def candidates(settings: RuntimeSettings) -> list[tuple[Backend, str]]:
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
        raise UctkError(f"No GPU backend is installed. Run pip install '.[{extra_for('tensorrt')}]'.")
    if not options:
        raise UctkError(f"The {settings.backend} backend does not run on {settings.device}.")
    return options


def _first_that_works(config: SessionConfig, settings: RuntimeSettings) -> Chosen:
    *preferred, last = candidates(settings)
    for backend, device in preferred:
        try:
            return _open(config, settings, backend, device)
        except UctkError as error:
            # Only its text is logged: a handler that kept the error would keep its GPU memory too.
            log.warning("Passing over %s on %s. %s", backend, device, str(error))
    return _open(config, settings, *last)


def choose(config: SessionConfig, settings: RuntimeSettings) -> Chosen:
    """Only `auto` ever falls back, and it says so."""
    chosen = _first_that_works(config, settings)
    runtime = chosen.runtime
    if "auto" in (settings.backend, settings.device):
        log.info("Running with %s on %s.", runtime.backend, runtime.device)
    if runtime.device == "cuda" and config.model.spec.precision == "fp32":
        log.info("This model is fp32, which leaves the tensor cores idle. Export it with --precision fp16.")
    return chosen

"""Builds TensorRT engines and caches them. One API serves TensorRT 10.12 and later, and 11."""

import dataclasses
import functools
import logging
import platform
from collections.abc import Callable
from pathlib import Path
from typing import Any

from uctk.core.errors import UctkError, require
from uctk.core.files import cache_folder
from uctk.core.int8_weights import unpack
from uctk.core.model_file import ModelFile
from uctk.inference.backends import cache
from uctk.inference.backends.cuda import Cuda
from uctk.inference.backends.gpu import extra_for
from uctk.inference.backends.session import GPU_BATCH, SessionConfig

log = logging.getLogger(__name__)

OLDEST_VERSION = (10, 12)


def load_tensorrt() -> Any:
    trt = require("tensorrt", extra_for("tensorrt"), "The tensorrt backend")
    if tuple(map(int, trt.__version__.split(".")[:2])) < OLDEST_VERSION:
        raise UctkError(f"TensorRT {trt.__version__} is too old. Install 10.12 or later.")
    return trt


@functools.cache
def logger(trt: Any) -> Any:
    """TensorRT keeps its first logger for the life of the process. Some causes appear only there."""

    class Recorder(trt.ILogger):  # type: ignore[misc]
        def __init__(self) -> None:
            trt.ILogger.__init__(self)
            self.errors: list[str] = []

        def log(self, severity: Any, message: str) -> None:
            if int(severity) <= int(trt.ILogger.Severity.ERROR):
                self.errors.append(" ".join(message.split()))

    return Recorder()


def failure(trt: Any, action: str) -> UctkError:
    errors = logger(trt).errors
    cause = " | ".join(errors[-3:]) or "it gave no reason"
    errors.clear()
    return UctkError(f"TensorRT could not {action}: {cause}")


def profiles(config: SessionConfig) -> list[dict[str, tuple[int, ...]]]:
    """The input shapes of each profile of the engine that runs `config`.

    One engine serves all the usual ways of running a model: one image or a batch, with one draw or with
    the model's own number. Each profile has fixed shapes, so no kernel is chosen for a size that never runs.
    """
    usual = [
        dataclasses.replace(config, batch=batch, draws=draws).shapes
        for batch in (1, GPU_BATCH)
        for draws in sorted({1, config.model.spec.draws})
    ]
    return usual if config.shapes in usual else [config.shapes]


def engine_graph(model: ModelFile) -> bytes:
    """An int8 file has its other layers in fp32, for CPUs. Here they get fp16, and so the tensor cores."""
    proto = unpack(model.proto)
    if model.spec.precision == "int8":
        from uctk.inference.graph.half import to_half

        proto = to_half(proto)
    return bytes(proto.SerializeToString())


def _parse(trt: Any, builder: Any, model: ModelFile) -> tuple[Any, Any]:
    """The network, strongly typed so that the file decides the precision, and what owns its weights."""
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, logger(trt))
    if not parser.parse(engine_graph(model)):
        logger(trt).errors += [str(parser.get_error(index)) for index in range(parser.num_errors)]
        raise failure(trt, "parse the model")
    return network, parser


def _attach_timing_cache(builder_config: Any, timings: bytes) -> Any:
    """An empty cache takes the place of one that this TensorRT or this device refuses."""
    for content in (timings, b""):
        timing_cache = builder_config.create_timing_cache(content)
        if timing_cache is not None and builder_config.set_timing_cache(timing_cache, False):
            return timing_cache
    return None


def build_engine(
    trt: Any, config: SessionConfig, timings: bytes = b"", target: Callable[[Any], None] | None = None
) -> tuple[bytes, bytes]:
    """An engine with all of the model's outputs, and the updated timing cache.

    `target` may alter the builder's configuration, to build for another GPU.
    """
    builder = trt.Builder(logger(trt))
    network, _parser = _parse(trt, builder, config.model)
    builder_config = builder.create_builder_config()
    builder_config.clear_flag(trt.BuilderFlag.TF32)  # fp32 means fp32 on every GPU.
    for shapes in profiles(config):
        profile = builder.create_optimization_profile()
        for name, shape in shapes.items():
            profile.set_shape(name, shape, shape, shape)
        if builder_config.add_optimization_profile(profile) < 0:
            raise failure(trt, "add a profile")
    timing_cache = _attach_timing_cache(builder_config, timings)
    if target:
        target(builder_config)
    engine = builder.build_serialized_network(network, builder_config)
    if engine is None:
        raise failure(trt, "build the engine")
    updated = None if timing_cache is None else timing_cache.serialize()
    return bytes(engine), b"" if updated is None else bytes(updated)


def _machine() -> tuple[str, ...]:
    return Cuda().device_name(), load_tensorrt().__version__, platform.system(), platform.machine()


def _engine_name(config: SessionConfig) -> str:
    return f"{cache.key(_machine(), config.model.graph_hash, profiles(config))}.engine"


def engine_path(config: SessionConfig) -> Path:
    return cache_folder() / _engine_name(config)


def cached_engine(config: SessionConfig, rebuild: bool = False) -> bytes:
    """The engine for this model, GPU and TensorRT, built now if the cache lacks it."""
    name = _engine_name(config)
    if not rebuild and (engine := cache.read(name)):
        return engine
    log.info("Building a TensorRT engine for %s. This happens once and can take minutes.", _machine()[0])
    timings_name = f"{cache.key(_machine())}.timings"
    engine, timings = build_engine(load_tensorrt(), config, cache.read(timings_name) or b"")
    try:
        cache.write(name, engine)
        cache.write(timings_name, timings)
    except OSError as error:
        log.warning("The engine cannot be cached (%s). Set UCTK_CACHE to a folder that you can write.", error)
    return engine

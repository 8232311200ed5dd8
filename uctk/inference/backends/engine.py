"""Builds TensorRT engines and caches them. One API serves TensorRT 10.12 and later, and 11."""

import functools
import logging
import platform
from collections.abc import Callable
from pathlib import Path
from typing import Any

from uctk.core.errors import UctkError, require
from uctk.core.files import cache_folder
from uctk.inference.backends import cache
from uctk.inference.backends.cuda import Cuda
from uctk.inference.backends.session import SessionConfig

log = logging.getLogger(__name__)

OLDEST_VERSION = (10, 12)


def load_tensorrt() -> Any:
    trt = require("tensorrt", "tensorrt", "The tensorrt backend")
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
    errors, logger(trt).errors = logger(trt).errors, []
    return UctkError(f"TensorRT could not {action}: {' | '.join(errors[-3:]) or 'it gave no reason'}")


def build_engine(
    trt: Any, config: SessionConfig, timings: bytes = b"", target: Callable[[Any], None] | None = None
) -> tuple[bytes, bytes]:
    """An engine for 1 to `config.batch` images, and the updated timing cache.

    The network is strongly typed, so the file decides the precision. `target` may alter the
    builder's configuration, to build for another GPU.
    """
    builder = trt.Builder(logger(trt))
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser, graph = trt.OnnxParser(network, logger(trt)), config.graph()
    if not parser.parse(graph):
        logger(trt).errors += [str(parser.get_error(i)) for i in range(parser.num_errors)]
        raise failure(trt, "parse the model")
    builder_config = builder.create_builder_config()
    builder_config.clear_flag(trt.BuilderFlag.TF32)  # fp32 means fp32 on every GPU.
    profile = builder.create_optimization_profile()
    for name, shape in config.shapes.items():
        profile.set_shape(name, (1, *shape[1:]) if name == "image" else shape, shape, shape)
    if builder_config.add_optimization_profile(profile) < 0:
        raise failure(trt, "add the batch profile")
    known = builder_config.create_timing_cache(timings)
    if known is None or not builder_config.set_timing_cache(known, False):  # damaged, or from another device
        known = builder_config.create_timing_cache(b"")
        if known is not None and not builder_config.set_timing_cache(known, False):
            known = None
    if target:
        target(builder_config)
    engine = builder.build_serialized_network(network, builder_config)
    if engine is None:
        raise failure(trt, "build the engine")
    updated = None if known is None else known.serialize()
    return bytes(engine), b"" if updated is None else bytes(updated)


def _machine() -> tuple[str, ...]:
    return Cuda().device_name(), load_tensorrt().__version__, platform.system(), platform.machine()


def engine_path(config: SessionConfig) -> Path:
    name = cache.key(_machine(), config.model.graph_hash, config.shapes, config.outputs)
    return cache_folder() / f"{name}.engine"


def cached_engine(config: SessionConfig, rebuild: bool = False) -> bytes:
    """The engine for this model, GPU and TensorRT, built now if the cache lacks it."""
    name = engine_path(config).name
    if not rebuild and (engine := cache.read(name)):
        return engine
    log.info("Building a TensorRT engine for %s. This happens once and can take minutes.", _machine()[0])
    timings_name = f"{cache.key(_machine())}.timings"
    engine, timings = build_engine(load_tensorrt(), config, cache.read(timings_name) or b"")
    cache.write(name, engine)
    cache.write(timings_name, timings)
    return engine

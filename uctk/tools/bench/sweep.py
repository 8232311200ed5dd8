"""The model-only timings: each method, at each batch size and number of passes."""

import contextlib
import gc
import itertools
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from uctk.core.errors import first_line
from uctk.core.model_file import ModelFile
from uctk.core.parallel import Progress, silent
from uctk.data.simulate import probe_inputs
from uctk.inference.backends.choose import BACKENDS, check_against_cpu, installed, open_backend
from uctk.inference.backends.gpu import find_gpu
from uctk.inference.backends.session import GPU_BATCH, SessionConfig
from uctk.settings import BenchSettings
from uctk.tools.bench.baselines import Baselines
from uctk.tools.bench.timing import Entry, interleave

PROBES = 16
_GPU_SETTINGS = ((1, 1), (GPU_BATCH, 1), (32, 1), (GPU_BATCH, 3))
"""Batch sizes and multiples of the model's passes, the most telling first."""


def passes_of(config: SessionConfig) -> int:
    return config.draws * config.model.spec.passes_per_draw


def _release_gpu_memory() -> None:
    gc.collect()
    if torch := sys.modules.get("torch"):
        with contextlib.suppress(RuntimeError):  # After some failures CUDA refuses every call.
            torch.cuda.empty_cache()


def _stream(config: SessionConfig, backend: str, device: str) -> Any:
    runtime = open_backend(config, backend, device)
    if device == "cuda" and config.batch == 1:
        check_against_cpu(runtime, config)
    return runtime.streams[0]


class Sweep:
    def __init__(
        self, variants: dict[str, ModelFile], baselines: Baselines | None, config: SessionConfig
    ) -> None:
        """`variants` is the model in each precision, and `config` has the model as it came."""
        self._variants = variants
        self._baselines = baselines
        self._config = config
        self._images = probe_inputs(PROBES, config.model.spec)

    def _methods(self, config: SessionConfig, device: str) -> Iterator[tuple[str, Callable[[], Any]]]:
        """Names, and what sets each method up."""
        if self._baselines:
            yield from self._baselines.methods(config, device)
        for backend in filter(installed, BACKENDS[device]):
            for precision, model in self._variants.items():
                if precision != "int8" or backend in ("openvino", "tensorrt"):
                    session = SessionConfig(model, config.draws, config.batch)
                    yield f"uctk {backend} {precision}", partial(_stream, session, backend, device)

    def _set_up(self, name: str, make: Callable[[], Any], config: SessionConfig) -> Entry:
        entry = Entry(name, config.batch, passes_of(config))
        batches = [
            self._images.take(range(start, start + config.batch), axis=0, mode="wrap")
            for start in range(PROBES)
        ]
        try:
            method = make()
            entry.call = lambda count: method(batches[count % PROBES])
        except Exception as error:  # Each library reports a full GPU in its own way.
            entry.failure = first_line(error)
        return entry

    def on_cpu(self, settings: BenchSettings, progress: Progress) -> Iterator[Entry]:
        entries = [
            self._set_up(name, make, self._config) for name, make in self._methods(self._config, "cpu")
        ]
        interleave(entries, settings.seconds or 5, progress)
        yield from entries

    def _build_engines(self) -> None:
        from uctk.inference.backends.engine import cached_engine

        for (batch, multiple), model in itertools.product(_GPU_SETTINGS, self._variants.values()):
            with contextlib.suppress(Exception):  # The sweep meets the error again, and reports it.
                cached_engine(SessionConfig(model, self._config.draws * multiple, batch))

    def _time_alone(self, name: str, make: Callable[[], Any], config: SessionConfig, seconds: float) -> Entry:
        before = find_gpu()
        entry = self._set_up(name, make, config)
        interleave([entry], seconds, silent)
        if before and (after := find_gpu()):
            entry.gpu_memory_mb = after.used_mb - before.used_mb
            entry.sm_clock_mhz = after.sm_clock_mhz
        entry.call = None
        _release_gpu_memory()
        return entry

    def on_gpu(self, settings: BenchSettings, progress: Progress) -> Iterator[Entry]:
        """One method is on the GPU at a time: together they would not fit a T4.

        Those left when the time limit is reached come back untimed. Building engines does not count.
        """
        if installed("tensorrt"):
            self._build_engines()
        configs = [
            SessionConfig(self._config.model, self._config.draws * multiple, batch)
            for batch, multiple in _GPU_SETTINGS
        ]
        methods = [(name, make, config) for config in configs for name, make in self._methods(config, "cuda")]
        deadline = time.monotonic() + settings.time_limit
        for done, (name, make, config) in enumerate(methods, start=1):
            if time.monotonic() < deadline:
                yield self._time_alone(name, make, config, settings.seconds or 1)
            else:
                yield Entry(name, config.batch, passes_of(config))
            progress("timing", done, len(methods))

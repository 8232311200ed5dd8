"""The API behind `uctk bench`."""

import contextlib
import gc
import itertools
import logging
import platform
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from uctk.core.errors import UctkError
from uctk.core.files import PathLike, write_image
from uctk.core.model_file import ModelFile
from uctk.core.parallel import Progress, cores, silent
from uctk.core.records import Array
from uctk.data.datasets.discover import discover
from uctk.data.readers.scans import format_of
from uctk.data.simulate import phantom, probe_inputs
from uctk.export.exporter import convert, sample_images, with_split
from uctk.export.graph.half import to_single
from uctk.export.quantise import without_quantisation
from uctk.inference.backends.choose import BACKENDS, check_against_cpu, installed, open_backend
from uctk.inference.backends.gpu import find_gpu
from uctk.inference.backends.session import GPU_BATCH, SessionConfig
from uctk.score.folders import score_folder
from uctk.settings import BenchSettings, InputSettings, RuntimeSettings
from uctk.tools.bench.baselines import Baselines, loop_script
from uctk.tools.bench.timing import Entry, interleave
from uctk.tools.doctor import versions

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
_PROBES, _SIMULATED_FILES, _LOOP_FILES = 16, 200, 8
_GPU_SWEEP = ((1, 1), (GPU_BATCH, 1), (32, 1), (GPU_BATCH, 3))
"""Batch sizes and multiples of the model's passes, the most telling first."""


def _variants(model: ModelFile, settings: BenchSettings) -> dict[str, ModelFile]:
    """The model in each precision. The others are for timing only: their accuracy is not checked."""
    variants: dict[str, ModelFile] = {model.spec.precision: model}
    if not settings.baselines:
        return variants
    spec = replace(model.spec, precision="fp32", calibration=None, adaptive_calibration=None)
    if "fp32" not in variants:
        proto = to_single(without_quantisation(model.proto))
        variants = {"fp32": with_split(proto, spec, spec.split.deepest if spec.split else ())} | variants
    exact = ModelFile(variants["fp32"].proto, replace(spec, split=variants["fp32"].spec.split))
    images = (
        sample_images(settings.images, spec)[:_PROBES] if settings.images else probe_inputs(_PROBES, spec)
    )
    if "fp16" not in variants and find_gpu():
        variants["fp16"] = convert(exact, "fp16", images)
    if "int8" not in variants and installed("openvino"):
        with contextlib.suppress(UctkError):  # It has no layer that int8 would speed up.
            variants["int8"] = convert(exact, "int8", images)
    return variants


def _passes(config: SessionConfig) -> int:
    return config.draws * config.model.spec.passes_per_draw


def _entry(name: str, make: Callable[[], Any], config: SessionConfig, images: Array) -> Entry | None:
    """Set a method up and run it once. One that cannot run here is named and left out."""
    batches = [
        images[[(start + i) % len(images) for i in range(config.batch)]] for start in range(len(images))
    ]
    before = find_gpu()
    try:
        if (method := make()) is None:
            return None
        method(batches[-3])
    except (UctkError, RuntimeError) as error:  # torch reports a full GPU as a RuntimeError.
        log.warning("%s at batch %d is left out: %s", name, config.batch, error)
        return None
    after = find_gpu()
    memory = after.used_mb - before.used_mb if before and after else None
    return Entry(
        name, lambda count: method(batches[count % len(batches)]), config.batch, _passes(config), memory
    )


def _stream(config: SessionConfig, backend: str, device: str, check: bool) -> Any:
    runtime = open_backend(config, backend, device)
    if check:
        check_against_cpu(runtime, config)
    return runtime.streams[0]


def _methods(
    variants: dict[str, ModelFile], config: SessionConfig, baselines: Baselines | None, device: str
) -> Iterator[tuple[str, Callable[[], Any]]]:
    if baselines:
        yield from baselines.methods(config, device)
    check = config.batch == 1 and device == "cuda"
    for backend in filter(installed, BACKENDS[device]):
        for precision, model in variants.items():
            if precision != "int8" or backend in ("openvino", "tensorrt"):
                session = SessionConfig(model, config.draws, config.batch)
                yield f"uctk {backend} {precision}", partial(_stream, session, backend, device, check)


def _folder_entries(
    variants: dict[str, ModelFile],
    baselines: Baselines | None,
    device: Any,
    settings: BenchSettings,
    scratch: Path,
) -> list[Entry]:
    """Whole runs of `score_folder`, loading and compiling included, beside a script with a loaded model."""
    folder = Path(settings.images or scratch / "images")
    outputs = (scratch / str(number) for number in itertools.count())
    if not settings.images:
        for seed in range(_SIMULATED_FILES):
            write_image(folder / f"{seed}.jpg", phantom(seed)[0])
    items = discover(folder, InputSettings()).items
    if any(format_of(item.name) != "image" for item in items):
        raise UctkError(f"bench compares on still images, and {folder} has other files too.")
    file = variants.get("fp32") or next(iter(variants.values()))
    config = SessionConfig(file, file.spec.draws_for(settings.passes))
    entries = []
    if baselines:
        name, make = next(baselines.methods(config, device))
        loop = make()
        files = [item.path for item in items[:: -(-len(items) // _LOOP_FILES)]]

        def script(_: int) -> None:
            loop_script(loop, file.spec, files, next(outputs))

        entries.append(Entry(f"{name} script", script, len(files), _passes(config)))

    def score(path: Path, adaptive: bool, _: int) -> None:
        runtime = RuntimeSettings(_passes(config), device=device, adaptive=adaptive)
        score_folder(folder, next(outputs), path, runtime=runtime)

    for precision, model in variants.items():
        if device == "cpu" or precision == "fp16" or len(variants) == 1:
            path = scratch / f"{precision}.onnx"
            model.write(path)
            name = f"uctk score {precision}"
            entries.append(Entry(name, partial(score, path, False), len(items), _passes(config)))
            if device == "cpu" and config.draws > 1:
                entries.append(
                    Entry(f"{name} --adaptive", partial(score, path, True), len(items), _passes(config))
                )
    return entries


def _with_ratios(results: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The plain loop comes first, where there is one."""
    loop = results[0]["images_per_second"] if results and " loop" in results[0]["name"] else None
    return [result | {"times_the_loop": loop and result["images_per_second"] / loop} for result in results]


def _release_gpu_memory(device: str) -> None:
    if device == "cuda" and "torch" in sys.modules:
        gc.collect()
        sys.modules["torch"].cuda.empty_cache()


def _build_engines(variants: dict[str, ModelFile], draws: int) -> None:
    """Ahead of the sweep and its time limit. They are cached, so only the first run waits."""
    from uctk.inference.backends.engine import cached_engine

    for (batch, multiple), model in itertools.product(_GPU_SWEEP, variants.values()):
        with contextlib.suppress(UctkError):  # The sweep meets the error again, and reports it.
            cached_engine(SessionConfig(model, draws * multiple, batch))


def benchmark(
    model: PathLike | None = None, settings: BenchSettings = BenchSettings(), progress: Progress = silent
) -> dict[str, Any]:
    """Model-only latency and whole-folder speed, with the machine and the versions."""
    file, gpu = ModelFile.read(model), find_gpu()
    if settings.device == "cuda" and gpu is None:
        raise UctkError("CUDA was asked for, but there is no GPU. Run `uctk doctor`.")
    device = "cuda" if gpu and settings.device != "cpu" else "cpu"
    baselines = Baselines.of(file.spec, settings) if settings.baselines else None
    variants, draws = _variants(file, settings), file.spec.draws_for(settings.passes)
    images = probe_inputs(_PROBES, file.spec)
    latency: list[dict[str, Any]] = []
    skipped = []
    if device == "cuda" and installed("tensorrt"):
        _build_engines(variants, draws)
    started = time.monotonic()
    for batch, multiple in _GPU_SWEEP if device == "cuda" else _GPU_SWEEP[:1]:
        config = SessionConfig(file, draws * multiple, batch)
        entries = []
        _release_gpu_memory(device)
        for name, make in _methods(variants, config, baselines, device):
            if device == "cuda" and time.monotonic() - started > settings.time_limit:
                skipped.append(f"{name}, batch {batch}, {_passes(config)} passes")
            elif entry := _entry(name, make, config, images):
                entries.append(entry)
            _release_gpu_memory(device)
        seconds = settings.seconds or (1 if device == "cuda" else 5)
        latency += _with_ratios(interleave(entries, seconds, progress))
        gpu = find_gpu()  # Its clocks under load.
    folder = []
    if settings.folder:
        with tempfile.TemporaryDirectory() as scratch:
            entries = _folder_entries(variants, baselines, device, settings, Path(scratch))
            folder = _with_ratios(interleave(entries, 0, progress, rounds=3, warm_up=False))
    member = file.spec.members[0]
    return {
        "format_version": FORMAT_VERSION,
        "model": {
            "hash": file.hash,
            "arch": member.arch,
            "encoder": member.encoder,
            "title": member.title,
            "size": file.spec.size,
        },
        "device": device,
        "machine": {
            "cpu": platform.processor() or platform.machine(),
            "cores": cores(),
            "gpu": gpu and asdict(gpu),
        },
        "versions": versions(),
        "latency": latency,
        "folder": folder,
        "skipped_for_time": skipped,
    }

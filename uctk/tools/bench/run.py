"""The API behind `uctk bench`."""

import contextlib
import gc
import itertools
import logging
import platform
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from uctk.core.errors import UctkError, require
from uctk.core.files import PathLike, write_image
from uctk.core.model_file import ModelFile
from uctk.core.parallel import Progress, cores, silent
from uctk.core.records import UInt8Array
from uctk.data.datasets.discover import discover
from uctk.data.readers.scans import format_of
from uctk.data.simulate import phantom, probe_images
from uctk.inference.backends.choose import BACKENDS, check_against_cpu, installed, open_backend
from uctk.inference.backends.gpu import find_gpu
from uctk.inference.backends.session import GPU_BATCH, SessionConfig
from uctk.score.folders import score_folder
from uctk.settings import BenchSettings, InputSettings, RuntimeSettings
from uctk.tools.bench.timing import Entry, interleave
from uctk.tools.doctor import versions

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
LOOP, LOOP_SCRIPT = "PyTorch loop", "PyTorch loop script"
_PROBES, _SIMULATED_FILES, _LOOP_FILES = 16, 200, 8
_GPU_SWEEP = ((1, 1), (GPU_BATCH, 1), (32, 1), (GPU_BATCH, 3))
"""Batch sizes and multiples of the model's passes, the most telling first."""


def _variants(model: ModelFile, settings: BenchSettings) -> dict[str, ModelFile]:
    """The model in each precision. The others are for timing only: their accuracy is not checked."""
    variants: dict[str, ModelFile] = {model.spec.precision: model}
    if not any(map(installed, ("openvino", "onnxruntime", "tensorrt"))) and find_gpu():
        # torch reads only the file's weights, so for it the spec alone sets the precision.
        return {p: ModelFile(model.proto, replace(model.spec, precision=p)) for p in ("fp32", "fp16")}
    if not (settings.baselines and installed("onnxscript") and installed("openvino")):
        return variants
    from uctk.export.exporter import convert, sample_images
    from uctk.export.trace import trace
    from uctk.nn.graph import restore_graph

    graph, spec = (
        restore_graph(model),
        replace(model.spec, precision="fp32", calibration=None, adaptive_calibration=None),
    )
    exact = variants.get("fp32") or ModelFile(trace(graph, spec), spec)
    images = (
        sample_images(settings.images, spec)[:_PROBES]
        if settings.images
        else probe_images(_PROBES, spec.channels, spec.size)
    )
    wanted: list[Any] = ["fp16"] * (find_gpu() is not None) + ["int8"] * installed("openvino")
    return (
        {"fp32": exact}
        | {p: convert(exact, graph, p, images) for p in wanted if p not in variants}
        | variants
    )


def _entry(name: str, make: Callable[[], Any], config: SessionConfig, images: UInt8Array) -> Entry | None:
    """Set a way up and run it once. One that cannot run here is named and left out."""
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
        name, lambda count: method(batches[count % len(batches)]), config.batch, config.draws, memory
    )


def _stream(config: SessionConfig, backend: str, device: str, check: bool) -> Any:
    runtime = open_backend(config, backend, device)
    if check:
        check_against_cpu(runtime, config)
    return runtime.streams[0]


def _methods(
    variants: dict[str, ModelFile], config: SessionConfig, network: Any, device: str
) -> Iterator[tuple[str, Callable[[], Any]]]:
    first = config.batch == 1
    if network is not None:
        from uctk.tools.bench.baselines import Plain, in_torch, tiled_onnx, with_baal

        assert config.dropout is not None
        run = partial(in_torch, dropout=config.dropout, device=device)
        yield LOOP, partial(run, Plain(network, False))
        if first:
            yield f"{LOOP}, channels-last", partial(run, Plain(network, False), channels_last=True)
            yield "Baal's cached passes", partial(with_baal, network, config.dropout, device)
            for name, method in tiled_onnx(network, config, device).items():
                yield name, partial(lambda ready: ready, method)
        half = device == "cuda"
        yield (
            "tiled PyTorch" + ", fp16" * half,
            partial(run, Plain(network, True), channels_last=True, half=half),
        )
    for backend in filter(installed, BACKENDS[device]):
        for precision, model in variants.items():
            if precision != "int8" or backend in ("openvino", "tensorrt"):
                own = SessionConfig(model, config.draws, config.batch)
                yield (
                    f"uctk {backend} {precision}",
                    partial(_stream, own, backend, device, first and device == "cuda"),
                )


def _folder_entries(
    variants: dict[str, ModelFile], network: Any, device: Any, settings: BenchSettings, scratch: Path
) -> list[Entry]:
    """Whole runs of `score_folder`, loading and compiling included, beside a script with a loaded model."""
    folder, counter = Path(settings.images or scratch / "images"), itertools.count()
    for seed in range(0 if settings.images else _SIMULATED_FILES):
        write_image(folder / f"{seed}.jpg", phantom(seed)[0])
    items = discover(folder, InputSettings()).items
    if any(format_of(item.name) != "image" for item in items):
        raise UctkError(f"bench compares on still images, and {folder} has other files too.")
    config = SessionConfig(
        next(iter(variants.values())), settings.passes or next(iter(variants.values())).spec.passes
    )
    entries = []
    if network is not None and config.dropout is not None:
        from uctk.tools.bench.baselines import Plain, in_torch, loop_script

        method, files = (
            in_torch(Plain(network, False), config.dropout, device),
            [item.path for item in items[:: -(-len(items) // _LOOP_FILES)]],
        )
        entries.append(
            Entry(
                LOOP_SCRIPT,
                lambda _: loop_script(method, config.model.spec, files, scratch / str(next(counter))),
                len(files),
                config.draws,
            )
        )

    def score(path: Path, adaptive: bool, _: int) -> None:
        score_folder(
            folder,
            scratch / str(next(counter)),
            path,
            runtime=RuntimeSettings(config.draws, device=device, adaptive=adaptive),
        )

    for precision, model in variants.items():
        if device == "cpu" or precision == "fp16" or len(variants) == 1:
            model.write(scratch / f"{precision}.onnx")
            for adaptive in (False, True) if device == "cpu" and config.draws > 1 else (False,):
                name = f"uctk score {precision}" + " --adaptive" * adaptive
                entries.append(
                    Entry(
                        name,
                        partial(score, scratch / f"{precision}.onnx", adaptive),
                        len(items),
                        config.draws,
                    )
                )
    return entries


def _with_ratios(results: list[dict[str, Any]], baseline: str) -> list[dict[str, Any]]:
    loop = next((result["images_per_second"] for result in results if result["name"] == baseline), None)
    return [result | {"times_the_loop": loop and result["images_per_second"] / loop} for result in results]


def _release_gpu_memory(network: Any, device: str) -> None:
    if network is not None and device == "cuda":
        gc.collect()
        require("torch", "train", "bench").cuda.empty_cache()


def _build_engines(variants: dict[str, ModelFile], passes: int) -> None:
    """Ahead of the sweep and its time limit. They are cached, so only the first run waits."""
    from uctk.inference.backends.engine import cached_engine

    for (batch, multiple), model in itertools.product(_GPU_SWEEP, variants.values()):
        with contextlib.suppress(UctkError):  # The sweep meets the error again, and reports it.
            cached_engine(SessionConfig(model, passes * multiple, batch))


def benchmark(
    model: PathLike | None = None, settings: BenchSettings = BenchSettings(), progress: Progress = silent
) -> dict[str, Any]:
    """Model-only latency and whole-folder speed, with the machine and the versions."""
    file, gpu = ModelFile.read(model), find_gpu()
    if settings.device == "cuda" and gpu is None:
        raise UctkError("CUDA was asked for, but there is no GPU. Run `uctk doctor`.")
    device, network = "cuda" if gpu and settings.device != "cpu" else "cpu", None
    if settings.baselines and installed("segmentation_models_pytorch"):
        from uctk.tools.bench.baselines import plain_network

        network = plain_network(file.spec, Path(settings.checkpoint) if settings.checkpoint else None)
    elif settings.baselines:
        log.warning("The baselines need the `train` extra, so only uctk is timed.")
    variants, passes = _variants(file, settings), settings.passes or file.spec.passes
    images, latency, skipped = probe_images(_PROBES, file.spec.channels, file.spec.size), [], []
    if device == "cuda" and installed("tensorrt"):
        _build_engines(variants, passes)
    started = time.monotonic()
    for batch, multiple in _GPU_SWEEP if device == "cuda" else _GPU_SWEEP[:1]:
        config, entries = SessionConfig(file, passes * multiple, batch), []
        _release_gpu_memory(network, device)
        for name, make in _methods(variants, config, network, device):
            if device == "cuda" and time.monotonic() - started > settings.time_limit:
                skipped.append(f"{name}, batch {batch}, {config.draws} passes")
            elif entry := _entry(name, make, config, images):
                entries.append(entry)
            _release_gpu_memory(network, device)
        seconds = settings.seconds or (1 if device == "cuda" else 5)
        latency += _with_ratios(interleave(entries, seconds, progress), LOOP)
        gpu = find_gpu()  # Its clocks under load.
    folder = []
    if settings.folder:
        with tempfile.TemporaryDirectory() as scratch:
            entries = _folder_entries(variants, network, device, settings, Path(scratch))
            folder = _with_ratios(interleave(entries, 0, progress, rounds=3, warm_up=False), LOOP_SCRIPT)
    member = file.spec.members[0]
    return {
        "format_version": FORMAT_VERSION,
        "model": {"hash": file.hash, "arch": member.arch, "encoder": member.encoder, "size": file.spec.size},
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

"""The API behind `uctk bench`."""

import contextlib
import itertools
import logging
import platform
import tempfile
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from uctk.core.errors import UctkError
from uctk.core.files import PathLike
from uctk.core.int8_weights import unpack
from uctk.core.model_file import ModelFile
from uctk.core.parallel import Progress, cores, silent
from uctk.core.pictures import write_image
from uctk.data.datasets.discover import discover
from uctk.data.readers.scans import format_of
from uctk.data.simulate import phantom, probe_inputs
from uctk.export.exporter import convert, sample_images, with_split
from uctk.export.quantise import without_quantisation
from uctk.inference.backends.choose import installed
from uctk.inference.backends.gpu import find_gpu
from uctk.inference.backends.session import SessionConfig
from uctk.inference.graph.half import to_single
from uctk.score.folders import score_folder
from uctk.settings import BenchSettings, InputSettings, RuntimeSettings
from uctk.tools.bench.baselines import Baselines, loop_script
from uctk.tools.bench.sweep import PROBES, Sweep, passes_of
from uctk.tools.bench.timing import Entry, interleave
from uctk.tools.doctor import versions

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
_SIMULATED_FILES = 200
_LOOP_FILES = 8


def _variants(model: ModelFile, settings: BenchSettings) -> dict[str, ModelFile]:
    """The model in each precision. The others are for timing only: their accuracy is not checked."""
    variants: dict[str, ModelFile] = {model.spec.precision: model}
    if not settings.baselines:
        return variants
    spec = replace(model.spec, precision="fp32", calibration=None, adaptive_calibration=None)
    if "fp32" not in variants:
        proto = to_single(without_quantisation(unpack(model.proto)))
        variants = {"fp32": with_split(proto, spec, spec.split.deepest if spec.split else ())} | variants
    exact = ModelFile(variants["fp32"].proto, replace(spec, split=variants["fp32"].spec.split))
    images = sample_images(settings.images, spec)[:PROBES] if settings.images else probe_inputs(PROBES, spec)
    if "fp16" not in variants and find_gpu():
        variants["fp16"] = convert(exact, "fp16", images)
    if "int8" not in variants and installed("openvino"):
        with contextlib.suppress(UctkError):  # It has no layer that int8 would speed up.
            variants["int8"] = convert(exact, "int8", images)
    return variants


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

        entries.append(Entry(f"{name} script", len(files), passes_of(config), script))

    def score(path: Path, adaptive: bool, _: int) -> None:
        runtime = RuntimeSettings(passes_of(config), device=device, adaptive=adaptive)
        score_folder(folder, next(outputs), path, runtime=runtime)

    for precision, model in variants.items():
        if device == "cpu" or precision == "fp16" or len(variants) == 1:
            path = scratch / f"{precision}.onnx"
            model.write(path)
            name = f"uctk score {precision}"
            entries.append(Entry(name, len(items), passes_of(config), partial(score, path, False)))
            if config.draws > 1:
                entries.append(
                    Entry(f"{name} --adaptive", len(items), passes_of(config), partial(score, path, True))
                )
    return entries


def _describe(file: ModelFile, device: str) -> dict[str, Any]:
    member = file.spec.members[0]
    gpu = find_gpu()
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
    }


def _add_row(rows: list[dict[str, Any]], entry: Entry, same_batch: bool) -> None:
    """With its speed as a multiple of the plain loop's, which comes first at each setting."""
    row = entry.result()
    rows.append(row)
    first = next(
        other
        for other in rows
        if other["passes"] == entry.passes and (other["batch"] == entry.batch or not same_batch)
    )
    is_loop = " loop" in first["name"] and "channels-last" not in first["name"]
    row["times_the_loop"] = row["images_per_second"] / first["images_per_second"] if is_loop else None


def benchmark(
    model: PathLike | None = None,
    settings: BenchSettings = BenchSettings(),
    progress: Progress = silent,
    keep: Callable[[dict[str, Any]], None] | None = None,
) -> dict[str, Any]:
    """Model-only latency and whole-folder speed, with the machine and the versions.

    `keep` is given the results so far each time that they grow, so that a crash loses none.
    """
    file = ModelFile.read(model)
    has_gpu = find_gpu() is not None
    if settings.device == "cuda" and not has_gpu:
        raise UctkError("CUDA was asked for, but there is no GPU. Run `uctk doctor`.")
    device = "cuda" if has_gpu and settings.device != "cpu" else "cpu"
    baselines = Baselines.of(file.spec, settings) if settings.baselines else None
    variants = _variants(file, settings)
    results = _describe(file, device)
    results.update(latency=[], folder=[], failed=[], skipped_for_time=[])

    def record(table: str, entry: Entry) -> None:
        if entry.failure:
            log.warning("%s is left out: %s", entry.title, entry.failure)
            results["failed"].append(f"{entry.title}: {entry.failure}")
        elif entry.seconds:
            _add_row(results[table], entry, same_batch=table == "latency")
        else:
            results["skipped_for_time"].append(entry.title)
        if keep:
            keep(results)

    sweep = Sweep(variants, baselines, SessionConfig(file, file.spec.draws_for(settings.passes)))
    for entry in sweep.on_gpu(settings, progress) if device == "cuda" else sweep.on_cpu(settings, progress):
        record("latency", entry)
    if settings.folder:
        with tempfile.TemporaryDirectory() as scratch:
            entries = _folder_entries(variants, baselines, device, settings, Path(scratch))
            interleave(entries, 0, progress, rounds=3, warm_up_calls=0)
        for entry in entries:
            record("folder", entry)
    return results

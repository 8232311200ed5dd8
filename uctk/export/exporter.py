"""The steps of an export, in order."""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from uctk.core.errors import UctkError
from uctk.core.files import PathLike
from uctk.core.model_file import ModelFile
from uctk.core.output_file import check_output, output_file
from uctk.core.records import UInt8Array
from uctk.core.spec import Precision, Spec
from uctk.data.datasets.sample import sample_frames
from uctk.data.simulate import probe_images
from uctk.export import parity
from uctk.export.quantise import quantise
from uctk.export.sources import assemble
from uctk.export.trace import trace
from uctk.inference.early_exit import measure_early_exit
from uctk.nn import checkpoint
from uctk.nn.graph import PooledGraph, rewritten
from uctk.nn.unfold import batchnorm_record
from uctk.settings import ExportSettings

log = logging.getLogger(__name__)

_SAMPLE, _FEWEST, _SIMULATED = 96, 4, 16


@dataclass(frozen=True)
class Exported:
    path: Path
    spec: Spec
    """Its provenance holds the results of the checks."""


def sample_images(folder: PathLike, spec: Spec) -> UInt8Array:
    images = sample_frames(folder, _SAMPLE, spec.channels, spec.size, spec.spacing)
    if len(images) < _FEWEST:
        raise UctkError(f"{folder} has {len(images)} usable image(s), and {_FEWEST} are needed.")
    return images


def convert(exact: ModelFile, graph: PooledGraph, precision: Precision, calibration: UInt8Array) -> ModelFile:
    """An fp32 model in another precision, unchecked."""
    spec = replace(exact.spec, precision=precision)
    return ModelFile(quantise(exact, calibration) if precision == "int8" else trace(graph, spec), spec)


def build_model(paths: Sequence[Path], settings: ExportSettings = ExportSettings()) -> ModelFile:
    """A model that has passed its checks, not yet written."""
    if settings.precision == "int8" and not settings.images:
        raise UctkError("int8 needs typical images to calibrate on. Give their folder with --images.")
    spec, networks = assemble([c for path in paths for c in checkpoint.read(path)], settings)
    images = probe_images(_SIMULATED if settings.precision == "fp16" else 1, spec.channels, spec.size)
    if settings.images:
        images = sample_images(settings.images, spec)
    elif settings.precision == "fp16":
        log.info("fp16 is checked on simulated images. Give --images to check it on your own.")

    graph = PooledGraph(spec, [rewritten(network) for network in networks])
    model = exact = ModelFile(trace(graph, spec), spec)
    parity.check_structure(exact)
    checks: dict[str, object] = {"difference_from_torch": parity.check_against_torch(exact, networks)}
    if settings.precision != "fp32":
        used = len(images) // 3 if settings.precision == "int8" else 0
        model = convert(exact, graph, settings.precision, images[:used])
        parity.check_structure(model)
        checks["against_fp32"] = parity.check_precision(model, exact, images[used:])
    early_exit = (
        measure_early_exit(model, spec.passes, images) if settings.images and spec.passes > 1 else None
    )
    model.spec = replace(model.spec, early_exit=early_exit, provenance=spec.provenance | checks)
    model.keep_batchnorm(batchnorm_record(networks))
    return model


def export_model(
    checkpoints: PathLike | Sequence[PathLike], output: PathLike, settings: ExportSettings = ExportSettings()
) -> Exported:
    """Write one model from a checkpoint, or an ensemble from several. A failed check writes nothing."""
    paths = (
        [Path(checkpoints)] if isinstance(checkpoints, str | os.PathLike) else list(map(Path, checkpoints))
    )
    check_output(Path(output), ".onnx", "export", paths)
    model = build_model(paths, settings)
    with output_file(Path(output), "export"):
        model.write(Path(output))
    return Exported(Path(output), model.spec)

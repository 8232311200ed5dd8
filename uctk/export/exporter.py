"""The steps of an export, in order."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx
from msgspec.structs import replace

from uctk.core import int8_weights
from uctk.core.errors import UctkError
from uctk.core.files import PathLike
from uctk.core.model_file import ModelFile
from uctk.core.output_file import check_output, output_file
from uctk.core.records import Array
from uctk.core.spec import Precision, Spec, Split
from uctk.core.split import find_split
from uctk.data.datasets.sample import sample_inputs
from uctk.data.simulate import probe_inputs
from uctk.export import parity
from uctk.export.assemble import assemble, input_spec
from uctk.export.graph.pooling import pooled_graph
from uctk.export.graph.rewrites import rewritten
from uctk.export.members import Prepared
from uctk.export.preprocessing import report_assumptions
from uctk.export.quantise import quantise
from uctk.export.sources.opening import listed, open_sources
from uctk.inference.backends.gpu import find_gpu
from uctk.inference.early_exit import measure_early_exit
from uctk.inference.graph.half import to_half
from uctk.inference.region.measure import measure_region
from uctk.settings import ExportSettings

log = logging.getLogger(__name__)

_SAMPLE, _FEWEST, _SIMULATED = 96, 4, 16


@dataclass(frozen=True)
class Exported:
    path: Path
    spec: Spec
    """Its provenance holds the results of the checks."""


def sample_images(folder: PathLike, spec: Spec) -> Array:
    images = sample_inputs(folder, _SAMPLE, spec)
    if len(images) < _FEWEST:
        raise UctkError(f"{folder} has {len(images)} usable image(s), and {_FEWEST} are needed.")
    return images


def with_split(proto: onnx.ModelProto, spec: Spec, deepest: tuple[str, ...]) -> ModelFile:
    return ModelFile(proto, replace(spec, split=Split(find_split(proto.graph), deepest)))


def convert(exact: ModelFile, precision: Precision, calibration: Array) -> ModelFile:
    """An fp32 model in another precision, unchecked."""
    proto = quantise(exact, calibration) if precision == "int8" else to_half(exact.proto)
    deepest = exact.spec.split.deepest if exact.spec.split else ()
    return with_split(proto, replace(exact.spec, precision=precision), deepest)


def prepare(sources: Any, settings: ExportSettings) -> list[Prepared]:
    """Open each network, and settle its preprocessing."""
    opened = open_sources(sources, settings)
    if settings.match and len(opened) > 1:
        raise UctkError("--match takes one network's masks. For an ensemble, put it in each member's file.")
    members = []
    for source, its_settings in opened:
        if its_settings.match:
            from uctk.export.match import match

            its_settings, figures = match(source, its_settings)
            source.provenance = source.provenance | {"match": figures}
        members.append(Prepared.of(source, its_settings))
    return members


def exact_model(members: list[Prepared], settings: ExportSettings) -> ModelFile:
    """In fp32, checked against its sources."""
    spec = assemble(members, settings)
    proto, deepest = pooled_graph(spec, [rewritten(member.traced.plain) for member in members])
    model = with_split(proto, spec, deepest)
    parity.check_structure(model)
    difference = parity.check_against_sources(model, [parity.Reference(member) for member in members])
    model.spec = replace(model.spec, provenance=spec.provenance | {"difference_from_torch": difference})
    return model


def _reduced(exact: ModelFile, settings: ExportSettings, images: Array | None) -> ModelFile:
    precision = settings.precision or "fp32"
    if images is None:
        log.info("The rounding is checked on simulated images. Give --images to check it on your own.")
        images = probe_inputs(_SIMULATED, exact.spec)
    calibrating = len(images) // 3 if precision == "int8" else 0
    model = exact if precision == "fp32" else convert(exact, precision, images[:calibrating])
    if settings.int8_weights:
        model = ModelFile(int8_weights.pack(model.proto), model.spec)
    parity.check_structure(model)
    figures = parity.check_precision(model, exact, images[calibrating:])
    model.spec = replace(model.spec, provenance=model.spec.provenance | {"against_fp32": figures})
    return model


def _keep_batchnorm(model: ModelFile, members: list[Prepared]) -> None:
    """So that smp members can be trained again from the model file."""
    if any(member.source.encoder for member in members):
        from uctk.export.sources.smp import SmpSource
        from uctk.nn.unfold import batchnorm_record

        networks = [
            m.source.network(m.input.size) if isinstance(m.source, SmpSource) else None for m in members
        ]
        model.keep_batchnorm(batchnorm_record(networks))


def _in_precision(exact: ModelFile, settings: ExportSettings, images: Array | None) -> ModelFile:
    if settings.precision is None and find_gpu():  # fp32 would leave its tensor cores idle.
        try:
            return _reduced(exact, replace(settings, precision="fp16"), images)
        except UctkError as error:
            log.warning("The model stays in fp32, which is slow on a GPU. %s", error)
    if settings.precision in (None, "fp32") and not settings.int8_weights:
        return exact
    return _reduced(exact, settings, images)


def build_model(sources: Any, settings: ExportSettings = ExportSettings()) -> ModelFile:
    """A model that has passed its checks, not yet written."""
    if settings.precision == "int8" and not settings.images:
        raise UctkError("int8 needs typical images to calibrate on. Give their folder with --images.")
    members = prepare(sources, settings)
    images = sample_images(settings.images, input_spec(members)) if settings.images else None
    model = exact_model(members, settings)
    model = _in_precision(model, settings, images)
    if images is not None and model.spec.draws > 1:
        model.spec = replace(
            model.spec,
            early_exit=measure_early_exit(model, model.spec.draws, images),
            region=measure_region(model, model.spec.draws, images),
        )
    _keep_batchnorm(model, members)
    for member in members:
        report_assumptions(member)
    return model


def export_model(checkpoints: Any, output: PathLike, settings: ExportSettings = ExportSettings()) -> Exported:
    """Write one model from a source, or an ensemble from a list of them. A failed check writes nothing.

    A source is a path or an nn.Module. One that needs settings of its own is a pair of that and them.
    """
    paths = [source for source, _ in listed(checkpoints, settings) if isinstance(source, Path)]
    check_output(Path(output), ".onnx", "export", paths)
    model = build_model(checkpoints, settings)
    with output_file(Path(output), "export"):
        model.write(Path(output))
    return Exported(Path(output), model.spec)

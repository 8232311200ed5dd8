"""Monte Carlo dropout as it is done without uctk, on the networks as they came. Nothing here is rewritten."""

import dataclasses
import json
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import onnx
from msgspec.structs import replace

from uctk.core.errors import UctkError
from uctk.core.model_file import ModelFile
from uctk.core.records import Array
from uctk.core.spec import Spec
from uctk.core.uncertainty import entropy
from uctk.data.preprocess import Preprocessor
from uctk.data.readers.scan import Geometry
from uctk.export.graph.pooling import pooled_graph
from uctk.export.members import Prepared
from uctk.export.sources.base import Source
from uctk.export.sources.onnx_file import OnnxSource, compile_plain
from uctk.export.sources.opening import open_sources
from uctk.inference.backends.choose import installed
from uctk.inference.backends.session import SessionConfig
from uctk.settings import BenchSettings, ExportSettings

log = logging.getLogger(__name__)

Method = Callable[[Array], Any]
"""Takes a batch of a model's inputs, and gives their mean probabilities and entropy, on the host."""


def _settings_of(spec: Spec, index: int, settings: BenchSettings) -> ExportSettings:
    """Those that give this member again. Where its dropout was named does not change the baselines' work."""
    member, sites = spec.members[index], spec.dropout_sites
    is_smp = bool(member.encoder)
    keeps_its_own = sites == "own" and spec.dropout > 0
    return ExportSettings(
        arch=member.arch if is_smp else None,
        encoder=member.encoder or None,
        arch_options=json.dumps({key: value for key, value in member.options.items() if key != "aux_params"}),
        size=spec.member_input(index).size,
        channels=member.in_channels,
        channel=0 if member.logits == 1 else None,
        dropout=None if keeps_its_own else spec.dropout,
        dropout_sites=sites if is_smp and sites in ("bottleneck", "skips", "segnet") else None,
        network=settings.network,
        trust=settings.trust,
    )


def _sources(spec: Spec, settings: BenchSettings) -> list[Source]:
    """None where they cannot be had."""
    if settings.checkpoint:
        opened = open_sources(settings.checkpoint, _settings_of(spec, 0, settings))
        if len(opened) != len(spec.members):
            raise UctkError(
                f"{settings.checkpoint} has {len(opened)} network(s), and the model {len(spec.members)}."
            )
        return [source for source, _ in opened]
    if not all(member.encoder for member in spec.members):
        log.warning("Only uctk is timed. For the baselines, give this model's source with --checkpoint.")
        return []
    if not installed("segmentation_models_pytorch"):
        log.warning("The baselines need the `train` extra, so only uctk is timed.")
        return []
    from uctk.export.sources.smp import SmpSource
    from uctk.nn.network import build_smp

    # Their speed does not depend on their weights.
    return [SmpSource(member.title, member, build_smp(member)) for member in spec.members]


def _on_runtime(backend: str, device: str, config: SessionConfig) -> Callable[[dict[str, Array]], Any]:
    if backend == "onnxruntime":
        from uctk.inference.backends.onnxruntime import open_session

        return partial(open_session(config.graph(), config, device).run, None)
    compiled = compile_plain(config.pruned(), [list(shape) for shape in config.shapes.values()])
    return lambda inputs: compiled(inputs).to_tuple()


@dataclass
class Baselines:
    spec: Spec
    members: Sequence[Prepared]

    @staticmethod
    def of(spec: Spec, settings: BenchSettings) -> "Baselines | None":
        sources = _sources(spec, settings)
        members = [Prepared.of(source, _settings_of(spec, i, settings)) for i, source in enumerate(sources)]
        return Baselines(spec, members) if members else None

    @cached_property
    def _tiled_graph(self) -> tuple[onnx.ModelProto, Spec]:
        """Every pass runs the whole network."""
        graphs = [member.traced.plain for member in self.members]
        width = sum(sum(graph.widths) for graph in graphs) * (2 if self.spec.flips else 1)
        spec = self.spec
        if width != spec.dropout_width:
            spec = replace(spec, dropout_width=width, dropout_layers=())
        return pooled_graph(spec, graphs, tiled=True)[0], spec

    def _tiled_config(self, config: SessionConfig) -> SessionConfig:
        return dataclasses.replace(
            config, model=ModelFile(*self._tiled_graph), outputs=("probabilities", "entropy")
        )

    def _tiled_onnx(self, backend: str, device: str, config: SessionConfig) -> Method:
        tiled = self._tiled_config(config)
        run = _on_runtime(backend, device, tiled)
        return lambda images: run(tiled.feed(images))

    def _onnx_loop(self, backend: str, device: str, config: SessionConfig) -> Method:
        tiled = self._tiled_config(config)
        run = _on_runtime(backend, device, dataclasses.replace(tiled, draws=1, outputs=("probabilities",)))
        draws = [{}] if tiled.dropout is None else [{"dropout": draw[None]} for draw in tiled.dropout]

        def loop(images: Array) -> tuple[Array, Array]:
            mean = np.mean([run({"image": images, **draw})[0] for draw in draws], 0)
            return mean, entropy(mean.swapaxes(0, 1))

        return loop

    def methods(self, config: SessionConfig, device: str) -> Iterator[tuple[str, Callable[[], Method]]]:
        """Names, and what sets each method up. The plain loop comes first."""
        runtimes = list(
            filter(installed, ("onnxruntime",) if device == "cuda" else ("onnxruntime", "openvino"))
        )
        if any(isinstance(member.source, OnnxSource) for member in self.members):
            for backend in runtimes:
                yield f"ONNX loop, {backend}", partial(self._onnx_loop, backend, device, config)
        else:
            from uctk.tools.bench.torch_baselines import torch_methods

            yield from torch_methods(self.spec, self.members, config, device)
        if config.batch == 1 and installed("onnxscript"):
            for backend in runtimes:
                yield f"tiled ONNX, {backend}", partial(self._tiled_onnx, backend, device, config)


def loop_script(method: Method, spec: Spec, files: Sequence[Path], output: Path) -> None:
    """What a user would write: read, run, resize, and save a mask and an entropy map, file by file."""
    output.mkdir()
    preprocess = Preprocessor(spec)
    for index, file in enumerate(files):
        image = cv2.imdecode(np.fromfile(file, np.uint8), cv2.IMREAD_GRAYSCALE)
        assert image is not None
        mean, spread = method(preprocess(np.asarray(image, np.uint8), Geometry(image.shape))[0][None])
        large = cv2.resize(np.ascontiguousarray(mean[0].transpose(1, 2, 0)), image.shape[::-1])
        levels = cv2.resize(spread[0], image.shape[::-1]) * (255 / np.log(mean.shape[1]))
        cv2.imwrite(str(output / f"{index}_mask.png"), large.argmax(2).astype(np.uint8))
        cv2.imwrite(str(output / f"{index}_entropy.png"), levels.astype(np.uint8))

"""Monte Carlo dropout as it is done without uctk. Nothing here uses uctk's rewrites."""

import copy
import dataclasses
import importlib.util
import logging
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from torch import Tensor, nn

from uctk.core.errors import UctkError
from uctk.core.model_file import ModelFile
from uctk.core.records import Array, UInt8Array
from uctk.core.spec import Spec
from uctk.core.uncertainty import entropy
from uctk.inference.backends.choose import installed
from uctk.inference.backends.session import OPSET, SessionConfig
from uctk.nn import checkpoint
from uctk.nn.network import Network
from uctk.nn.passes import probabilities
from uctk.settings import ExportSettings

Method = Callable[[UInt8Array], Any]
"""Takes (N, C, h, w) images and gives results that are on the host."""


def plain_network(spec: Spec, weights: Path | None) -> Network:
    """The model's architecture as smp builds it. Its speed does not depend on its weights."""
    if spec.views > 1 or not spec.dropout_width:
        raise UctkError("The baselines need one network with dropout. Pass --no-baselines.")
    member = spec.members[0]
    if weights is None:
        return Network(spec, member).eval()
    from uctk.export.sources import assemble  # The exporter needs OpenVINO, and bench must not.

    known = ExportSettings(
        member.arch, member.encoder, size=spec.size, dropout=0, dropout_sites=spec.dropout_sites
    )
    return assemble(checkpoint.read(weights), known)[1][0]


class Plain(nn.Module):
    """Whole-network passes in torch's default layout: one after another, or the input tiled."""

    def __init__(self, network: Network, tiled: bool) -> None:
        super().__init__()
        self.network, self.tiled = copy.deepcopy(network).requires_grad_(False), tiled
        self.network.layout = torch.contiguous_format

    def forward(self, image: Tensor, dropout: Tensor) -> tuple[Tensor, Tensor]:
        images = image.shape[0]
        if self.tiled:
            keep = dropout.repeat_interleave(images, 0)[None]
            logits = self.network(image.float().repeat(dropout.shape[0], 1, 1, 1), keep).logits
        else:
            logits = torch.cat([self.network(image, keep[None, None]).logits for keep in dropout])
        mean = probabilities(logits).unflatten(0, (-1, images)).mean(0)
        return mean, entropy(mean.unbind(1))


def in_torch(
    module: Plain, dropout: Array, device: str, channels_last: bool = False, half: bool = False
) -> Method:
    module = module.to(device, torch.float16 if half else torch.float32).eval()
    if channels_last:
        module.network.layout = torch.channels_last
        module = module.to(memory_format=torch.channels_last)
    masks = torch.from_numpy(dropout).to(device)

    @torch.no_grad()
    def run(images: UInt8Array) -> list[Array]:
        return [result.cpu().numpy() for result in module(torch.from_numpy(images).to(device), masks)]

    return run


def with_baal(network: Network, dropout: Array, device: str) -> Method | None:
    if importlib.util.find_spec("baal") is None:
        return None
    level = logging.getLogger().level
    from baal.bayesian.caching_utils import MCCachingModule

    logging.getLogger().setLevel(level)
    module = Plain(network, tiled=False)
    module.network.model = MCCachingModule(module.network.model).parent_module
    return in_torch(module, dropout, device)


def tiled_onnx(network: Network, config: SessionConfig, device: str) -> dict[str, Method]:
    """One graph of fixed shape over the tiled input, in fp32, on each runtime that is installed."""
    backends = [
        name
        for name in ("onnxruntime", "openvino")
        if installed(name) and (device, name) != ("cuda", "openvino")
    ]
    if not (backends and installed("onnxscript")):
        return {}
    inputs = config.blank()
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            Plain(network, tiled=True).eval(),
            tuple(map(torch.from_numpy, inputs.values())),
            input_names=list(inputs),
            output_names=["probabilities", "entropy"],
            opset_version=OPSET,
            verbose=False,
        )
    assert program is not None
    tiled = dataclasses.replace(
        config, model=ModelFile(program.model_proto, config.model.spec), outputs=("probabilities", "entropy")
    )
    methods: dict[str, Method] = {}
    if "onnxruntime" in backends:
        from uctk.inference.backends.onnxruntime import open_session

        try:
            session = open_session(tiled.graph(), tiled, device)
            methods["tiled ONNX, onnxruntime"] = lambda images: session.run(None, tiled.feed(images))
        except UctkError as error:
            logging.getLogger(__name__).warning("No tiled ONNX baseline. %s", error)
    if "openvino" in backends:
        import openvino

        core = openvino.Core()
        compiled = core.compile_model(
            core.read_model(tiled.graph()), "CPU", {"INFERENCE_PRECISION_HINT": "f32"}
        )
        methods["tiled ONNX, openvino"] = lambda images: compiled(tiled.feed(images))
    return methods


def loop_script(method: Method, spec: Spec, files: Sequence[Path], output: Path) -> None:
    """What a user would write: read, run, resize, and save a mask and an entropy map, file by file."""
    output.mkdir()
    for index, file in enumerate(files):
        image = cv2.imdecode(np.fromfile(file, np.uint8), cv2.IMREAD_GRAYSCALE)
        assert image is not None
        small = cv2.resize(image, spec.size[::-1], interpolation=cv2.INTER_AREA)
        mean, spread = method(np.tile(small, (1, spec.channels, 1, 1)).astype(np.uint8))
        large = cv2.resize(np.ascontiguousarray(mean[0].transpose(1, 2, 0)), image.shape[::-1])
        levels = cv2.resize(spread[0], image.shape[::-1]) * (255 / np.log(mean.shape[1]))
        cv2.imwrite(str(output / f"{index}_mask.png"), large.argmax(2).astype(np.uint8))
        cv2.imwrite(str(output / f"{index}_entropy.png"), levels.astype(np.uint8))

"""The checks that an export passes before it is written."""

from collections.abc import Sequence

import numpy as np
import onnx
import torch

from uctk.core.errors import UctkError, first_line
from uctk.core.model_file import ModelFile
from uctk.core.records import Array, UInt8Array
from uctk.data.simulate import probe_images
from uctk.inference.backends import openvino
from uctk.inference.backends.session import SessionConfig
from uctk.metrics.overlap import mask_agreement
from uctk.nn.graph import PooledGraph
from uctk.nn.network import Network

TOLERANCE = 1e-3
MIN_MASK_DICE = 0.99
_PARITY_PASSES = 3


def check_structure(model: ModelFile) -> None:
    try:
        onnx.checker.check_model(model.proto, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        raise UctkError(f"The exported graph is not valid ONNX: {first_line(error)}") from error


@torch.no_grad()
def check_against_torch(model: ModelFile, plain: Sequence[Network]) -> float:
    """The largest difference in probability from the networks as they came, run a pass at a time."""
    spec = model.spec
    config = SessionConfig(model, _PARITY_PASSES, batch=2)
    images = probe_images(config.batch, spec.channels, spec.size)
    draws = [None] if config.dropout is None else torch.from_numpy(config.dropout).split(1)
    graph, pixels = PooledGraph(spec, plain), torch.from_numpy(images)
    each = torch.cat([torch.stack(graph.passes(pixels, draw)[0], 2) for draw in draws])
    if len(each) > 1 and not (each != each[0]).any():
        raise UctkError(
            "All passes give the same result, so they say nothing about uncertainty. "
            "Check the size, mean and std, or raise the dropout rate."
        )
    error = float(
        np.abs(openvino.open_runtime(config).streams[0](images)["probabilities"] - each.mean(0).numpy()).max()
    )
    if not error <= TOLERANCE:
        raise UctkError(
            f"The exported graph differs from PyTorch by {error:.2g} in probability, and "
            f"{TOLERANCE} is allowed. Nothing was written."
        )
    return error


def check_precision(reduced: ModelFile, exact: ModelFile, images: UInt8Array) -> dict[str, float]:
    """Mask Dice against fp32, on the images where either finds something."""
    streams = [
        openvino.open_runtime(SessionConfig(model, exact.spec.passes)).streams[0]
        for model in (reduced, exact)
    ]
    dice: list[float] = []
    for image in images:
        found: list[Array] = [stream(image[None])["probabilities"][0] for stream in streams]
        dice += mask_agreement(*found)
    precision = reduced.spec.precision
    if not dice:
        raise UctkError(
            f"The model finds nothing in the {len(images)} images that {precision} is checked on. "
            "Give typical ones with --images."
        )
    figures = {"images": len(images), "mean_dice": float(np.mean(dice)), "worst_dice": min(dice)}
    if not figures["mean_dice"] >= MIN_MASK_DICE:
        raise UctkError(
            f"{precision} is refused: on {len(images)} images its masks have a mean Dice of "
            f"{figures['mean_dice']:.4f} against fp32 (worst {min(dice):.4f}), and {MIN_MASK_DICE} "
            "is required. Use a higher precision, or more typical --images."
        )
    return figures

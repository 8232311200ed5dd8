"""The checks that an export passes before it is written."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from scipy import ndimage

from uctk.core.errors import UctkError, first_line
from uctk.core.model_file import ModelFile
from uctk.core.records import Array
from uctk.core.spec import Spec
from uctk.data.simulate import probe_inputs
from uctk.export.members import Prepared, normalised
from uctk.export.outputs import resize_planes
from uctk.export.sources.onnx_file import compile_plain
from uctk.inference.backends.choose import open_backend
from uctk.inference.backends.session import SessionConfig, Stream
from uctk.inference.graph.edit import shape_of
from uctk.metrics.overlap import mask_agreement

TOLERANCE = 1e-3
MIN_MASK_DICE = 0.99
_PARITY_DRAWS, _PARITY_IMAGES = 3, 2


def check_structure(model: ModelFile) -> None:
    try:
        onnx.checker.check_model(model.proto, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        raise UctkError(f"The exported graph is not valid ONNX: {first_line(error)}") from error


def _stream(config: SessionConfig) -> Stream:
    return open_backend(config, "openvino", "cpu").streams[0]


def _require_agreement(difference: Array) -> float:
    error = float(np.abs(difference).max())
    if not error <= TOLERANCE:
        raise UctkError(
            f"The exported graph differs from its source by {error:.2g} in probability, and "
            f"{TOLERANCE} is allowed. Nothing was written."
        )
    return error


class Reference:
    """A member before any rewrite, run a pass at a time."""

    def __init__(self, prepared: Prepared) -> None:
        self._prepared = prepared
        self._traced = prepared.traced
        self.mask_shapes = [shape_of(mask) for mask in self._traced.plain.masks]
        # A source that takes no masks is compared with its graph without dropout, and the graph stands in.
        self._stand_in = None if self._traced.run else compile_plain(self._traced.plain.to_proto())

    def _read(self, raw: Array) -> Array:
        reading = self._traced.reading
        return reading.probabilities(reading.planes(raw, self._prepared.input.size))

    def __call__(self, image: Array, masks: Sequence[Array]) -> Array:
        """(K, h, w) probabilities, for one image as it is preprocessed."""
        x = normalised(self._prepared.member, image)
        if self._traced.run:
            return self._read(self._traced.run(x, masks))
        assert self._stand_in is not None
        return self._traced.reading.probabilities(self._stand_in([x, *masks])[0][0])

    def stand_in_error(self, image: Array) -> float:
        if self._stand_in is None:
            return 0
        prepared = self._prepared
        expected = self._read(prepared.source.run(normalised(prepared.member, image))[prepared.head])
        return _require_agreement(
            self(image, [np.ones(shape, np.float32) for shape in self.mask_shapes]) - expected
        )


def member_image(spec: Spec, index: int, model_input: Any) -> Any:
    """One member's part of the graph's input."""
    wanted, (first, _) = spec.member_input(index), spec.member_planes(index)
    return model_input[..., first : first + wanted.channels, : wanted.size[0], : wanted.size[1]]


def _at_common_size(spec: Spec, index: int, model_input: Array, probabilities: Array) -> Array:
    _, content_plane = spec.member_planes(index)
    if content_plane is None:
        return resize_planes(probabilities, spec.size)
    left, top, width, height = model_input[content_plane, 0, :4]
    rows, columns = ((np.arange(side) + 0.5) / side for side in spec.size)
    rows = (top + height * rows) * probabilities.shape[1] - 0.5
    columns = (left + width * columns) * probabilities.shape[2] - 0.5
    where = np.meshgrid(rows, columns, indexing="ij")
    return np.stack([ndimage.map_coordinates(p, where, order=1, mode="nearest") for p in probabilities])


def _one_draw(spec: Spec, references: Sequence[Reference], model_input: Array, draw: Array) -> Array:
    """The mean over members and flips."""
    views, start = [], 0
    for (index, reference), step in itertools.product(enumerate(references), (1, -1) if spec.flips else (1,)):
        masks = []
        for shape in reference.mask_shapes:
            masks.append(draw[start : start + np.prod(shape)].reshape(shape))
            start += masks[-1].size
        probabilities = reference(member_image(spec, index, model_input)[..., ::step], masks)[..., ::step]
        views.append(_at_common_size(spec, index, model_input, probabilities))
    return np.asarray(np.mean(views, 0))


def check_against_sources(model: ModelFile, references: Sequence[Reference]) -> float:
    """The largest difference in probability from the networks as they came, under the same masks."""
    spec = model.spec
    config = SessionConfig(model, _PARITY_DRAWS, batch=_PARITY_IMAGES)
    images = probe_inputs(config.batch, spec)
    draws = np.ones((1, 0), np.float32) if config.dropout is None else config.dropout
    each = np.array([[_one_draw(spec, references, image, draw) for image in images] for draw in draws])
    if len(each) > 1 and not (each != each[0]).any():
        raise UctkError(
            "All passes give the same result, so they say nothing about uncertainty. "
            "Check the size, mean and std, or raise the dropout rate."
        )
    errors = [
        reference.stand_in_error(member_image(spec, i, images[0])) for i, reference in enumerate(references)
    ]
    return max(*errors, _require_agreement(_stream(config)(images)["probabilities"] - each.mean(0)))


def check_precision(reduced: ModelFile, exact: ModelFile, images: Array) -> dict[str, float]:
    """Mask Dice against fp32, on the images where either finds something."""
    streams = [_stream(SessionConfig(model, exact.spec.draws)) for model in (reduced, exact)]
    dice: list[float] = []
    for image in images:
        dice += mask_agreement(*(stream(image[None])["probabilities"][0] for stream in streams))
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

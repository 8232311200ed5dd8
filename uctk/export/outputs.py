"""Which of a network's outputs is the segmentation, and what its numbers mean."""

import math
from dataclasses import dataclass

import cv2
import numpy as np
from scipy import special

from uctk.core.errors import UctkError, some
from uctk.core.records import IGNORE, Array
from uctk.export.graph.plain import PlainGraph
from uctk.export.sources.base import Size, Source, refuse_3d
from uctk.inference.graph.edit import Builder, shape_of, tidy
from uctk.settings import ExportSettings

_USUAL_HEADS = ("out", "logits")
_SHARE_OF_SIDE = 32  # No output is smaller than this part of the input.


def _as_planes(raw: Array, channels_last: bool) -> Array:
    """(L, h, w)"""
    if raw.ndim == 3:
        return raw
    return raw[0].transpose(2, 0, 1) if channels_last else raw[0]


def _is_channels_last(shape: tuple[int, ...], size: Size) -> bool:
    """Whichever pair of axes has the image's proportions, and is nearer to its size, is the image."""

    def mismatch(height: int, width: int) -> float:
        rows, columns = math.log(height / size[0]), math.log(width / size[1])
        return 10 * abs(rows - columns) + abs(rows)

    return len(shape) == 4 and mismatch(*shape[1:3]) < mismatch(*shape[2:])


def choose_head(source: Source, outputs: dict[str, Array], size: Size, wanted: str | None) -> str:
    if wanted is not None:
        if wanted not in outputs and wanted.isdecimal() and int(wanted) < len(outputs):
            wanted = list(outputs)[int(wanted)]
        if wanted not in outputs:
            raise UctkError(
                f"{source.name} has no output {wanted}. Choose --head from {some(list(outputs))}."
            )
        outputs = {wanted: outputs[wanted]}
    areas = {}
    for name, raw in outputs.items():
        if raw.ndim in (3, 4) and raw.size and len(raw) == 1:
            _, height, width = _as_planes(raw, _is_channels_last(raw.shape, size)).shape
            if min(height / size[0], width / size[1]) >= 1 / _SHARE_OF_SIDE and min(height, width) > 1:
                areas[name] = (raw.dtype.kind == "f", name in _USUAL_HEADS, height * width)
    if areas:
        return max(areas, key=areas.__getitem__)
    if any(raw.ndim == 5 for raw in outputs.values()):
        raise refuse_3d(source.name)
    shapes = some([f"{name}: {raw.shape}" for name, raw in outputs.items()]) or "no tensor"
    raise UctkError(f"{source.name} gives no map of the image, but {shapes}. Export its segmentation output.")


@dataclass(frozen=True)
class Reading:
    """How one output becomes class probabilities."""

    channels_last: bool
    channel: int | None
    """The only one that is taken."""
    channels: int
    """Of those taken. One is the foreground, and of several the first is the background."""
    is_probability: bool

    @staticmethod
    def of(
        source: Source, raw: list[Array], size: Size, settings: ExportSettings, activated: bool
    ) -> "Reading":
        """From its values on a few images. Only a network that ends `activated` can give probabilities."""
        channels_last = _is_channels_last(raw[0].shape, size)
        values = np.stack([_as_planes(output, channels_last) for output in raw])
        channels, channel = values.shape[1], settings.channel
        if values.dtype.kind != "f" or (not activated and np.isin(values, (0, 1)).all()):
            raise UctkError(
                f"{source.name} gives labels, which say nothing of uncertainty. Export it without its last "
                "argmax or threshold, or score its masks with --predictions."
            )
        if not np.isfinite(values).all():
            raise UctkError(f"{source.name} gives NaN or infinity. Check its weights, --mean and --std.")
        is_probability = bool(activated and values.min() >= -1e-6 and values.max() <= 1 + 1e-5)
        sums_to_one = np.allclose(values.sum(1), 1, atol=1e-3)
        if (
            channel is None
            and channels > 1
            and (source.sigmoid_outputs or (is_probability and not sums_to_one))
        ):
            raise UctkError(
                f"{source.name} has {channels} sigmoid outputs, and uctk gives each pixel one class. "
                f"Export each label as a model of its own, with --channel 0 to {channels - 1}."
            )
        if channel is not None and channel >= channels:
            raise UctkError(
                f"{source.name} has {channels} output channel(s), so --channel ends at {channels - 1}."
            )
        if channel is None and channels > IGNORE:
            raise UctkError(f"{source.name} has {channels} classes, and uctk takes {IGNORE}. Check --head.")
        return Reading(channels_last, channel, channels if channel is None else 1, is_probability)

    def planes(self, raw: Array, size: Size) -> Array:
        """(channels, *size), as `apply` leaves them in a graph."""
        planes = _as_planes(raw, self.channels_last)
        if self.channel is not None:
            planes = planes[[self.channel]]
        return resize_planes(planes, size)

    def apply(self, plain: PlainGraph, size: Size) -> None:
        build, result = Builder(plain.graph), plain.graph.outputs[0]
        if len(shape_of(result)) == 3:
            result = build("Unsqueeze", result, [1])
        elif self.channels_last:
            result = build("Transpose", result, perm=[0, 3, 1, 2])
        if self.channel is not None:
            result = build("Slice", result, [self.channel], [self.channel + 1], [1])
        if shape_of(result)[2:] != size:
            result = build("Resize", result, None, None, [1, self.channels, *size], mode="linear")
        plain.graph.outputs[0] = result
        plain.gives_probabilities = self.is_probability
        tidy(plain.graph)

    def probabilities(self, planes: Array) -> Array:
        """(K, h, w), background first."""
        if not self.is_probability:
            planes = special.expit(planes) if len(planes) == 1 else special.softmax(planes, 0)
        return np.concatenate([1 - planes, planes]) if len(planes) == 1 else planes


def resize_planes(planes: Array, size: Size) -> Array:
    return np.stack([cv2.resize(plane.astype(np.float32), size[::-1]) for plane in planes])

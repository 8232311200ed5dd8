"""Between a scan's own pixels and a model's input. Training and scoring share all of it."""

from dataclasses import dataclass

import cv2
import numpy as np
from PIL import Image

from uctk.core.errors import InputError
from uctk.core.intensity import normalise
from uctk.core.records import Array, Box, UInt8Array
from uctk.core.spec import Normalise, Padding, Preprocessing, Spec
from uctk.core.uncertainty import argmax
from uctk.data.readers.limits import check_size
from uctk.data.readers.scan import Geometry

_FILTERS = {
    "area": (cv2.INTER_AREA, Image.Resampling.BOX),
    "bilinear": (cv2.INTER_LINEAR, Image.Resampling.BILINEAR),
    "bicubic": (cv2.INTER_CUBIC, Image.Resampling.BICUBIC),
    "nearest": (cv2.INTER_NEAREST, Image.Resampling.NEAREST),
}
_AREA = Preprocessing()
_CLAHE_TILES = (8, 8)


def match_channels(pixels: UInt8Array, channels: int, is_picture: bool) -> UInt8Array:
    """(H, W, channels), or (H, W, 1) that is yet to be repeated."""
    pixels = pixels.reshape(*pixels.shape[:2], -1)
    given = pixels.shape[2]
    if given == channels or (given, channels) == (1, 3):
        return pixels
    if is_picture and (given, channels) == (3, 1):
        return np.asarray(cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY), np.uint8)[..., None]
    raise InputError(f"the input has {given} channel(s) and the model takes {channels}")


def reframe(pixels: Array, box: Box) -> Array:
    """The part of an image inside a box. Where the box juts out, zeros."""
    left, top, right, bottom = box
    height, width = pixels.shape[:2]
    inside = pixels[max(top, 0) : bottom, max(left, 0) : right]
    margins = [(max(-top, 0), max(bottom - height, 0)), (max(-left, 0), max(right - width, 0))]
    if not any(map(any, margins)):
        return inside
    return np.pad(inside, margins + [(0, 0)] * (pixels.ndim - 2))


def _planes(pixels: Array) -> list[Array]:
    return [np.ascontiguousarray(plane) for plane in pixels.transpose(2, 0, 1)]


def _average_pool(pixels: Array, size: tuple[int, int]) -> Array:
    """As torch's `area` mode: the mean of all the pixels that each new one touches."""
    pooled = pixels
    for axis, side in enumerate(size):
        edges = np.arange(side + 1) * pixels.shape[axis] / side
        starts, stops = np.floor(edges[:-1]).astype(int), np.ceil(edges[1:]).astype(int)
        sums = np.insert(pooled.cumsum(axis, np.float64).swapaxes(0, axis), 0, 0, axis=0)
        pooled = ((sums[stops] - sums[starts]) / (stops - starts)[:, None, None]).swapaxes(0, axis)
    return (pooled.round() if pixels.dtype == np.uint8 else pooled).astype(pixels.dtype)


def _resize(pixels: Array, size: tuple[int, int], steps: Preprocessing) -> Array:
    """(H, W, C) to (*size, C)."""
    if steps.resize == "pool":
        return _average_pool(pixels, size)
    opencv, pillow = _FILTERS[steps.resize]
    if steps.antialias:
        resized = [Image.fromarray(plane).resize(size[::-1], pillow) for plane in _planes(pixels)]
        return np.dstack([np.asarray(plane) for plane in resized])
    return cv2.resize(pixels, size[::-1], interpolation=opencv).reshape(*size, -1)


def _equalise(pixels: Array, limit: float) -> Array:
    clahe = cv2.createCLAHE(limit, _CLAHE_TILES)
    return np.dstack([clahe.apply(plane) for plane in _planes(pixels)])


def _place(inner: tuple[int, int], outer: tuple[int, int], padding: Padding) -> tuple[int, int]:
    """The top and left of one size inside another."""
    if padding == "centre":
        return (outer[0] - inner[0]) // 2, (outer[1] - inner[1]) // 2
    return 0, 0


def _inverse(box: Box, size: tuple[int, int]) -> Box:
    """Where an image of this size lies, seen from a box of it."""
    return -box[0], -box[1], size[1] - box[0], size[0] - box[1]


def _size(box: Box) -> tuple[int, int]:
    return box[3] - box[1], box[2] - box[0]


@dataclass(frozen=True)
class ResizeTransform:
    """Which box of a frame becomes which box of a model's input."""

    geometry: Geometry
    size: tuple[int, int]
    box: Box
    """In the frame."""
    target: Box
    """In the input. It is all of it, unless padding follows the resize."""
    steps: Preprocessing
    padded: Box | None = None
    """The box with its padding, seen from the box, where padding precedes the resize."""

    @staticmethod
    def of(
        geometry: Geometry,
        size: tuple[int, int],
        spacing: float | None,
        steps: Preprocessing = _AREA,
    ) -> "ResizeTransform":
        box = geometry.region or (0, 0, geometry.shape[1], geometry.shape[0])
        whole = (0, 0, size[1], size[0])
        if spacing and geometry.spacing:
            height = max(round(size[0] * spacing / geometry.spacing[0]), 1)
            width = max(round(size[1] * spacing / geometry.spacing[1]), 1)
            check_size(height, width)
            left, top = (box[0] + box[2] - width) // 2, (box[1] + box[3] - height) // 2
            return ResizeTransform(geometry, size, (left, top, left + width, top + height), whole, steps)
        if steps.pad == "none":
            return ResizeTransform(geometry, size, box, whole, steps)
        height, width = _size(box)
        scale = min(size[0] / height, size[1] / width)
        if "pad" in steps.before_resize:
            outer = round(size[0] / scale), round(size[1] / scale)
            check_size(*outer)
            top, left = _place((height, width), outer, steps.pad)
            padded = (-left, -top, outer[1] - left, outer[0] - top)
            return ResizeTransform(geometry, size, box, whole, steps, padded)
        inner = max(round(height * scale), 1), max(round(width * scale), 1)
        top, left = _place(inner, size, steps.pad)
        return ResizeTransform(geometry, size, box, (left, top, left + inner[1], top + inner[0]), steps)

    def _pad(self, part: Array) -> Array:
        return part if self.padded is None else reframe(part, self.padded)

    def resize_image(self, pixels: UInt8Array, channels: int, method: Normalise = "fixed") -> Array:
        """(channels, h, w). It is uint8, unless `method` normalises by the image's own statistics."""
        if pixels.shape[:2] != self.geometry.shape:
            raise InputError(f"a frame has shape {pixels.shape[:2]}, not {self.geometry.shape}")
        steps = self.steps
        normalise_first = method != "fixed" and "normalise" in steps.before_resize
        equalise_first = normalise_first or "clahe" in steps.before_resize  # CLAHE takes only bytes.
        part: Array = match_channels(reframe(pixels, self.box), channels, self.geometry.thickness is None)
        if steps.clahe and equalise_first:
            part = _equalise(part, steps.clahe)
        if normalise_first:
            part = normalise(part.astype(np.float32), method)
        small = _resize(self._pad(part), _size(self.target), steps)
        small = reframe(small, _inverse(self.target, self.size))
        if steps.clahe and not equalise_first:
            small = _equalise(small, steps.clahe)
        if method != "fixed" and not normalise_first:
            small = normalise(small.astype(np.float32), method)
        image = np.empty((channels, *self.size), small.dtype)
        image[:] = (small[..., ::-1] if steps.bgr else small).transpose(2, 0, 1)
        return image

    def resize_labels(self, labels: UInt8Array) -> UInt8Array:
        part = self._pad(reframe(labels, self.box))
        small = cv2.resize(part, _size(self.target)[::-1], interpolation=cv2.INTER_NEAREST_EXACT)
        return np.asarray(reframe(small, _inverse(self.target, self.size)), np.uint8)

    def restore_map(self, small: Array, interpolation: int = cv2.INTER_LINEAR) -> Array:
        """An (h, w) map at the frame's own size. It is zero where the model did not look."""
        large = cv2.resize(
            reframe(small, self.target), _size(self.padded or self.box)[::-1], interpolation=interpolation
        )
        if self.padded:
            large = np.ascontiguousarray(reframe(large, _inverse(self.padded, _size(self.box))))
        return reframe(large, _inverse(self.box, self.geometry.shape))

    @property
    def content(self) -> tuple[float, float, float, float]:
        """Left, top, width and height of what is not padding, as shares of the input's sides."""
        box = _inverse(self.padded, _size(self.box)) if self.padded else self.target
        height, width = _size(self.padded) if self.padded else self.size
        return box[0] / width, box[1] / height, (box[2] - box[0]) / width, (box[3] - box[1]) / height

    def restore_labels(self, probabilities: Array) -> UInt8Array:
        """Resize, then pick labels, so that outlines are smooth."""
        # Margins over the background need one resize fewer, and a class that never beats the
        # background at the input size cannot do so between its pixels.
        margins = probabilities[1:] - probabilities[0]
        present = [k for k, margin in enumerate(margins, start=1) if margin.max() > 0]
        if not present:
            return np.zeros(self.geometry.shape, np.uint8)
        labels = argmax([np.zeros((), np.float32), *(self.restore_map(margins[k - 1]) for k in present)])
        if present[-1] == len(present):
            return labels
        return np.array([0, *present], np.uint8)[labels]


class Preprocessor:
    """Makes the `image` input of a model's graph, laid out as `Spec.input_shape` describes."""

    def __init__(self, spec: Spec) -> None:
        self._spec, self._inputs = spec, spec.inputs

    def __call__(self, pixels: UInt8Array, geometry: Geometry) -> tuple[Array, ResizeTransform]:
        """Also gives the way from the model's maps back to the frame."""
        spec = self._spec
        transform = ResizeTransform.of(geometry, spec.size, spec.spacing, spec.preprocessing)
        if len(self._inputs) == 1:
            return transform.resize_image(pixels, spec.channels, spec.preprocessing.normalise), transform
        stack = np.zeros(spec.input_shape, spec.input_type)
        for wanted, (first, content_plane) in zip(self._inputs, spec.input_planes, strict=True):
            view = ResizeTransform.of(geometry, wanted.size, spec.spacing, wanted.preprocessing)
            image = view.resize_image(pixels, wanted.channels, wanted.preprocessing.normalise)
            stack[first : first + wanted.channels, : wanted.size[0], : wanted.size[1]] = image
            if content_plane is not None:
                stack[content_plane, 0, :4] = view.content
        return stack, transform

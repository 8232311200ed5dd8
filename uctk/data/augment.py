"""Training augmentations, on (H, W, C) uint8 images and (H, W) labels. OpenCV does the pixel work."""

from collections.abc import Callable, Collection
from functools import partial

import cv2
import numpy as np
from numpy.random import Generator

from uctk.core.records import IGNORE, Array

Effect = Callable[[Array, Generator], Array]
"""Changes how an image looks and leaves its anatomy in place."""
Warp = Callable[[Array, Array, Generator], tuple[Array, Array]]

_LEVELS = np.linspace(0, 1, 256, dtype=np.float32)


def _to_uint8(values: Array) -> Array:
    return np.asarray(values.clip(0, 255) + 0.5, np.uint8)


def _curve(image: Array, curve: Array) -> Array:
    return cv2.LUT(image, _to_uint8(curve * 255)).reshape(image.shape)


def smooth_noise(shape: tuple[int, ...], rows: int, columns: int, rng: Generator) -> Array:
    """Smooth noise of about unit size, (H, W)."""
    coarse = rng.standard_normal((rows, columns), np.float32)
    return cv2.resize(coarse, (shape[1], shape[0]), interpolation=cv2.INTER_CUBIC)


def _affine(image: Array, matrix: Array, interpolation: int, border: int) -> Array:
    size = image.shape[1], image.shape[0]
    return cv2.warpAffine(image, matrix, size, flags=interpolation, borderMode=border).reshape(image.shape)


def flip_horizontal(image: Array, labels: Array, rng: Generator) -> tuple[Array, Array]:
    return cv2.flip(image, 1).reshape(image.shape), cv2.flip(labels, 1)


def flip_vertical(image: Array, labels: Array, rng: Generator) -> tuple[Array, Array]:
    return cv2.flip(image, 0).reshape(image.shape), cv2.flip(labels, 0)


def elastic(image: Array, labels: Array, rng: Generator) -> tuple[Array, Array]:
    height, width = labels.shape
    x = np.arange(width, dtype=np.float32) + smooth_noise(labels.shape, 6, 6, rng) * (0.015 * width)
    y = np.arange(height, dtype=np.float32)[:, None] + smooth_noise(labels.shape, 6, 6, rng) * (
        0.015 * height
    )
    return (
        cv2.remap(image, x, y, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REFLECT).reshape(image.shape),
        cv2.remap(labels, x, y, cv2.INTER_NEAREST, borderMode=cv2.BORDER_REFLECT),
    )


def field_of_view(image: Array, labels: Array, rng: Generator, reflect: bool = True) -> tuple[Array, Array]:
    """Another depth, probe width and tilt: scale, aspect, rotation and shift."""
    height, width = labels.shape
    zoom = np.exp(rng.uniform(-0.5, 0.35))
    aspect = np.exp(rng.uniform(-0.2, 0.2))
    scale = np.array([zoom * aspect, zoom / aspect])
    linear = cv2.getRotationMatrix2D((0, 0), rng.uniform(-12, 12), 1)[:, :2] * scale
    centre = np.array([width, height]) / 2
    shift = rng.uniform(-1, 1, 2) * centre * (np.abs(1 - scale) + 0.08)
    matrix = np.column_stack([linear, centre - linear @ centre + shift])
    border = cv2.BORDER_REFLECT if rng.random() < 0.5 and reflect else cv2.BORDER_CONSTANT
    return _affine(image, matrix, cv2.INTER_LINEAR, border), _affine(
        labels, matrix, cv2.INTER_NEAREST, border
    )


def faint_target(image: Array, labels: Array, rng: Generator) -> tuple[Array, Array]:
    """Lets tissue from the same depth show through what is labelled, and blurs its margin."""
    inside = cv2.GaussianBlur(
        ((labels > 0) & (labels != IGNORE)).astype(np.float32),
        (0, 0),
        labels.shape[1] * rng.uniform(0.005, 0.02),
    )
    tissue = np.roll(image, int(labels.shape[1] * rng.uniform(0.35, 0.65)), axis=1)
    share = inside[..., None] * np.float32(rng.uniform(0.15, 0.6))
    return _to_uint8(image * (1 - share) + tissue * share), labels


def brightness_contrast(image: Array, rng: Generator) -> Array:
    return _curve(image, _LEVELS * rng.uniform(0.8, 1.2) + rng.uniform(-0.15, 0.15))


def noise(image: Array, rng: Generator) -> Array:
    return _to_uint8(image + rng.standard_normal(image.shape, np.float32) * np.float32(rng.uniform(2, 8)))


def gain(image: Array, rng: Generator) -> Array:
    """Another gain, dynamic range and grey map."""
    floor = rng.uniform(-0.06, 0.16)
    span = np.exp(rng.uniform(-0.8, 0.2))
    return _curve(image, floor + span * _LEVELS ** np.exp(rng.uniform(-0.5, 0.4)))


def depth_gain(image: Array, rng: Generator) -> Array:
    """Another time-gain compensation: a smooth factor, mostly along the depth."""
    return _to_uint8(image * np.exp(0.2 * smooth_noise(image.shape, 4, 2, rng))[..., None])


def texture(image: Array, rng: Generator) -> Array:
    """Another speckle filter: from smoothed to sharpened, with fresh speckle."""
    smooth = cv2.GaussianBlur(image, (0, 0), rng.uniform(0.6, 1.4)).reshape(image.shape)
    detail = np.float32(rng.uniform(0, 2))
    mixed = image * detail + smooth * (1 - detail)
    speckle = smooth_noise(image.shape, image.shape[0], image.shape[1] // 2, rng)[..., None]
    return _to_uint8(mixed * (1 + speckle * np.float32(rng.uniform(0, 0.12))))


def defocus(image: Array, rng: Generator) -> Array:
    return cv2.GaussianBlur(image, (5, 5), rng.uniform(0.5, 2.5)).reshape(image.shape)


def box_shadow(image: Array, rng: Generator) -> Array:
    """A dark box of random size, place and opacity."""
    sides = (np.array(image.shape[:2]) * rng.uniform(0.1, 0.4, 2)).astype(int)
    top, left = rng.integers(0, np.array(image.shape[:2]) - sides + 1)
    shaded = image.copy()
    box = shaded[top : top + sides[0], left : left + sides[1]]
    box[:] = _to_uint8(box * np.float32(rng.uniform(0.3, 0.8)))
    return shaded


def beam_shadow(image: Array, rng: Generator) -> Array:
    """A shadow that starts at some depth, falls along the beam and fades."""
    x = np.linspace(0, 1, image.shape[1], dtype=np.float32)
    below = np.linspace(0, 1, image.shape[0], dtype=np.float32)[:, None] - rng.uniform(0, 0.6)
    across = np.exp(-np.square(np.square((x - rng.uniform(0, 1)) / rng.uniform(0.04, 0.16))))
    along = (below * 15).clip(0, 1) * np.exp(-below.clip(0) / rng.uniform(0.6, 2))
    return _to_uint8(image * (1 - rng.uniform(0.4, 0.9) * along * across)[..., None])


def sidelobe(image: Array, rng: Generator) -> Array:
    """A faint copy, slightly turned and shifted, over the image."""
    height, width = image.shape[:2]
    matrix: Array = cv2.getRotationMatrix2D((width / 2, height / 2), rng.uniform(-5, 5), 1)
    matrix[:, 2] += rng.uniform(-0.04, 0.04, 2) * (width, height)
    ghost = _affine(image, matrix, cv2.INTER_LINEAR, cv2.BORDER_REFLECT)
    opacity = rng.uniform(0.1, 0.3)
    return cv2.addWeighted(image, 1 - opacity, ghost, opacity, 0).reshape(image.shape)


# Each with its chance.
WARPS: dict[str, dict[Warp, float]] = {
    "basic": {flip_horizontal: 0.5, flip_vertical: 0.5, elastic: 0.3},
    "scanner": {flip_horizontal: 0.5, field_of_view: 0.85, elastic: 0.2},
    "faint": {faint_target: 0.5},
}
EFFECTS: dict[str, dict[Effect, float]] = {
    "basic": {brightness_contrast: 0.5, noise: 0.3},
    "scanner": {depth_gain: 0.5, texture: 0.5, gain: 0.85},
}
ARTEFACTS: tuple[tuple[Effect, ...], ...] = ((defocus,), (box_shadow, beam_shadow), (sidelobe,))
"""The `ultrasound` set: two of the three kinds are drawn for each image."""


def mirrors(sets: Collection[str]) -> bool:
    return any(flip_horizontal in WARPS.get(name, {}) for name in sets)


def _warps(sets: Collection[str], flips: bool) -> dict[Warp, float]:
    warps = {warp: chance for name in sets for warp, chance in WARPS.get(name, {}).items()}
    if flips:
        return warps
    # A border that is filled by reflection is a mirror image too.
    return {
        partial(field_of_view, reflect=False) if warp is field_of_view else warp: chance
        for warp, chance in warps.items()
        if warp not in (flip_horizontal, flip_vertical)
    }


def augment(
    image: Array, labels: Array, sets: Collection[str], rng: Generator, flips: bool = True
) -> tuple[Array, Array]:
    """Without `flips`, nothing is mirrored."""
    for warp, chance in _warps(sets, flips).items():
        if rng.random() < chance:
            image, labels = warp(image, labels, rng)
    if "ultrasound" in sets:
        for kind in rng.permutation(len(ARTEFACTS))[:2]:
            image = ARTEFACTS[kind][rng.integers(len(ARTEFACTS[kind]))](image, rng)
    for name in sets:
        for effect, chance in EFFECTS.get(name, {}).items():
            if rng.random() < chance:
                image = effect(image, rng)
    return image, labels

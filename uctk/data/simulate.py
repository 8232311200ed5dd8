"""Simulated B-mode images with known lesions, for the demo and for checking exports and GPUs."""

import cv2
import numpy as np

from uctk.core.records import Array, UInt8Array
from uctk.core.spec import NetworkInput, Spec
from uctk.data.augment import beam_shadow, sidelobe, smooth_noise
from uctk.data.preprocess import Preprocessor
from uctk.data.readers.scan import Geometry

SHAPE = (384, 448)


def _lesion(rng: np.random.Generator) -> Array:
    y, x = np.indices(SHAPE, np.float32)
    y, x = y - SHAPE[0] * rng.uniform(0.3, 0.5), x - SHAPE[1] * rng.uniform(0.3, 0.7)
    width = rng.uniform(45, 90)
    y, x = y / (width * rng.uniform(0.55, 0.8)), x / width
    angle = np.arctan2(y, x)
    outline = 1 + sum(rng.uniform(0, 0.16) / n * np.cos(n * angle + rng.uniform(0, 7)) for n in (2, 3, 5))
    return np.asarray(np.hypot(y, x) < outline)


def _speckle(rng: np.random.Generator) -> Array:
    """Random scatterers under a pulse that is wider than it is long, in decibels about their mean."""
    echoes = cv2.GaussianBlur(rng.standard_normal((*SHAPE, 2), np.float32), (0, 0), sigmaX=2.2, sigmaY=0.7)
    level = 10 * np.log10(np.square(echoes).sum(2) + 1e-6)
    return cv2.GaussianBlur(level - level.mean(), (0, 0), 0.9)


def phantom(seed: int, degraded: bool = False) -> tuple[UInt8Array, UInt8Array]:
    """An image and its 0/1 mask. A degraded one has a faint lesion, a shadow, ghosts and blur."""
    rng = np.random.default_rng(seed)
    lesion = _lesion(rng)
    depth = np.linspace(0, 1, SHAPE[0], dtype=np.float32)[:, None]
    layers = 2.2 * smooth_noise(SHAPE, 14, 5, rng) + 2.2 * smooth_noise(SHAPE, 70, 12, rng)
    tissue = layers + 9 * np.exp(-depth / 0.04) - 16 * depth**2
    inside = cv2.GaussianBlur(lesion.astype(np.float32), (0, 0), 14 if degraded else 1.5)
    contrast = rng.uniform(12, 14) if degraded else rng.uniform(17, 26)
    behind = cv2.GaussianBlur(np.cumsum(lesion, 0, np.float32), (0, 0), 6) / 30 * (not degraded)
    decibels = (tissue + behind) * (1 - 0.6 * inside) - contrast * inside + _speckle(rng)
    image = (125 + 4.2 * decibels).clip(0, 255).astype(np.uint8)[..., None]
    if degraded:
        for effect in (sidelobe, beam_shadow):
            image = effect(image, rng)
        image = cv2.GaussianBlur(image, (0, 0), rng.uniform(1, 2))
    return image.reshape(SHAPE), lesion.astype(np.uint8)


def probe_inputs(count: int, spec: Spec) -> Array:
    """Simulated inputs of a model's graph."""
    preprocess = Preprocessor(spec)
    frames = [phantom(seed, degraded=seed % 4 == 3)[0] for seed in range(count)]
    return np.stack([preprocess(np.dstack([frame] * spec.channels), Geometry(SHAPE))[0] for frame in frames])


def probe_images(count: int, channels: int, size: tuple[int, int]) -> UInt8Array:
    """(count, channels, h, w), only resized."""
    return probe_inputs(count, Spec.taking(NetworkInput(channels, size)))

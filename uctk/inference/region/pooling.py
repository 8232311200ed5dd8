"""Joins all passes on a part of the image to one pass on the rest."""

import numpy as np

from uctk.core.records import Array, ModelOutputs
from uctk.core.spec import Region
from uctk.core.uncertainty import TINY, argmax, pool


def pool_region(first: Array, passes: Array, pixels: Array, region: Region) -> ModelOutputs:
    """From one pass's (K, h, w) probabilities, and all passes' (P, K, n) at some flat pixel indices.

    Where a pixel is nearly sure, its mutual information is its doubt times half the variance of its logit.
    So that of the pixels left out is estimated from the sure background that got all passes.
    """
    outputs = pool([first])
    probabilities = outputs.probabilities.reshape(len(first), -1)
    entropy = outputs.entropy.reshape(-1)
    doubt = 1 - probabilities.max(0)
    is_sure = probabilities[0, pixels] >= 1 - region.level
    sure, unsure = np.flatnonzero(is_sure), np.flatnonzero(~is_sure)
    doubt_left_out = doubt.sum(dtype=float) - doubt[pixels].sum(dtype=float)
    left_out = region.information_factor * doubt_left_out / max(doubt[pixels[sure]].sum(dtype=float), TINY)

    overlap = outputs.overlap - pool([probabilities.take(pixels, 1)]).overlap
    information = 0.0
    for group, weight in ((sure, 1 + left_out), (unsure, 1)):
        if len(group):
            pooled = pool(list(passes.take(group, 2)))
            probabilities[:, pixels[group]] = pooled.probabilities
            entropy[pixels[group]] = pooled.entropy
            overlap = overlap + pooled.overlap
            information += weight * float(pooled.mutual_information) * len(group) / len(entropy)
    return ModelOutputs(
        outputs.probabilities,
        outputs.entropy,
        np.asarray(information, np.float32),
        overlap.astype(np.float32),
    )


def overturns(first: Array, pooled: Array, level: float) -> bool:
    """Whether the passes found a mask where the first was sure of the background."""
    changed = np.flatnonzero(argmax(first) != argmax(pooled))
    return bool((first[0].ravel()[changed] >= 1 - level).any())

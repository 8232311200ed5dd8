"""Whether a model's passes can leave out the part of an image that is not in doubt, and from what level."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from uctk.core.model_file import ModelFile
from uctk.core.parallel import ordered_map
from uctk.core.records import Array
from uctk.core.spec import Region
from uctk.core.uncertainty import argmax, pool
from uctk.inference.backends.choose import open_backend
from uctk.inference.backends.session import SessionConfig
from uctk.inference.region.passes import RegionPlan, RegionStream, pool_region
from uctk.inference.region.tiles import Tiler, block_pixels, doubtful_blocks

_LEVELS = (0.1, 0.05, 0.02)
_MARGIN = 2
"""No mask may change even at this multiple of a level."""
_FACTORS = np.arange(41) / 20
_LEAST_NATS = 1e-7
_MOST_IMAGES, _FEWEST_MASKS = 48, 8
_LARGEST_ERROR = 0.04
"""Of an image's mutual information and entropy, on average."""
_LARGEST_WORK_SHARE = 0.65
"""Above it, copying the tiles costs what they save."""
_LARGEST_MEAN_DIFFERENCE = 1e-3


class Trial(NamedTuple):
    """One image at one level, against all passes on all of it."""

    keeps_mask: bool
    has_mask: bool
    information_left_out: float
    information_estimated: float
    """With a factor of 1. Both are shares of the image's mutual information."""
    entropy_error: float
    work_share: float


def trials(passes: Array, tiler: Tiler) -> list[Trial]:
    """For each level, from an image's (P, K, h, w) probabilities."""
    first, dense = passes[0], pool(list(passes))
    labels = argmax(dense.probabilities)
    changed = np.flatnonzero(labels != argmax(first))
    information = max(float(dense.mutual_information), _LEAST_NATS)
    results = []
    for level in _LEVELS:
        blocks = doubtful_blocks(first, level)
        pixels = block_pixels(blocks, labels.shape)
        inside = passes.reshape(*passes.shape[:2], -1).take(pixels, 2)
        bare, filled = (pool_region(first, inside, pixels, Region(len(passes), level, k)) for k in (0, 1))
        fewer_pixels = block_pixels(doubtful_blocks(first, _MARGIN * level), labels.shape)
        trial = Trial(
            keeps_mask=bool(np.isin(changed, fewer_pixels).all()),
            has_mask=bool(labels.any()),
            information_left_out=float(dense.mutual_information - bare.mutual_information) / information,
            information_estimated=float(filled.mutual_information - bare.mutual_information) / information,
            entropy_error=abs(float(bare.entropy.mean()) / max(float(dense.entropy.mean()), _LEAST_NATS) - 1),
            work_share=tiler.work_share(blocks),
        )
        results.append(trial)
    return results


def fit_region(draws: int, level: float, images: Sequence[Trial]) -> Region | None:
    """None if this level changes results, or saves too little."""
    columns = Trial(*np.array(images, np.float64).T)
    if not np.all(columns.keeps_mask) or np.sum(columns.has_mask) < _FEWEST_MASKS:
        return None
    errors = np.abs(np.outer(_FACTORS, columns.information_estimated) - columns.information_left_out).mean(1)
    if max(errors.min(), np.mean(columns.entropy_error)) > _LARGEST_ERROR:
        return None
    if np.mean(columns.work_share) > _LARGEST_WORK_SHARE:
        return None
    return Region(draws, level, float(_FACTORS[errors.argmin()]))


def _whole_passes(stream: RegionStream, image: Array) -> Array:
    """(P, K, h, w)"""
    first = stream.first_pass(image)["probabilities"]
    passes, _ = stream.all_passes(first, np.ones_like(doubtful_blocks(first, 0)))
    return passes.reshape(-1, *first.shape)


def _could_pay(plan: RegionPlan) -> bool:
    """Whether even one doubtful block would save enough."""
    blocks = doubtful_blocks(np.ones((2, *plan.config.model.spec.size)), 0)
    return plan.tiler.work_share(blocks) <= _LARGEST_WORK_SHARE


def measure_region(model: ModelFile, draws: int, model_inputs: Array) -> Region | None:
    """The highest level that keeps the results on these typical images, if there is one."""
    config = SessionConfig(model, draws, concurrent=True, region=Region(draws, 0, 0))
    plan = RegionPlan.of(config)
    if plan is None or len(model_inputs) < _FEWEST_MASKS or not _could_pay(plan):
        return None
    streams = [s for s in open_backend(config, "openvino", "cpu").streams if isinstance(s, RegionStream)]
    dense = open_backend(dataclasses.replace(config, region=None), "openvino", "cpu").streams[0]
    images = model_inputs[:: -(-len(model_inputs) // _MOST_IMAGES)]
    difference = _whole_passes(streams[0], images[0]).mean(0) - dense(images[:1])["probabilities"][0]
    if not np.abs(difference).mean() <= _LARGEST_MEAN_DIFFERENCE:
        return None

    def run(index: int) -> list[list[Trial]]:
        share = images[index :: len(streams)]
        return [trials(_whole_passes(streams[index], image), plan.tiler) for image in share]

    by_image = [each for share in ordered_map(run, range(len(streams))) for each in share]
    fits = (fit_region(draws, level, [each[i] for each in by_image]) for i, level in enumerate(_LEVELS))
    return next(filter(None, fits), None)

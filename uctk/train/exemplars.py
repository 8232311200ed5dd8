"""Chooses the training frames that later tasks replay."""

from pathlib import Path

import numpy as np
import torch
from torch.nn.functional import max_pool2d

from uctk.core.records import IGNORE, Array
from uctk.nn.checkpoint import load_trained
from uctk.nn.device import pick_device
from uctk.nn.graph import features, rewritten
from uctk.nn.network import Network
from uctk.settings.base import DEFAULT_PASSES
from uctk.settings.training import FitSettings
from uctk.train.dataset import Dataset
from uctk.train.ucbound import predictive_entropy

_BOUNDARY_RADIUS = 2


def _near_a_boundary(labels: torch.Tensor) -> torch.Tensor:
    """The edge of an ignored region is none."""

    def highest(values: torch.Tensor) -> torch.Tensor:
        known = values.masked_fill(labels == IGNORE, -torch.inf)
        return max_pool2d(known, 2 * _BOUNDARY_RADIUS + 1, 1, _BOUNDARY_RADIUS)

    return highest(labels.float()) > -highest(-labels.float())


@torch.no_grad()
def uncertainties(
    network: Network, frames: Array, rows: Array, dropout_masks: torch.Tensor | None, near_boundary: bool
) -> Array:
    """Each frame's mean predictive entropy, over the image or along its true boundaries."""
    means = []
    for row in rows:
        frame = torch.tensor(frames[row : row + 1], device=network.mean.device)
        entropy = predictive_entropy(network(frame[:, :-1], dropout_masks).logits, 1)
        counted = frame[:, -1] != IGNORE
        if near_boundary:
            counted &= _near_a_boundary(frame[:, -1])
        means.append(float((entropy * counted).sum() / counted.sum().clamp(min=1)))
    return np.array(means)


def herd(vectors: Array, count: int) -> list[int]:
    """Rows in an order that keeps the mean of those taken closest to the mean of all."""
    centred = (vectors - vectors.mean(0)) / vectors.std(0).clip(1e-6)
    cost = np.square(centred).sum(1)
    taken = []
    for _ in range(min(count, len(vectors))):
        taken.append(int(cost.argmin()))
        cost += 2 * centred @ centred[taken[-1]]
        cost[taken[-1]] = np.inf
    return taken


@torch.no_grad()
def _features(network: Network, frame: Array) -> Array:
    image = torch.tensor(frame[None, :-1], device=network.mean.device)
    return features(network(image).encoded, 1)[0].cpu().numpy()


def choose_exemplars(run: Path, data: Dataset, rows: Array, settings: FitSettings) -> Array:
    """Some of `rows`, the most wanted first, as the run's first network sees them."""
    order = np.random.default_rng(settings.seed).permutation(rows)
    count = settings.buffer_size
    if settings.selection == "random" or not count:
        return order[:count]
    spec, networks = load_trained(run)
    network = rewritten(networks[0]).to(pick_device(settings.device))
    if settings.selection == "typical":
        return order[herd(np.stack([_features(network, data.frames[row]) for row in order]), count)]
    torch.manual_seed(settings.seed)
    dropout_masks = network.random_masks(spec.dropout, DEFAULT_PASSES, 1)
    entropies = uncertainties(network, data.frames, order, dropout_masks, settings.selection == "boundary")
    return order[np.argsort(-entropies, kind="stable")[:count]]

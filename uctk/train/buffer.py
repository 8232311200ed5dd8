"""The exemplar buffer. It holds patient images, so it is a file of its own and never part of a model."""

import zipfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch.nn.functional import max_pool2d

from uctk.core.errors import UctkError, first_line
from uctk.core.files import atomic
from uctk.core.records import Array
from uctk.nn.graph import features
from uctk.nn.network import Network
from uctk.train.data import Dataset
from uctk.train.ucbound import predictive_entropy

FILE = "buffer.npz"
FORMAT_VERSION = 1
_BOUNDARY_RADIUS = 2


@dataclass(frozen=True)
class ReplayBuffer:
    frames: Array
    """As in a Dataset. Within a task, the most wanted come first."""
    task: Array

    def extended(self, frames: Array, task: int, size: int) -> "ReplayBuffer":
        """With a new task's exemplars, and cut to `size` by taking from each task in turn."""
        tasks = np.hstack([self.task, np.full(len(frames), task)])
        rank = np.arange(len(tasks)) - np.searchsorted(tasks, tasks)
        kept = np.sort(np.argsort(rank, kind="stable")[:size])
        return ReplayBuffer(np.concatenate([self.frames, frames])[kept], tasks[kept])

    @staticmethod
    def empty(like: Array) -> "ReplayBuffer":
        return ReplayBuffer(np.array(like[:0]), np.zeros(0, int))

    def write(self, run: Path) -> None:
        if not len(self.task):
            (run / FILE).unlink(missing_ok=True)
            return
        with atomic(run / FILE, durable=True) as partial:
            np.savez_compressed(partial, format_version=FORMAT_VERSION, frames=self.frames, task=self.task)

    @staticmethod
    def read(run: Path) -> "ReplayBuffer | None":
        if not (run / FILE).exists():
            return None
        try:
            with np.load(run / FILE) as stored:
                if stored["format_version"] != FORMAT_VERSION:
                    raise UctkError(
                        f"{run / FILE} has format version {stored['format_version']}. Upgrade uctk."
                    )
                return ReplayBuffer(stored["frames"], stored["task"])
        except (ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
            raise UctkError(f"{run / FILE} is damaged: {first_line(error)}") from error


@torch.no_grad()
def uncertainties(
    network: Network, frames: Array, rows: Array, keep: torch.Tensor | None, near_boundary: bool
) -> Array:
    """Each frame's mean predictive entropy, over the image or along its true boundaries."""
    found = []
    for row in rows:
        frame = torch.tensor(frames[row : row + 1], device=network.mean.device)
        spread = predictive_entropy(network(frame[:, :-1], keep).logits, 1)
        where = torch.ones_like(spread)
        if near_boundary:
            labels = frame[:, -1].float()
            high, low = (
                max_pool2d(x, 2 * _BOUNDARY_RADIUS + 1, 1, _BOUNDARY_RADIUS) for x in (labels, -labels)
            )
            where = (high != -low).float()
        found.append(float((spread * where).sum() / where.sum().clamp(min=1)))
    return np.array(found)


def herd(vectors: Array, count: int) -> list[int]:
    """Rows in an order that keeps the mean of those taken closest to the mean of all."""
    centred = (vectors - vectors.mean(0)) / vectors.std(0).clip(1e-6)
    cost, taken = np.square(centred).sum(1), []
    for _ in range(min(count, len(vectors))):
        taken.append(int(cost.argmin()))
        cost += 2 * centred @ centred[taken[-1]]
        cost[taken[-1]] = np.inf
    return taken


@torch.no_grad()
def _described(network: Network, frame: Array) -> Array:
    image = torch.tensor(frame[None, :-1], device=network.mean.device)
    return features(network(image).encoded, 1)[0].cpu().numpy()


def choose_exemplars(
    network: Network, data: Dataset, rows: Array, keep: torch.Tensor | None, how: str, count: int, seed: int
) -> Array:
    """Frames from `rows`, the most wanted first."""
    order = np.random.default_rng(seed).permutation(rows)
    if how == "typical" and count:
        order = order[herd(np.stack([_described(network, data.frames[row]) for row in order]), count)]
    elif how != "random" and count:
        order = order[
            np.argsort(-uncertainties(network, data.frames, order, keep, how == "boundary"), kind="stable")
        ]
    return np.array(data.frames[order[:count]])

"""The two ways in which a model learns from unlabelled images: their statistics, and its own best masks."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from uctk.core.parallel import Progress
from uctk.core.records import Array, ModelOutputs, UInt8Array
from uctk.core.spec import Spec
from uctk.core.uncertainty import UncertaintySums, argmax, pool
from uctk.data.preprocess import ResizeTransform
from uctk.data.readers.scan import Geometry
from uctk.inference.views import is_in_doubt, run_views, views_of
from uctk.nn.device import half_type
from uctk.nn.network import Network
from uctk.nn.passes import probabilities
from uctk.settings.training import FitSettings
from uctk.train.loop import Objective
from uctk.train.losses import one_hot, segmentation_loss

_STATISTICS_FRAMES, _STATISTICS_BATCH = 96, 16
_CONFIDENT_SHARE = 0.5
_EMPTY_FRAMES_PER_MASK = 0.5


def _autocast(network: Network, mixed_precision: bool) -> torch.autocast:
    half = half_type(network.mean.device) if mixed_precision else None
    return torch.autocast(network.mean.device.type, half, enabled=half is not None)


@torch.no_grad()
def move_statistics(network: Network, images: Array, settings: FitSettings) -> int:
    """Give the encoder's BatchNorm layers the statistics of (N, C, h, w) images, and count them.

    The decoder's stay. They follow how much of an image is lesion, which says nothing of the scanner.
    """
    norms = [module for module in network.model.encoder.modules() if isinstance(module, nn.BatchNorm2d)]
    if not norms:
        return 0
    momenta = [norm.momentum for norm in norms]
    network.eval()
    for norm in norms:
        norm.train().reset_running_stats()
        norm.momentum = None  # A plain average over the batches.
    rows = np.random.default_rng(settings.seed).permutation(len(images))[:_STATISTICS_FRAMES]
    for batch in np.array_split(images[rows], max(len(rows) // _STATISTICS_BATCH, 1)):
        with _autocast(network, settings.mixed_precision):
            network(torch.from_numpy(batch).to(network.mean.device))
    for norm, momentum in zip(norms, momenta, strict=True):
        norm.eval().momentum = momentum
    return len(norms)


@dataclass(frozen=True)
class Ensemble:
    """Networks in eval mode, run without dropout on frames that are at their input size."""

    spec: Spec
    networks: Sequence[Network]
    mixed_precision: bool

    @torch.no_grad()
    def plain(self, image: Array) -> ModelOutputs:
        """For a (C, h, w) image."""
        batch = torch.tensor(image[None], device=self.networks[0].mean.device)
        with _autocast(self.networks[0], self.mixed_precision):
            return pool([probabilities(network(batch).logits)[0].cpu().numpy() for network in self.networks])

    def with_views(self, image: Array) -> ModelOutputs:
        def run(pixels: UInt8Array) -> ModelOutputs:
            return self.plain(pixels.transpose(2, 0, 1))

        transform = ResizeTransform.of(Geometry(self.spec.size), self.spec.size, None)
        return run_views(run, np.ascontiguousarray(image.transpose(1, 2, 0)), transform, views_of(self.spec))


def segment_entropy(outputs: ModelOutputs, classes: Sequence[str]) -> float | None:
    """That of the most doubtful class. None if no class has a mask."""
    entropies = [scores.segment_entropy for scores in UncertaintySums.of(outputs).scores(classes)]
    return max((entropy for entropy in entropies if entropy is not None), default=None)


def confident_labels(teacher: Ensemble, images: Array, progress: Progress) -> dict[int, UInt8Array]:
    """By row: the more confident half of the masks over all views, and some frames that are surely empty."""
    labels = []
    entropies: dict[int, float] = {}
    empty = []
    for row, image in enumerate(images):
        outputs = teacher.with_views(image)
        labels.append(argmax(outputs.probabilities))
        if (entropy := segment_entropy(outputs, teacher.spec.classes)) is not None:
            entropies[row] = entropy
        elif not is_in_doubt(outputs.probabilities):
            empty.append(row)
        progress("labelling", row + 1, len(images))
    masks = sorted(entropies, key=entropies.__getitem__)[: round(_CONFIDENT_SHARE * len(entropies))]
    return {row: labels[row] for row in sorted(masks + empty[: round(_EMPTY_FRAMES_PER_MASK * len(masks))])}


@dataclass
class SelfTraining(Objective):
    """The segmentation loss on augmented images. BatchNorm keeps the statistics of the plain ones."""

    settings: FitSettings
    classes: int
    dropout: float

    def __call__(self, network: Network, images: Tensor, labels: Tensor) -> Tensor:
        logits = network.eval()(images, network.random_masks(self.dropout, 1, len(images))).logits
        return segmentation_loss(logits, one_hot(labels, self.classes), self.settings.loss)

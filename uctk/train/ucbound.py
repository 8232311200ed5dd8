"""UCBound-Net's objective (Rahman), of which the other continual methods are special cases.

Equation numbers are the paper's. With several classes, each term is the mean over classes.
"""

from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from uctk.core.records import Array
from uctk.core.uncertainty import entropy
from uctk.nn.network import Network
from uctk.nn.passes import class_maps, probabilities
from uctk.settings import AdaptSettings
from uctk.train.batches import augmented
from uctk.train.loop import Objective
from uctk.train.losses import counted, one_hot, segmentation_loss, softened

EPSILON = 1e-6
_FAR_BELOW = 1e9


def predictive_entropy(logits: Tensor, images: int) -> Tensor:
    """Equation 1: (N, H, W) from the logits of all passes."""
    return entropy(p.unflatten(0, (-1, images)).mean(0) for p in class_maps(logits))


def boundary_weights(uncertainty: Tensor, sharpening: float, counts: Tensor | float = 1) -> Tensor:
    """Equation 3: a softmax over each image's pixels. Those where `counts` is 0 get no weight."""
    scores = sharpening * uncertainty + (counts - 1) * _FAR_BELOW
    return scores.flatten(1).softmax(1).view_as(uncertainty) * counts


def distillation_loss(student: Tensor, teacher: Tensor, weights: Tensor, temperature: float) -> Tensor:
    """Equation 4, averaged over the batch."""
    error = probabilities(student.float() / temperature) - probabilities(teacher.float() / temperature)
    return (weights * error.square().mean(1)).sum((1, 2)).mean()


def calibration_loss(logits: Tensor, target: Tensor, uncertainty: Tensor) -> Tensor:
    """Equation 5."""
    error = (probabilities(logits) - target).abs().mean(1) * counted(target)
    return -(error * (uncertainty + EPSILON).log()).sum() / target.sum().clamp(min=1)


@dataclass
class Continual(Objective):
    """Equation 2. The teacher must be in eval mode, so that its BatchNorm stays frozen too."""

    settings: AdaptSettings
    classes: int
    dropout: float
    teacher: Network
    exemplars: Array | None
    old_weights: dict[str, Tensor] = field(default_factory=dict)

    @torch.no_grad()
    def _teach(self, images: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
        """The teacher's logits without dropout, and each pixel's weight."""
        count = len(images)
        dropout_masks = None
        if self.settings.terms.distillation == "uncertainty":
            dropout_masks = self.teacher.random_masks(self.dropout, self.settings.passes + 1, count)
        if dropout_masks is None:
            return self.teacher(images).logits, boundary_weights(torch.zeros_like(counts), 0, counts)
        dropout_masks[0] = 1  # The pass without dropout shares the encoder with the others.
        logits = self.teacher(images, dropout_masks).logits
        uncertainty = predictive_entropy(logits[count:], count)
        return logits[:count], boundary_weights(uncertainty, self.settings.sharpening, counts)

    def _with_exemplars(self, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """One batch for both, so that BatchNorm learns statistics that suit old and new alike."""
        if self.exemplars is None:
            return images, labels
        rng = np.random.default_rng(int(torch.randint(2**31, ())))  # The loop seeds torch for each epoch.
        rows = rng.permutation(len(self.exemplars))[: self.settings.replay_batch]
        old = torch.from_numpy(augmented(self.exemplars[rows], self.settings, rng)).to(images.device)
        return torch.cat([images, old[:, :-1]]), torch.cat([labels, old[:, -1]])

    def _replay_loss(self, logits: Tensor, images: Tensor, target: Tensor) -> Tensor:
        if self.settings.replay_distillation:
            with torch.no_grad():
                recalled = probabilities(self.teacher(images).logits)
            target = softened(target, recalled, self.settings.replay_distillation)
        return segmentation_loss(logits, target, self.settings.loss)

    def __call__(self, network: Network, images: Tensor, labels: Tensor) -> Tensor:
        settings = self.settings
        terms = settings.terms
        if settings.batchnorm == "frozen":
            for module in network.modules():
                if isinstance(module, torch.nn.BatchNorm2d):
                    module.eval()
        new = len(images)
        batch, labels = self._with_exemplars(images, labels)
        target = one_hot(labels, self.classes)
        draws = settings.passes if terms.regulariser else 1
        passes = network(batch, network.random_masks(self.dropout, draws, len(batch))).logits
        first = passes[: len(batch)]
        loss = segmentation_loss(first[:new], target[:new], settings.loss)
        if terms.distillation != "none":
            taught, weights = self._teach(images, counted(target[:new]))
            distilled = distillation_loss(first[:new], taught, weights, settings.temperature)
            loss = loss + settings.distillation_weight * distilled
        if terms.regulariser:
            uncertainty = predictive_entropy(passes, len(batch))[:new]
            regulariser = calibration_loss(first[:new], target[:new], uncertainty)
            loss = loss + settings.regulariser_weight * regulariser
        if len(batch) > new:
            loss = loss + settings.replay_weight * self._replay_loss(first[new:], batch[new:], target[new:])
        return loss

    def finish(self, network: Network) -> None:
        if not self.settings.old_share:
            return
        for name, weights in network.state_dict().items():
            if weights.is_floating_point():
                weights.lerp_(self.old_weights[name].to(weights), self.settings.old_share)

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
from uctk.train.data import augmented
from uctk.train.loop import Objective
from uctk.train.losses import one_hot, segmentation_loss

EPSILON = 1e-6


def predictive_entropy(logits: Tensor, images: int) -> Tensor:
    """Equation 1: (N, H, W) from the logits of all passes."""
    return entropy(p.unflatten(0, (-1, images)).mean(0) for p in class_maps(logits))


def boundary_weights(uncertainty: Tensor, sharpening: float) -> Tensor:
    """Equation 3: a softmax over each image's pixels."""
    return (sharpening * uncertainty).flatten(1).softmax(1).view_as(uncertainty)


def distillation_loss(student: Tensor, teacher: Tensor, weights: Tensor, temperature: float) -> Tensor:
    """Equation 4, averaged over the batch."""
    error = probabilities(student.float() / temperature) - probabilities(teacher.float() / temperature)
    return (weights * error.square().mean(1)).sum((1, 2)).mean()


def calibration_loss(logits: Tensor, target: Tensor, uncertainty: Tensor) -> Tensor:
    """Equation 5."""
    return -((probabilities(logits) - target).abs().mean(1) * (uncertainty + EPSILON).log()).mean()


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
    def _teach(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """The teacher's logits without dropout, and each pixel's weight."""
        count, keep = len(images), None
        if self.settings.terms.distillation == "uncertainty":
            keep = self.teacher.random_masks(self.dropout, self.settings.passes + 1, count)
        if keep is None:
            logits = self.teacher(images).logits
            return logits, boundary_weights(torch.zeros_like(logits[:, 0], dtype=torch.float32), 0)
        keep[0] = 1  # The pass without dropout shares the encoder with the others.
        logits = self.teacher(images, keep).logits
        return logits[:count], boundary_weights(
            predictive_entropy(logits[count:], count), self.settings.sharpening
        )

    def _with_exemplars(self, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """One batch for both, so that BatchNorm learns statistics that suit old and new alike."""
        if self.exemplars is None:
            return images, labels
        rng = np.random.default_rng(int(torch.randint(2**31, ())))  # The loop seeds torch for each epoch.
        rows = rng.permutation(len(self.exemplars))[: self.settings.replay_batch]
        old = torch.from_numpy(augmented(self.exemplars[rows], self.settings.augment, rng)).to(images.device)
        return torch.cat([images, old[:, :-1]]), torch.cat([labels, old[:, -1]])

    def __call__(self, network: Network, images: Tensor, labels: Tensor) -> Tensor:
        settings, terms, new = self.settings, self.settings.terms, len(images)
        for module in network.modules() if settings.batchnorm == "frozen" else ():
            if isinstance(module, torch.nn.BatchNorm2d):
                module.eval()
        batch, labels = self._with_exemplars(images, labels)
        keep = network.random_masks(self.dropout, settings.passes if terms.regulariser else 1, len(batch))
        passes, target = network(batch, keep).logits, one_hot(labels, self.classes)
        first = passes[: len(batch)]
        loss = segmentation_loss(first[:new], target[:new], settings.loss)
        if terms.distillation != "none":
            distilled = distillation_loss(first[:new], *self._teach(images), settings.temperature)
            loss = loss + settings.distillation_weight * distilled
        if terms.regulariser:
            uncertainty = predictive_entropy(passes, len(batch))[:new]
            loss = loss + settings.regulariser_weight * calibration_loss(
                first[:new], target[:new], uncertainty
            )
        if len(batch) > new:
            old = target[new:]
            if settings.replay_distillation:
                with torch.no_grad():
                    recalled = probabilities(self.teacher(batch[new:]).logits)
                old = old.lerp(recalled, settings.replay_distillation)
            loss = loss + settings.replay_weight * segmentation_loss(first[new:], old, settings.loss)
        return loss

    def finish(self, network: Network) -> None:
        for name, weights in network.state_dict().items() if self.settings.old_share else ():
            if weights.is_floating_point():
                weights.lerp_(self.old_weights[name].to(weights), self.settings.old_share)

"""Segmentation losses on (N, logits, H, W) logits and (N, K, H, W) target probabilities."""

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from uctk.core.records import IGNORE
from uctk.nn.passes import class_logits

_PRESENCE_WEIGHT = 0.3


def one_hot(labels: Tensor, classes: int) -> Tensor:
    """(N, H, W) labels as (N, classes, H, W) targets. An ignored pixel's target is zero in every class."""
    return (labels[:, None] == torch.arange(classes, device=labels.device)[:, None, None]).float()


def counted(target: Tensor) -> Tensor:
    """(N, H, W): 1 where a pixel counts, and 0 where it is ignored."""
    return target.sum(1)


def softened(target: Tensor, probabilities: Tensor, share: float) -> Tensor:
    """A target with a share of a teacher's output. Ignored pixels stay so."""
    return target.lerp(probabilities * counted(target)[:, None], share)


def dice_loss(probabilities: Tensor, target: Tensor) -> Tensor:
    """Half by image, so that small lesions count, and half by batch, so that false ones do."""
    predicted = probabilities[:, 1:] * counted(target)[:, None]
    true = target[:, 1:]
    area = true.sum((2, 3))
    shared = (predicted * true).sum((2, 3))
    total = predicted.sum((2, 3)) + area
    by_batch = 1 - (2 * shared.sum(0) + 1) / (total.sum(0) + 1)
    present = area >= 1
    by_image = (1 - (2 * shared + 1) / (total + 1)) * present
    loss: Tensor = (by_batch.mean() + by_image.sum() / present.sum().clamp(min=1)) / 2
    return loss


def segmentation_loss(logits: Tensor, target: Tensor, kind: str) -> Tensor:
    log_p = class_logits(logits.float()).contiguous().log_softmax(1)
    terms = []
    if "ce" in kind.split("+"):
        terms.append(-(log_p * target).sum() / target.sum().clamp(min=1))
    if "dice" in kind.split("+"):
        terms.append(dice_loss(log_p.exp(), target))
    return torch.stack(terms).sum()


def shows_a_class(labels: Tensor) -> Tensor:
    """(N,) from (N, H, W) labels."""
    return ((labels != 0) & (labels != IGNORE)).flatten(1).any(1)


def presence_loss(
    logits: Tensor, presence: Tensor, target: Tensor, shown: Tensor, share_shown: float, kind: str
) -> Tensor:
    """Only the presence head learns from images that show nothing. They would make masks shrink in doubt."""
    balance = torch.where(shown, 0.5 / share_shown, 0.5 / (1 - share_shown))
    loss = _PRESENCE_WEIGHT * binary_cross_entropy_with_logits(
        presence.float().flatten(), shown.float(), balance
    )
    return loss + segmentation_loss(logits[shown], target[shown], kind) if shown.any() else loss

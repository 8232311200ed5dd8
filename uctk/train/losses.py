"""Segmentation losses on (N, logits, H, W) logits and (N, K, H, W) target probabilities."""

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from uctk.nn.passes import class_logits

_GATE_WEIGHT = 0.3


def one_hot(labels: Tensor, classes: int) -> Tensor:
    """(N, H, W) labels as (N, classes, H, W) targets."""
    return (labels[:, None] == torch.arange(classes, device=labels.device)[:, None, None]).float()


def dice_loss(probabilities: Tensor, target: Tensor) -> Tensor:
    """Half by image, so that small lesions count, and half by batch, so that false ones do."""
    p, t = probabilities[:, 1:], target[:, 1:]
    area = t.sum((2, 3))
    shared, total = (p * t).sum((2, 3)), p.sum((2, 3)) + area
    by_batch = 1 - (2 * shared.sum(0) + 1) / (total.sum(0) + 1)
    present = area >= 1
    by_image = (1 - (2 * shared + 1) / (total + 1)) * present
    loss: Tensor = (by_batch.mean() + by_image.sum() / present.sum().clamp(min=1)) / 2
    return loss


def segmentation_loss(logits: Tensor, target: Tensor, kind: str) -> Tensor:
    log_p = class_logits(logits.float()).contiguous().log_softmax(1)
    terms = []
    if "ce" in kind.split("+"):
        terms.append(-(log_p * target).sum(1).mean())
    if "dice" in kind.split("+"):
        terms.append(dice_loss(log_p.exp(), target))
    return torch.stack(terms).sum()


def gated_loss(
    outline: Tensor, gate: Tensor, target: Tensor, shown: Tensor, share_shown: float, kind: str
) -> Tensor:
    """Only the gate learns from images that show nothing. They would make outlines shrink in doubt."""
    balance = torch.where(shown, 0.5 / share_shown, 0.5 / (1 - share_shown))
    loss = _GATE_WEIGHT * binary_cross_entropy_with_logits(gate.float().flatten(), shown.float(), balance)
    return loss + segmentation_loss(outline[shown], target[shown], kind) if shown.any() else loss

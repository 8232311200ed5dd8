"""Tensors that hold S passes of N images are (S * N, C, H, W), pass by pass."""

from collections.abc import Callable

import torch
from torch import Tensor


def across_passes(op: Callable[[Tensor, Tensor], Tensor], a: Tensor, b: Tensor, images: int) -> Tensor:
    """Combine two tensors, of which either may be the same in every pass, without copying it."""
    return op(a.unflatten(0, (-1, images)), b.unflatten(0, (-1, images))).flatten(0, 1)


def drop(x: Tensor, masks: Tensor, images: int) -> Tensor:
    """Channel dropout. `masks` are (S, N, C), or (S, 1, C) for masks that all images share."""
    return (x.unflatten(0, (-1, images)) * masks[..., None, None].to(x.dtype)).flatten(0, 1)


def class_logits(logits: Tensor) -> Tensor:
    """A lone logit z is the two classes [0, z]."""
    return torch.cat([torch.zeros_like(logits), logits], 1) if logits.shape[1] == 1 else logits


def class_maps(logits: Tensor) -> list[Tensor]:
    """A (B, H, W) map of probabilities for each class, background first.

    In fp32, since fp16 rounds confident pixels to exactly 1.
    """
    if logits.shape[1] == 1:  # The softmax of [0, z], without a copy of all passes to put it in.
        p = logits.float().squeeze(1).sigmoid()
        return [1 - p, p]
    return [p.squeeze(1) for p in logits.float().softmax(1).split(1, 1)]


def probabilities(logits: Tensor) -> Tensor:
    """(B, K, H, W)"""
    return torch.stack(class_maps(logits), 1)

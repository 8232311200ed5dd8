"""What training needs of a trained network: a frozen copy, and its features."""

import copy
from collections.abc import Sequence

import torch
from torch import Tensor

from uctk.nn.batchnorm import fold_batchnorm
from uctk.nn.network import Network
from uctk.nn.unet import rewrite_for_inference


def rewritten(network: Network) -> Network:
    """A copy that gives the same results with less work."""
    fast = copy.deepcopy(network).eval().requires_grad_()
    fold_batchnorm(fast)
    rewrite_for_inference(fast)
    return fast.eval().requires_grad_(False)


def features(maps: Sequence[Tensor], images: int) -> Tensor:
    """Mean and standard deviation of each channel of the encoder's maps."""
    statistics = []
    for full in maps[1:]:
        if full.shape[1]:
            x = full.narrow(0, 0, images).float()
            mean = x.mean((2, 3))
            statistics += [mean, ((x * x).mean((2, 3)) - mean * mean).relu().sqrt()]
    return torch.cat(statistics, 1)

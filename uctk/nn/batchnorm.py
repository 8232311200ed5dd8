"""Folds BatchNorm into the convolution before it, in any encoder or decoder."""

from collections import Counter
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from uctk.nn.network import Network

# Subclasses that only pad differently. Others, such as those that standardise weights, cannot fold.
_PLAIN_CONVS = ("Conv2d", "Conv2dSame", "Conv2dStaticSamePadding")


def _uses(output: Tensor) -> Counter[Any]:
    """How many operations read each result, from the autograd graph."""
    uses, stack = Counter[Any](), [output.grad_fn]
    while stack:
        for source, _ in stack.pop().next_functions:  # type: ignore[union-attr]
            uses[source] += 1
            if source is not None and uses[source] == 1:
                stack.append(source)
    return uses


def fold_batchnorm(network: Network) -> None:
    """In place. A pair is folded only if nothing but the BatchNorm reads the convolution."""
    producers: dict[Any, Any] = {}
    read: dict[str, Any] = {}
    calls = Counter[nn.Module]()
    with ExitStack() as hooks, torch.enable_grad():
        for name, module in network.named_modules():
            if type(module).__name__ in _PLAIN_CONVS:
                hooks.enter_context(
                    module.register_forward_hook(lambda m, i, out: producers.update({out.grad_fn: m}))
                )
            elif isinstance(module, nn.BatchNorm2d) and module.affine and module.track_running_stats:
                hooks.enter_context(
                    module.register_forward_pre_hook(lambda m, i, n=name: read.update({n: i[0].grad_fn}))
                )
            hooks.enter_context(module.register_forward_pre_hook(lambda m, i: calls.update([m])))
        uses = _uses(network.eval()(torch.zeros(1, network.member.in_channels, *network.size)).logits)
    for name, source in read.items():
        norm: Any = network.get_submodule(name)
        conv = producers.get(source)
        if conv is not None and uses[source] == calls[conv] == calls[norm] == 1:
            conv.weight, conv.bias = nn.utils.fuse_conv_bn_weights(
                conv.weight, conv.bias, norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
            )
            network.set_submodule(name, getattr(norm, "act", nn.Identity()))  # timm's hold their activation

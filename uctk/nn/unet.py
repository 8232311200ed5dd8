"""Exact rewrites of smp's U-Net decoder, for training and its frozen teachers. Models get theirs in export.

A convolution over concat(upsampled, skip) is the sum of two convolutions, and the one over the
skip is the same in every pass. A nearest 2x upsample and a 3x3 convolution are a 2x2 convolution
at the low resolution with four times the outputs, a pixel shuffle and a crop.

Channels of a shuffle are in ONNX's DCR order: row phase, column phase, channel.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import conv2d, pad

from uctk.nn.network import Network
from uctk.nn.passes import across_passes
from uctk.nn.shuffle import depth_to_space, space_to_depth

_VECTOR_LANES = 16


def upsampled_kernel(weight: Tensor) -> Tensor:
    """(4 out, in, 2, 2) from (out, in, 3, 3). Phase p of position i is the pixel 2i + p - 1."""

    def phases(taps: Tensor, axis: int) -> Tensor:
        a, b, c = taps.unbind(axis)
        return torch.stack([torch.stack([a + b, c], axis), torch.stack([a, b + c], axis)])

    return phases(phases(weight, -1), -2).flatten(0, 2)


def blocked_kernel(weight: Tensor, block: int) -> Tensor:
    """The kernel that, at a stride of `block`, gives each pixel of a block in a channel of its own."""
    shifts = range(block)
    return torch.cat([pad(weight, (x, block - 1 - x, y, block - 1 - y)) for y in shifts for x in shifts])


def _conv(weight: Tensor, bias: Tensor | None, padding: int, stride: int = 1) -> nn.Conv2d:
    conv = nn.Conv2d(weight.shape[1], weight.shape[0], weight.shape[2], stride, padding, bias=False)
    conv.weight = nn.Parameter(weight.detach().contiguous())
    conv.bias = None if bias is None else nn.Parameter(bias.detach().clone())
    return conv


class FoldedBlock(nn.Module):
    """For inference, from a block whose normalisation has been folded into its convolutions."""

    def __init__(self, block: Any, upsampled: int) -> None:
        super().__init__()
        weight, bias = block.conv1[0].weight, block.conv1[0].bias
        self.up = _conv(upsampled_kernel(weight[:, :upsampled]), bias.repeat(4), padding=1)
        # Padded by one more pixel all round, to line up with the uncropped shuffle.
        self.skip = _conv(weight[:, upsampled:], None, padding=2) if weight.shape[1] > upsampled else None
        self.conv2 = block.conv2

    def forward(self, x: Tensor, skip: Tensor | None, images: int) -> Tensor:
        x = self.up(x)
        if self.skip is not None:
            x = across_passes(torch.add, x, space_to_depth(self.skip(skip), 2), images)
        # The sum and the ReLU come before the shuffle, so that int8 moves bytes and not floats.
        return self.conv2(depth_to_space(x.relu(), 2)[..., 1:-1, 1:-1])


class TrainingBlock(nn.Module):
    """The same rewrites on a block's own parameters, so that gradients and state dict are smp's."""

    def __init__(self, block: Any, upsampled: int) -> None:
        super().__init__()
        self.conv1, self.conv2, self._upsampled = block.conv1, block.conv2, upsampled

    def forward(self, x: Tensor, skip: Tensor | None, images: int) -> Tensor:
        conv, norm, activation = self.conv1
        x = conv2d(x, upsampled_kernel(conv.weight[:, : self._upsampled]), padding=1)
        x = depth_to_space(x, 2)[..., 1:-1, 1:-1]
        if skip is not None and skip.shape[1]:
            x = across_passes(
                torch.add, x, conv2d(skip, conv.weight[:, self._upsampled :], padding=1), images
            )
        return self.conv2(activation(norm(x.contiguous(memory_format=torch.channels_last))))


class Decoder(nn.Module):
    def __init__(self, plain: Any, deepest: int, block: type[FoldedBlock | TrainingBlock]) -> None:
        super().__init__()
        upsampled = [deepest, *(b.conv2[0].out_channels for b in plain.blocks[:-1])]
        self.center = plain.center
        self.blocks = nn.ModuleList(map(block, plain.blocks, upsampled))

    def forward(self, maps: list[Tensor]) -> Tensor:
        x, skips = self.center(maps[-1]), [*maps[-2:0:-1], None]
        for block, skip in zip(self.blocks, skips, strict=True):
            x = block(x, skip, maps[0].shape[0])
        return x


class BlockedHead(nn.Module):
    """A convolution with one output leaves vector lanes idle. This one fills them with pixels."""

    def __init__(self, conv: Any, block: int) -> None:
        super().__init__()
        self.block = block
        self.conv = _conv(blocked_kernel(conv.weight, block), conv.bias.repeat(block**2), 1, block)

    def forward(self, x: Tensor) -> Tensor:
        return depth_to_space(self.conv(x), self.block)


def _is_plain_unet(network: Network, norm: type[nn.Module]) -> bool:
    stride = 2 ** (len(network.model.encoder.out_channels) - 1)
    doubles = not any(side % stride for side in network.size)  # Otherwise smp upsamples by odd factors.
    return (
        network.member.arch == "unet"
        and doubles
        and all(
            block.interpolation_mode == "nearest"
            and isinstance(block.attention1.attention, nn.Identity)
            and isinstance(block.conv1[1], norm)
            for block in network.model.decoder.blocks
        )
    )


def _swap_decoder(network: Network, block: type[FoldedBlock | TrainingBlock]) -> None:
    network.model.decoder = Decoder(network.model.decoder, network.model.encoder.out_channels[-1], block)
    network.shares_skips = True


def rewrite_for_training(network: Network) -> Network:
    """In place. Other architectures are left as they are."""
    if not network.shares_skips and _is_plain_unet(network, nn.BatchNorm2d):
        _swap_decoder(network, TrainingBlock)
    return network


def rewrite_for_inference(network: Network) -> None:
    """In place, after BatchNorm has been folded."""
    if _is_plain_unet(network, nn.Identity):
        _swap_decoder(network, FoldedBlock)
        head = network.model.segmentation_head
        block = next(b for b in (4, 2, 1) if b == 1 or b * b * head[0].out_channels <= _VECTOR_LANES)
        if block > 1:
            head[0] = BlockedHead(head[0], block)

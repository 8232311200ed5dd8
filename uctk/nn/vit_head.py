"""A few convolutions on the tokens of a frozen vision transformer, such as DINOv2, as an smp model."""

from collections.abc import Callable, Sequence
from typing import Any

import timm
import torch
from segmentation_models_pytorch.base import ClassificationHead, SegmentationModel
from torch import Tensor, nn
from torch.nn.functional import interpolate, layer_norm

from uctk.core.errors import UctkError

ARCH = "vit_head"
DEFAULT_ENCODER = "tu-vit_small_patch14_dinov2.lvd142m"
_WIDTHS = (96, 32, 16)
"""At 1, 2 and 4 cells to a patch's side."""
_DETAIL_WIDTH = 8


def _conv(inputs: int, outputs: int, kernel: int = 3, stride: int = 1) -> nn.Sequential:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, padding=kernel // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), nn.ReLU())


class TokenEncoder(nn.Module):
    """Gives the image, and as one map the tokens from a third and from two thirds of the way through.

    The last third of the blocks is left out. Its tokens say more of what a photograph shows, and less of
    where a lesion ends.
    """

    def __init__(self, name: str, pretrained: bool, channels: int, size: Sequence[int]) -> None:
        super().__init__()
        model: Any = timm.create_model(name, pretrained, in_chans=channels, num_classes=0)
        if not isinstance(model, timm.models.VisionTransformer):
            raise UctkError(f"{name} is not a plain vision transformer")
        patch = model.patch_embed.patch_size[0]
        self.size = (max(round(size[0] / patch), 1) * patch, max(round(size[1] / patch), 1) * patch)
        model.set_input_size(self.size)
        self.blocks_read = [len(model.blocks) // 3 - 1, len(model.blocks) * 2 // 3 - 1]
        model.prune_intermediate_layers(self.blocks_read, prune_norm=True)
        self.model: Any = model.requires_grad_(False)
        self.output_stride = 1  # Any size will do, since the image is resized to whole patches.
        self.out_channels = [channels, model.embed_dim * len(self.blocks_read)]
        self.cache: Callable[[Tensor, Callable[[Tensor], Tensor]], Tensor] | None = None
        """Given images and `tokens`, gives what that would."""

    def tokens(self, x: Tensor) -> Tensor:
        """(N, patches, channels)"""
        blocks = self.model.forward_intermediates(
            interpolate(x, self.size, mode="bilinear"),
            self.blocks_read,
            output_fmt="NLC",
            intermediates_only=True,
        )
        return torch.cat([layer_norm(block, block.shape[-1:]) for block in blocks], 2)

    def forward(self, x: Tensor) -> list[Tensor]:
        tokens = self.cache(x, self.tokens) if self.cache else self.tokens(x)
        return [x, tokens.unflatten(1, self.model.patch_embed.grid_size).permute(0, 3, 1, 2)]


class TokenDecoder(nn.Module):
    """A patch is too coarse for an outline, so the last stage also sees the image."""

    def __init__(self, channels: int, token_width: int) -> None:
        super().__init__()
        coarse, middle, fine = _WIDTHS
        self.coarse = nn.Sequential(_conv(token_width, coarse, kernel=1), _conv(coarse, coarse))
        self.middle = _conv(coarse, middle)
        self.detail = nn.Sequential(
            _conv(channels, _DETAIL_WIDTH, stride=2), _conv(_DETAIL_WIDTH, _DETAIL_WIDTH)
        )
        self.fine = nn.Sequential(_conv(middle + _DETAIL_WIDTH, fine), _conv(fine, fine))

    def forward(self, maps: list[Tensor]) -> Tensor:
        image, tokens = maps
        x = self.middle(interpolate(self.coarse(tokens), scale_factor=2))
        image = interpolate(image, (8 * tokens.shape[2], 8 * tokens.shape[3]), mode="bilinear")
        return self.fine(torch.cat([interpolate(x, scale_factor=2), self.detail(image)], 1))


class VitHead(SegmentationModel):  # type: ignore[misc]
    def __init__(
        self,
        encoder_name: str,
        pretrained: bool,
        in_channels: int,
        classes: int,
        input_size: Sequence[int],
        aux_params: dict[str, Any] | None = None,
    ) -> None:
        super().__init__()
        name = encoder_name.removeprefix("tu-")
        self.encoder = TokenEncoder(name, pretrained, in_channels, input_size)
        token_width = self.encoder.out_channels[-1]
        self.decoder = TokenDecoder(in_channels, token_width)
        self.segmentation_head = nn.Sequential(
            nn.Conv2d(_WIDTHS[-1], classes, 3, padding=1), nn.Upsample(tuple(input_size), mode="bilinear")
        )
        self.classification_head = ClassificationHead(token_width, **aux_params) if aux_params else None
        self.name = f"{ARCH}-{name}"
        self.initialize()

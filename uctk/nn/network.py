"""An smp model with dropout masks as an argument. What precedes the first dropout runs once."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import segmentation_models_pytorch as smp
import torch
from torch import Tensor, nn

from uctk.core.errors import UctkError, first_line
from uctk.core.intensity import normalise
from uctk.core.spec import Member, Spec
from uctk.nn import vit_head
from uctk.nn.passes import drop

ARCHITECTURES = tuple(smp.MODEL_ARCHITECTURES_MAPPING)
PRESENCE_CALIBRATION = "presence_calibration"
"""The one of a member's options that is not smp's: a slope and an intercept for its presence logit."""
_SEGNET_STAGES = 3
_SURE_PEAK = 3.5  # the logit of 0.97


def build_smp(member: Member, pretrained: bool = False) -> Any:
    """The plain smp model. Only with `pretrained` is anything downloaded."""
    known = (*ARCHITECTURES, vit_head.ARCH)
    if member.arch not in known:
        raise UctkError(f"Unknown architecture {member.arch!r}. Choose from {', '.join(known)}.")
    from_timm = member.encoder.startswith("tu-")
    weights = (True if from_timm else "imagenet") if pretrained else None
    options = {key: value for key, value in member.options.items() if key != PRESENCE_CALIBRATION}
    try:
        if member.arch == vit_head.ARCH:
            return vit_head.VitHead(member.encoder, pretrained, member.in_channels, member.logits, **options)
        return smp.create_model(
            member.arch, member.encoder, weights, member.in_channels, member.logits, **options
        )
    except Exception as error:  # smp, timm and the hub each have their own kinds
        if pretrained:
            build_smp(member)
            raise UctkError(
                f"ImageNet weights for {member.encoder} could not be loaded ({first_line(error)}). "
                "Give a file with --encoder-weights, or `none` for a random start."
            ) from error
        if isinstance(error, KeyError) or "Unknown model" in str(error):
            raise UctkError(
                f"Unknown encoder {member.encoder!r}. Use an smp name such as resnet34, "
                "or a timm name after tu-, such as tu-efficientnet_b2."
            ) from error
        raise UctkError(f"{member.arch} cannot be built on {member.encoder}: {first_line(error)}") from error


class Output(NamedTuple):
    logits: Tensor
    """(S * N, logits, H, W)"""
    encoded: list[Tensor]
    """The encoder's maps, deepest last."""
    decoded: Tensor
    """The decoder's last map."""
    segmentation: Tensor
    """The segmentation logits, before the presence head caps them."""
    presence: Tensor | None
    """(S * N, 1, 1, 1): the logit that the image shows anything, from a presence head."""


class _Peak(nn.Module):
    """Global max pooling, in the form that every runtime has."""

    def forward(self, x: Tensor) -> Tensor:
        return x.amax((2, 3), keepdim=True)


class Network(nn.Module):
    mean: Tensor
    scale: Tensor

    def __init__(self, spec: Spec, member: Member, model: Any = None) -> None:
        super().__init__()
        self.member, self.sites = member, spec.dropout_sites
        self.model: Any = build_smp(member) if model is None else model
        for module in self.model.segmentation_head.modules():
            if isinstance(module, smp.base.modules.Activation):  # We need logits.
                module.activation = nn.Identity()
        if self.model.classification_head is not None:
            self.model.classification_head[0] = _Peak()
        self.size = spec.size
        self.normalise = spec.preprocessing.normalise
        self.layout = torch.channels_last
        self.shares_skips = False
        """Whether the decoder takes skips that have not been repeated for each pass."""
        for name, values in (("mean", member.mean), ("scale", [1 / (255 * 255 * s) for s in member.std])):
            self.register_buffer(name, 255 * torch.tensor(values).reshape(1, -1, 1, 1), persistent=False)
        self._inner_sites: list[str] = []
        self._feature_sites: list[int] = []
        self.widths = self._find_sites(spec.size)
        """Channels of each dropout site."""

    def _find_sites(self, size: tuple[int, int]) -> list[int]:
        """Run once, to see the maps' widths and which modules make them."""
        if self.sites == "segnet" and self.member.arch != "unet":
            raise UctkError("Dropout as in Bayesian SegNet needs the unet architecture.")
        made: list[tuple[str, Any]] = []
        self.model.eval()
        with ExitStack() as hooks, torch.no_grad():
            if self.sites == "segnet":
                for name, module in self.model.named_modules():
                    hooks.enter_context(
                        module.register_forward_hook(lambda m, i, out, n=name: made.append((n, out)))
                    )
            image = torch.zeros(1, self.member.in_channels, *size)
            try:
                self.model.check_input_shape(image)
                encoded = self.model.encoder(image)
                if self.member.arch == "dpt":
                    encoded = encoded[0]
                elif self.sites == "segnet":
                    self.model.decoder(encoded)
            except (RuntimeError, AssertionError) as error:
                raise UctkError(
                    f"The size {size[0]},{size[1]} does not suit this network: {first_line(error)}"
                ) from error
        if self.sites != "segnet":
            # The first map is the image itself, and some encoders have an empty one after it.
            skips = range(1, len(encoded) - 1) if self.sites == "skips" else ()
            self._feature_sites = [i for i in (*skips, len(encoded) - 1) if encoded[i].shape[1]]
            return [encoded[i].shape[1] for i in self._feature_sites]
        producers = {id(out): name for name, out in made}  # The outermost module finishes last.
        if any(id(stage) not in producers for stage in encoded[-_SEGNET_STAGES:]):
            raise UctkError(f"Dropout cannot be put inside {self.member.encoder}. Use `skips` instead.")
        self._inner_sites = [producers[id(stage)] for stage in encoded[-_SEGNET_STAGES:]]
        self._inner_sites += [f"decoder.blocks.{i}" for i in range(_SEGNET_STAGES)]
        return [dict(made)[name].shape[1] for name in self._inner_sites]

    def forward(self, image: Tensor, masks: Tensor | None = None) -> Output:
        """`image` is (N, C, H, W) from 0 to 255. The dropout `masks` are (S, N or 1, sum(widths))."""
        x = image.to(self.mean.dtype)
        if self.normalise != "fixed":
            x = torch.stack([normalise(one.float(), self.normalise) for one in x]).to(x.dtype)
        x = ((x - self.mean) * self.scale).contiguous(memory_format=self.layout)
        if masks is None:
            return self.run(x, [])
        dropouts = [partial(drop, masks=site, images=len(image)) for site in masks.split(self.widths, -1)]
        return self.run(x, dropouts, passes=len(masks))

    def run(self, x: Tensor, dropouts: Sequence[Callable[[Tensor], Tensor]], passes: int = 1) -> Output:
        """On normalised images, with a function for each dropout site or for none."""
        with ExitStack() as hooks:
            for name, dropout in zip(self._inner_sites, dropouts, strict=False):
                site = self.model.get_submodule(name)
                hooks.enter_context(site.register_forward_hook(lambda m, i, out, apply=dropout: apply(out)))
            encoded, *tokens = self.model.encoder(x) if self.member.arch == "dpt" else [self.model.encoder(x)]
            maps = list(encoded)
            for index, dropout in zip(self._feature_sites, dropouts, strict=False):
                maps[index] = dropout(maps[index])
            if passes > 1 and not self.shares_skips:
                maps = [_repeat(m, passes, len(x)) for m in maps]
                tokens = [[_repeat(t, passes, len(x)) for t in group] for group in tokens]
            decoded = self.model.decoder(maps, *tokens)
        logits = segmentation = self.model.segmentation_head(decoded)
        presence = None
        if self.model.classification_head is not None:  # No pixel is surer than the image as a whole.
            peak = segmentation.detach().amax((2, 3), keepdim=True)
            presence = self.model.classification_head(maps[-1])[..., None, None] + peak
            if not self.training:  # The head learns its scanners' look, so in use the peak counts twice.
                presence = presence + (peak - _SURE_PEAK)
                if PRESENCE_CALIBRATION in self.member.options:
                    slope, intercept = self.member.options[PRESENCE_CALIBRATION]
                    presence = slope * presence + intercept
            logits = torch.minimum(segmentation, presence)
        return Output(logits, list(encoded), decoded, segmentation, presence)

    def random_masks(self, rate: float, passes: int, images: int) -> Tensor | None:
        """Fresh masks for each image, as in training."""
        if not rate:
            return None
        ones = torch.ones(passes, images, sum(self.widths), device=self.mean.device)
        return nn.functional.dropout(ones, rate)


def _repeat(x: Any, passes: int, images: int) -> Any:
    if x is None or x.shape[1] == 0:
        return x if x is None else x.new_zeros(passes * images, *x.shape[1:])
    return x.unflatten(0, (-1, images)).expand(passes, images, *x.shape[1:]).flatten(0, 1)

"""The baselines in PyTorch: whole-network passes one after another, or the input tiled."""

import copy
import importlib.util
import logging
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from uctk.core.records import Array
from uctk.core.spec import Spec
from uctk.core.uncertainty import dropout_masks, entropy
from uctk.export.members import Prepared
from uctk.export.parity import member_image
from uctk.export.sources.module import ModuleSource
from uctk.inference.backends.session import SessionConfig
from uctk.nn.passes import probabilities

LOOP = "PyTorch loop"


class _Member(nn.Module):
    mean: Tensor
    std: Tensor

    def __init__(self, spec: Spec, index: int, prepared: Prepared) -> None:
        super().__init__()
        assert isinstance(prepared.source, ModuleSource)
        one_pass = prepared.source.one_pass(prepared.input.size, prepared.head, prepared.dropout)
        self.one_pass: Any = copy.deepcopy(one_pass).requires_grad_(False)
        self.shapes = [shape for shape, _ in one_pass.sites]
        self.size = spec.size
        self.reading = prepared.reading(activated=False)
        for name in ("mean", "std"):
            self.register_buffer(
                name, 255 * torch.tensor(getattr(spec.members[index], name)).reshape(1, -1, 1, 1)
            )

    def forward(self, image: Tensor, columns: Tensor, layout: torch.memory_format) -> Tensor:
        """(B, K, H, W) probabilities, given a row of masks for each image or one for all."""
        parts = columns.to(self.mean.dtype).split([math.prod(shape) for shape in self.shapes], 1)
        masks = [part.reshape(-1, *shape[1:]) for part, shape in zip(parts, self.shapes, strict=True)]
        x = ((image.to(self.mean.dtype) - self.mean) / self.std).contiguous(memory_format=layout)
        logits = self.one_pass(x, *masks)[0]
        if logits.ndim == 3:
            logits = logits[:, None]
        elif self.reading.channels_last:
            logits = logits.permute(0, 3, 1, 2)
        if logits.shape[2:] != self.size:
            logits = nn.functional.interpolate(logits, self.size, mode="bilinear")
        return probabilities(logits[:, : self.reading.channels])


class _Passes(nn.Module):
    def __init__(
        self, spec: Spec, members: Sequence[Prepared], tiled: bool, layout: torch.memory_format
    ) -> None:
        super().__init__()
        self.spec = spec
        self.members: Any = nn.ModuleList(
            _Member(spec, index, member) for index, member in enumerate(members)
        )
        self.tiled = tiled
        self.layout = layout
        flips = (False, True) if spec.flips else (False,)
        self.views = [(index, flip) for index in range(len(members)) for flip in flips]
        shapes: list[Any] = [member.shapes for member in self.members]
        self.widths = [sum(map(math.prod, shapes[index])) for index, _ in self.views]

    def forward(self, images: Tensor, dropout: Tensor) -> tuple[Tensor, Tensor]:
        passes = []
        for (index, flip), columns in zip(self.views, dropout.split(self.widths, 1), strict=True):
            member, image = self.members[index], member_image(self.spec, index, images)
            if flip:
                image = image.flip(3)
            if self.tiled:
                tiles = image.repeat(len(columns), 1, 1, 1)
                each = member(tiles, columns.repeat_interleave(len(images), 0), self.layout)
            else:
                each = torch.cat([member(image, row[None], self.layout) for row in columns])
            passes.append(each.flip(3) if flip else each)
        mean = (passes[0] if len(passes) == 1 else torch.cat(passes)).unflatten(0, (-1, len(images))).mean(0)
        return mean, entropy(mean.unbind(1))


def _cache_with_baal(module: _Passes) -> None:
    level = logging.getLogger().level
    from baal.bayesian.caching_utils import MCCachingModule

    logging.getLogger().setLevel(level)
    for member in module.members:
        member.one_pass = MCCachingModule(member.one_pass).parent_module


def _method(
    spec: Spec,
    members: Sequence[Prepared],
    draws: int,
    device: str,
    tiled: bool = False,
    channels_last: bool = False,
    half: bool = False,
    baal: bool = False,
) -> Callable[[Array], list[Array]]:
    layout = torch.channels_last if channels_last else torch.contiguous_format
    module = _Passes(spec, members, tiled, layout)
    if baal:
        _cache_with_baal(module)
    module.to(device, torch.float16 if half else torch.float32, memory_format=layout)  # type: ignore[call-overload]
    masks = torch.from_numpy(dropout_masks(spec.dropout, sum(module.widths), draws, spec.seed)).to(device)

    @torch.no_grad()
    def run(images: Array) -> list[Array]:
        return [result.cpu().numpy() for result in module(torch.from_numpy(images).to(device), masks)]

    return run


def torch_methods(
    spec: Spec, members: Sequence[Prepared], config: SessionConfig, device: str
) -> Iterator[tuple[str, Callable[[], Any]]]:
    method = partial(_method, spec, members, config.draws, device)
    yield LOOP, method
    if config.batch == 1:
        yield f"{LOOP}, channels-last", partial(method, channels_last=True)
        if importlib.util.find_spec("baal"):
            yield "Baal's cached passes", partial(method, baal=True)
    half = device == "cuda"
    name = "tiled PyTorch, fp16" if half else "tiled PyTorch"
    yield name, partial(method, tiled=True, channels_last=True, half=half)

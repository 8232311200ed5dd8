"""The module that is exported and that the torch backend runs: all passes, pooled."""

import copy
import functools
import math
from collections.abc import Sequence

import torch
from onnx import numpy_helper
from torch import Tensor, nn

from uctk.core.model_file import ModelFile
from uctk.core.spec import Spec
from uctk.core.uncertainty import entropy
from uctk.nn.batchnorm import fold_batchnorm
from uctk.nn.network import Network, Output
from uctk.nn.passes import class_maps
from uctk.nn.unet import rewrite_for_inference

_GRAM_CHANNELS, _GRAM_PRODUCTS = 64, 1 << 22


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


# Neither of the next two uses an fp32 matrix product, which TensorRT-RTX cannot build for a T4.


def _gram(decoded: Tensor, images: int) -> Tensor:
    """Over a regular sample of the pixels."""
    x = decoded.narrow(0, 0, images)[:, :_GRAM_CHANNELS]
    step = math.ceil(math.sqrt(x.shape[1] ** 2 * x.shape[2] * x.shape[3] / _GRAM_PRODUCTS))
    x = x[..., ::step, ::step].float().flatten(2)
    return (x[:, :, None] * x[:, None]).mean(3)


def _overlap(masks: Tensor) -> Tensor:
    """(N, P, P) from (P, N, H, W). A row has at most 2048 pixels, which fp16 counts exactly."""
    rows = masks.half().permute(1, 2, 0, 3)
    return (rows @ rows.transpose(2, 3)).float().sum(1)


class PooledGraph(nn.Module):
    def __init__(self, spec: Spec, networks: Sequence[Network]) -> None:
        super().__init__()
        self.flips = (False, True) if spec.flips else (False,)
        self.members: Sequence[Network] = nn.ModuleList(networks)  # type: ignore[assignment]
        self.describes = True
        """Whether to give `features` and `gram` too."""

    def passes(self, image: Tensor, dropout: Tensor | None) -> tuple[list[Tensor], Output]:
        """Each class's (P, N, H, W) probabilities, and the first network's output."""
        pixels, start, outputs, found = image.float(), 0, [], []
        for network in self.members:
            for flip in self.flips:
                end = start + sum(network.widths)
                keep = None if dropout is None else dropout[:, None, start:end]
                outputs.append(network(pixels.flip(3) if flip else pixels, keep))
                found.append(outputs[-1].logits.flip(3) if flip else outputs[-1].logits)
                start = end
        logits = found[0] if len(found) == 1 else torch.cat(found)
        return [p.unflatten(0, (-1, image.shape[0])) for p in class_maps(logits)], outputs[0]

    def forward(self, image: Tensor, dropout: Tensor | None = None) -> tuple[Tensor, ...]:
        """The fields of records.Pooled, in order, each with a batch axis."""
        each, first = self.passes(image, dropout)
        means = [p.mean(0) for p in each]
        total = entropy(means)
        information = (total - entropy(each).mean(0)).mean((1, 2))
        top = functools.reduce(torch.maximum, each)
        overlap = torch.stack([_overlap(p >= top) for p in each[1:]], 1)
        pooled = torch.stack(means, 1), total, information, overlap
        if not self.describes:
            return pooled
        return *pooled, features(first.encoded, image.shape[0]), _gram(first.decoded, image.shape[0])


def restore(spec: Spec, weights: dict[str, Tensor]) -> PooledGraph:
    """The module that a model file was exported from, in fp32, given the file's initializers."""
    graph = PooledGraph(spec, [rewritten(Network(spec, member)) for member in spec.members])
    # Layers that never run, such as PSPNet's deepest stages, are not in the file.
    graph.load_state_dict(weights, strict=False)
    return graph.eval()


def restore_graph(model: ModelFile) -> PooledGraph:
    stored = model.proto.graph.initializer
    return restore(model.spec, {t.name: torch.from_numpy(numpy_helper.to_array(t).copy()) for t in stored})

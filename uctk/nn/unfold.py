"""Undoes an export's rewrites, so that the weights in a model file can be trained again."""

import base64
import re
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from msgspec.structs import replace
from onnx import numpy_helper
from torch import Tensor, nn

from uctk.core.errors import UctkError, first_line
from uctk.core.int8_weights import unpack
from uctk.core.model_file import ModelFile
from uctk.core.spec import NetworkInput, Spec
from uctk.nn import vit_head
from uctk.nn.network import ARCHITECTURES, Network
from uctk.nn.unet import upsampled_kernel

Weights = dict[str, Tensor]

_STATISTICS = ("weight", "bias", "running_mean", "running_var")
_SMALLEST_SCALE = 1e-12
_VERSION_1_NAMES = (
    (re.compile(r"\.up\.weight$"), ".conv1.0.weight:0-0:up"),
    (re.compile(r"\.up\.bias$"), ".conv1.0.bias"),
    (re.compile(r"\.skip\.weight$"), ".conv1.0.weight:1-1"),
    (re.compile(r"^segmentation_head\.0\.conv\.weight$"), "segmentation_head.0.weight:blocked"),
    (re.compile(r"^segmentation_head\.0\.conv\.bias$"), "segmentation_head.0.bias"),
)


def _batchnorms(model: nn.Module) -> dict[str, Any]:
    return {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, nn.BatchNorm2d) and module.affine and module.track_running_stats
    }


def batchnorm_record(networks: Sequence[Network | None]) -> str:
    """What folding BatchNorm loses, as text for the model file. None stands for a member of another kind."""
    tensors = {
        str(index): torch.cat([torch.stack([getattr(norm, key) for key in _STATISTICS]) for norm in norms], 1)
        for index, network in enumerate(networks)
        if network is not None and (norms := _batchnorms(network.model).values())
    }
    return base64.b64encode(safetensors.torch.save(tensors)).decode() if tensors else ""


def _restore_batchnorm(model: nn.Module, record: str, index: int) -> bool:
    """Whether the record had this member."""
    table = safetensors.torch.load(base64.b64decode(record)).get(str(index)) if record else None
    if table is None:
        return False
    norms = _batchnorms(model).values()
    for norm, columns in zip(norms, table.split([norm.num_features for norm in norms], 1), strict=True):
        for key, values in zip(_STATISTICS, columns, strict=True):
            getattr(norm, key).copy_(values)
    return True


def _plain_kernel(upsampled: Tensor) -> Tensor:
    """The inverse of `upsampled_kernel`, by least squares."""
    taps = upsampled_kernel(torch.eye(9).reshape(9, 1, 3, 3))
    forward = taps.reshape(4, 9, 4).transpose(0, 1).flatten(1)
    phases = upsampled.unflatten(0, (4, -1)).permute(1, 2, 0, 3, 4).flatten(2)
    return (phases @ torch.linalg.pinv(forward)).unflatten(2, (3, 3))


def _joined(parts: Weights, shape: torch.Size) -> Tensor:
    """One weight from what the rewrites made of it. The keys are what they added to its name."""
    pieces: list[tuple[int, Tensor]] = []
    for suffix, part in parts.items():
        steps = suffix.split(":")[1:]
        if "blocked" in steps:
            part = part[: len(part) // (part.shape[2] - shape[2] + 1) ** 2, :, : shape[2], : shape[3]]
        if "up" in steps:
            part = _plain_kernel(part)
        ranges = [(int(first), int(end)) for first, end in re.findall(r"(\d+)-(\d+)", suffix)]
        if len(ranges) > 1:
            firsts = [first for first, _ in ranges]
            pieces += zip(firsts, part.split([end - first for first, end in ranges], 1), strict=True)
        else:
            pieces.append((ranges[0][0] if ranges else 0, part))
    pieces.sort(key=lambda piece: piece[0])
    return pieces[0][1] if len(pieces) == 1 else torch.cat([part for _, part in pieces], 1)


def _stored_weights(file: ModelFile, index: int) -> dict[str, Weights]:
    """A member's initializers: by the name of the weight that they came from, then by suffix."""
    prefix = f"members.{index}.model."
    weights: dict[str, Weights] = {}
    for tensor in unpack(file.proto).graph.initializer:
        if tensor.name.startswith(prefix) and not re.search(r":.*\.(scale|zero)$", tensor.name):  # int8's
            name = tensor.name.removeprefix(prefix)
            for pattern, replacement in _VERSION_1_NAMES:
                name = pattern.sub(replacement, name)
            key, colon, suffix = name.partition(":")
            if "bias" in suffix.split(":"):
                key, colon, suffix = key.removesuffix("weight") + "bias", "", ""
            weights.setdefault(key, {})[colon + suffix] = torch.tensor(numpy_helper.to_array(tensor)).float()
    return weights


def _convs_before_batchnorm(network: Network) -> dict[str, str]:
    """For each BatchNorm that reads a convolution, that convolution's name."""
    outputs: list[tuple[Tensor, str]] = []
    convs: dict[str, str] = {}

    def note_source(name: str, x: Tensor) -> None:
        for output, conv in outputs:
            if output is x:
                convs[name] = conv

    with ExitStack() as hooks:
        for name, module in network.model.named_modules():
            if isinstance(module, nn.Conv2d):
                hooks.enter_context(
                    module.register_forward_hook(lambda m, i, out, n=name: outputs.append((out, n)))
                )
        for name, norm in _batchnorms(network.model).items():
            hooks.enter_context(norm.register_forward_pre_hook(lambda m, i, n=name: note_source(n, i[0])))
        network.eval()(torch.zeros(1, network.member.in_channels, *network.size))
    return convs


def _unfold(conv: Any, norm: Any, bias: Tensor, has_statistics: bool) -> None:
    """`conv` holds the folded weight, and `bias` is the folded bias."""
    if not has_statistics:
        norm.reset_parameters()
        norm.running_var -= norm.eps
        norm.bias.copy_(bias)
    scale = norm.weight / (norm.running_var + norm.eps).sqrt()
    inverse = torch.where(scale.abs() > _SMALLEST_SCALE, 1 / scale, 0)
    conv.weight *= inverse[:, None, None, None]
    if conv.bias is not None:
        conv.bias.copy_((bias - norm.bias) * inverse + norm.running_mean)


@torch.no_grad()
def _load_member(network: Network, file: ModelFile, index: int) -> None:
    """Give a plain network the weights of a member of the file."""
    model = network.model
    has_statistics = _restore_batchnorm(model, file.batchnorm, index)
    stored = _stored_weights(file, index)
    state = model.state_dict()
    if missing := [key for key in state if key.startswith("segmentation_head.") and key not in stored]:
        raise KeyError(missing[0])
    for key in stored.keys() & state.keys():
        weight = _joined(stored[key], state[key].shape)
        # A rewrite that spreads a convolution over more outputs repeats its bias.
        state[key].copy_(
            (weight.flatten()[: len(state[key])] if state[key].ndim == 1 else weight).reshape_as(state[key])
        )
    for norm_name, conv_name in _convs_before_batchnorm(network).items():
        if f"{norm_name}.running_var" not in stored and f"{conv_name}.bias" in stored:
            norm = model.get_submodule(norm_name)
            bias = stored[f"{conv_name}.bias"][""].flatten()[: norm.num_features]
            _unfold(model.get_submodule(conv_name), norm, bias, has_statistics)


def _member_spec(file: ModelFile, index: int) -> Spec:
    """As a checkpoint of this member holds it: without what export and calibration added."""
    spec = file.spec
    member = spec.members[index]
    given = member.input or NetworkInput(spec.channels, spec.size, spec.preprocessing)
    records = spec.provenance.get("checkpoints", ())
    record = records[index] if index < len(records) else {}
    return replace(
        spec,
        members=(replace(member, input=None),),
        channels=given.channels,
        size=given.size,
        preprocessing=given.preprocessing,
        dropout_width=0,
        precision="fp32",
        calibration=None,
        early_exit=None,
        region=None,
        adaptive_calibration=None,
        training_images=file.training_images,
        provenance={key: value for key, value in record.items() if key != "sha256"},
    )


def restore_members(file: ModelFile, path: Path) -> list[tuple[Spec, Network]]:
    """The plain networks that a model was exported from, each with a spec of its own."""
    restored = []
    for index, member in enumerate(file.spec.members):
        if member.arch not in (*ARCHITECTURES, vit_head.ARCH):
            raise UctkError(
                f"{path} holds a network that is not smp's ({member.arch}), so uctk cannot build it to "
                "train it. It can still join an ensemble, and pre-annotate images for `uctk train`."
            )
        spec = _member_spec(file, index)
        network = Network(spec, spec.members[0])
        try:
            _load_member(network, file, index)
        except (KeyError, RuntimeError) as error:
            raise UctkError(
                f"The weights in {path} do not fit its own network ({first_line(error)}). "
                "Use the checkpoint that it was exported from."
            ) from error
        restored.append((spec, network.eval()))
    return restored


def unmeasured_batchnorms(model: nn.Module) -> list[Any]:
    """Those of a model file that kept no statistics. They hold only the folded bias."""
    return [norm for norm in _batchnorms(model).values() if not norm.running_mean.any()]


@torch.no_grad()
def measure_batchnorms(network: Network, norms: Sequence[Any], batches: Iterable[Tensor]) -> None:
    """Give `norms` the statistics of these images, with a weight and bias that leave the results as they are.

    In training each batch is normalised by its own statistics, which would otherwise undo the network.
    """
    moments: dict[nn.Module, list[Tensor]] = {norm: [] for norm in norms}

    def note(norm: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        moments[norm].append(torch.stack([inputs[0].mean((0, 2, 3)), inputs[0].square().mean((0, 2, 3))]))

    with ExitStack() as hooks:
        for norm in norms:
            hooks.enter_context(norm.register_forward_pre_hook(note))
        for images in batches:
            network.eval()(images)
    for norm in norms:
        if moments[norm]:  # Some layers never run, such as PSPNet's deepest stages.
            mean, mean_square = torch.stack(moments[norm]).mean(0)
            scale = norm.weight / (norm.running_var + norm.eps).sqrt()
            norm.bias += scale * (mean - norm.running_mean)
            norm.running_mean.copy_(mean)
            norm.running_var.copy_((mean_square - mean.square()).relu())
            norm.weight.copy_(scale * (norm.running_var + norm.eps).sqrt())

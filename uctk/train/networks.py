"""The network that a first task starts from, and what it minimises."""

import dataclasses
from pathlib import Path
from typing import Any

import torch
from msgspec.structs import replace

from uctk import __version__
from uctk.core.errors import UctkError, first_line
from uctk.core.records import Array
from uctk.core.spec import Member, Spec, default_classes, imagenet_statistics
from uctk.nn import checkpoint, vit_head
from uctk.nn.checkpoint import Checkpoint
from uctk.nn.device import pick_device
from uctk.nn.network import Network, build_smp
from uctk.settings import TrainSettings
from uctk.train.dataset import Dataset
from uctk.train.loop import Objective, Supervised
from uctk.train.members import Start
from uctk.train.origin import inherited_member, load_inherited, make_trainable

_RAREST = -7  # log odds
_STAGES = 5  # of an smp encoder


def describe(data: Dataset, settings: TrainSettings) -> Spec:
    channels = data.frames.shape[1] - 1
    classes = data.present.shape[1]
    mean, std = imagenet_statistics(channels)
    if settings.normalise != "fixed":
        mean, std = (0.0,) * channels, (1.0,) * channels
    options: dict[str, Any] = {}
    if settings.decoder_channels:
        options["decoder_channels"] = list(settings.decoder_channels)
        if len(settings.decoder_channels) < _STAGES:
            options["encoder_depth"] = len(settings.decoder_channels)
    if settings.gate:
        if classes > 1 or data.present.all():
            raise UctkError("A presence head (--gate) needs one class, and some images that do not show it.")
        options["aux_params"] = {"classes": 1, "pooling": "max", "dropout": 0}
    logits = 1 if classes == 1 else classes + 1
    arch = vit_head.ARCH if settings.frozen else settings.arch.lower()
    encoder = settings.encoder
    if arch == vit_head.ARCH:
        options["input_size"] = list(data.frames.shape[2:])
        encoder = vit_head.DEFAULT_ENCODER if encoder == TrainSettings().encoder else encoder
    return Spec(
        members=(Member(arch, encoder, channels, logits, mean, std, options),),
        classes=data.classes or default_classes(classes),
        channels=channels,
        size=data.frames.shape[2:],
        spacing=settings.spacing,
        preprocessing=settings.preprocessing,
        dropout=settings.dropout,
        dropout_sites=settings.dropout_sites,
        provenance={"trained_with": f"uctk {__version__}", "epochs": settings.epochs, "loss": settings.loss},
    )


def new_network(spec: Spec, weights: str) -> Network:
    member = spec.members[0]
    model = build_smp(member, pretrained=weights == "imagenet")
    if weights not in ("imagenet", "none"):
        if not Path(weights).is_file():
            raise UctkError(f"encoder-weights must be `imagenet`, `none` or a file, and {weights} is none.")
        _load_encoder(model.encoder, Path(weights))
    return Network(spec, member, model)


def _load_encoder(encoder: Any, path: Path) -> None:
    """From a timm or torchvision classifier, an smp encoder or a whole smp model."""
    from timm.models import adapt_input_conv

    def plain(key: str) -> str:  # timm's feature extractors rename stages.0 to stages_0
        return key.removeprefix("encoder.").removeprefix("model.").replace("_", ".")

    stored = {plain(key): value for key, value in checkpoint.read_tensors(path)[0].items()}
    try:
        for key, target in encoder.state_dict().items():
            if not key.endswith("num_batches_tracked"):
                value = stored[plain(key)]
                if value.ndim == 4 and value.shape[1] == 3 != target.shape[1]:
                    value = adapt_input_conv(target.shape[1], value)
                target.copy_(value.view_as(target))
    except (KeyError, RuntimeError) as error:
        raise UctkError(f"{path} does not fit this encoder at {key}: {first_line(error)}") from error


def objective(spec: Spec, settings: TrainSettings, data: Dataset) -> Supervised:
    supervised = Supervised(settings, len(spec.classes) + 1, float(data.present.any(1).mean()))
    if not settings.teacher:
        return supervised
    teacher_spec, teachers = checkpoint.load_trained(Path(settings.teacher))
    if (len(teacher_spec.classes), teacher_spec.channels) != (len(spec.classes), spec.channels):
        raise UctkError("The teacher has another number of classes or channels than the data.")
    taught_on = teacher_spec.preprocessing
    if (taught_on.pad, taught_on.clahe) != (spec.preprocessing.pad, spec.preprocessing.clahe):
        raise UctkError("The teacher is shown the student's images, so both need the same --pad and --clahe.")
    if teacher_spec.classes != spec.classes and set(teacher_spec.classes) == set(spec.classes):
        raise UctkError(
            f"The teacher has another order of classes. Pass --classes {','.join(teacher_spec.classes)}."
        )
    teachers = [teacher.to(pick_device(settings.device)) for teacher in teachers]
    return dataclasses.replace(supervised, teachers=teachers, teacher_size=teacher_spec.size)


@torch.no_grad()
def _start_from_class_shares(network: Network, areas: Array) -> None:
    """From a zero bias, small objects are lost for many epochs."""
    pixels = torch.from_numpy(areas.sum(0) + 1)
    heads = [m for m in network.model.segmentation_head.modules() if isinstance(m, torch.nn.Conv2d)]
    if (bias := heads[-1].bias) is not None:
        bias.copy_((pixels / pixels[0]).log().clamp(min=_RAREST)[-len(bias) :])


def _freeze_stages(network: Network, stages: int) -> None:
    """Encoders name their layers freely, so a stage's weights are found as those that its map depends on."""
    if not stages:
        return
    image = torch.zeros(1, network.member.in_channels, *network.size)
    maps = network.eval()(image).encoded[1:]  # The first is the image itself.
    if stages > len(maps):
        raise UctkError(f"frozen-stages is {stages}, but this encoder has only {len(maps)}.")
    weights = [weight for weight in network.model.encoder.parameters() if weight.requires_grad]
    if totals := [stage.sum() for stage in maps[:stages] if stage.requires_grad]:
        gradients = torch.autograd.grad(totals, weights, allow_unused=True)
        for weight, gradient in zip(weights, gradients, strict=True):
            weight.requires_grad_(gradient is None)


def inherited_start(spec: Spec, settings: TrainSettings, data: Dataset, origin: Checkpoint) -> Start:
    """From a checkpoint that says what network it is."""

    def begin(resuming: bool) -> tuple[Network, Objective]:
        assert origin.spec is not None
        member = inherited_member(origin.spec.members[0], spec.members[0], spec.size)
        network = new_network(replace(spec, members=(member,)), "none")
        _start_from_class_shares(network, data.areas)
        load_inherited(network, origin)
        make_trainable(network, data.frames)
        _freeze_stages(network, settings.frozen_stages)
        return network, objective(spec, settings, data)

    return begin


def first_start(spec: Spec, settings: TrainSettings, data: Dataset) -> Start:
    def begin(resuming: bool) -> tuple[Network, Objective]:
        network = new_network(spec, "none" if resuming or settings.init else settings.encoder_weights)
        _start_from_class_shares(network, data.areas)
        if settings.init and not resuming:
            try:
                network.model.load_state_dict(checkpoint.read(Path(settings.init))[0].weights)
            except RuntimeError as error:
                raise UctkError(
                    f"{settings.init} is another network than this one: {first_line(error)}"
                ) from error
        _freeze_stages(network, settings.frozen_stages)
        return network, objective(spec, settings, data)

    return begin

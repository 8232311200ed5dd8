"""Works out what a checkpoint is, from its own records, its weights and the user's settings."""

import contextlib
import json
import logging
from collections.abc import Sequence
from typing import Any

import torch
from msgspec.structs import replace

from uctk import __version__
from uctk.core.errors import UctkError, some
from uctk.core.files import sha256
from uctk.core.model_file import ModelFile
from uctk.core.spec import Member, Preprocessing, Spec, default_classes, imagenet_statistics
from uctk.data.datasets.seen import merge_hashes
from uctk.nn.checkpoint import Checkpoint, Weights
from uctk.nn.network import ARCHITECTURES, Network, build_smp
from uctk.settings import ExportSettings
from uctk.settings.base import DEFAULT_DROPOUT, DEFAULT_PASSES, DEFAULT_SIZE

log = logging.getLogger(__name__)

_NOT_OPTIONS = {"encoder_name", "encoder_weights", "in_channels", "classes", "activation", "aux_params"}
_PARTS = ("encoder.", "decoder.", "segmentation_head.")


def _unet_options(weights: Weights) -> dict[str, Any]:
    widths: list[int] = []
    while (key := f"decoder.blocks.{len(widths)}.conv2.0.weight") in weights:
        widths.append(len(weights[key]))
    options: dict[str, Any] = {"decoder_channels": widths, "encoder_depth": len(widths)} if widths else {}
    if widths and "decoder.blocks.0.conv1.1.weight" not in weights:
        options["decoder_use_norm"] = False
    return options


def _options(checkpoint: Checkpoint, arch: str, settings: ExportSettings) -> dict[str, Any]:
    options = {k: v for k, v in checkpoint.config.items() if k not in _NOT_OPTIONS and k[0] != "_"}
    if not options and arch == "unet":
        options = _unet_options(checkpoint.weights)
    if any(".attention.cSE." in key for key in checkpoint.weights):
        options["decoder_attention_type"] = "scse"
    try:
        return {**options, **json.loads(settings.arch_options or "{}")}
    except (ValueError, TypeError) as error:
        raise UctkError(f"arch-options must be a JSON object: {error}") from error


def _misfits(model: Any, weights: Weights) -> list[str]:
    own = {k: v.shape for k, v in model.state_dict().items()}
    given = {k: v.shape for k, v in weights.items() if k.startswith(_PARTS)}
    return [k for k in own | given if own.get(k) != given.get(k) and not k.endswith("num_batches_tracked")]


def _identify(checkpoint: Checkpoint, settings: ExportSettings) -> Member:
    weights, config = checkpoint.weights, checkpoint.config
    encoder = settings.encoder or config.get("encoder_name")
    if not encoder:
        raise UctkError(f"{checkpoint.path} does not name its encoder. Give it with --encoder.")
    stems = [v.shape[1] for k, v in weights.items() if k.startswith("encoder.") and v.ndim == 4]
    heads = [v for k, v in sorted(weights.items()) if k.startswith("segmentation_head.") and v.ndim == 4]
    if not stems or not heads:
        raise UctkError(f"{checkpoint.path} is not a whole smp model: it lacks an encoder or a head.")
    # The stem comes first, unless the keys were sorted. Then it has the fewest inputs, bar depthwise layers.
    guesses = dict.fromkeys(
        [config.get("in_channels", stems[0]), min((n for n in stems if n > 1), default=1), 1]
    )
    named = settings.arch or config.get("_model_class")
    arches = [named.lower().replace("++", "plusplus").replace("+", "plus")] if named else ARCHITECTURES
    nearest: tuple[list[str], str] | None = None
    failure: UctkError | None = None
    for arch, channels in ((a, c) for a in arches for c in guesses):
        member = Member(
            arch,
            encoder,
            channels,
            len(heads[-1]),
            *imagenet_statistics(channels),
            _options(checkpoint, arch, settings),
        )
        try:
            misfits = _misfits(build_smp(member), weights)
        except UctkError as error:
            failure = failure or error
            continue
        if not misfits:
            return member
        if nearest is None or len(misfits) < len(nearest[0]):
            nearest = misfits, arch
    if nearest is None:
        raise failure or UctkError(f"{checkpoint.path} fits no architecture.")
    part = "encoder" if any(key.startswith("encoder.") for key in nearest[0]) else "arch and --arch-options"
    raise UctkError(
        f"{checkpoint.path} does not fit {nearest[1]} on {encoder}: {len(nearest[0])} tensor(s) are "
        f"missing, extra or of another shape, such as {nearest[0][0]}. Check --{part}."
    )


def _member(checkpoint: Checkpoint, settings: ExportSettings) -> Member:
    member = checkpoint.spec.members[0] if checkpoint.spec else _identify(checkpoint, settings)
    for name, typed in (("mean", settings.mean), ("std", settings.std)):
        if values := typed or checkpoint.statistics.get(name):
            if len(values) not in (1, member.in_channels):
                raise UctkError(
                    f"{name} has {len(values)} values, and the network {member.in_channels} channel(s)."
                )
            if typed and not max(map(abs, values)) <= 1:
                raise UctkError(f"{name} is on a scale of 0 to 1. Divide {max(values):g} by 255.")
            member = replace(member, **{name: tuple(values) * (member.in_channels // len(values))})
    return member


def _agreed(checkpoints: Sequence[Checkpoint], name: str) -> Any:
    """What the checkpoints that have a spec say about a field."""
    values = {getattr(c.spec, name) for c in checkpoints if c.spec}
    if len(values) > 1:
        raise UctkError(
            f"The checkpoints differ in {name} ({some(sorted(map(str, values)))}), "
            "so they cannot form one model."
        )
    return values.pop() if values else None


def _were_flipped(checkpoints: Sequence[Checkpoint]) -> bool:
    """Whether all come from runs whose model has flips. In version 1 only that model says so."""

    def was_flipped(checkpoint: Checkpoint) -> bool:
        beside = checkpoint.path.with_name("model.onnx")
        if checkpoint.spec and not checkpoint.spec.flips and beside.is_file():
            with contextlib.suppress(UctkError):
                spec = ModelFile.read(beside).spec
                hashes = [source["sha256"] for source in spec.provenance.get("checkpoints", [])]
                return spec.flips and sha256(checkpoint.path) in hashes
        return bool(checkpoint.spec and checkpoint.spec.flips)

    return all(map(was_flipped, checkpoints))


def assemble(checkpoints: Sequence[Checkpoint], settings: ExportSettings) -> tuple[Spec, list[Network]]:
    """The spec of the model to export, and its plain networks with their weights."""
    members = tuple(_member(checkpoint, settings) for checkpoint in checkpoints)
    if len({(m.in_channels, m.logits) for m in members}) > 1:
        raise UctkError("The checkpoints differ in their channels or classes, so they cannot form one model.")
    count = max(members[0].logits - 1, 1)
    classes = settings.classes or _agreed(checkpoints, "classes") or default_classes(count)
    if len(set(classes)) != len(classes) or len(classes) != count:
        raise UctkError(f"The network has {count} foreground class(es), and needs as many distinct names.")
    size = settings.size or _agreed(checkpoints, "size") or (DEFAULT_SIZE,)
    rate = _agreed(checkpoints, "dropout") if settings.dropout is None else settings.dropout
    rate = DEFAULT_DROPOUT if rate is None else rate
    if not rate and (settings.passes or 1) > 1:
        raise UctkError("Without dropout all passes are the same. Give --dropout, or leave out --passes.")
    flips = _were_flipped(checkpoints) if settings.flips is None else settings.flips
    spec = Spec(
        members=members,
        classes=classes,
        channels=1 if settings.grey and members[0].in_channels == 3 else members[0].in_channels,
        size=(size[0], size[-1]),
        spacing=_agreed(checkpoints, "spacing"),
        dropout=rate,
        dropout_sites=settings.dropout_sites or _agreed(checkpoints, "dropout_sites") or "bottleneck",
        passes=(settings.passes or DEFAULT_PASSES // (2 if flips else 1)) if rate else 1,
        flips=flips,
        preprocessing=_agreed(checkpoints, "preprocessing") or Preprocessing(),
        training_images=merge_hashes(*(c.spec.training_images for c in checkpoints if c.spec)),
        seed=settings.seed,
        provenance={
            "exported_with": f"uctk {__version__}",
            "checkpoints": [
                {"sha256": sha256(c.path), **(c.spec.provenance if c.spec else {})} for c in checkpoints
            ],
        },
    )
    networks = []
    for checkpoint, member in zip(checkpoints, members, strict=True):
        model = build_smp(member)
        model.load_state_dict({k: checkpoint.weights.get(k, v) for k, v in model.state_dict().items()})
        if not all(torch.isfinite(value).all() for value in model.state_dict().values()):
            raise UctkError(f"{checkpoint.path} has weights that are NaN or infinite.")
        networks.append(Network(spec, member, model).eval())
    if rate and any(
        not c.spec or (c.spec.dropout_sites, c.spec.dropout > 0) != (spec.dropout_sites, True)
        for c in checkpoints
    ):
        log.warning(
            "Dropout (p=%g, %s) is added to a model that may not have been trained with it. "
            "If it was not, check the masks with `uctk evaluate`.",
            rate,
            spec.dropout_sites,
        )
    width = sum(sum(network.widths) for network in networks) * (2 if spec.flips else 1)
    return replace(spec, dropout_width=width if rate else 0), networks

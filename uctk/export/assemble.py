"""The spec of a model, from its members."""

import logging
from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from uctk import __version__
from uctk.core.errors import UctkError, some
from uctk.core.spec import DropoutLayer, NetworkInput, Preprocessing, Spec, default_classes
from uctk.data.datasets.seen import merge_hashes
from uctk.export.members import Prepared
from uctk.settings import ExportSettings
from uctk.settings.base import DEFAULT_PASSES

log = logging.getLogger(__name__)


def _agreed(members: Sequence[Prepared], name: str) -> Any:
    """What the members that uctk trained say about a field."""
    values = {getattr(member.source.spec, name) for member in members if member.source.spec}
    if len(values) > 1:
        raise UctkError(
            f"The sources differ in {name} ({some(sorted(map(str, values)))}), so they cannot form one model."
        )
    return values.pop() if values else None


def _common_input(members: Sequence[Prepared]) -> NetworkInput:
    """Where they differ, their maps are pooled over the whole frame, at the largest size."""
    inputs = list(dict.fromkeys(member.input for member in members))
    channels = {wanted.channels for wanted in inputs}
    if len(channels) > 1 and channels != {1, 3}:
        raise UctkError(
            f"The sources take {some(sorted(map(str, channels)))} channels, so they cannot form one model."
        )
    size = max(wanted.size[0] for wanted in inputs), max(wanted.size[1] for wanted in inputs)
    return inputs[0] if len(inputs) == 1 else NetworkInput(max(channels), size, Preprocessing())


def input_spec(members: Sequence[Prepared]) -> Spec:
    """All that preprocessing needs. It takes no graph."""
    common = _common_input(members)
    alike = all(member.input == members[0].input for member in members)
    spacing = _agreed(members, "spacing")
    if spacing and len({member.input.size for member in members}) > 1:
        raise UctkError("Members that crop to a spacing need one size, or they would see different regions.")
    return Spec(
        members=tuple(replace(member.member, input=None) if alike else member.member for member in members),
        classes=(),
        channels=common.channels,
        size=common.size,
        spacing=spacing,
        preprocessing=common.preprocessing,
        dropout=0,
        flips=all(member.source.spec and member.source.spec.flips for member in members),
    )


def _classes(members: Sequence[Prepared], settings: ExportSettings) -> tuple[str, ...]:
    counts = {max(member.traced.reading.channels - 1, 1) for member in members}
    if len(counts) > 1:
        raise UctkError("The sources differ in their number of classes, so they cannot form one model.")
    count = counts.pop()
    classes = settings.classes or _agreed(members, "classes") or default_classes(count)
    if len(set(classes)) != len(classes) or len(classes) != count:
        raise UctkError(f"The network has {count} foreground class(es), and needs as many distinct names.")
    return classes


def _with_passes(spec: Spec, members: Sequence[Prepared], settings: ExportSettings) -> Spec:
    flips = 2 if spec.flips else 1
    layers = [
        DropoutLayer(width, rate)
        for member in members
        for _ in range(flips)
        for width, rate in zip(member.traced.plain.widths, member.traced.plain.rates, strict=True)
    ]
    if not layers:
        return spec
    rates = {layer.rate for layer in layers}
    draws = DEFAULT_PASSES // flips
    if settings.passes:
        draws = spec.draws_for(settings.passes)
    elif (exported := members[0].source.spec) and exported.draws > 1 and exported.flips == spec.flips:
        draws = exported.draws  # The source is a model file.
    return replace(
        spec.with_draws(draws),
        dropout=max(rates),
        dropout_sites=next(member.traced.sites for member in members if member.traced.plain.masks),
        dropout_width=sum(layer.width for layer in layers),
        dropout_layers=tuple(layers) if len(rates) > 1 else (),
    )


def _warn_of_added_dropout(members: Sequence[Prepared]) -> None:
    for member in members:
        trained, traced = member.source.spec, member.traced
        as_trained = traced.sites == "own" or (
            trained and trained.dropout and trained.dropout_sites == traced.sites
        )
        if traced.plain.masks and not as_trained:
            log.warning(
                "Dropout (p=%g, %s) is added to a model that may not have been trained with it. "
                "If it was not, check the masks with `uctk evaluate`.",
                traced.plain.rates[0],
                traced.sites,
            )
            return


def assemble(members: Sequence[Prepared], settings: ExportSettings) -> Spec:
    """It traces each member."""
    spec = input_spec(members)
    flips = spec.flips if settings.flips is None else settings.flips
    has_dropout = any(member.dropout.sites != "none" for member in members)
    if not has_dropout and (settings.passes or 1) > replace(spec, flips=flips).passes_per_draw:
        raise UctkError("Without dropout all passes are the same. Give --dropout, or leave out --passes.")
    spec = _with_passes(replace(spec, flips=flips, seed=settings.seed), members, settings)
    if settings.passes not in (None, spec.passes):
        message = "The model gets %d passes, not %d: its members and flips come in groups of %d."
        log.warning(message, spec.passes, settings.passes, spec.passes_per_draw)
    _warn_of_added_dropout(members)
    trained = [member.source.spec for member in members if member.source.spec]
    return replace(
        spec,
        members=tuple(
            replace(described, logits=member.traced.reading.channels)
            for described, member in zip(spec.members, members, strict=True)
        ),
        classes=_classes(members, settings),
        training_images=merge_hashes(*(run.training_images for run in trained)),
        provenance={
            "exported_with": f"uctk {__version__}",
            "checkpoints": [member.source.provenance for member in members],
        },
    )

"""From a source and its settings to one member of a model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np

from uctk.core.errors import UctkError
from uctk.core.records import Array
from uctk.core.spec import DropoutSites, Member, NetworkInput, Preprocessing, Spec, imagenet_statistics
from uctk.data.simulate import probe_inputs
from uctk.export.graph.batching import check_operators
from uctk.export.graph.plain import PlainGraph, add_dropout, channel_mask_shape, ends_in_activation, find_maps
from uctk.export.graph.simplify import simplify
from uctk.export.outputs import Reading, choose_head
from uctk.export.sources.base import Dropout, Source, Traced
from uctk.inference.graph.edit import Builder, shape_of, tidy
from uctk.settings import ExportSettings
from uctk.settings.base import DEFAULT_SIZE

Sites = DropoutSites | Literal["own", "named"]

_PROBES = 2


def network_input(source: Source, settings: ExportSettings) -> NetworkInput:
    """What was typed, then what the source says, then the defaults."""
    trained = source.spec.member_input(0) if source.spec else None
    steps = trained.preprocessing if trained else Preprocessing()
    steps = Preprocessing(
        resize=settings.resize or steps.resize,
        antialias=settings.antialias or steps.antialias,
        pad=settings.pad_at if settings.pad else steps.pad,
        clahe=settings.clahe_limit if settings.clahe else steps.clahe,
        normalise=settings.normalise or steps.normalise,
        bgr=(settings.bgr or steps.bgr) and source.channels == 3,
        before_resize=tuple(sorted(settings.before_resize)) or steps.before_resize,
    )
    size = settings.size or source.size or (DEFAULT_SIZE,)
    channels = trained.channels if trained else source.channels
    if settings.grey and channels == 3:
        channels = 1
    return NetworkInput(channels, (size[0], size[-1]), steps)


def describe(source: Source, settings: ExportSettings) -> Member:
    """All but its number of logits."""
    wanted, channels = network_input(source, settings), source.channels
    statistics = dict(zip(("mean", "std"), imagenet_statistics(channels), strict=True))
    if wanted.preprocessing.normalise != "fixed":
        statistics = {"mean": (0.0,) * channels, "std": (1.0,) * channels}
    for name, typed in (("mean", settings.mean), ("std", settings.std)):
        if values := typed or source.statistics.get(name):
            if len(values) not in (1, channels):
                raise UctkError(f"{name} has {len(values)} values, and the network {channels} channel(s).")
            if typed and not max(map(abs, values)) <= 1:
                raise UctkError(f"{name} is on a scale of 0 to 1. Divide {max(values):g} by 255.")
            statistics[name] = tuple(map(float, values)) * (channels // len(values))
    return Member(
        source.arch,
        source.encoder,
        channels,
        0,
        statistics["mean"],
        statistics["std"],
        source.options,
        wanted,
    )


def normalised(member: Member, image: Array) -> Array:
    """The network's (1, C, H, W) input, from one image as it is preprocessed."""
    mean, std = (np.array(values, np.float32)[:, None, None] for values in (member.mean, member.std))
    return ((image.astype(np.float32) / 255 - mean) / std)[None]


def wanted_dropout(source: Source, settings: ExportSettings) -> Dropout:
    rate, sites = settings.dropout, settings.dropout_sites
    if settings.dropout_at and (sites or rate == 0):
        raise UctkError("--dropout-at says where dropout acts. Leave out --dropout-sites and --dropout 0.")
    if source.spec and rate is None and sites != "own":
        rate = source.spec.dropout or (None if sites or settings.dropout_at else 0)
    if rate == 0:
        return Dropout("none")
    if settings.dropout_at:
        return Dropout("named", rate, settings.dropout_at)
    if sites in ("skips", "segnet") and not source.encoder:
        raise UctkError(f"--dropout-sites {sites} is for smp checkpoints. Name the layers with --dropout-at.")
    if sites is None and source.spec:
        return Dropout(source.spec.dropout_sites, rate)
    return Dropout(sites or ("auto" if rate is None else "bottleneck"), rate)


@dataclass
class Prepared:
    """A network that is known, and its graph when that is asked for."""

    source: Source
    settings: ExportSettings
    member: Member
    dropout: Dropout
    head: str
    other_heads: list[str]
    examples: list[Array]
    """The chosen output on a few images."""

    @staticmethod
    def of(source: Source, settings: ExportSettings) -> "Prepared":
        member, dropout = describe(source, settings), wanted_dropout(source, settings)
        assert member.input is not None
        outputs = [
            source.run(normalised(member, image))
            for image in probe_inputs(_PROBES, Spec.taking(member.input))
        ]
        head = choose_head(source, outputs[0], member.input.size, settings.head)
        others = [name for name in outputs[0] if name != head]
        return Prepared(source, settings, member, dropout, head, others, [output[head] for output in outputs])

    @property
    def input(self) -> NetworkInput:
        assert self.member.input is not None
        return self.member.input

    def reading(self, activated: bool) -> Reading:
        return Reading.of(self.source, self.examples, self.input.size, self.settings, activated)

    @cached_property
    def traced(self) -> "TracedMember":
        traced = self.source.trace(self.input.size, self.head, self.dropout)
        has_maps = len(traced.model.graph.outputs) > 1
        graph = traced.model.graph
        try:
            simplify(traced.model)
            reading = self.reading(ends_in_activation(graph))
            check_operators(graph)
            live = _drop_idle_masks(traced)
            plain = PlainGraph(traced.model, [traced.rates[site] for site in live])
            reading.apply(plain, self.input.size)
            if not has_maps:
                find_maps(graph)
        except UctkError as error:
            if str(error).startswith(self.source.name):
                raise
            raise UctkError(f"{self.source.name} cannot be exported: {error}.") from error
        sites = self._place_dropout(plain)
        if sites == "own" and has_maps:  # The source found no layers, and added its own.
            sites = "bottleneck"
        return TracedMember(
            plain, reading, sites, _with_masks(traced, live) if len(live) == len(plain.masks) else None
        )

    def _place_dropout(self, plain: PlainGraph) -> Sites:
        """Add it to the deepest map if it is wanted and still missing. Gives the name of its sites."""
        sites = self.dropout.sites
        if sites == "none":
            return "bottleneck"
        if not plain.masks:
            if sites in ("own", "named"):
                lack = "no dropout layer" if sites == "own" else "none of the --dropout-at layers"
                raise UctkError(
                    f"{self.source.name} has {lack} on the way to its output. Leave that option out."
                )
            deepest = plain.graph.outputs[-1]
            add_dropout(Builder(plain.graph), deepest, channel_mask_shape(shape_of(deepest)))
            tidy(plain.graph)
            plain.rates.append(self.dropout.added_rate)
            return "bottleneck"
        return "own" if sites == "auto" else sites


@dataclass
class TracedMember:
    plain: PlainGraph
    reading: Reading
    sites: Sites
    """Where its dropout is, as the spec names it."""
    run: Callable[[Array, Sequence[Array]], Array] | None
    """The network as it came, under masks for the graph's sites, where it can take them."""


def _drop_idle_masks(traced: Traced) -> list[int]:
    """Those of heads that were not chosen. Gives the sites that are left."""
    inputs = traced.model.graph.inputs
    image, *masks = inputs
    live = [site for site, mask in enumerate(masks) if mask.uses()]
    inputs.clear()
    inputs.extend([image, *(masks[site] for site in live)])
    return live


def _with_masks(traced: Traced, live: list[int]) -> Callable[[Array, Sequence[Array]], Array] | None:
    run, sites = traced.run, len(traced.rates)
    if run is None:
        return None

    def run_live(image: Array, masks: Sequence[Array]) -> Array:
        given = dict(zip(live, masks, strict=True))
        return run(image, [given.get(site) for site in range(sites)])

    return run_live

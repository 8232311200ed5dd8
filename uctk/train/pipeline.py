"""From labelled folders to a verified, evaluated model, for a first task or a later one."""

import copy
import itertools
import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TypeVar

import torch
from msgspec.structs import replace

from uctk.core.errors import UctkError, some
from uctk.core.files import PathLike
from uctk.core.parallel import Progress, silent
from uctk.core.records import Array
from uctk.core.sides import sided_classes
from uctk.core.spec import Spec
from uctk.data.augment import mirrors
from uctk.nn import checkpoint
from uctk.nn.checkpoint import Checkpoint
from uctk.nn.device import pick_device
from uctk.nn.graph import rewritten
from uctk.nn.network import Network
from uctk.score.run import Summary
from uctk.settings import AdaptSettings, GroupSettings, InputSettings, TrainSettings
from uctk.settings.base import DEFAULT_SIZE
from uctk.settings.training import FitSettings
from uctk.train.ancestry import ancestry_of
from uctk.train.buffer import ReplayBuffer
from uctk.train.dataset import Dataset, load_dataset
from uctk.train.folder import check_folder
from uctk.train.loop import Objective
from uctk.train.members import Start
from uctk.train.networks import describe, first_start, inherited_start
from uctk.train.origin import described_origins, inherited_input, input_settings_of, make_trainable
from uctk.train.stage import Inheritance, Request, learn_task
from uctk.train.tasks import Lineage
from uctk.train.ucbound import Continual

log = logging.getLogger(__name__)

Paths = PathLike | Sequence[PathLike]
S = TypeVar("S", bound=FitSettings)


def several(paths: Paths) -> Sequence[PathLike]:
    return [paths] if isinstance(paths, str | os.PathLike) else paths


def _request(
    output: PathLike,
    data: Paths,
    settings: FitSettings,
    inputs: InputSettings,
    groups: GroupSettings,
    progress: Progress,
) -> Request:
    """Makes the checks that are quick."""
    check_folder(Path(output))
    pick_device(settings.device)
    task_name = "+".join(Path(source).resolve().name for source in several(data))
    return Request(Path(output).absolute(), task_name, settings, inputs, groups, progress)


def settle_flips(spec: Spec, settings: S) -> tuple[Spec, S]:
    """A mirror would teach a model that its left and right classes change sides."""
    sided = sided_classes(spec.classes)
    if settings.flips and (sided or spec.provenance.get("mirrored") is False):
        cause = f"the classes have sides ({some(sided)})" if sided else "the earlier run had --no-flips"
        log.info("No image is mirrored, since %s.", cause)
        settings = replace(settings, flips=False)
    flips = settings.flips and settings.mirror_passes and mirrors(settings.augment)
    provenance = spec.provenance if settings.flips else spec.provenance | {"mirrored": False}
    return replace(spec, flips=flips, provenance=provenance), settings


def _first_task(
    data: Paths, masks: Paths, settings: TrainSettings, request: Request, origins: Sequence[Checkpoint]
) -> tuple[Dataset, Spec]:
    """The data, and the model that is to learn it. Its origin, if any, fills in what was not asked for."""

    def load(how: TrainSettings) -> Dataset:
        return load_dataset(several(data), several(masks), how, request.inputs, request.progress)

    if not origins:
        dataset = load(settings)
        return dataset, describe(dataset, settings)
    old = checkpoint.shared_spec(origins)
    as_before = inherited_input(settings, old)
    dataset = load(as_before)
    if not settings.classes and dataset.classes != old.classes and set(dataset.classes) == set(old.classes):
        dataset = load(replace(as_before, classes=old.classes))
    spec = describe(dataset, settings)
    keeps_classes = not dataset.classes and len(spec.classes) == len(old.classes)
    return dataset, replace(
        spec,
        classes=old.classes if keeps_classes else spec.classes,
        spacing=as_before.spacing,
        preprocessing=as_before.preprocessing,
        dropout=old.dropout if settings.dropout == TrainSettings().dropout else settings.dropout,
    )


def train_model(
    data: Paths,
    output: PathLike,
    settings: TrainSettings = TrainSettings(),
    *,
    masks: Paths = (),
    inputs: InputSettings = InputSettings(),
    groups: GroupSettings = GroupSettings(),
    progress: Progress = silent,
) -> Summary:
    """Train, export and evaluate on the held-out part. The same call resumes a run that was stopped."""
    origins = described_origins(settings)
    if settings.size is None:
        settings = replace(
            settings, size=checkpoint.shared_spec(origins).size if origins else (DEFAULT_SIZE,)
        )
    request = _request(output, data, settings, inputs, groups, progress)
    ancestry = ancestry_of([settings.init, settings.teacher])
    dataset, spec = _first_task(data, masks, settings, request, origins)
    spec, settings = settle_flips(spec, settings)
    if origins:
        settings = replace(settings, dropout=spec.dropout)
        cycled = itertools.islice(itertools.cycle(origins), max(settings.members, len(origins)))
        starts = [inherited_start(spec, settings, dataset, origin) for origin in cycled]
    else:
        starts = [first_start(spec, settings, dataset)] * settings.members
    # A table is the user's word on what is unseen. A random split cannot know it.
    inherited = Inheritance(ancestry, unsure_of_split=bool(ancestry.unrecorded) and not settings.split)
    return learn_task(request, dataset, spec, settings, starts, inherited)


def _check_method(
    source: Path, settings: AdaptSettings, spec: Spec, lineage: Lineage, buffer: ReplayBuffer
) -> None:
    terms = settings.terms
    if terms.replay and not buffer.exemplars:
        raise UctkError(f"{source} has no exemplar buffer to replay. Pass --replay off, or use --method lwf.")
    if not spec.dropout and (terms.regulariser or terms.distillation == "uncertainty"):
        raise UctkError(
            f"{source} was trained without dropout, which UCBound-Net needs. Use another --method."
        )
    if terms.replay and lineage.exemplars != settings.selection:
        log.warning(
            "The buffer of %s was chosen by %s, not by %s.", source, lineage.exemplars, settings.selection
        )


def _continual_start(network: Network, spec: Spec, settings: AdaptSettings, exemplars: Array | None) -> Start:
    def begin(resuming: bool) -> tuple[Network, Objective]:
        teacher = rewritten(network).to(pick_device(settings.device), memory_format=torch.channels_last)  # type: ignore[call-overload]
        objective = Continual(
            settings, len(spec.classes) + 1, spec.dropout, teacher, exemplars, network.state_dict()
        )
        return copy.deepcopy(network), objective

    return begin


def adapt_model(
    source: PathLike,
    data: Paths,
    output: PathLike,
    settings: AdaptSettings = AdaptSettings(),
    *,
    masks: Paths = (),
    inputs: InputSettings = InputSettings(),
    groups: GroupSettings = GroupSettings(),
    progress: Progress = silent,
) -> Summary:
    """Teach a run, a model or `bundled` a new task. Of the old data, only exemplars are trained on."""
    if settings.no_labels:
        raise UctkError("adapt_model needs masks. For images without them, call adapt_without_labels.")
    request = _request(output, data, settings, inputs, groups, progress)
    source = Path(source)
    if source.resolve() == request.run.resolve():
        raise UctkError(
            f"{output} holds a run with another task, which is being adapted. Choose another folder."
        )
    old, networks = checkpoint.load_trained(source)
    lineage = Lineage.read(source) if source.is_dir() else Lineage()
    buffer = ReplayBuffer.read(source) if lineage.tasks else ReplayBuffer()
    if not lineage.tasks and settings.method == "replay" and settings.replay is None:
        log.info("%s has no old images to replay, so it may forget what it knew.", source)
        settings = replace(settings, replay="off")
    _check_method(source, settings, old, lineage, buffer)
    as_before = input_settings_of(old)
    if settings.terms.replay or settings.buffer_images:
        buffer.load(lineage.tasks, as_before, settings.old_data)
    dataset = load_dataset(several(data), several(masks), as_before, inputs, progress)
    for network in networks:
        make_trainable(network, dataset.frames)
    origin = {"adapted_from": checkpoint.source_hash(source), "method": settings.method}
    spec, settings = settle_flips(replace(old, provenance=old.provenance | origin), settings)
    exemplars = buffer.frames if settings.terms.replay else None
    starts = [_continual_start(network, spec, settings, exemplars) for network in networks]
    ancestry = ancestry_of([source])
    unsure_of_split = not lineage.tasks and bool(ancestry.unrecorded) and not settings.split
    inherited = Inheritance(ancestry, lineage, buffer, settings.old_data, unsure_of_split)
    return learn_task(request, dataset, spec, settings, starts, inherited)

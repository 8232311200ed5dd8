"""`adapt --no-labels`: fits a model to an archive, and reports how its masks moved on held-out images."""

import copy
import logging
import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from statistics import mean
from typing import Any

import numpy as np
import torch
from msgspec.structs import replace

from uctk.core.errors import UctkError
from uctk.core.files import PathLike, encode_json
from uctk.core.ownership import OwnedFolder
from uctk.core.parallel import Progress, silent
from uctk.core.records import Array, UInt8Array
from uctk.core.spec import Spec
from uctk.core.uncertainty import argmax
from uctk.data.datasets.seen import UNRECORDED, merge_hashes
from uctk.data.datasets.split import read_split, validation_split
from uctk.data.tables import write_table
from uctk.metrics.overlap import Confusion
from uctk.nn import checkpoint
from uctk.nn.device import pick_device
from uctk.nn.network import Network
from uctk.nn.unfold import unmeasured_batchnorms
from uctk.settings import AdaptSettings, GroupSettings, InputSettings
from uctk.train.ancestry import ancestry_of
from uctk.train.archive import ArchiveFrame, sample_archive
from uctk.train.batches import Batches
from uctk.train.dataset import Dataset
from uctk.train.folder import MODEL, check_folder, claim, open_run
from uctk.train.loop import Trainer
from uctk.train.members import export_members
from uctk.train.pipeline import Paths, settle_flips, several
from uctk.train.self_training import (
    Ensemble,
    SelfTraining,
    confident_labels,
    move_statistics,
    segment_entropy,
)
from uctk.train.tasks import Lineage

log = logging.getLogger(__name__)

_USED_SETTINGS = {
    *("no_labels", "steps", "epochs", "learning_rate", "encoder_rate", "weight_decay", "loss"),
    *("flips", "validation", "split", "seed", "device", "mixed_precision"),
}
_RATE_SHARE = 1 / 3  # Of the rate for true labels.
_OLD_SHARE = 0.5  # Without it, a model loses Dice on an archive like its own training data.
_BATCH = 4
_FEWEST_MASKS = 4
_MOST_LOST = 0.25


@dataclass(frozen=True)
class Movement:
    """A line of moved.csv: one held-out frame, under the first model and under the adapted one."""

    path: str
    frame: int
    mask_agreement: float | None
    """The Dice of the two masks, over the classes that either has."""
    area_fraction_before: float
    area_fraction_after: float
    segment_entropy_before: float | None
    segment_entropy_after: float | None


def _warn_of_unused(settings: AdaptSettings) -> None:
    default = AdaptSettings()
    changed = [
        name for name in settings.__struct_fields__ if getattr(settings, name) != getattr(default, name)
    ]
    if unused := [f"--{name.replace('_', '-')}" for name in changed if name not in _USED_SETTINGS]:
        log.warning("%s has no effect with --no-labels.", ", ".join(unused))


def _held_out(frames: Sequence[ArchiveFrame], groups: Array, settings: AdaptSettings) -> Array:
    if settings.split:
        names = [frame.item.name for frame in frames]
        held = read_split(Path(settings.split), names, groups, None, frames[0].item.root)
    else:
        held = validation_split(groups, settings.validation, settings.seed)
    if held.all() or not held.any():
        raise UctkError(
            f"The {len(frames)} images form {len(set(groups.tolist()))} group(s) of patients and "
            "near-duplicates, so none can be held out. Add images of other patients."
        )
    return held


def _as_dataset(frames: Sequence[ArchiveFrame], labels: Sequence[UInt8Array], spec: Spec) -> Dataset:
    return Dataset(
        [frame.item for frame in frames],
        np.stack(
            [np.concatenate([frame.image, mask[None]]) for frame, mask in zip(frames, labels, strict=True)]
        ),
        np.arange(len(frames)),
        np.stack([np.bincount(mask.ravel(), minlength=len(spec.classes) + 1) for mask in labels]),
    )


def _self_train(
    network: Network, data: Dataset, spec: Spec, settings: AdaptSettings, progress: Progress
) -> None:
    fit = replace(
        settings,
        epochs=1,
        batch_size=_BATCH,
        learning_rate=settings.learning_rate * _RATE_SHARE,
        augment=("scanner",),
        balance=False,
    )
    torch.manual_seed(settings.seed)
    steps = min(settings.steps, math.ceil(settings.epochs * len(data.frames) / _BATCH))
    rows = np.resize(np.random.default_rng(settings.seed).permutation(len(data.frames)), steps * _BATCH)
    old_weights = {name: weight.detach().clone() for name, weight in network.named_parameters()}
    trainer = Trainer(network, SelfTraining(fit, len(spec.classes) + 1, spec.dropout), fit)
    if not np.isfinite(trainer.epoch(Batches(data, rows, fit, settings.seed), 0, progress)):
        raise UctkError("The loss is no longer finite. Lower the learning rate.")
    for name, weight in network.eval().named_parameters():
        weight.detach().lerp_(old_weights[name], _OLD_SHARE)


def _fit(
    model: Ensemble, frames: Sequence[ArchiveFrame], settings: AdaptSettings, progress: Progress
) -> list[ArchiveFrame]:
    """In place. Gives the frames whose masks it learned from."""
    images = np.stack([frame.image for frame in frames])
    moved_layers = 0
    for network in model.networks:
        if unmeasured_batchnorms(network.model.encoder):
            log.warning("This model file kept no BatchNorm statistics. Export it again for the whole gain.")
        else:
            moved_layers += move_statistics(network, images, settings)
    labels = confident_labels(model, images, progress) if settings.steps else {}
    if sum(mask.any() for mask in labels.values()) >= _FEWEST_MASKS:
        taught = [frames[row] for row in labels]
        data = _as_dataset(taught, list(labels.values()), model.spec)
        for network in model.networks:
            _self_train(network, data, model.spec, settings, progress)
        return taught
    if not moved_layers:
        raise UctkError(
            "This model can learn only from its own masks, and it has too few on these images or --steps "
            "is 0. Label some of them, and run `uctk adapt` without --no-labels."
        )
    if settings.steps:
        log.warning("The model finds too few masks to learn from, so only its statistics have changed.")
    return []


def _movement(frame: ArchiveFrame, before: Ensemble, after: Ensemble) -> Movement:
    classes = before.spec.classes
    old, new = before.plain(frame.image), after.plain(frame.image)
    old_mask, new_mask = argmax(old.probabilities), argmax(new.probabilities)
    shown = np.setdiff1d([old_mask, new_mask], [0])
    agreements = [Confusion.of(new_mask == label, old_mask == label).dice for label in shown]
    return Movement(
        frame.item.name,
        frame.index,
        float(np.mean(agreements)) if agreements else None,
        float(np.mean(old_mask > 0)),
        float(np.mean(new_mask > 0)),
        segment_entropy(old, classes),
        segment_entropy(new, classes),
    )


def _known_mean(movements: Sequence[Movement], name: str) -> float | None:
    known = [value for movement in movements if (value := getattr(movement, name)) is not None]
    return mean(known) if known else None


def _report(folder: OwnedFolder, movements: Sequence[Movement], used: dict[str, int]) -> dict[str, Any]:
    report: dict[str, Any] = {
        **used,
        "held_out": len(movements),
        "mask_agreement": _known_mean(movements, "mask_agreement"),
    }
    for side in ("before", "after"):
        report[side] = {
            "masks": sum(getattr(movement, f"area_fraction_{side}") > 0 for movement in movements),
            "area_fraction": _known_mean(movements, f"area_fraction_{side}"),
            "segment_entropy": _known_mean(movements, f"segment_entropy_{side}"),
        }
    before, after = report["before"]["masks"], report["after"]["masks"]
    if after < (1 - _MOST_LOST) * before:
        log.warning("Of the held-out images, %d had a mask and %d have one now. Look at both.", before, after)
    with folder.writing("moved.csv") as partial:
        write_table(partial, [field.name for field in fields(Movement)], map(asdict, movements))
    folder.write_bytes("metrics.json", encode_json(report))
    return report


def _adapted_spec(spec: Spec, source: Path, taught: Sequence[ArchiveFrame]) -> Spec:
    ancestry = ancestry_of([source])
    provenance = spec.provenance | {"adapted_from": checkpoint.source_hash(source), "method": "no-labels"}
    if ancestry.unrecorded or ancestry.is_partial:
        provenance[UNRECORDED] = True
    training_images = merge_hashes(ancestry.training_images, *(frame.hash for frame in taught))
    return replace(spec, provenance=provenance, training_images=training_images)


def adapt_without_labels(
    source: PathLike,
    data: Paths,
    output: PathLike,
    settings: AdaptSettings = AdaptSettings(),
    *,
    inputs: InputSettings = InputSettings(),
    groups: GroupSettings = GroupSettings(),
    progress: Progress = silent,
) -> dict[str, Any]:
    """Fit a run, a model or `bundled` to images that have no masks. Gives what metrics.json holds.

    The new model has no calibration.
    """
    source, run = Path(source), Path(output).absolute()
    _warn_of_unused(settings)
    check_folder(run)
    device = pick_device(settings.device)
    spec, networks = checkpoint.load_trained(source)
    unflipped, fit_settings = settle_flips(spec, settings)
    spec = replace(unflipped, flips=spec.flips and fit_settings.flips)
    frames, patient_groups = sample_archive(several(data), spec, inputs, groups, settings.seed, progress)
    held = _held_out(frames, patient_groups, settings)
    fitted = [frame for frame, is_held in zip(frames, held, strict=True) if not is_held]
    log.info("Fitting to %d images, with %d held out.", len(fitted), held.sum())

    networks = [network.to(device, memory_format=torch.channels_last) for network in networks]  # type: ignore[call-overload]
    before = Ensemble(spec, networks, settings.mixed_precision)
    after = Ensemble(spec, copy.deepcopy(networks), settings.mixed_precision)
    blank = _as_dataset(frames, [np.zeros(spec.size, np.uint8)] * len(frames), spec)
    with open_run(run) as folder:
        claim(folder, blank, held, (settings, inputs, groups), checkpoint.source_hash(source))
        taught = _fit(after, fitted, fit_settings, progress)
        spec = _adapted_spec(spec, source, taught)
        folder.remove(MODEL)
        for index, network in enumerate(after.networks):
            with folder.writing(checkpoint.member_path(run, index).name, durable=True) as partial:
                checkpoint.save(network, spec, partial)
        export_members(folder)
        Lineage().write(folder)
        movements = [_movement(frames[row], before, after) for row in np.flatnonzero(held)]
        return _report(folder, movements, {"fitted_to": len(fitted), "own_masks": len(taught)})

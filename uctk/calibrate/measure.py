"""The cases that a calibration may use: labelled, and of patients that the model was not trained on."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from uctk.calibrate.cases import Case, collect
from uctk.calibrate.fit import FEWEST_GROUPS
from uctk.core.errors import UctkError, some
from uctk.core.files import PathLike
from uctk.core.parallel import Progress, silent
from uctk.core.records import Array
from uctk.data.annotations.attach import discover_labelled
from uctk.data.datasets.discover import warn_of_unpaired
from uctk.data.datasets.item import Item
from uctk.data.datasets.masks import LabelDecoder
from uctk.data.datasets.patients import Patients, join_groups
from uctk.data.datasets.seen import were_seen
from uctk.inference.frames import Predictor
from uctk.settings import GroupSettings, InputSettings

log = logging.getLogger(__name__)


@dataclass
class Measurement:
    items: list[Item]
    """The labelled inputs that are used."""
    cases: list[Case]
    groups: Array
    """A number for each case."""
    patients_known: bool
    left_out: int


def labelled_items(
    source: PathLike,
    masks: PathLike | None,
    inputs: InputSettings,
    channels: int | None,
    classes: Sequence[str],
) -> list[Item]:
    items = discover_labelled(source, inputs, masks, channels, classes).items
    warn_of_unpaired(items)
    return [item for item in items if item.labelled]


def _unseen(items: list[Item], groups: Array, hashes: list[bytes], training_images: bytes) -> Array:
    """Which items share no group with a training image."""
    trained = were_seen(hashes, training_images)
    unseen = ~np.isin(groups, groups[trained])
    if trained.any():
        names = [item.name for item, was_trained in zip(items, trained, strict=True) if was_trained]
        others = len(items) - len(names) - unseen.sum()
        finding = f"The model was trained on {len(names)} of these inputs ({some(names, 3)})"
        if others:
            finding += f", and {others} more show the same patients or scans"
        remaining = len(np.unique(groups[unseen]))
        if remaining < FEWEST_GROUPS:
            raise UctkError(
                f"{finding}. That leaves {remaining} independent case(s), and calibration needs "
                f"{FEWEST_GROUPS}. Give labelled images of other patients."
            )
        log.warning("%s. They are left out.", finding)
    return unseen


def measure(
    predictor: Predictor,
    items: list[Item],
    training_images: bytes = b"",
    inputs: InputSettings = InputSettings(),
    groups: GroupSettings = GroupSettings(),
    progress: Progress = silent,
) -> Measurement:
    """The predictor must have no calibration of its own."""
    patients = Patients(items, groups)
    decoder = LabelDecoder.of(predictor.assessor.classes, inputs)
    collected = collect(predictor, items, inputs.stride, decoder, progress)
    indices = np.array(list(collected.signatures))
    readable = [items[index] for index in indices]
    signatures = np.array(list(collected.signatures.values()))
    item_groups = join_groups([patients.of(item) for item in readable], signatures)
    unseen = _unseen(readable, item_groups, list(collected.hashes.values()), training_images)
    group_of = dict(zip(indices[unseen].tolist(), item_groups[unseen].tolist(), strict=True))
    cases = [case for case in collected.cases if case.item in group_of]
    used = [items[index] for index in group_of]
    return Measurement(
        used,
        cases,
        np.array([group_of[case.item] for case in cases]),
        patients_known=all(map(patients.is_known, used)),
        left_out=len(readable) - len(used),
    )

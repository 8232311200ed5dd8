"""The learning of one task, which `train` and `adapt` share: split, fit, export, remember, measure."""

import dataclasses
import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from uctk.core.errors import InputError, UctkError
from uctk.core.files import encode_json
from uctk.core.model_file import ModelFile
from uctk.core.ownership import OwnedFolder
from uctk.core.parallel import Progress, ordered_map
from uctk.core.records import Array
from uctk.core.spec import Spec
from uctk.data.datasets.patients import Patients, independent_groups
from uctk.data.datasets.seen import UNRECORDED, file_hashes, merge_hashes, were_seen
from uctk.nn.checkpoint import member_path
from uctk.score.run import Summary
from uctk.settings import GroupSettings, InputSettings
from uctk.settings.training import FitSettings
from uctk.train.ancestry import Ancestry
from uctk.train.buffer import ReplayBuffer
from uctk.train.dataset import Dataset
from uctk.train.exemplars import choose_exemplars
from uctk.train.folder import MODEL, claim, open_run, version_1_split
from uctk.train.members import Start, export_members, train_member, write_history
from uctk.train.split import held_out
from uctk.train.tasks import Lineage, StoredItem, Task

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Request:
    """What the user asked for."""

    run: Path
    task_name: str
    settings: FitSettings
    inputs: InputSettings
    groups: GroupSettings
    progress: Progress


@dataclass(frozen=True)
class Inheritance:
    """What comes from earlier models."""

    ancestry: Ancestry
    lineage: Lineage = field(default_factory=Lineage)
    buffer: ReplayBuffer = field(default_factory=ReplayBuffer)
    old_data: Sequence[str] = ()
    """Where earlier tasks' data may have moved."""
    unsure_of_split: bool = False
    """The held-out part may have been seen by weights that carry no record of their training images."""


def _measuring(task: Task, data: Dataset, old_data: Sequence[str]) -> Array:
    """Which of the new items are among an earlier task's held-out ones."""

    def hashes(stored: StoredItem) -> bytes:
        item = task.locate(stored, old_data)
        try:
            return file_hashes(item) if item else b""
        except InputError:
            return b""

    return were_seen(data.hashes, b"".join(ordered_map(hashes, task.items)))


def _split(request: Request, data: Dataset, ancestry: Ancestry, validated: Array) -> Array:
    patients = Patients(data.items, request.groups)
    groups = independent_groups(data.items, patients, signatures=data.signatures)
    if not all(map(patients.is_known, data.items)):
        log.info("Nothing names the patients, so only near-duplicates stay together in the split.")
    trained = were_seen(data.hashes, ancestry.training_images)
    return held_out(data, groups, request.settings, trained, validated)


def _with_training_record(spec: Spec, data: Dataset, held: Array, inherited: Inheritance) -> Spec:
    seen = np.ones_like(held) if inherited.unsure_of_split else ~held
    hashes = [data.hashes[index] for index in np.flatnonzero(seen)]
    provenance = {key: value for key, value in spec.provenance.items() if key != "marks"}
    if any(item.review for item in data.items):
        provenance["marks"] = Counter(data.items[index].review or "human" for index in np.flatnonzero(~held))
    if inherited.ancestry.unrecorded or inherited.ancestry.is_partial:
        provenance[UNRECORDED] = True
    training_images = merge_hashes(inherited.ancestry.training_images, *hashes)
    return replace(spec, training_images=training_images, provenance=provenance)


def _keep_exemplars(
    folder: OwnedFolder, settings: FitSettings, data: Dataset, held: Array, inherited: Inheritance
) -> None:
    rows = choose_exemplars(folder.root, data, np.flatnonzero(~held[data.owner]), settings)
    buffer = inherited.buffer.extended(data, rows, len(inherited.lineage.tasks), settings.buffer_size)
    buffer.write(folder, settings.buffer_images)


def _measure(
    folder: OwnedFolder, request: Request, model: ModelFile, task: Task, inherited: Inheritance
) -> Summary:
    earlier = inherited.lineage
    lineage = Lineage([*earlier.tasks, task], list(earlier.results), request.settings.selection)
    for number, old_task in enumerate(earlier.tasks, start=1):
        output = folder.root / f"validation-task-{number}"
        lineage.record(number, old_task.evaluate(model, output, inherited.old_data, request.progress))
    summary = task.evaluate(model, folder.root / "validation", (), request.progress)
    if summary is None:
        raise UctkError("The data was moved during training. Put it back and run the same command again.")
    lineage.record(len(lineage.tasks), summary)
    metrics = (summary.metrics or {}) | {"tasks": lineage.results, **lineage.transfer()}
    metrics["not_held_out"] = [task.name for task in lineage.tasks if not task.held_out]
    folder.write_bytes("metrics.json", encode_json(metrics))
    lineage.write(folder)
    return dataclasses.replace(summary, metrics=metrics)


def learn_task(
    request: Request,
    data: Dataset,
    spec: Spec,
    settings: FitSettings,
    starts: Sequence[Start],
    inherited: Inheritance,
) -> Summary:
    """`starts` has one for each member. `settings` are those asked for, with what the data settles."""
    earlier_tasks = inherited.lineage.tasks
    measuring = [_measuring(task, data, inherited.old_data) for task in earlier_tasks]
    held = version_1_split(request.run, data)
    if held is None:
        held = _split(request, data, inherited.ancestry, np.any([np.zeros(len(data.items)), *measuring], 0))
    for earlier_task, items in zip(earlier_tasks, measuring, strict=True):
        if items[~held].any():
            earlier_task.held_out = False
    log.info(
        "Training on %d inputs, with %d held out and %d class(es).",
        (~held).sum(),
        held.sum(),
        len(spec.classes),
    )
    spec = _with_training_record(spec, data, held, inherited)
    with open_run(request.run) as folder:
        asked = (request.settings, request.inputs, request.groups)
        claim(folder, data, held, asked, spec.provenance.get("adapted_from"))
        if not all(member_path(folder.root, index).exists() for index in range(len(starts))):
            folder.remove(MODEL)
        histories = [
            train_member(folder, index, start, spec, data, held, settings, request.progress)
            for index, start in enumerate(starts)
        ]
        write_history(folder, histories)
        model = export_members(folder)
        _keep_exemplars(folder, settings, data, held, inherited)
        measured = [data.items[index] for index in np.flatnonzero(held & data.is_truth)]
        task = Task.of(
            request.task_name, measured, request.inputs, request.groups, not inherited.unsure_of_split
        )
        return _measure(folder, request, model, task, inherited)

"""From labelled folders to a verified, evaluated model, for a first task or a later one."""

import copy
import dataclasses
import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import filelock
import msgspec
import numpy as np
import torch

from uctk.core.errors import UctkError
from uctk.core.files import CURVES, STATE_FOLDER, PathLike, sha256, write_json
from uctk.core.model_file import ModelFile
from uctk.core.parallel import Progress, silent
from uctk.core.records import Array
from uctk.core.spec import Spec
from uctk.data.augment import mirrors
from uctk.data.datasets.patients import independent_groups
from uctk.data.tables import write_table
from uctk.export import export_model
from uctk.nn import checkpoint
from uctk.nn.device import pick_device
from uctk.nn.graph import rewritten
from uctk.nn.network import Network
from uctk.score.run import Summary
from uctk.settings import AdaptSettings, ExportSettings, GroupSettings, InputSettings, TrainSettings
from uctk.settings.base import DEFAULT_PASSES
from uctk.settings.training import FitSettings
from uctk.train import run as runs
from uctk.train.buffer import FILE, ReplayBuffer, choose_exemplars
from uctk.train.data import Dataset, load_dataset
from uctk.train.figures import training_curves
from uctk.train.loop import Objective
from uctk.train.split import held_out
from uctk.train.tasks import Lineage, Task
from uctk.train.ucbound import Continual

log = logging.getLogger(__name__)

Paths = PathLike | Sequence[PathLike]


def _several(paths: Paths) -> Sequence[PathLike]:
    return [paths] if isinstance(paths, str | os.PathLike) else paths


@dataclass
class _Stage:
    """The learning of one task."""

    run: Path
    name: str
    data: Dataset
    spec: Spec
    starts: Sequence[runs.Start]
    """One for each member."""
    settings: FitSettings
    inputs: InputSettings
    groups: GroupSettings
    progress: Progress
    earlier: Lineage = field(default_factory=Lineage)
    buffer: ReplayBuffer | None = None

    def _train(self, held: Array) -> None:
        histories = [
            runs.train_member(
                self.run, index, start, self.spec, self.data, held, self.settings, self.progress
            )
            for index, start in enumerate(self.starts)
        ]
        epochs = [
            {"member": number, **epoch} for number, own in enumerate(histories, start=1) for epoch in own
        ]
        write_table(self.run / "history.csv", list(epochs[0]), epochs)
        training_curves(histories, self.run / CURVES)
        if not (self.run / "model.onnx").exists():
            flips = self.settings.flips and mirrors(self.settings.augment)
            passes = DEFAULT_PASSES // 2 if flips and self.spec.dropout else None
            export_model(self.run, self.run / "model.onnx", ExportSettings(flips=flips, passes=passes))

    def _keep_exemplars(self, held: Array) -> None:
        settings = self.settings
        if settings.buffer_size:
            log.info("Keeping up to %d training images in %s.", settings.buffer_size, self.run / FILE)
        network = rewritten(checkpoint.load_trained(self.run)[1][0]).to(pick_device(settings.device))
        torch.manual_seed(settings.seed)
        keep, rows = (
            network.random_masks(self.spec.dropout, DEFAULT_PASSES, 1),
            np.flatnonzero(~held[self.data.owner]),
        )
        frames = choose_exemplars(
            network, self.data, rows, keep, settings.selection, settings.buffer_size, settings.seed
        )
        buffer = self.buffer or ReplayBuffer.empty(frames)
        buffer.extended(frames, len(self.earlier.tasks), settings.buffer_size).write(self.run)

    def _measure(self, held: Array) -> Summary:
        items = [item for item, out in zip(self.data.items, held, strict=True) if out]
        tasks = [*self.earlier.tasks, Task.of(self.name, items, self.inputs)]
        lineage, model = (
            Lineage(tasks, list(self.earlier.results), self.settings.selection),
            ModelFile.read(self.run / "model.onnx"),
        )
        for number, task in enumerate(tasks, start=1):
            folder = "validation" if task is tasks[-1] else f"validation-task-{number}"
            summary = task.evaluate(model, self.run / folder, self.progress)
            lineage.record(number, summary)
        if summary is None:
            raise UctkError("The data was moved during training. Put it back and run the same command again.")
        metrics = (summary.metrics or {}) | {"tasks": lineage.results, **lineage.transfer()}
        write_json(self.run / "metrics.json", metrics)
        lineage.write(self.run)
        return dataclasses.replace(summary, metrics=metrics)

    def conduct(self) -> Summary:
        held = held_out(
            self.data, independent_groups(self.data.items, self.groups, self.progress), self.settings
        )
        log.info(
            "Training on %d inputs, with %d held out and %d class(es).",
            (~held).sum(),
            held.sum(),
            len(self.spec.classes),
        )
        (self.run / STATE_FOLDER).mkdir(parents=True, exist_ok=True)
        try:
            lock = filelock.FileLock(self.run / STATE_FOLDER / "lock").acquire(timeout=0)
        except filelock.Timeout as error:
            raise UctkError(f"Another run is training in {self.run}.") from error
        with lock:
            parent = self.spec.provenance.get("adapted_from")
            runs.claim(self.run, self.data, held, (self.settings, self.inputs, self.groups), parent)
            self._train(held)
            self._keep_exemplars(held)
            return self._measure(held)


def _prepare(output: PathLike, data: Paths, settings: FitSettings) -> tuple[Path, str]:
    """The run's folder and the task's name, after the checks that are quick."""
    runs.check_folder(Path(output))
    pick_device(settings.device)
    return Path(output).absolute(), "+".join(Path(source).resolve().name for source in _several(data))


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
    run, name = _prepare(output, data, settings)
    dataset = load_dataset(_several(data), _several(masks), settings, inputs, progress)
    spec = runs.describe(dataset, settings)
    starts = [runs.first_start(spec, settings, dataset, member) for member in range(settings.members)]
    return _Stage(run, name, dataset, spec, starts, settings, inputs, groups, progress).conduct()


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
    """Teach the model of the run `source` a new task. Of the old data, only its buffer is trained on."""
    run, name = _prepare(output, data, settings)
    earlier, buffer = Lineage.read(Path(source)), ReplayBuffer.read(Path(source))
    old, networks = checkpoint.load_trained(Path(source))
    terms = settings.terms
    if terms.replay and buffer is None:
        raise UctkError(f"{source} has no exemplar buffer to replay. Pass --replay off, or use --method lwf.")
    if not old.dropout and (terms.regulariser or terms.distillation == "uncertainty"):
        raise UctkError(
            f"{source} was trained without dropout, which UCBound-Net needs. Use another --method."
        )
    if terms.replay and earlier.exemplars != settings.selection:
        log.warning(
            "The buffer of %s was chosen by %s, not by %s.", source, earlier.exemplars, settings.selection
        )
    grid = TrainSettings(size=old.size, spacing=old.spacing, channels=old.channels, classes=old.classes)
    dataset = load_dataset(_several(data), _several(masks), grid, inputs, progress)
    origin = {"adapted_from": sha256(checkpoint.member_path(Path(source), 0)), "method": settings.method}
    spec = msgspec.structs.replace(old, provenance=old.provenance | origin)

    def start(network: Network) -> runs.Start:
        def begin(resuming: bool) -> tuple[Network, Objective]:
            teacher = rewritten(network).to(pick_device(settings.device), memory_format=torch.channels_last)  # type: ignore[call-overload]
            exemplars = buffer.frames if buffer and terms.replay else None
            return copy.deepcopy(network), Continual(
                settings, len(spec.classes) + 1, spec.dropout, teacher, exemplars, network.state_dict()
            )

        return begin

    starts = list(map(start, networks))
    return _Stage(
        run, name, dataset, spec, starts, settings, inputs, groups, progress, earlier, buffer
    ).conduct()

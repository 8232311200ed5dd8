"""From labelled folders to a verified, evaluated model."""

import logging
import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import filelock

from uctk.duplicates import independent_groups
from uctk.errors import UctkError
from uctk.export import export_model
from uctk.io.discover import Listing
from uctk.io.files import CURVES, STATE_FOLDER, PathLike, write_json
from uctk.io.layout import Layout
from uctk.io.modelfile import ModelFile
from uctk.io.tables import write_table
from uctk.nn.device import pick_device
from uctk.parallel import Progress, silent
from uctk.report.figures import training_curves
from uctk.score.job import Job
from uctk.score.run import Summary, run_job
from uctk.settings import GroupSettings, InputSettings, OutputSettings, TrainSettings
from uctk.train import run as runs
from uctk.train.data import load_dataset
from uctk.train.split import held_out

log = logging.getLogger(__name__)


def _several(paths: PathLike | Sequence[PathLike]) -> Sequence[PathLike]:
    return [paths] if isinstance(paths, str | os.PathLike) else paths


def train_model(
    data: PathLike | Sequence[PathLike],
    output: PathLike,
    settings: TrainSettings = TrainSettings(),
    *,
    masks: PathLike | Sequence[PathLike] = (),
    inputs: InputSettings = InputSettings(),
    groups: GroupSettings = GroupSettings(),
    progress: Progress = silent,
) -> Summary:
    """Train, export and evaluate on the held-out part. The same call resumes a run that was stopped."""
    run = Path(output).absolute()
    runs.check_folder(run)
    pick_device(settings.device)
    dataset = load_dataset(_several(data), _several(masks), settings, inputs, progress)
    held = held_out(dataset, independent_groups(dataset.items, groups, progress), settings)
    spec = runs.describe(dataset, settings)
    log.info(
        "Training on %d inputs, with %d held out and %d class(es).",
        (~held).sum(),
        held.sum(),
        len(spec.classes),
    )
    (run / STATE_FOLDER).mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(run / STATE_FOLDER / "lock").acquire(timeout=0)
    except filelock.Timeout as error:
        raise UctkError(f"Another run is training in {run}.") from error
    with lock:
        runs.claim(run, dataset, held, (settings, inputs, groups))
        histories = [
            runs.train_member(run, i, spec, dataset, held, settings, progress)
            for i in range(settings.members)
        ]
        epochs = [
            {"member": member, **epoch}
            for member, history in enumerate(histories, start=1)
            for epoch in history
        ]
        write_table(run / "history.csv", list(epochs[0]), epochs)
        training_curves(histories, run / CURVES)
        if not (run / "model.onnx").exists():
            export_model(run, run / "model.onnx")
        listing = Listing([item for item, out in zip(dataset.items, held, strict=True) if out], Counter(), [])
        job = Job(
            ModelFile.read(run / "model.onnx"),
            Layout(run / "validation"),
            True,
            inputs=inputs,
            outputs=OutputSettings(overwrite=True),
        )
        summary = run_job(job, listing, progress)
        write_json(run / "metrics.json", summary.metrics)
    return summary

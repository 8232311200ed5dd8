"""Trains each network of a run to its checkpoint, and exports them."""

import json
from collections.abc import Callable, Sequence

import torch

from uctk.core.errors import UctkError
from uctk.core.files import CURVES, STATE_FOLDER, write_bytes
from uctk.core.model_file import ModelFile
from uctk.core.ownership import OwnedFolder
from uctk.core.parallel import Progress
from uctk.core.records import Array
from uctk.core.spec import Spec
from uctk.data.tables import write_table
from uctk.export.exporter import build_model
from uctk.nn import checkpoint
from uctk.nn.network import Network
from uctk.settings.training import FitSettings
from uctk.train.dataset import Dataset
from uctk.train.figures import training_curves
from uctk.train.folder import MODEL, read_record
from uctk.train.loop import Epoch, Objective, Trainer
from uctk.train.resume import ResumeFile
from uctk.train.token_cache import cached_tokens

Start = Callable[[bool], tuple[Network, Objective]]
"""Makes a network and its objective. It is told whether saved weights will replace the network's."""


def train_member(
    folder: OwnedFolder,
    index: int,
    start: Start,
    spec: Spec,
    data: Dataset,
    held: Array,
    settings: FitSettings,
    progress: Progress,
) -> list[Epoch]:
    """Train one network to its checkpoint, unless that is done, and give its history."""
    weights = checkpoint.member_path(folder.root, index)
    history = folder.root / STATE_FOLDER / f"member-{index + 1}.json"
    resume_file = ResumeFile(history.with_suffix(".pt"))
    state = folder.state(weights.name)
    if state in ("changed", "foreign"):
        raise UctkError(f"{weights} is not as this run wrote it. Move it away, and the run trains it again.")
    if state == "missing" or not history.exists():
        seed = settings.seed + index
        torch.manual_seed(seed)
        network, objective = start(resume_file.saved is not None)
        with cached_tokens(network, len(data.frames) * settings.copies):
            epochs = Trainer(network, objective, settings).fit(data, held, seed, resume_file, progress)
        objective.finish(network)
        with folder.writing(weights.name, durable=True) as partial:
            checkpoint.save(network, spec, partial)
        write_bytes(history, json.dumps(epochs).encode())
    epochs = read_record(history, list[dict[str, int | float | None]], "Delete it to train again.")
    resume_file.path.unlink(missing_ok=True)
    return epochs


def write_history(folder: OwnedFolder, histories: Sequence[Sequence[Epoch]]) -> None:
    rows = [
        {"member": member, **epoch} for member, history in enumerate(histories, start=1) for epoch in history
    ]
    with folder.writing("history.csv") as partial:
        write_table(partial, list(rows[0]), rows)
    with folder.writing(CURVES) as partial:
        training_curves(histories, partial)


def export_members(folder: OwnedFolder) -> ModelFile:
    """The run's model, which is what `uctk export RUN` gives."""
    if folder.state(MODEL) == "intact":
        return ModelFile.read(folder.root / MODEL)
    model = build_model([folder.root])
    with folder.writing(MODEL, durable=True) as partial:
        model.write(partial)
    return model

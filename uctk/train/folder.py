"""A training run's folder: its lock, what it has begun to train, and the files that are uctk's."""

import hashlib
import json
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import filelock
import msgspec
import numpy as np

from uctk.core.errors import UctkError
from uctk.core.files import CURVES, STATE_FOLDER, write_json
from uctk.core.ownership import LEDGER, OwnedFolder
from uctk.core.records import Array
from uctk.core.versions import check_version
from uctk.data.tables import read_table, write_table
from uctk.nn.checkpoint import member_path
from uctk.settings.base import Settings
from uctk.train.dataset import Dataset

FORMAT_VERSION = 2
MODEL = "model.onnx"
_PLAN = f"{STATE_FOLDER}/training.json"
_DIGEST = "data or split"
_FREE_ON_RESUMING = ("format_version", "device", "buffer_size", "buffer_images", "exemplars", "old_data")
_FINISHED_IN_VERSION_1 = (
    "history.csv",
    CURVES,
    MODEL,
    "buffer.npz",
    "metrics.json",
    "tasks.csv",
    "figures/tasks.png",
)


def read_record(path: Path, kind: Any, remedy: str) -> Any:
    """One of a run's JSON files. The format's version is checked before the rest."""
    text = path.read_bytes()
    try:
        fields = msgspec.json.decode(text)
        if isinstance(fields, dict):
            check_version(fields.get("format_version"), FORMAT_VERSION, path)
        return msgspec.convert(fields, kind)
    except msgspec.DecodeError as error:
        raise UctkError(f"{path} is damaged ({error}). {remedy}") from error


def check_folder(run: Path) -> None:
    if not run.exists() or (run / _PLAN).exists():
        return
    if not run.is_dir() or any(entry.name != STATE_FOLDER for entry in run.iterdir()):
        raise UctkError(f"{run} is not empty and is not a training run. Choose another folder.")


def _adopt_version_1(folder: OwnedFolder) -> None:
    """That version kept no record. Its files are those of its names that are older than its last."""
    run = folder.root
    names = ["settings.toml", "split.csv", *_FINISHED_IN_VERSION_1]
    while member_path(run, index := sum(name.endswith(".safetensors") for name in names)).exists():
        names.append(member_path(run, index).name)
    private_files = [path for path in (run / STATE_FOLDER).iterdir() if path.suffix in (".json", ".pt")]
    last_written = max(path.stat().st_mtime for path in private_files)
    present = [name for name in names if (run / name).exists()]
    # A copy of the folder may have shuffled the times a little. Weights that are in use are uctk's anyway.
    folder.adopt(
        name
        for name in present
        if name.endswith(".safetensors") or (run / name).stat().st_mtime <= last_written + 2
    )


@contextmanager
def open_run(run: Path) -> Iterator[OwnedFolder]:
    """Holds the run's lock."""
    (run / STATE_FOLDER).mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(run / STATE_FOLDER / "lock").acquire(timeout=0)
    except filelock.Timeout as error:
        raise UctkError(f"Another run is training in {run}.") from error
    try:
        with lock, OwnedFolder(run) as folder:
            folder.clear_scratch()
            if folder.is_new and (run / _PLAN).exists():
                _adopt_version_1(folder)
            yield folder
    except sqlite3.OperationalError as error:
        raise UctkError(
            f"{run / LEDGER} cannot be written: {error}. Make room, then run the same command again."
        ) from error


def _values(settings: Sequence[Settings]) -> dict[str, Any]:
    merged = {key: value for part in settings for key, value in json.loads(msgspec.json.encode(part)).items()}
    return {key: value for key, value in merged.items() if value is not None}


def _digest(data: Dataset, held: Array) -> str:
    digest = hashlib.sha256(data.frames.data)
    digest.update(held.tobytes())
    return digest.hexdigest()


def _begun(run: Path) -> dict[str, Any] | None:
    """What the folder began to train. Before the first epoch ends there is nothing to keep."""
    if not (member_path(run, 0).exists() or any((run / STATE_FOLDER).glob("member-*"))):
        return None
    remedy = "Without it the run cannot be resumed safely. Choose another folder."
    return dict(read_record(run / _PLAN, dict, remedy))


def version_1_split(run: Path, data: Dataset) -> Array | None:
    """That of a run which the first release began on this very data. Today's could differ from it."""
    begun = _begun(run)
    if not (begun and begun["format_version"] == 1 and (run / "split.csv").exists()):
        return None
    sides = {
        name.removeprefix("./"): side for _, (name, side) in read_table(run / "split.csv", ("path", "split"))
    }
    held = np.array([sides.get(item.name) == "val" for item in data.items])
    return held if _digest(data, held) == begun.get(_DIGEST) else None


def claim(
    folder: OwnedFolder, data: Dataset, held: Array, settings: Sequence[Settings], parent: str | None
) -> None:
    """Record what is being trained, or check that it is what this folder began to train."""
    values = _values(settings)
    plan = {"format_version": FORMAT_VERSION, **values, "earlier run": parent, _DIGEST: _digest(data, held)}
    if begun := _begun(folder.root):
        # A setting that did not exist when the run began had its default.
        begun = _values([type(part)() for part in settings]) | begun
        compared = [key for key in plan | begun if key not in _FREE_ON_RESUMING]
        if changed := sorted(key for key in compared if plan.get(key) != begun.get(key)):
            raise UctkError(
                f"{folder.root} holds a run with another {', '.join(changed)}. Choose another folder."
            )
    else:
        write_json(folder.root / _PLAN, plan)
    folder.write_bytes("settings.toml", msgspec.toml.encode(values))
    has_marks = any(item.review for item in data.items)
    rows = (
        {"path": item.name, "split": "val" if is_held else "train", "mark": item.review or "human"}
        for item, is_held in zip(data.items, held, strict=True)
    )
    with folder.writing("split.csv") as partial:
        write_table(partial, ("path", "split", "mark") if has_marks else ("path", "split"), rows)

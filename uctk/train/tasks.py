"""The tasks that a model has learned, and how it did on each after every stage."""

import dataclasses
import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import mean
from typing import Any

import msgspec

from uctk.core.errors import UctkError
from uctk.core.files import STATE_FOLDER, write_json
from uctk.core.model_file import ModelFile
from uctk.core.ownership import OwnedFolder
from uctk.core.parallel import Progress
from uctk.data.datasets.discover import Listing
from uctk.data.datasets.item import Item
from uctk.data.tables import write_table
from uctk.score.job import Job
from uctk.score.run import Summary, run_job
from uctk.settings import GroupSettings, InputSettings, OutputSettings, RuntimeSettings
from uctk.train.figures import task_curves
from uctk.train.folder import FORMAT_VERSION, read_record

log = logging.getLogger(__name__)

MEASURES = ("dice", "iou", "precision", "recall", "ece")
_FILE = f"{STATE_FOLDER}/tasks.json"

StoredItem = dict[str, Any]
"""An Item without its root."""


def stored_item(item: Item) -> StoredItem:
    return {key: value for key, value in asdict(item).items() if key != "root"}


@dataclass
class Task:
    """Where a task's data lies, and which part was held out. That is only measured on, never trained on."""

    name: str
    root: str
    items: list[StoredItem]
    inputs: dict[str, Any]
    held_out: bool = True
    """False where a checkpoint from elsewhere may have been trained on those items."""
    groups: GroupSettings = GroupSettings()
    """How its patients are named, for the intervals. It holds a pattern or a table's path, and no ID."""

    @staticmethod
    def of(
        name: str, items: Sequence[Item], inputs: InputSettings, groups: GroupSettings, held_out: bool
    ) -> "Task":
        if groups.groups:
            groups = msgspec.structs.replace(groups, groups=str(Path(groups.groups).absolute()))
        stored = list(map(stored_item, items))
        return Task(name, str(items[0].root), stored, msgspec.to_builtins(inputs), held_out, groups)

    def locate(self, stored: StoredItem, other_roots: Sequence[str]) -> Item | None:
        """One of its inputs, where it lay or else under another root. None if it is in neither place."""
        fields: StoredItem = {key: tuple(v) if isinstance(v, list) else v for key, v in stored.items()}
        item = Item(Path(self.root), **fields)
        for root in map(Path, (self.root, *other_roots)):
            if (root / item.name).exists():
                masks = tuple(_moved(Path(mask), item.root, root.absolute()) for mask in item.masks)
                return dataclasses.replace(item, root=root.absolute(), masks=masks)
        return None

    def evaluate(
        self, model: ModelFile, output: Path, other_roots: Sequence[str], progress: Progress
    ) -> Summary | None:
        """None where the data is no longer at hand."""
        items = [item for stored in self.items if (item := self.locate(stored, other_roots))]
        if len(items) < len(self.items):
            log.warning(
                "The held-out data of %s is not all at %s, so it is not measured.", self.name, self.root
            )
            return None
        # The report's previews would be patient images, in the folder that people share.
        outputs = OutputSettings(overwrite=True, report=False)
        table_is_gone = self.groups.groups and not Path(self.groups.groups).exists()
        groups = GroupSettings() if table_is_gone else self.groups
        runtime = RuntimeSettings(device="cpu")  # A GPU would first build an engine, for a few images.
        job = Job(model, output, True, runtime, InputSettings(**self.inputs), outputs, groups=groups)
        return run_job(job, Listing(items, Counter(), []), progress)


def _moved(mask: Path, old_root: Path, new_root: Path) -> str:
    """A mask lies under its images' folder or beside it, and has moved with that. Any other has stayed."""
    for old, new in ((old_root, new_root), (old_root.parent, new_root.parent)):
        if mask.is_relative_to(old) and (candidate := new / mask.relative_to(old)).exists():
            return str(candidate)
    return str(mask)


@dataclass
class Lineage:
    tasks: list[Task] = field(default_factory=list)
    results: list[dict[str, Any]] = field(default_factory=list)
    """A row for each stage and each task learned by then. Both count from 1."""
    exemplars: str = ""
    """How the latest task's exemplars were chosen."""

    @staticmethod
    def read(run: Path) -> "Lineage":
        if not (run / _FILE).exists():
            raise UctkError(f"{run} is not a finished run of `uctk train` or `uctk adapt`.")
        lineage: Lineage = read_record(run / _FILE, Lineage, "Run the command that made the run again.")
        return lineage

    def record(self, task: int, summary: Summary | None) -> None:
        metrics = (summary.metrics if summary and not summary.counts["error"] else None) or {}
        row = {"stage": len(self.tasks), "task": task, "name": self.tasks[task - 1].name}
        self.results.append(row | {name: metrics.get(name) for name in MEASURES})

    def transfer(self) -> dict[str, float | None]:
        """Backward transfer (equation 6, averaged over the earlier tasks) and the mean Dice now."""
        dice = {(row["stage"], row["task"]): row["dice"] for row in self.results}
        last = len(self.tasks)
        now = [dice[last, task] for task in range(1, last + 1)]
        when_learned = [dice[task, task] for task in range(1, last + 1)]
        comparable = last > 1 and None not in now + when_learned
        return {
            "backward_transfer": mean(now[:-1]) - mean(when_learned[:-1]) if comparable else None,
            "average_dice": mean(now) if None not in now else None,
        }

    def write(self, folder: OwnedFolder) -> None:
        if len(self.tasks) > 1:
            with folder.writing("tasks.csv") as partial:
                write_table(partial, ("stage", "task", "name", *MEASURES), self.results)
            with folder.writing("figures/tasks.png") as partial:
                task_curves(self.results, partial)
        write_json(folder.root / _FILE, {"format_version": FORMAT_VERSION, **msgspec.to_builtins(self)})

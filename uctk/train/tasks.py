"""The tasks that a model has learned, and how it did on each after every stage."""

import json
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
from uctk.core.parallel import Progress
from uctk.data.datasets.discover import Listing
from uctk.data.datasets.item import Item
from uctk.data.tables import write_table
from uctk.score.job import Job
from uctk.score.layout import Layout
from uctk.score.run import Summary, run_job
from uctk.settings import InputSettings, OutputSettings
from uctk.train.figures import task_curves

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
MEASURES = ("dice", "iou", "precision", "recall", "ece")


@dataclass
class Task:
    """Where a task's held-out data lies. It is only ever measured on, never trained on."""

    name: str
    root: str
    items: list[dict[str, Any]]
    inputs: dict[str, Any]

    @staticmethod
    def of(name: str, items: Sequence[Item], inputs: InputSettings) -> "Task":
        stored = [{key: value for key, value in asdict(item).items() if key != "root"} for item in items]
        return Task(name, str(items[0].root), stored, msgspec.to_builtins(inputs))

    def evaluate(self, model: ModelFile, output: Path, progress: Progress) -> Summary | None:
        """None where the data is no longer at hand."""
        fields: list[dict[str, Any]] = [
            item | {key: tuple(item[key]) for key in ("more_channels", "masks")} for item in self.items
        ]
        items = [Item(Path(self.root), **own) for own in fields]
        if not all(item.path.exists() for item in items):
            log.warning(
                "The held-out data of %s is not all at %s, so it is not measured.", self.name, self.root
            )
            return None
        job = Job(
            model,
            Layout(output),
            True,
            inputs=InputSettings(**self.inputs),
            outputs=OutputSettings(overwrite=True),
        )
        return run_job(job, Listing(items, Counter(), []), progress)


@dataclass
class Lineage:
    tasks: list[Task] = field(default_factory=list)
    results: list[dict[str, Any]] = field(default_factory=list)
    """A row for each stage and each task learned by then. Both count from 1."""
    exemplars: str = ""
    """How the latest task's exemplars were chosen."""

    @staticmethod
    def read(run: Path) -> "Lineage":
        path = run / STATE_FOLDER / "tasks.json"
        if not path.exists():
            raise UctkError(
                f"{run} is not a finished run of `uctk train` or `uctk adapt`. To make one of your own "
                "checkpoint, run `uctk train` on its data with --init."
            )
        stored = json.loads(path.read_bytes())
        if stored["format_version"] != FORMAT_VERSION:
            raise UctkError(f"{run} has format version {stored['format_version']}. Upgrade uctk.")
        return Lineage([Task(**task) for task in stored["tasks"]], stored["results"], stored["exemplars"])

    def record(self, task: int, summary: Summary | None) -> None:
        metrics = (summary.metrics if summary and not summary.counts["error"] else None) or {}
        row = {"stage": len(self.tasks), "task": task, "name": self.tasks[task - 1].name}
        self.results.append(row | {name: metrics.get(name) for name in MEASURES})

    def transfer(self) -> dict[str, float | None]:
        """Backward transfer (equation 6, averaged over the earlier tasks) and the mean Dice now."""
        dice, last = {(row["stage"], row["task"]): row["dice"] for row in self.results}, len(self.tasks)
        now, then = ([dice[stage or task, task] for task in range(1, last + 1)] for stage in (last, None))
        known = None not in now + then
        return {
            "backward_transfer": mean(now[:-1]) - mean(then[:-1]) if known and last > 1 else None,
            "average_dice": mean(now) if None not in now else None,
        }

    def write(self, run: Path) -> None:
        if len(self.tasks) > 1:
            write_table(run / "tasks.csv", ("stage", "task", "name", *MEASURES), self.results)
            task_curves(self.results, run / "figures" / "tasks.png")
        write_json(run / STATE_FOLDER / "tasks.json", {"format_version": FORMAT_VERSION, **asdict(self)})

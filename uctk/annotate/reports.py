"""What the reviewers did in each round, and how good each model was."""

import hashlib
import json
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from uctk.annotate.compare import ACTIONS, METRICS, compare, write_comparison
from uctk.annotate.project import Project, Round, Trained
from uctk.core.files import CURVES, encode_json
from uctk.core.ownership import OwnedFolder
from uctk.data.annotations.records import Labelled
from uctk.data.tables import write_table

MEASURES = ("saved", "map50", "map50_95")
ROUND_COLUMNS = ("round", "learned_from", "proposed", "reviewed", *ACTIONS, *MEASURES)
MODEL_COLUMNS = ("model", "annotator", "learned_from", "measured_on", *MEASURES)

Line = dict[str, Any]


@dataclass(frozen=True)
class ProjectStatus:
    reviewed: int
    empty: int
    """Reviewed images that show nothing."""
    waiting: int
    """Images that were proposed and have not come back."""
    shapes: dict[str, int]
    rounds: list[Line]
    models: list[Line]
    certified: int = 0
    """Images that an audit vouches for, and that no person has seen."""


def _is_written(folder: OwnedFolder, name: str, content: bytes) -> bool:
    return folder.digest(name) == hashlib.sha256(content).hexdigest() and (folder.root / name).exists()


def _round_line(
    project: Project, path: Path, batch: Round, reviewed: dict[str, Labelled], folder: OwnedFolder
) -> Line:
    """It also brings the round's own report up to date."""
    returned = [(image, reviewed[image.name]) for image in batch.proposals if image.name in reviewed]
    metrics = compare(returned, project.about.classes) if returned else {}
    report = f"rounds/{path.name}/report"
    if metrics and not _is_written(folder, f"{report}/{METRICS}", encode_json(metrics)):
        write_comparison(metrics, report, folder.writing)
    counts = {
        "round": int(path.name),
        "learned_from": batch.learned_from,
        "proposed": len(batch.proposals),
        "reviewed": len(returned),
    }
    return {column: (metrics | counts).get(column) for column in ROUND_COLUMNS}


def _model_line(path: Path, trained: Trained, measured_on: str) -> Line:
    report = path / measured_on / METRICS
    metrics = json.loads(report.read_bytes()) if report.exists() else {}
    facts = {
        "model": int(path.name),
        "annotator": trained.annotator,
        "learned_from": trained.images,
        "measured_on": measured_on,
    }
    return {column: (metrics | facts).get(column) for column in MODEL_COLUMNS}


def _write_curves(tables: dict[str, list[Line]], folder: OwnedFolder) -> None:
    series = {}
    for measured_on, lines in tables.items():
        for measure in MEASURES:
            measured = [line for line in lines if line["learned_from"] and line[measure] is not None]
            if measured:
                series[f"{measure}, {measured_on}"] = [(m["learned_from"], m[measure]) for m in measured]
    if series:
        from uctk.annotate.figures import round_curves  # matplotlib is slow to import

        with folder.writing(CURVES) as partial:
            round_curves(series, partial)


def write_reports(project: Project) -> ProjectStatus:
    """Brings the reports up to date. They are worked out from the rounds, imports and models alone."""
    labelled = project.labelled()
    reviewed = {name: image for name, image in labelled.items() if image.is_reviewed}
    measured_on = "test" if project.about.test else "validation"
    batches = project.rounds()
    models = [_model_line(path, trained, measured_on) for path, trained in project.models().items()]
    with OwnedFolder(project.root) as folder:
        rounds = [_round_line(project, path, batch, reviewed, folder) for path, batch in batches.items()]
        with folder.writing("rounds.csv") as partial:
            write_table(partial, ROUND_COLUMNS, rounds)
        with folder.writing("models.csv") as partial:
            write_table(partial, MODEL_COLUMNS, models)
        _write_curves({"batch": rounds, measured_on: models}, folder)
    shapes = Counter(shape.name for image in labelled.values() for shape in image.shapes)
    return ProjectStatus(
        reviewed=len(reviewed),
        empty=sum(not image.shapes for image in reviewed.values()),
        waiting=sum(image.name not in labelled for batch in batches.values() for image in batch.proposals),
        shapes={name: shapes[name] for name in project.about.classes},
        rounds=rounds,
        models=models,
        certified=len(labelled) - len(reviewed),
    )

"""What the reviewers did in each round, how good each model was, and the labels so far."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from uctk.annotate.compare import ACTIONS, compare, write_comparison
from uctk.annotate.project import Project
from uctk.core.errors import UctkError
from uctk.core.files import PathLike
from uctk.data.annotations.write import redrawn, write_labels
from uctk.data.tables import write_table
from uctk.settings.annotation import ShapeKind

MEASURES = ("saved", "map50", "map50_95")
ROUND_COLUMNS = ("round", "learned_from", "proposed", "reviewed", *ACTIONS, *MEASURES)
MODEL_COLUMNS = ("model", "annotator", "learned_from", "measured_on", *MEASURES)


@dataclass(frozen=True)
class ProjectStatus:
    reviewed: int
    empty: int
    """Reviewed images that show nothing."""
    waiting: int
    """Images that were proposed and have not come back."""
    shapes: dict[str, int]
    rounds: list[dict[str, Any]]
    models: list[dict[str, Any]]


def write_status(project: Project) -> ProjectStatus:
    """Brings the reports up to date. They are worked out from the rounds and imports alone."""
    from uctk.annotate.figures import round_curves  # matplotlib is slow to import

    reviewed, rounds, models = project.reviewed(), list[dict[str, Any]](), list[dict[str, Any]]()
    for folder, own in project.rounds().items():
        back = [(image, reviewed[image.name]) for image in own.proposals if image.name in reviewed]
        found = compare(back, project.about.classes) if back else {}
        report = folder / "report" / "metrics.json"
        if found and (
            not report.exists() or json.loads(report.read_bytes()) != json.loads(json.dumps(found))
        ):
            write_comparison(found, report.parent)
        counts = {
            "round": int(folder.name),
            "learned_from": own.learned_from,
            "proposed": len(own.proposals),
            "reviewed": len(back),
        }
        rounds.append({name: (found | counts).get(name) for name in ROUND_COLUMNS})
    for folder, trained in project.models().items():
        measured = "test" if project.about.test else "validation"
        found = json.loads((folder / measured / "metrics.json").read_bytes())
        found |= {
            "model": int(folder.name),
            "annotator": trained.annotator,
            "learned_from": trained.images,
            "measured_on": measured,
        }
        models.append({name: found[name] for name in MODEL_COLUMNS})
    write_table(project.root / "rounds.csv", ROUND_COLUMNS, rounds)
    write_table(project.root / "models.csv", MODEL_COLUMNS, models)
    series = {
        f"{name}, {row_kind}": points
        for row_kind, rows in (("batch", rounds), ("test" if project.about.test else "validation", models))
        for name in MEASURES
        if (
            points := [
                (row["learned_from"], row[name])
                for row in rows
                if row["learned_from"] and row[name] is not None
            ]
        )
    }
    if series:
        round_curves(series, project.root / "curves.png")
    names = [shape.name for image in reviewed.values() for shape in image.shapes]
    return ProjectStatus(
        len(reviewed),
        sum(not image.shapes for image in reviewed.values()),
        sum(row["proposed"] - row["reviewed"] for row in rounds),
        {name: names.count(name) for name in project.about.classes},
        rounds,
        models,
    )


def project_status(project: PathLike) -> ProjectStatus:
    with Project.open(project) as opened:
        return write_status(opened)


def export_labels(project: PathLike, output: PathLike, to: str, shapes: ShapeKind | None = None) -> int:
    """Write the reviewed labels with their images. Gives their number."""
    with Project.open(project) as opened:
        if not (images := [redrawn(image, shapes) for image in opened.reviewed().values()]):
            raise UctkError(f"Nothing in {project} has been reviewed yet.")
        write_labels(opened.labels(images), Path(output), to)
    return len(images)

"""The steps that show a project, and that give out its labels."""

from pathlib import Path

from uctk.annotate.opening import open_project
from uctk.annotate.reports import ProjectStatus, write_reports
from uctk.core.errors import UctkError
from uctk.core.files import PathLike
from uctk.data.annotations.write import redrawn, write_labels
from uctk.settings.annotation import ShapeKind


def project_status(project: PathLike) -> ProjectStatus:
    with open_project(project) as (opened, _):
        return write_reports(opened)


def export_labels(project: PathLike, output: PathLike, to: str, shapes: ShapeKind | None = None) -> int:
    """Write the project's labels, with their marks and images. Gives their number."""
    with open_project(project) as (opened, _):
        images = [redrawn(image, shapes) for image in opened.labelled().values()]
        if not images:
            raise UctkError(f"Nothing in {project} has been reviewed yet.")
        write_labels(opened.labels(images), Path(output), to)
    return len(images)

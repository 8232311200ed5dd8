"""What every step of a project does first."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from msgspec.structs import replace

from uctk.annotate.batches import take_in_decisions
from uctk.annotate.project import FORMAT_VERSION, PROJECT, SETTINGS, Project, save
from uctk.annotate.reports import write_reports
from uctk.core.files import PathLike
from uctk.core.ownership import OwnedFolder

log = logging.getLogger(__name__)

_NOT_REPRODUCIBLE = ("curves.png", "rounds/*/report/confusion.png", "rounds/*/report/metrics.json")
"""Their bytes depend on the versions of libraries."""


def _upgrade(project: Project) -> None:
    """Version 1 kept no record of what it wrote. A table is uctk's if uctk would write it the same now."""
    remembered = project.root / SETTINGS
    trained_with = [(folder / SETTINGS).read_bytes() for folder in project.models()]
    with OwnedFolder(project.root) as folder:
        for pattern in _NOT_REPRODUCIBLE:
            folder.adopt(path.relative_to(project.root).as_posix() for path in project.root.glob(pattern))
        if remembered.is_file() and remembered.read_bytes() in trained_with:
            folder.adopt([SETTINGS])
    write_reports(project)
    project.about = replace(project.about, format_version=FORMAT_VERSION)
    save(project.root / PROJECT, project.about)


@contextmanager
def open_project(path: PathLike) -> Iterator[tuple[Project, list[str]]]:
    """Locked and up to date. With it come the images whose decisions on the page it has just taken in."""
    with Project.open(path) as project:
        with OwnedFolder(project.root) as folder:
            folder.clear_scratch()
        if project.about.format_version < FORMAT_VERSION:
            _upgrade(project)
        if decided := take_in_decisions(project):
            log.info("Took in the review page's decisions on %d image(s).", len(decided))
            write_reports(project)
        yield project, decided

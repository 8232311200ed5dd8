"""A round's batch on the page of `uctk review`, and the way of its decisions into the project."""

from pathlib import Path

from msgspec.structs import replace

from uctk.annotate.changes import with_scores_of
from uctk.annotate.project import BATCH, LABELS, PROJECT, PROPOSALS, Project, Round, load, save
from uctk.core.errors import UctkError
from uctk.core.files import new_folder
from uctk.data.annotations.records import Labelled, Labels

_PAGE = "page.json"
"""In an import from the page: what the page said of each image. Null is a decision taken back."""


def open_batch(path: Path) -> tuple[Path, Labels] | None:
    """The folder and the proposals of a batch. None if `path` is no project, round or batch.

    A project stands for its latest round that has images out for review, or else for its latest.
    """
    path = path.resolve()
    if (path / PROJECT).is_file():
        project = Project.read(path)
        if not (rounds := project.rounds()):
            raise UctkError(f"{path} has no batch yet. Make one with `uctk annotate propose`.")
        labelled = project.labelled()
        waiting = [f for f, batch in rounds.items() if any(i.name not in labelled for i in batch.proposals)]
        folder = (waiting or list(rounds))[-1]
    else:
        folder = path.parent if path.name == BATCH else path
        if not ((folder / PROPOSALS).is_file() and (folder.parent.parent / PROJECT).is_file()):
            return None
        project = Project.read(folder.parent.parent)
    return folder / BATCH, project.labels(list(load(folder / PROPOSALS, Round).proposals))


def _decided_on_page(project: Project) -> dict[str, Labelled]:
    from uctk.review.labels import reviewed_batch

    decided = {}
    for folder, batch in project.rounds().items():
        proposals = {image.name: image for image in batch.proposals}
        for image in reviewed_batch(folder / BATCH, project.labels(list(batch.proposals))).images:
            proposal = proposals[image.name]
            corrected = with_scores_of(proposal, replace(proposal, shapes=image.shapes, mark=image.mark))
            decided[image.name] = (
                replace(proposal, mark="accepted") if image.mark == "accepted" else corrected
            )
    return decided


def _taken_from_page(project: Project) -> dict[str, Labelled | None]:
    taken: dict[str, Labelled | None] = {}
    for folder in project.finished("imports", _PAGE):
        taken |= load(folder / _PAGE, dict[str, Labelled | None])
    return taken


def take_in_decisions(project: Project) -> list[str]:
    """Store what has changed on the page since the last time. Gives the names of the images."""
    decided = _decided_on_page(project)
    taken = _taken_from_page(project)
    changes = {name: decided.get(name) for name in taken | decided if decided.get(name) != taken.get(name)}
    if not changes:
        return []
    imported = {
        image.name: image
        for folder, images in project.imports().items()
        if not (folder / _PAGE).exists()
        for image in images
    }
    proposals = project.proposals()
    labels = []
    for name, image in changes.items():
        if name in imported and not (image and image.mark == "corrected"):
            # The page shows the proposal. To accept that, or to take a decision back, undoes no other work.
            labels.append(imported[name])
        else:
            labels.append(image or proposals[name])
    with new_folder(project.next_folder("imports")) as partial:
        save(partial / _PAGE, changes)
        save(partial / LABELS, labels)
    return list(changes)

"""The steps that take people's labels in: starting a project, and importing corrections."""

import logging
import os
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from msgspec.structs import replace

from uctk.annotate.changes import is_same, is_untouched, with_scores_of
from uctk.annotate.identifying import identify
from uctk.annotate.listed import Verdict, read_verdicts
from uctk.annotate.opening import open_project
from uctk.annotate.project import FORMAT_VERSION, LABELS, PROJECT, Description, Project, save
from uctk.annotate.reports import write_reports
from uctk.core.errors import InputError, UctkError, some
from uctk.core.files import STATE_FOLDER, PathLike, check_new, new_folder
from uctk.data.annotations.marks import accepted, as_truth
from uctk.data.annotations.read import read_labels
from uctk.data.annotations.records import Labelled, Labels
from uctk.data.classes import MAX_CLASSES, classes_of
from uctk.data.datasets.item import Item
from uctk.data.datasets.patients import Patients
from uctk.data.names import tidy
from uctk.data.readers.scans import is_volume
from uctk.settings import GroupSettings, ImportSettings, InputSettings

log = logging.getLogger(__name__)


@dataclass
class Imported:
    """Names of images."""

    stored: list[str] = field(default_factory=list)
    unchanged: list[str] = field(default_factory=list)
    """The project had these labels already."""
    outdated: list[str] = field(default_factory=list)
    """They came with the proposal or an earlier label, and keep their later one."""
    unreviewed: list[str] = field(default_factory=list)
    """Nobody has changed or accepted what a model gave, or the blank that went out."""


def _without_volumes(labels: Labels, archive: Path) -> Labels:
    sources = {str(image.source) for image in labels.images if image.frame is not None}
    if volumes := {source for source in sources if is_volume(Item(archive, source))}:
        log.warning("Left out %s: a project holds images and clips, not volumes.", some(sorted(volumes)))
        labels.images = [image for image in labels.images if image.source not in volumes]
    return labels


def _read(project: Project, source: PathLike, kind: str | None = None) -> Labels:
    from uctk.review.labels import is_results, reviewed_labels

    if kind is None and is_results(Path(source)):
        return _without_volumes(reviewed_labels(Path(source), "accepted"), Path(project.about.archive))
    roots = [folder for folder in (project.images, Path(project.about.archive)) if folder.is_dir()]
    return read_labels(source, roots, kind, project.about.classes, replace(project.about.inputs, files=None))


def start_project(
    project: PathLike,
    images: PathLike,
    classes: Sequence[str],
    *,
    test: PathLike | None = None,
    inputs: InputSettings = InputSettings(),
    groups: GroupSettings = GroupSettings(),
) -> Project:
    """`test` is labels for some of the images, which then measure every model."""
    root = Path(project).absolute()
    names = tuple(map(tidy, classes))
    check_new(root)
    if not (0 < len(names) <= MAX_CLASSES and all(names) and len(classes_of(names)) == len(names)):
        raise UctkError(f"Name 1 to {MAX_CLASSES} different classes, without the background.")
    if not Path(images).is_dir() or root.resolve().is_relative_to(Path(images).resolve()):
        raise UctkError(f"{images} must be a folder, and the project must lie outside it.")
    inputs = replace(inputs, files=inputs.files and os.path.abspath(inputs.files))
    groups = replace(groups, groups=groups.groups and os.path.abspath(groups.groups))
    with new_folder(root) as partial:
        made = Project(partial, Description(FORMAT_VERSION, os.path.abspath(images), names, inputs, groups))
        Patients(made.archive, groups)  # It checks the table or pattern.
        if test:
            truth = as_truth(_read(made, test), test, False, inputs.unreviewed)
            made.about = replace(made.about, test=tuple(made.copy_in(identify(made, truth, test))))
        (partial / STATE_FOLDER).mkdir(exist_ok=True)
        save(partial / PROJECT, made.about)
    made.root = root
    return made


def _against_proposal(image: Labelled, proposal: Labelled, is_presumed: bool, is_confirmed: bool) -> Labelled:
    """The project knows what went out, so it needs no mark that a tool may have dropped or left behind."""
    if is_untouched(proposal, image):
        if is_confirmed or image.mark == "accepted":
            return replace(proposal, mark="accepted")
        return replace(proposal, mark="certified" if image.mark == "certified" else "model")
    proposed_scores = {None, *(shape.score for shape in proposal.shapes)}
    was_edited = is_presumed and all(shape.score in proposed_scores for shape in image.shapes)
    if image.mark not in ("human", "corrected") and not was_edited:
        return image  # Another model's output.
    return replace(with_scores_of(proposal, image), mark="corrected" if proposal.shapes else "human")


def _marked(project: Project, labels: Labels, source: PathLike, settings: ImportSettings) -> list[Labelled]:
    """The images to consider, each with the mark that it has earned."""
    images = identify(project, labels, source)
    verdicts: Sequence[Verdict | None] = ["fix"] * len(images)
    if settings.files:
        verdicts = read_verdicts(Path(settings.files), images, Path(project.about.archive))
    proposals = project.proposals()
    marked = []
    for read, image, verdict in zip(labels.images, images, verdicts, strict=True):
        if verdict in (None, "reject"):
            continue
        if proposal := proposals.get(image.name):
            is_confirmed = read.name in labels.confirmed or verdict == "listed"
            try:
                image = _against_proposal(image, proposal, read.name in labels.presumed, is_confirmed)
            except InputError as error:
                raise UctkError(f"Nothing was imported from {source}. {read.name}: {error}.") from error
        needs_fixing = bool(settings.files) and verdict == "fix"
        is_accepted = verdict == "accept" or (settings.accept and not needs_fixing)
        marked.append(accepted(image) if is_accepted else image)
    return marked


def _sort_out(
    project: Project, images: list[Labelled], settings: ImportSettings
) -> tuple[list[Labelled], Imported]:
    """The labels to store, and what becomes of the others."""
    tested = {image.name for image in project.about.test}
    if count := sum(image.name in tested for image in images):
        log.warning("%d image(s) are in the test set, whose labels stay as they are.", count)
    proposals = project.proposals()
    versions = project.versions()
    labelled = project.labelled()
    new = []
    result = Imported()
    for image in (image for image in images if image.name not in tested):
        current = labelled.get(image.name)
        is_first_review = bool(current and image.is_reviewed and not current.is_reviewed)
        if current and not is_first_review:
            earlier = filter(None, [*versions[image.name][:-1], proposals.get(image.name)])
            # Accepting a model's output in bulk must not undo what a person drew.
            is_step_back = image.mark in ("accepted", "certified") and current.mark in ("human", "corrected")
            if is_same(current, image):
                result.unchanged.append(image.name)
                continue
            if not settings.revert and (is_step_back or any(is_same(old, image) for old in earlier)):
                result.outdated.append(image.name)
                continue
        if image.is_label:
            new.append(image)
        else:
            result.unreviewed.append(image.name or str(image.source))
    return new, result


def _keep_originals(labels: Labels, folder: Path) -> None:
    """They may hold more than uctk reads, such as attributes and who drew what."""
    home = os.path.commonpath([path.parent for path in labels.read_from] or [folder])
    for path in dict.fromkeys(labels.read_from):
        target = folder / path.relative_to(home)
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, target)


def _store(project: Project, images: list[Labelled], labels: Labels) -> list[str]:
    images = project.copy_in(images)
    with new_folder(project.next_folder("imports")) as partial:
        _keep_originals(labels, partial / "original")
        save(partial / LABELS, images)
    return [image.name for image in images]


def import_labels(
    project: PathLike,
    source: PathLike | None = None,
    settings: ImportSettings = ImportSettings(),
    *,
    kind: str | None = None,
) -> Imported:
    """Store what people changed or accepted in `source`, and on the page of `uctk review`.

    Any problem stops the whole import.
    """
    with open_project(project) as (opened, decided):
        if source is None:
            return Imported(stored=decided)
        labels = _read(opened, source, kind)
        new, result = _sort_out(opened, _marked(opened, labels, source, settings), settings)
        if not (new or decided or result.unchanged or result.outdated) and result.unreviewed:
            raise UctkError(
                f"{source} holds only a model's proposals, unchanged. If a person has checked them, "
                "pass --accept."
            )
        result.stored = decided + (_store(opened, new, labels) if new else [])
        write_reports(opened)
    return result

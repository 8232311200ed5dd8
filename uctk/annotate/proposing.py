"""The step that sends a batch out."""

import logging
from dataclasses import dataclass
from pathlib import Path

from uctk.annotate.annotators import Annotator, open_annotator
from uctk.annotate.choosing import Chooser
from uctk.annotate.opening import open_project
from uctk.annotate.project import BATCH, PROPOSALS, Project, Round, save
from uctk.annotate.reports import write_reports
from uctk.core.errors import UctkError
from uctk.core.files import PathLike, new_folder
from uctk.core.parallel import Progress, silent
from uctk.data.annotations.records import Labelled
from uctk.data.annotations.write import redrawn, write_labels
from uctk.settings import ProposeSettings, RuntimeSettings
from uctk.settings.annotation import ShapeKind

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Batch:
    folder: Path
    """What the reviewers open."""
    proposals: list[Labelled]


@dataclass(frozen=True)
class _Proposer:
    annotator: Annotator | None
    min_score: float
    learned_from: int | None


def _proposer(project: Project, model: PathLike | None, runtime: RuntimeSettings) -> _Proposer:
    if model:
        return _Proposer(open_annotator(Path(model), project.about.classes, runtime), 0, None)
    if not (models := project.models()):
        return _Proposer(None, 0, 0)
    folder, trained = models.popitem()
    annotator = open_annotator(folder / "run" / "model.onnx", project.about.classes, runtime)
    return _Proposer(annotator, trained.min_score, trained.images)


def _choose(chooser: Chooser, progress: Progress) -> list[Labelled]:
    chosen = chooser.choose(progress)
    passed_over = ", ".join(f"{count} {what}" for what, count in chooser.passed_over.items())
    if not chosen:
        but_for = f", but for {passed_over}. See --near-duplicates" if passed_over else ""
        raise UctkError(f"No image is left to propose{but_for}.")
    if passed_over:
        log.info("Passed over %s.", passed_over)
    return [candidate.proposal for candidate in chosen]


def _usual_shapes(project: Project) -> ShapeKind | None:
    drawn = [shape for image in project.labelled().values() for shape in image.shapes]
    return "boxes" if drawn and all(shape.is_box for shape in drawn) else None


def propose_batch(
    project: PathLike,
    settings: ProposeSettings = ProposeSettings(),
    *,
    model: PathLike | None = None,
    runtime: RuntimeSettings = RuntimeSettings(),
    progress: Progress = silent,
) -> Batch:
    """Pick images that are new to the project, and pre-annotate them with `model` or its latest one."""
    if runtime.adaptive:
        log.warning("Every image gets all passes: a proposal has no status that would allow an early exit.")
    with open_project(project) as (opened, _):
        proposer = _proposer(opened, model, runtime)
        chosen = _choose(Chooser(opened, settings, proposer.annotator, proposer.min_score), progress)
        kind = settings.shapes or _usual_shapes(opened)
        proposals = [redrawn(image, kind) for image in opened.copy_in(chosen)]
        proposals.sort(key=lambda image: image.quality)
        folder = opened.next_folder("rounds")
        with new_folder(folder) as partial:
            write_labels(opened.labels(proposals), partial / BATCH, settings.to, served=opened.images)
            save(partial / PROPOSALS, Round(tuple(proposals), proposer.learned_from))
        write_reports(opened)
    return Batch(folder / BATCH, proposals)

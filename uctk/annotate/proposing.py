"""The step that sends a batch out."""

import logging
from dataclasses import dataclass
from pathlib import Path

from uctk.annotate.annotators import open_annotator
from uctk.annotate.choosing import Chooser
from uctk.annotate.project import PROPOSALS, Project, Round, save
from uctk.annotate.status import write_status
from uctk.core.errors import UctkError
from uctk.core.files import PathLike, new_folder
from uctk.core.parallel import Progress, silent
from uctk.data.annotations.records import Labelled
from uctk.data.annotations.write import redrawn, write_labels
from uctk.settings import ProposeSettings, RuntimeSettings

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Batch:
    folder: Path
    """What the reviewers open."""
    proposals: list[Labelled]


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
        log.warning("Every image gets all passes: a proposal has no status that one pass could settle.")
    with Project.open(project) as opened:
        latest, trained = next(reversed(opened.models().items()), (None, None))
        path = Path(model) if model else latest and latest / "run" / "model.onnx"
        annotator = open_annotator(path, opened.about.classes, runtime) if path else None
        chooser = Chooser(opened, settings, annotator, trained.min_score if trained and not model else 0)
        chosen = chooser.choose(progress)
        passed = ", ".join(f"{count} {what}" for what, count in chooser.passed_over.items())
        if not chosen:
            raise UctkError(
                "No image is left to propose"
                + f", but for {passed}. See --near-duplicates" * bool(passed)
                + "."
            )
        if passed:
            log.info("Passed over %s.", passed)
        drawn = [shape for image in opened.reviewed().values() for shape in image.shapes]
        kind = settings.shapes or ("boxes" if drawn and all(shape.is_box for shape in drawn) else None)
        proposals = sorted(
            (redrawn(image, kind) for image in opened.copy_in([c.proposal for c in chosen])),
            key=lambda i: i.quality,
        )
        folder = opened.next_folder("rounds", PROPOSALS)
        with new_folder(folder) as partial:
            write_labels(opened.labels(proposals), partial / "batch", settings.to)
            save(
                partial / PROPOSALS,
                Round(tuple(proposals), None if model else trained.images if trained else 0),
            )
        write_status(opened)
    return Batch(folder / "batch", proposals)

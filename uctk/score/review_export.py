"""Writes a run's `review` images, with their masks as proposals, for a labelling tool."""

import itertools
import logging
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

import msgspec

from uctk.core.errors import InputError
from uctk.core.ownership import scratch_folder
from uctk.core.parallel import ordered_map
from uctk.core.records import Row
from uctk.data.annotations.records import Labelled, Labels
from uctk.data.annotations.stills import Stills
from uctk.data.annotations.write import write_labels
from uctk.data.datasets.item import Item
from uctk.data.readers.scans import open_scan
from uctk.data.shapes import Shape, shapes_of
from uctk.score.job import Job
from uctk.score.layout import REVIEW_FOLDER
from uctk.score.output import Output
from uctk.score.results import read_mask

log = logging.getLogger(__name__)

_SOURCE = "/review"
"""On record for the exported files. Reviewers work in them, so nothing ever removes them."""

Flagged = dict[str, dict[int | None, list[Row]]]
"""By path and frame, the rows of all classes."""


def _flagged(rows: Iterable[Row]) -> Flagged:
    flagged: Flagged = defaultdict(dict)
    volumes = 0
    for (path, frame), group in itertools.groupby(rows, lambda row: (row.path, row.frame)):
        frame_rows = list(group)
        if any(row.status == "review" for row in frame_rows):
            if frame_rows[0].volume_mm3 is None:
                flagged[path][frame] = frame_rows
            else:
                volumes += 1
    if volumes:
        log.warning("%d flagged volume(s) are not exported: these formats hold still images.", volumes)
    return flagged


def _proposals(job: Job, rows: list[Row]) -> tuple[Shape, ...]:
    mask = read_mask(job.output / str(rows[0].mask), len(job.classes))
    quality = {row.class_name: round(row.predicted_dice or row.soft_dice or 0, 4) for row in rows}
    shapes = shapes_of(mask, job.classes)
    return tuple(msgspec.structs.replace(shape, score=quality[shape.name]) for shape in shapes)


def export_review(job: Job, items: Sequence[Item], output: Output, to: str) -> None:
    """Each export gets a new folder, since reviewers may have worked in the last."""
    flagged = _flagged(output.journal.rows())
    if not flagged:
        log.info("No image is flagged for review, so none is exported.")
        return

    def flagged_frames(item: Item) -> list[Labelled]:
        scan = open_scan(item)
        height, width = scan.geometry.shape
        images = []
        for frame in scan.frames(job.inputs.stride):
            index = frame.index if scan.kind == "clip" else None
            if rows := flagged[item.name].get(index):
                try:
                    shapes = _proposals(job, rows)
                except InputError as error:
                    log.warning("%s is not exported: %s.", item.name, error)
                    continue
                name = stills.save(item, index, frame.load())
                images.append(Labelled(name, width, height, shapes, mark="model"))
        return images

    numbered = (output.root / REVIEW_FOLDER / str(number) for number in itertools.count(1))
    folder = next(path for path in numbered if not path.exists())
    with tempfile.TemporaryDirectory(dir=scratch_folder(output.root)) as scratch:
        stills = Stills(Path(scratch), (item.name for item in items))
        chosen = (item for item in items if item.name in flagged)
        images = list(itertools.chain.from_iterable(ordered_map(flagged_frames, chosen)))
        files = {image.name: stills.folder / image.name for image in images}
        write_labels(Labels(list(job.classes), images, files), folder, to)
    output.files.adopt((path.relative_to(output.root).as_posix() for path in folder.rglob("*")), _SOURCE)
    log.info("Wrote %d image(s) to review, as %s, to %s", len(images), to, folder)

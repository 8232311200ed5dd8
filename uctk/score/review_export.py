"""Writes a run's `review` images, with their masks as proposals, for a labelling tool."""

import itertools
import logging
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

import msgspec
import numpy as np

from uctk.core.files import REVIEW_FOLDER
from uctk.core.parallel import ordered_map
from uctk.core.records import Row
from uctk.data.annotations.records import Labelled, Labels
from uctk.data.annotations.stills import Stills
from uctk.data.annotations.write import write_labels
from uctk.data.datasets.item import Item
from uctk.data.readers.image import open_image
from uctk.data.readers.scans import format_of, open_scan
from uctk.data.shapes import shapes_of
from uctk.score.job import Job

log = logging.getLogger(__name__)


def export_review(job: Job, items: Sequence[Item], rows: Iterable[Row], to: str) -> None:
    """Each export gets a new folder, since reviewers may have worked in the last."""
    classes, root = job.file.spec.classes, job.layout.root
    flagged: dict[str, dict[int | None, list[Row]]] = defaultdict(dict)
    for (path, frame), group in itertools.groupby(rows, lambda row: (row.path, row.frame)):
        own = list(group)
        if any(row.status == "review" for row in own):
            flagged[path][frame] = own
    if volumes := [name for name in flagged if format_of(name) == "nifti"]:
        log.warning("%d flagged volume(s) are not exported: these formats hold still images.", len(volumes))
    chosen = [item for item in items if item.name in flagged and format_of(item.name) != "nifti"]
    if not chosen:
        log.info("No image is flagged for review, so none is exported.")
        return

    def proposals(item: Item) -> list[Labelled]:
        scan, found = open_scan(item), []
        for frame in scan.frames(job.inputs.stride):
            index = frame.index if scan.kind == "clip" else None
            if own := flagged[item.name].get(index):
                with open_image(root / str(own[0].mask)) as picture:
                    mask = np.asarray(picture).clip(0, len(classes))
                quality = {row.class_name: row.predicted_dice or row.soft_dice or 0 for row in own}
                shapes = tuple(
                    msgspec.structs.replace(s, score=round(quality[s.name], 4))
                    for s in shapes_of(mask, classes)
                )
                name, (height, width) = stills.save(item, index, frame.load()), mask.shape
                found.append(Labelled(name, width, height, shapes, by_model=True))
        return found

    folder = next(path for n in itertools.count(1) if not (path := root / REVIEW_FOLDER / str(n)).exists())
    with tempfile.TemporaryDirectory(dir=job.layout.scratch) as scratch:
        stills = Stills(Path(scratch), (item.name for item in items))
        images = [image for own in ordered_map(proposals, chosen) for image in own]
        write_labels(
            Labels(list(classes), images, {i.name: stills.folder / i.name for i in images}), folder, to
        )
    log.info("Wrote %d image(s) to review, as %s, to %s", len(images), to, folder)

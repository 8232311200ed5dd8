"""The way out: what people and the audit have settled, as labels."""

import itertools
import logging
import tempfile
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
from msgspec.structs import replace

from uctk.core.errors import UctkError, some
from uctk.core.parallel import ordered_map
from uctk.core.records import Row, UInt8Array
from uctk.data.annotations.records import Labelled, Labels, Mark
from uctk.data.annotations.stills import Stills
from uctk.data.readers.scans import open_scan
from uctk.data.shapes import shapes_of
from uctk.review.audit import Audit
from uctk.review.certificate import Certificate
from uctk.review.publish import unchanged_rows
from uctk.review.sources import proposal_row
from uctk.review.store import STORE, Decision, Store
from uctk.score.layout import JOURNAL
from uctk.score.results import Results

log = logging.getLogger(__name__)

Take = Literal["accepted", "fix"]
Chosen = dict[int | None, tuple[Mark, list[Row]]]
"""By frame, the mark of one input's picture and its rows of all classes."""


def is_results(path: Path) -> bool:
    return (path / JOURNAL).is_file()


@dataclass(frozen=True)
class _Settled:
    decisions: Mapping[str, Decision]
    certified: set[str] | None
    """None where there is no audit."""

    def decision(self, row: Row) -> Decision:
        return self.decisions.get(row.key, Decision())

    def mark(self, rows: Sequence[Row]) -> Mark | None:
        """A picture is as settled as its least settled mask. An empty class that nobody judged goes along."""
        marks: set[Mark] = set()
        for row in rows:
            verdict = self.decision(row).verdict
            if verdict in ("accept", "corrected"):
                marks.add("accepted" if verdict == "accept" else "corrected")
            elif verdict is None and row.key in (self.certified or ()):
                marks.add("certified")
            elif verdict or row.area_px:
                return None
        weakest_first: tuple[Mark, ...] = ("certified", "corrected", "accepted")
        return next((mark for mark in weakest_first if mark in marks), None)

    def needs_work(self, row: Row) -> bool:
        if verdict := self.decision(row).verdict:
            return verdict in ("reject", "fix")
        if self.certified is not None and row.area_px:
            return row.key not in self.certified
        return row.rule_status == "review"


def _choose(
    rows: Sequence[Row], unchanged: Mapping[str, Row], settled: _Settled, take: Take
) -> dict[str, Chosen]:
    pictures = defaultdict(list)
    for row in rows:
        if row.mask:
            pictures[row.path, row.frame].append(row)
    chosen: dict[str, Chosen] = defaultdict(dict)
    changed = []
    for (path, frame), classes in sorted(pictures.items()):
        mark = settled.mark(classes)
        if any(row.key not in unchanged for row in classes):
            changed.append(path)
        elif take == "accepted" and mark:
            chosen[path][frame] = mark, classes
        elif take == "fix" and not mark and any(map(settled.needs_work, classes)):
            chosen[path][frame] = "model", classes
    if changed:
        log.warning("Left out, since the image or the mask file has changed: %s.", some(sorted(set(changed))))
    return chosen


class _Exporter:
    def __init__(self, results: Results, store: Store, settled: _Settled, stills: Stills) -> None:
        self._results = results
        self._store = store
        self._settled = settled
        self._stills = stills

    def _corrected(self, labels: UInt8Array, rows: list[Row], index: int) -> UInt8Array:
        for row in rows:
            if number := self._settled.decision(row).corrections.get(index):
                label = self._results.classes.index(row.class_name) + 1
                labels = np.where(labels == label, 0, labels)
                labels[self._store.correction(number) == label] = label
        return labels

    def images(self, path: str, chosen: Chosen) -> list[Labelled]:
        """A volume gives all its slices."""
        item = self._results.item(path)
        scan = open_scan(item)
        if (scan.channels or 1) > 1:
            log.warning("%s is left out: a still image cannot hold its several modalities.", path)
            return []
        volume = self._results.mask(chosen[None][1][0]) if scan.kind == "volume" else None
        height, width = scan.geometry.shape
        images = []
        for frame in scan.frames(self._results.run["settings"]["stride"]):
            if (picture := chosen.get(frame.index if scan.kind == "clip" else None)) is None:
                continue
            mark, rows = picture
            if volume is None:
                labels = self._corrected(self._results.mask(rows[0]), rows, 0)
            else:
                labels = self._corrected(volume[frame.index], rows, frame.index)
            index = None if scan.kind == "image" else frame.index
            name = self._stills.save(item, index, frame.load())
            shapes = shapes_of(labels, self._results.classes)
            if mark == "model":
                quality = {row.class_name: round(row.predicted_dice or row.soft_dice or 0, 4) for row in rows}
                shapes = [replace(shape, score=quality[shape.name]) for shape in shapes]
            images.append(Labelled(name, width, height, tuple(shapes), mark, path, index))
            if scan.kind == "clip" and len(images) == len(chosen):
                break
        return images


def reviewed_labels(out: Path, take: Take = "accepted") -> Labels:
    """The certified, accepted and corrected pictures of a scored OUT, or those that are left to fix."""
    results = Results(out)
    rows = unchanged_rows(results)
    with Store(results.root) as store:
        audit = Audit.current(store)
        certified = set(Certificate.of(audit, rows).keys) if audit else None
        settled = _Settled(store.decisions(), certified)
        chosen = _choose(results.rows, rows, settled, take)
        if not chosen and take == "fix":
            raise UctkError(f"{out} has no mask that is rejected or waits for review.")
        if not chosen:
            raise UctkError(
                f"No mask in {out} is certified or accepted yet. Run `uctk review` or `uctk audit` on it, "
                "or pass --take fix for the masks that wait for review."
            )
        folder = tempfile.TemporaryDirectory()
        stills = Stills(Path(folder.name), {row.path for row in results.rows})
        exporter = _Exporter(results, store, settled, stills)
        of_inputs = ordered_map(lambda path: exporter.images(path, chosen[path]), chosen)
        images = list(itertools.chain.from_iterable(of_inputs))
    files = {image.name: stills.folder / image.name for image in images}
    return Labels(list(results.classes), images, files, temporary=[folder])


def reviewed_batch(folder: Path, proposals: Labels) -> Labels:
    """The images of a labelling project's batch that a person accepted or corrected on the page."""
    reviewed = Labels(proposals.classes, files=proposals.files)
    if not (folder / STORE).exists():
        return reviewed
    with Store(folder) as store:
        decisions = store.decisions()
        for image in proposals.images:
            decision = decisions.get(proposal_row(image).key, Decision())
            if decision.verdict == "accept":
                reviewed.images.append(replace(image, mark="accepted"))
            elif decision.verdict == "corrected":
                shapes = shapes_of(store.correction(decision.corrections[0]), proposals.classes)
                reviewed.images.append(replace(image, shapes=tuple(shapes), mark="corrected"))
    return reviewed

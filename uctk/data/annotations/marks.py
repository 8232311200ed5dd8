"""Did a person review this? Only what someone changed or explicitly accepted is truth.

A mark goes out with a fingerprint of the shapes that it was given for, as a stamp. The stamp is in the file
where the format has room, and always in a table beside it. It holds for as long as the shapes do. For the
tools that drop both, the fingerprints of a model's outlines are also kept in the user's cache folder.
"""

import contextlib
import dataclasses
import logging
import typing
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
from msgspec.structs import replace

from uctk.core.errors import UctkError, some
from uctk.core.files import cache_folder
from uctk.core.records import Array
from uctk.data.annotations.fingerprints import Fingerprint, class_codes, extent
from uctk.data.annotations.flat_names import unflattened
from uctk.data.annotations.records import Labelled, Labels, Mark
from uctk.data.readers.scans import split_name
from uctk.data.shapes import Shape
from uctk.data.tables import read_table, write_table

log = logging.getLogger(__name__)

TABLE = "made-by-model.csv"
STAMP_KEY = "uctk_mark"
"""What a stamp is called in a file of labels."""
REVIEWED = "reviewed"
"""The tag or flag by which a reviewer accepts an image in a labelling tool."""
_COLUMNS = ("path", "quality", "shapes", "reviewed", "mark", "fingerprint")
_MARKS: tuple[Mark, ...] = typing.get_args(Mark)
_CAN_LAPSE = ("model", "certified", "accepted")
_DEEPEST_BELOW_TABLE = 2


class Stamp(NamedTuple):
    mark: Mark
    fingerprint: Fingerprint | None = None

    @staticmethod
    def of(image: Labelled) -> "Stamp":
        return Stamp(image.mark, Fingerprint.of(image) if image.mark in _CAN_LAPSE else None)

    @staticmethod
    def parse(text: object) -> "Stamp | None":
        word, _, fingerprint = str(text).partition(":")
        return next((Stamp(mark, Fingerprint.parse(fingerprint)) for mark in _MARKS if mark == word), None)

    def __str__(self) -> str:
        return f"{self.mark}:{self.fingerprint}" if self.fingerprint else self.mark


Stamps = dict[str, Stamp]
"""By the image's name. A person's own labels need none."""


def as_every_format_keeps_it(image: Labelled) -> Labelled:
    """Tools round to two decimals, and YOLO's corners lie inside the image. Neither may count as an edit."""

    def kept(corners: Sequence[float]) -> Array:
        return np.reshape(corners, (-1, 2)).clip(0, (image.width, image.height)).round(2).ravel()

    def redraw(shape: Shape) -> Shape:
        if shape.polygons:
            return Shape.of_polygons(shape.name, map(kept, shape.polygons), shape.score)
        return Shape.of_box(shape.name, kept(shape.box), shape.score) if shape.is_box else shape

    return replace(image, shapes=tuple(map(redraw, image.shapes))) if image.mark in _CAN_LAPSE else image


def stamps_of(images: Sequence[Labelled]) -> Stamps:
    return {image.name: Stamp.of(image) for image in images if image.mark != "human"}


def write_table_of_marks(images: Sequence[Labelled], stamps: Stamps, folder: Path) -> None:
    """The worst image first."""
    images = sorted((image for image in images if image.name in stamps), key=lambda i: i.quality)
    rows = (
        {
            "path": image.name,
            "quality": image.quality if any(shape.score is not None for shape in image.shapes) else None,
            "shapes": len(image.shapes),
            "reviewed": "yes" if image.is_reviewed else "no",
            "mark": image.mark,
            "fingerprint": str(stamps[image.name].fingerprint or ""),
        }
        for image in images
    )
    if images:
        write_table(folder / TABLE, _COLUMNS, rows)


def find_table(folder: Path) -> Path | None:
    """That of the set which `folder` is, or is a part of."""
    folder = folder.absolute()
    candidates = (parent / TABLE for parent in (folder, *folder.parents[:_DEEPEST_BELOW_TABLE]))
    return next((path for path in candidates if path.is_file()), None)


def _read_table_of_marks(path: Path) -> Stamps:
    stamps = {}
    for line, (name, reviewed, mark, fingerprint) in read_table(path, ("path", "reviewed"), _COLUMNS[-2:]):
        # The first release's table says only whether an image was reviewed.
        mark = mark.lower() or ("corrected" if reviewed.lower() == "yes" else "model")
        if (stamp := Stamp.parse(f"{mark}:{fingerprint.lower()}")) is None:
            raise UctkError(f"{path}, line {line}: the mark {mark!r} is none of {', '.join(_MARKS)}.")
        stamps[unflattened(name.removeprefix("./"))] = stamp
    return stamps


def _tails(name: str) -> list[str]:
    parts = split_name(name)[0].split("/")
    return ["/".join(parts[start:]) for start in range(len(parts))]


def stamps_from_table(table: Path, names: Sequence[str]) -> Stamps:
    """For those of `names` that it lists. Since it was written, they may have gained or lost folders."""
    rows = _read_table_of_marks(table)
    stamps = {name: rows.pop(name) for name in names if name in rows}
    unlisted = sorted((name for name in names if name not in stamps), key=len, reverse=True)
    shortest_with_tail = {tail: name for name in unlisted for tail in _tails(name)}
    for row in sorted(rows, key=len, reverse=True):
        if name := next(filter(None, map(shortest_with_tail.get, _tails(row))), None):
            stamps.setdefault(name, rows[row])
    return stamps


def _has_outline(image: Labelled) -> bool:
    """A person can draw the very box that a model drew, but not the very outline."""
    return not all(shape.is_box for shape in image.shapes)


def _place(image: Labelled) -> str:
    return ",".join(map(str, (image.width, image.height, *extent(image))))


def _as_masks(image: Labelled) -> Labelled:
    """A polygon's box can be larger than that of its pixels."""
    return replace(
        image, shapes=tuple(shape.as_mask() if shape.polygons else shape for shape in image.shapes)
    )


def _record_of_outlines() -> Path:
    return cache_folder() / "model-outlines-1.txt"


def remember_model_output(images: Sequence[Labelled], stamps: Stamps) -> None:
    """A line has no name and no pixel, only a size, a box and a fingerprint."""
    lines = "".join(
        f"{place} {stamps[image.name].fingerprint}\n"
        for image in images
        if not image.is_reviewed and _has_outline(image)
        for place in {_place(image), _place(_as_masks(image))}
    )
    if not lines:
        return
    try:
        with _record_of_outlines().open("ab", buffering=0) as record:
            record.write(f"\n{lines}".encode())  # One write, which a line that was cut short cannot spoil.
    except OSError as error:
        log.warning("The model's outlines cannot be put on record (%s). Set UCTK_CACHE to a folder.", error)


class _OutlineRecord:
    """What `remember_model_output` has written. Only an image whose box is there gets a fingerprint."""

    @cached_property
    def _fingerprints(self) -> dict[str, set[str]]:
        fingerprints = defaultdict(set)
        with (
            contextlib.suppress(OSError),
            _record_of_outlines().open(encoding="ascii", errors="replace") as lines,
        ):
            for place, _, fingerprint in (line.strip().partition(" ") for line in lines):
                fingerprints[place].add(fingerprint)
        return fingerprints

    def has(self, image: Labelled, declared: set[str]) -> bool:
        if not (
            self._fingerprints and _has_outline(image) and (texts := self._fingerprints.get(_place(image)))
        ):
            return False
        now = Fingerprint.of(image)
        return any(before.is_still(now, declared) for before in filter(None, map(Fingerprint.parse, texts)))


class Evidence(NamedTuple):
    """What a file says of how an image came by its labels."""

    stamp: Stamp | None = None
    is_confirmed: bool = False
    """A person has submitted or tagged it."""
    mark: Mark | None = None
    """What the format's own means say, such as a prediction in Label Studio."""


def _proven_mark(
    image: Labelled, evidence: Evidence, declared: set[str], record: _OutlineRecord
) -> Mark | None:
    stamp = evidence.stamp
    if stamp and stamp.fingerprint and stamp.fingerprint.is_still(Fingerprint.of(image), declared):
        return stamp.mark
    if evidence.mark or record.has(image, declared):
        return evidence.mark or "model"
    if stamp and (stamp.fingerprint or stamp.mark == "corrected"):
        return "corrected"
    return None


def _presumed_mark(image: Labelled, stamp: Stamp | None) -> Mark:
    scored = [shape.score is not None for shape in image.shapes]
    if stamp:
        return stamp.mark
    if scored and all(scored):
        return "model"
    return "corrected" if any(scored) else "human"


def assign_marks(labels: Labels, evidence: Sequence[Evidence]) -> None:
    """`evidence` has an entry for each image."""
    declared = class_codes(labels.classes)
    record = _OutlineRecord()
    for image, facts in zip(labels.images, evidence, strict=True):
        proven = _proven_mark(image, facts, declared, record)
        image.mark = proven or _presumed_mark(image, facts.stamp)
        if facts.is_confirmed:
            labels.confirmed.add(image.name)
            image.mark = "accepted" if image.mark == "model" else image.mark
        elif image.mark == "model" and not proven:
            labels.presumed.add(image.name)


def accepted(image: Labelled) -> Labelled:
    """After a person has said that they checked it."""
    return image if image.is_reviewed else replace(image, mark="accepted")


def as_truth(
    labels: Labels, source: object, training: bool, unreviewed: Literal["skip", "accept"] | None = None
) -> Labels:
    """Without a model's own output. Certified masks may teach a model, but not measure one."""
    if unreviewed == "accept":
        return dataclasses.replace(labels, images=list(map(accepted, labels.images)))
    kept: list[Labelled] = []
    withheld: list[Labelled] = []
    for image in labels.images:
        is_truth = image.is_label if training else image.is_reviewed
        (kept if is_truth else withheld).append(image)
    problem = (
        f"{len(withheld)} of the {len(labels.images)} image(s) in {source} have a model's labels, "
        f"which no person has changed or accepted: {some([image.name for image in withheld])}."
    )
    if withheld and not (kept and unreviewed):
        to_skip = "To leave them out, pass --unreviewed skip. " if kept else ""
        raise UctkError(f"{problem} {to_skip}If a person has checked them, pass --unreviewed accept.")
    if withheld:
        log.warning("%s They are left out.", problem)
    return dataclasses.replace(labels, images=kept, withheld=withheld)

"""Did a person review this? Only what someone changed or explicitly accepted is truth.

A mark goes out with a fingerprint of the shapes that it was given for, as a stamp. The stamp is in the file
where the format has room, and always in a table beside it. It holds for as long as the shapes do. For the
tools that drop both, the fingerprints of a model's outlines are also kept in the user's cache folder.
"""

import dataclasses
import logging
import typing
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from uctk.core.errors import UctkError, some
from uctk.core.files import cache_folder
from uctk.data.annotations.fingerprints import Fingerprint, class_codes, extent
from uctk.data.annotations.records import Labelled, Labels, Mark
from uctk.data.tables import read_table, write_table

log = logging.getLogger(__name__)

TABLE = "made-by-model.csv"
STAMP_KEY = "uctk_mark"
"""What a stamp is called in a file of labels."""
REVIEWED = "reviewed"
"""The tag or flag by which a reviewer accepts an image in a labelling tool."""
_COLUMNS = ("path", "quality", "shapes", "reviewed", "mark", "fingerprint")
_MARKS: tuple[Mark, ...] = typing.get_args(Mark)
_DEEPEST_BELOW_TABLE = 2


class Stamp(NamedTuple):
    mark: Mark
    fingerprint: Fingerprint | None = None

    @staticmethod
    def of(image: Labelled) -> "Stamp":
        can_lapse = image.mark not in ("human", "corrected")
        return Stamp(image.mark, Fingerprint.of(image) if can_lapse else None)

    @staticmethod
    def parse(text: object) -> "Stamp | None":
        word, _, fingerprint = str(text).partition(":")
        return next((Stamp(mark, Fingerprint.parse(fingerprint)) for mark in _MARKS if mark == word), None)

    def __str__(self) -> str:
        return f"{self.mark}:{self.fingerprint}" if self.fingerprint else self.mark


Stamps = dict[str, Stamp]
"""By the image's name. A person's own labels need none."""


def stamps_of(labels: Labels) -> Stamps:
    return {image.name: Stamp.of(image) for image in labels.images if image.mark != "human"}


def write_marks(labels: Labels, stamps: Stamps, folder: Path) -> None:
    """The table, with the worst image first."""
    images = sorted((image for image in labels.images if image.name in stamps), key=lambda i: i.quality)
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


def read_marks(path: Path) -> Stamps:
    try:
        rows = read_table(path, ("path", "mark", "fingerprint"))
    except UctkError:  # The first release's table says only whether an image was reviewed.
        rows = [
            (line, [name, "corrected" if reviewed.lower() == "yes" else "model", ""])
            for line, (name, reviewed) in read_table(path, ("path", "reviewed"))
        ]
    stamps = {}
    for line, (name, mark, fingerprint) in rows:
        if (stamp := Stamp.parse(f"{mark.lower()}:{fingerprint.lower()}")) is None:
            raise UctkError(f"{path}, line {line}: the mark {mark!r} is none of {', '.join(_MARKS)}.")
        stamps[name.removeprefix("./")] = stamp
    return stamps


def _has_outline(image: Labelled) -> bool:
    """A person can draw the very box that a model drew, but not the very outline."""
    return not all(shape.is_box for shape in image.shapes)


def _place(image: Labelled) -> str:
    return ",".join(map(str, (image.width, image.height, *extent(image))))


def _record_of_outlines() -> Path:
    return cache_folder() / "model-outlines-1.txt"


def remember_model_output(labels: Labels, stamps: Stamps) -> None:
    """A line has no name and no pixel, only a size, a box and a fingerprint."""
    lines = "".join(
        f"{_place(image)} {stamps[image.name].fingerprint}\n"
        for image in labels.images
        if not image.is_reviewed and _has_outline(image)
    )
    if not lines:
        return
    try:
        with _record_of_outlines().open("ab", buffering=0) as record:
            record.write(f"\n{lines}".encode())  # One write, which a line that was cut short cannot spoil.
    except OSError as error:
        log.warning("The model's outlines cannot be put on record (%s). Set UCTK_CACHE to a folder.", error)


class Evidence(NamedTuple):
    """What a file says of how an image came by its labels."""

    stamp: Stamp | None = None
    is_confirmed: bool = False
    """A person has submitted or tagged it."""
    mark: Mark | None = None
    """What the format's own means say, such as a prediction in Label Studio."""


class MarkReader:
    """Gives the marks of one set's images."""

    def __init__(self, classes: Sequence[str]) -> None:
        self._declared = class_codes(classes)

    @cached_property
    def _on_record(self) -> dict[str, list[str]]:
        fingerprints = defaultdict(list)
        try:
            lines = _record_of_outlines().read_text("ascii", "replace").splitlines()
        except OSError:
            return {}
        for place, _, fingerprint in (line.partition(" ") for line in lines if line):
            fingerprints[place].append(fingerprint)
        return fingerprints

    def _is_on_record(self, image: Labelled) -> bool:
        if not (self._on_record and _has_outline(image) and (texts := self._on_record.get(_place(image)))):
            return False
        now = Fingerprint.of(image)
        return any(
            before.is_still(now, self._declared) for before in filter(None, map(Fingerprint.parse, texts))
        )

    def _stamped_mark(self, image: Labelled, stamp: Stamp) -> Mark:
        if stamp.fingerprint and not stamp.fingerprint.is_still(Fingerprint.of(image), self._declared):
            return "model" if self._is_on_record(image) else "corrected"
        return stamp.mark

    def _unstamped_mark(self, image: Labelled) -> Mark:
        scored = [shape.score is not None for shape in image.shapes]
        if (scored and all(scored)) or self._is_on_record(image):
            return "model"
        return "corrected" if any(scored) else "human"

    def __call__(self, image: Labelled, evidence: Evidence) -> Mark:
        if evidence.mark and not (evidence.stamp and evidence.stamp.fingerprint):
            mark = evidence.mark
        elif evidence.stamp:
            mark = self._stamped_mark(image, evidence.stamp)
        else:
            mark = self._unstamped_mark(image)
        return "accepted" if mark == "model" and evidence.is_confirmed else mark


def as_truth(labels: Labels, source: object, training: bool) -> Labels:
    """Without a model's own output. Certified masks may teach a model, but not measure one."""
    kept: list[Labelled] = []
    withheld: list[Labelled] = []
    for image in labels.images:
        is_truth = image.is_label if training else image.is_reviewed
        (kept if is_truth else withheld).append(image)
    if not kept:
        raise UctkError(
            f"{source} holds only a model's output, which no person has changed or accepted. "
            "Review it with `uctk review` or a labelling tool. If a person has checked all of it, "
            "say so with `uctk convert --accept`."
        )
    if withheld:
        log.warning(
            "Left out %d image(s) of %s, whose labels are a model's and were not reviewed: %s.",
            len(withheld),
            source,
            some([image.name for image in withheld]),
        )
    return dataclasses.replace(labels, images=kept, withheld=withheld)

"""The review page of the disagreements: B's outlines, with A's beside them."""

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from uctk.core.errors import InputError
from uctk.core.ownership import OwnedFolder, stage_bytes
from uctk.core.parallel import Progress
from uctk.core.pictures import encode_image, encode_png
from uctk.core.records import Row, UInt8Array
from uctk.review.frames import FrameReader
from uctk.score.layout import stem
from uctk.score.report.page import write_page
from uctk.score.results import Results
from uctk.tools.compare.pairs import Masks, Pair, shared_classes

MOST_SHOWN = 1000
SOURCE = "/comparison"
"""The source on record for every file of a comparison."""


def _reason(pair: Pair) -> str:
    parts = []
    if pair.has_one_error:
        side, row = ("A", pair.a) if pair.a.status == "error" else ("B", pair.b)
        return f"only {side} failed: {row.reason}"
    if pair.agreement is None:
        parts.append("a mask was edited or lost")
    elif bool(pair.a.area_px) != bool(pair.b.area_px):
        parts.append(f"only {'A' if pair.a.area_px else 'B'} found something")
    else:
        parts.append(f"the masks agree at Dice {pair.agreement:.2f}")
    if pair.statuses_differ:
        parts.append(f"A says {pair.a.rule_status} and B {pair.b.rule_status}")
    if pair.a.dice is not None and pair.b.dice is not None:
        parts.append(f"against the truth, A has {pair.a.dice:.2f} and B {pair.b.dice:.2f}")
    return "; ".join(parts)


class _Pictures:
    """Gives the files that the page shows for a pair, under the names that it has in a run."""

    def __init__(self, a: Results, b: Results, masks_a: Masks, masks_b: Masks) -> None:
        self._a = a
        self._b = b
        self._masks_a = masks_a
        self._masks_b = masks_b
        self._frames = FrameReader()
        step = 255 if len(b.classes) == 1 else 1
        self._levels_b = (np.arange(len(b.classes) + 1) * step).astype(np.uint8)
        self._levels_a = np.zeros(len(a.classes) + 1, np.uint8)
        for name_in_b, name_in_a in shared_classes(a, b).items():
            self._levels_a[a.classes.index(name_in_a) + 1] = self._levels_b[b.classes.index(name_in_b) + 1]

    def _preview(self, pair: Pair, ending: str, shown: int | None) -> bytes | None:
        """Either run's, if it is of this slice."""
        for run, row in ((self._b, pair.b), (self._a, pair.a)):
            if row.preview_slice == shown:
                with contextlib.suppress(OSError):
                    return (run.root / f"previews/{stem(row.path, row.frame)}{ending}").read_bytes()
        return None

    def _scan(self, pair: Pair, shown: int | None) -> bytes | None:
        if preview := self._preview(pair, ".jpg", shown):
            return preview
        with contextlib.suppress(InputError):
            pixels = self._frames.load(self._b.item(pair.b.path), pair.b.frame if shown is None else shown)
            return encode_image(pixels if shown is None else np.atleast_3d(pixels)[..., 0], ".jpg")
        return None

    def of(self, pair: Pair) -> tuple[dict[str, bytes], int | None]:
        """Also the slice that they show: in a volume, that with the most disagreement."""
        if pair.b.mask not in self._masks_b.intact:
            return {}, pair.b.preview_slice
        mask: UInt8Array = self._levels_b[self._masks_b.labels(pair.b)]
        other = np.zeros_like(mask)
        if pair.a.mask in self._masks_a.intact:
            other = self._levels_a[self._masks_a.labels(pair.a)]
        shown = int((mask != other).sum((1, 2)).argmax()) if mask.ndim == 3 else None
        scan = self._scan(pair, shown)
        if scan is None and shown is not None:  # The volume is out of reach.
            shown = pair.b.preview_slice or 0
            scan = self._scan(pair, shown)
        name = f"previews/{stem(pair.b.path, pair.b.frame)}"
        files = {
            f"{name}.jpg": scan,
            f"{name}.mask.png": encode_png(mask if shown is None else mask[shown], by_model=True),
            f"{name}.other.png": encode_png(other if shown is None else other[shown], by_model=True),
            f"{name}.truth.png": self._preview(pair, ".truth.png", shown),
        }
        return {file: content for file, content in files.items() if content}, shown


def write_disagreements(
    folder: OwnedFolder,
    pairs: Sequence[Pair],
    runs: tuple[Results, Results],
    masks: tuple[Masks, Masks],
    comparison: dict[str, Any],
    progress: Progress,
) -> None:
    """`pairs` come worst first. The rows are B's, so what is decided on the page is about B's masks."""
    pictures = _Pictures(*runs, *masks)
    slices: dict[tuple[str, int | None], int | None] = {}
    staged = []
    for done, pair in enumerate(sorted(pairs, key=lambda pair: (pair.b.path, pair.b.frame or 0)), start=1):
        if (pair.b.path, pair.b.frame) not in slices:
            files, slices[pair.b.path, pair.b.frame] = pictures.of(pair)
            staged += [(stage_bytes(folder.root, *file), SOURCE) for file in files.items()]
        progress("drawing", done, len(pairs))
    for outcome in folder.place(staged):
        if isinstance(outcome, OSError):
            raise outcome

    def shown(pair: Pair) -> Row:
        row = pair.b
        return dataclasses.replace(
            row,
            status=row.rule_status or row.status,
            reason=_reason(pair),
            preview_slice=slices[row.path, row.frame],
        )

    run = {"model": runs[1].run["model"], "comparison": comparison}
    with folder.writing("report.html", SOURCE) as partial:
        write_page(partial, map(shown, pairs), run, None, [])

"""What the server shows: a scored OUT, or a labelling project's batch."""

import functools
import hashlib
import json
from pathlib import Path
from typing import Any, Protocol

import msgspec
import numpy as np
from PIL import Image

from uctk.core.errors import InputError
from uctk.core.ownership import Ledger
from uctk.core.pictures import mask_hash
from uctk.core.records import IGNORE, Row, UInt8Array
from uctk.data.annotations.records import Labelled, Labels
from uctk.data.datasets.item import Item
from uctk.data.readers.scans import open_scan, read_volume_result, reading
from uctk.data.shapes import paint
from uctk.review.frames import FrameReader
from uctk.score.results import Results
from uctk.settings import InputSettings

ALL_CLASSES = ""
"""The class of a row that stands for a whole picture."""


class Source(Protocol):
    """`index` is a volume's slice, and 0 for any other row. Masks are (H, W) labels."""

    folder: Path
    """Where its decisions are kept."""
    classes: tuple[str, ...]
    rows: list[Row]
    run: dict[str, Any]
    metrics: dict[str, Any] | None
    figures: list[str]

    def check(self, row: Row) -> None:
        """Raises an InputError if the row's mask or image is no longer the one that it names."""

    def scan(self, row: Row, index: int) -> UInt8Array: ...

    def mask(self, row: Row, index: int) -> UInt8Array: ...


class ScoredRun:
    def __init__(self, results: Results) -> None:
        self.results = results
        self.folder = results.root
        self.classes = results.classes
        self.rows = results.rows
        self.run = results.run
        self.metrics = results.metrics
        with Ledger(self.folder) as ledger:
            if ledger.state("run.json") == "intact":  # There an audit's statement stands in for the rules.
                self.run = json.loads((self.folder / "run.json").read_bytes())
            names = (f"figures/{path.name}" for path in (self.folder / "figures").glob("*.png"))
            self.figures = sorted(name for name in names if ledger.state(name) == "intact")
        self._frames = FrameReader()
        self._volumes = functools.lru_cache(maxsize=4)(lambda path, _: read_volume_result(path)[0])

    def _volume(self, name: str | None) -> UInt8Array:
        path = self.folder / str(name)
        with reading(str(name)):
            return self._volumes(path, path.stat().st_mtime_ns)

    def _labels(self, row: Row) -> UInt8Array:
        with reading("its mask"):
            return self._volume(row.mask) if row.slices else self.results.mask(row)

    def _check_mask(self, row: Row, labels: UInt8Array) -> None:
        mask = labels == self.classes.index(row.class_name) + 1
        if row.slices and (grid := open_scan(self.results.item(row.path)).grid):
            mask = grid.as_stored(mask)
        if mask_hash(mask) != row.mask_hash:
            raise InputError(
                "its mask was edited or scored again. Run `uctk score` again, and reload this page"
            )

    def _check_files(self, row: Row) -> None:
        if row.mask_hash is None:
            raise InputError(f"{row.mask} was edited by hand. For the model's mask, move it and score again")
        for change in self.results.changes([row]).values():
            raise InputError(f"{change}. Run `uctk score` again, and reload this page")

    def check(self, row: Row) -> None:
        self._check_files(row)
        self._check_mask(row, self._labels(row))

    def scan(self, row: Row, index: int) -> UInt8Array:
        self._check_files(row)
        pixels = self._frames.load(self.results.item(row.path), index if row.slices else row.frame)
        return pixels[..., 0] if row.slices and pixels.ndim == 3 else pixels

    def mask(self, row: Row, index: int) -> UInt8Array:
        labels = self._labels(row)
        if row.slices:
            return labels[index]  # Hashing a volume for each slice would stall its playing.
        self._check_mask(row, labels)
        return labels

    def entropy(self, row: Row, index: int) -> UInt8Array:
        if row.slices:
            return self._volume(row.entropy)[index]
        with reading("its entropy map"), Image.open(self.folder / str(row.entropy)) as picture:
            return np.asarray(picture)

    def entropy_by_slice(self, row: Row) -> list[float | None]:
        """The mean of the entropy map over each slice's mask, in nats."""
        nats = np.log(len(self.classes) + 1) / 255
        masks = self._labels(row) == self.classes.index(row.class_name) + 1
        slices = zip(self._volume(row.entropy), masks, strict=True)
        return [
            round(float(levels[mask].mean() * nats), 4) if mask.any() else None for levels, mask in slices
        ]

    def truth(self, row: Row, index: int) -> UInt8Array:
        from uctk.data.datasets.masks import GroundTruth, LabelDecoder

        stored: dict[str, Any] = self.results.run["settings"]
        inputs = InputSettings(
            **{name: stored[name] for name in InputSettings.__struct_fields__ if name in stored}
        )
        item = self.results.item(row.path)
        truth = GroundTruth(item, open_scan(item), LabelDecoder.of(self.classes, inputs))
        if (labels := truth.labels(row.frame or index)) is None:
            raise InputError("it has no true mask")
        return np.where(labels == IGNORE, 0, labels)


def proposal_row(image: Labelled) -> Row:
    """A project never changes a batch's pictures, so their names and sizes tell them apart."""
    outlines = msgspec.json.encode([(s.name, s.box, s.polygons, s.runs) for s in image.shapes])
    return Row(
        ALL_CLASSES,
        path=image.name,
        status="review" if image.shapes else "empty",
        predicted_dice=image.quality or None,
        mask=image.name,
        area_px=None if image.shapes else 0,
        mask_hash=hashlib.sha256(outlines).hexdigest()[:24],
        image_hash=f"{image.width}x{image.height}",
    )


class ProposedBatch:
    def __init__(self, folder: Path, proposals: Labels) -> None:
        self.folder = folder
        self.classes = tuple(proposals.classes)
        self.rows = [proposal_row(image) for image in proposals.images]
        self.run: dict[str, Any] = {"inputs": len(self.rows), "model": {"classes": self.classes}, "rules": {}}
        self.metrics: dict[str, Any] | None = None
        self.figures: list[str] = []
        self._images = {image.name: image for image in proposals.images}
        self._files = proposals.files

    def check(self, row: Row) -> None:
        if row.path not in self._files:
            raise InputError("its picture is missing from the project")

    def scan(self, row: Row, index: int) -> UInt8Array:
        self.check(row)
        path = self._files[row.path]
        return FrameReader().load(Item(path.parent, path.name), None)

    def mask(self, row: Row, index: int) -> UInt8Array:
        image = self._images[row.path]
        shapes = [shape for shape in image.shapes if shape.name in self.classes]
        return paint(
            shapes, [self.classes.index(shape.name) + 1 for shape in shapes], (image.height, image.width)
        )

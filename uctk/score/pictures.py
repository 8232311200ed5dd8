"""Codes an input's masks, maps and previews, and stages them for OUT."""

import math
from collections.abc import Callable
from pathlib import Path

import cv2
import numpy as np

from uctk.core.files import encode_image
from uctk.core.ownership import StagedFile, scratch_path, stage_bytes, stage_file
from uctk.core.records import IGNORE, UInt8Array
from uctk.data.datasets.item import Item
from uctk.data.model_masks import with_model_mark
from uctk.data.readers.scan import Scan
from uctk.score.job import Job
from uctk.score.layout import stem

PREVIEW_SIDE = 1280


class Pictures:
    """The files of one result. Names run from OUT."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._root = job.output
        self.files: list[StagedFile] = []

    def _visible(self, labels: UInt8Array) -> UInt8Array:
        return labels * np.uint8(255) if len(self._job.classes) == 1 else labels

    def add(self, name: str, pixels: UInt8Array) -> None:
        self.files.append(stage_bytes(self._root, name, encode_image(pixels, name[-4:])))

    def add_mask(self, name: str, labels: UInt8Array) -> None:
        pixels = self._visible(labels)
        self.files.append(
            stage_bytes(self._root, name, with_model_mark(encode_image(pixels, ".png"), pixels))
        )

    def add_preview(self, name: str, pixels: UInt8Array, truth: UInt8Array | None) -> None:
        if (scale := PREVIEW_SIDE / max(pixels.shape[:2])) < 1:
            size = [math.ceil(side * scale) for side in pixels.shape[1::-1]]
            pixels = np.asarray(cv2.resize(pixels, size, interpolation=cv2.INTER_AREA))
        self.add(f"previews/{name}.jpg", pixels)
        if truth is not None:
            self.add(f"previews/{name}.truth.png", self._visible(truth * (truth != IGNORE)))

    def add_written(self, name: str, write: Callable[[Path], None]) -> None:
        """For the formats that their library writes to a path."""
        partial = scratch_path(self._root, name)
        write(partial)
        self.files.append(stage_file(name, partial))

    def add_segmentation(self, item: Item, scan: Scan, frame: int | None, labels: UInt8Array) -> None:
        from uctk.score.seg import write_segmentation  # It needs the seg extra.

        job = self._job

        def write(path: Path) -> None:
            keep_patient = job.outputs.seg_keep_patient
            write_segmentation(item, scan, frame, labels, job.classes, job.model_hash, path, keep_patient)

        self.add_written(f"seg/{stem(item.name, frame)}.dcm", write)

"""The two pre-annotators, behind one interface. Proposing needs no torch."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np

from uctk.core.model_file import ModelFile
from uctk.core.records import Array, UInt8Array
from uctk.data.classes import match_classes
from uctk.data.preprocess import ResizeTransform
from uctk.data.readers.scan import Geometry
from uctk.data.shapes import Shape, area, parts_of
from uctk.inference.backends.choose import choose
from uctk.inference.backends.session import CORE_OUTPUTS, DETECTOR_OUTPUTS, SessionConfig
from uctk.inference.model import Model
from uctk.settings import RuntimeSettings

_SMALLEST_PART = 4  # pixels at the model's input size
_LOWEST_SCORE = 0.001
_SUPPRESSION_IOU = 0.5
_MOST_BOXES = 100


class Annotator(ABC):
    workers = 1
    """Threads that may call it at once."""

    @abstractmethod
    def __call__(self, pixels: UInt8Array, geometry: Geometry) -> tuple[list[Shape], Array]:
        """Shapes with their predicted quality, and a vector that describes the image."""


class Segmenter(Annotator):
    """Classes are often grades of one thing, so it finds each object first and then picks its class."""

    def __init__(self, file: ModelFile, classes: Sequence[str], runtime: RuntimeSettings) -> None:
        self._classes = classes
        self._model = Model(file, runtime, concurrent=True, outputs=(*CORE_OUTPUTS, "features"))
        self.workers = self._model.workers

    def __call__(self, pixels: UInt8Array, geometry: Geometry) -> tuple[list[Shape], Array]:
        transform = self._model.transform(geometry)
        model_outputs = self._model.infer(
            transform.resize_image(pixels, self._model.spec.channels), transform
        ).outputs
        foreground = 1 - model_outputs.probabilities[0]
        anything = transform.restore_map(foreground)
        shapes = []
        for part, window in parts_of(anything > 0.5):
            if part.sum() * foreground.size < _SMALLEST_PART * area(transform.box):
                continue
            whole = np.zeros(geometry.shape, np.uint8)
            whole[window] = part
            shares = model_outputs.probabilities[1:, transform.resize_labels(whole) > 0].sum(1)
            # Its soft Dice within half its size all round, times the chance that its class is right.
            around = tuple(
                slice(max(s.start - side // 2, 0), s.stop + side // 2)
                for s, side in zip(window, part.shape, strict=True)
            )
            dice = 2 * anything[window][part].sum() / (anything[around].sum() + part.sum())
            score = round(float(dice * shares.max() / max(shares.sum(), 1e-9)), 4)
            shapes.append(
                Shape.of_mask(self._classes[shares.argmax()], part, window[1].start, window[0].start, score)
            )
        assert model_outputs.features is not None
        return shapes, model_outputs.features


class BoxDetector(Annotator):
    """YOLO's export. Its confidence is trained to match the IoU of its box."""

    def __init__(self, file: ModelFile, classes: Sequence[str], runtime: RuntimeSettings) -> None:
        self._classes = classes
        self._spec = file.spec
        self._stream = choose(SessionConfig(file, 1, outputs=DETECTOR_OUTPUTS), runtime)[0].streams[0]

    def __call__(self, pixels: UInt8Array, geometry: Geometry) -> tuple[list[Shape], Array]:
        transform = ResizeTransform.of(geometry, self._spec.size, self._spec.spacing)
        outputs = self._stream(transform.resize_image(pixels, self._spec.channels)[None])
        chances = outputs["probabilities"][0]
        centres, sides = outputs["boxes"][0].T.reshape(-1, 2, 2).swapaxes(0, 1)
        origin = np.array(transform.box[:2])
        scale = np.subtract(transform.box[2:], transform.box[:2]) / self._spec.size[::-1]
        low, high = (
            np.rint(origin + scale * (centres + sign * sides / 2)).clip(0, geometry.shape[::-1])
            for sign in (-1, 1)
        )
        scores = chances.max(0) * (high > low).all(1)
        kept = cv2.dnn.NMSBoxes(
            np.hstack([low, high - low]).tolist(), scores.tolist(), _LOWEST_SCORE, _SUPPRESSION_IOU
        )
        shapes = [
            Shape.of_box(
                self._classes[chances[:, i].argmax()], (*low[i], *high[i]), round(float(scores[i]), 4)
            )
            for i in kept[:_MOST_BOXES]
        ]
        return shapes, outputs["features"][0]


def open_annotator(
    path: Path, classes: Sequence[str], runtime: RuntimeSettings = RuntimeSettings()
) -> Annotator:
    """Where the model and the project have one class each, its name does not matter."""
    file = ModelFile.read(path)
    names = list(match_classes(file.spec.classes, classes, path).values())
    return (BoxDetector if file.is_detector else Segmenter)(file, names, runtime)

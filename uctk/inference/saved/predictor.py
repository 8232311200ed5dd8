"""Stands in for a model: each folder of predictions is one pass."""

import hashlib
import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

import cv2
import numpy as np

from uctk.core.calibration import Calibration, CalibrationFile
from uctk.core.errors import InputError, UctkError
from uctk.core.files import PathLike
from uctk.core.parallel import cores
from uctk.core.records import Array
from uctk.core.spec import default_classes
from uctk.core.uncertainty import pool
from uctk.data.datasets.item import Item
from uctk.data.preprocess import ResizeTransform
from uctk.data.readers.scan import Geometry, Scan
from uctk.data.readers.scans import open_scan
from uctk.inference.prediction import Prediction
from uctk.inference.quality import Assessor
from uctk.inference.saved.encoding import Encoding, survey
from uctk.inference.saved.maps import read_map
from uctk.inference.saved.matching import files_by_stem, with_predictions
from uctk.inference.saved.nnunet import NnUNetFolder
from uctk.inference.status import ReviewRule
from uctk.settings import PredictionSettings, ReviewSettings
from uctk.settings.base import MAX_PASSES

FrameReader = Callable[[int], tuple[Array, str]]
"""Gives a frame's (channels, H, W) values and the name of their file."""


class SavedPredictions:
    """It is safe to share between threads, and can be sent to another process."""

    def __init__(
        self,
        folders: Sequence[PathLike],
        items: Sequence[Item],
        settings: PredictionSettings = PredictionSettings(),
        review: ReviewSettings = ReviewSettings(),
    ) -> None:
        """A few of the `items` show what the folders hold. Use `attach` on those that are to be scored."""
        self.folders = [Path(folder).absolute() for folder in folders]
        if len({folder.resolve() for folder in self.folders}) < len(folders) or len(folders) > MAX_PASSES:
            raise UctkError(f"Give each folder of predictions once, and at most {MAX_PASSES} of them.")
        self._stretch = settings.stretch
        usable = [item for item in self.attach(items) if item.predictions and not item.problem]
        self._nnunet = [NnUNetFolder.read(folder) for folder in self.folders]
        named = settings.classes or next((each.classes for each in self._nnunet if each.classes), ())
        encodings = [survey(self._maps(usable, index), len(named) or None) for index in range(len(folders))]
        count = len(named) or max(encoding.classes for encoding in encodings)
        for folder, encoding in zip(self.folders, encodings, strict=True):
            if encoding.classes != count and not encoding.is_hard:
                raise UctkError(f"{folder} holds {encoding.classes} foreground class(es), not {count}.")
        self._encodings = [Encoding(count, encoding.is_hard) for encoding in encodings]
        calibration = None
        classes = named or default_classes(count)
        if settings.calibration:
            classes, calibration = self._calibration(Path(settings.calibration), named, count)
        if len(set(classes)) < len(classes):
            raise UctkError("Each of the classes needs a name of its own.")
        has_confidence = len(folders) > 1 or not encodings[0].is_hard
        rule = ReviewRule(review, calibration)
        self.assessor = Assessor(classes, len(folders), 1, calibration, rule, has_confidence)
        identity = [str(folder.resolve()) for folder in self.folders], classes, calibration
        self.hash = hashlib.sha256(ascii((identity, self._stretch)).encode()).hexdigest()

    def _calibration(
        self, path: Path, named: tuple[str, ...], count: int
    ) -> tuple[tuple[str, ...], Calibration]:
        file = CalibrationFile.read(path)
        if len(file.classes) != count or named not in ((), file.classes):
            raise UctkError(f"{path} was made for the class(es) {', '.join(file.classes)}, and these differ.")
        if file.calibration.passes != len(self.folders):
            raise UctkError(f"{path} was made for {file.calibration.passes} folder(s) of predictions.")
        return file.classes, file.calibration

    @property
    def workers(self) -> int:
        return cores()

    def attach(self, items: Sequence[Item]) -> list[Item]:
        """The inputs, each with its files."""
        return with_predictions(items, self.folders)

    def _maps(self, items: Sequence[Item], index: int) -> Iterator[Array]:
        """Of one folder, in an order that spreads over the inputs."""
        cause = f"{self.folders[index]} has no input's prediction that every other folder has too"
        any_read = False
        for position in np.random.default_rng(0).permutation(len(items)):
            item = items[position]
            try:
                scan = open_scan(item)
                path = Path(item.predictions[index])
                first = min(_frame_files(path).values(), default=path) if path.is_dir() else path
                yield self._read(first, scan, index, one_frame=scan.kind == "image" or path.is_dir())
                any_read = True
            except InputError as error:
                cause = f"No prediction in {self.folders[index]} can be used. For {item.name}, {error}"
        if not any_read:
            raise UctkError(f"{cause}.")

    def _read(self, path: Path, scan: Scan, index: int, one_frame: bool) -> Array:
        reoriented = self._nnunet[index].reoriented
        return read_map(path, scan, one_frame=one_frame, stretch=self._stretch, reoriented=reoriented)

    def _frame_reader(self, path: Path, scan: Scan, index: int) -> FrameReader:
        """A frame's own file is read by the thread that asks for it, and a file of many frames at once."""
        if scan.kind == "image" or path.is_dir():
            files = _frame_files(path) if path.is_dir() else {0: path}

            def read_file(frame: int) -> tuple[Array, str]:
                if frame not in files:
                    raise InputError(f"{path.name} has no prediction for frame {frame}")
                return self._read(files[frame], scan, index, one_frame=True)[:, 0], files[frame].name

            return read_file
        values = self._read(path, scan, index, one_frame=False)

        def take_frame(frame: int) -> tuple[Array, str]:
            if frame >= values.shape[1]:
                raise InputError(f"{path.name} has only {values.shape[1]} frames")
            return values[:, frame], path.name

        return take_frame

    def open(self, item: Item, scan: Scan) -> Callable[[int], Prediction]:
        """What gives the prediction for a frame of this input."""
        readers = [self._frame_reader(Path(path), scan, index) for index, path in enumerate(item.predictions)]
        return partial(self._predict, readers, scan.geometry)

    def _predict(self, readers: Sequence[FrameReader], geometry: Geometry, frame: int) -> Prediction:
        passes = [
            encoding.probabilities(*read(frame))
            for encoding, read in zip(self._encodings, readers, strict=True)
        ]
        height, width = max(maps.shape[1:] for maps in passes)
        passes = [_resized(maps, height, width) for maps in passes]
        whole_frame = Geometry(geometry.shape, None, geometry.spacing, geometry.thickness)
        return Prediction(pool(passes), ResizeTransform.of(whole_frame, (height, width), None), self.assessor)


def _resized(maps: Array, height: int, width: int) -> Array:
    if maps.shape[1:] == (height, width):
        return maps
    return np.stack([cv2.resize(plane, (width, height), interpolation=cv2.INTER_LINEAR) for plane in maps])


def _frame_files(folder: Path) -> dict[int, Path]:
    """By the number that ends each name."""
    numbers = {path: re.search(r"\d+$", stem) for stem, path in files_by_stem(folder).items()}
    return {int(number[0]): folder / path for path, number in numbers.items() if number}

"""A model file on a backend."""

import dataclasses
import logging
import os
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from msgspec.structs import replace

from uctk.core.calibration import Calibration
from uctk.core.errors import InputError, UctkError
from uctk.core.files import PathLike
from uctk.core.model_file import ModelFile
from uctk.core.parallel import cores, ordered_map
from uctk.core.records import Array, UInt8Array
from uctk.core.spec import EarlyExit
from uctk.data.datasets.item import Item
from uctk.data.preprocess import Preprocessor, ResizeTransform
from uctk.data.readers.pixels import check_size, drop_alpha, to_uint8
from uctk.data.readers.scan import Geometry
from uctk.data.readers.scans import open_scan
from uctk.inference import ood
from uctk.inference.backends.batcher import Batcher
from uctk.inference.backends.choose import choose
from uctk.inference.backends.session import CORE_OUTPUTS, SessionConfig
from uctk.inference.early_exit import can_exit_early, decide
from uctk.inference.prediction import Prediction
from uctk.inference.quality import Assessor, ReviewRule
from uctk.settings import ReviewSettings, RuntimeSettings
from uctk.settings.base import Device
from uctk.settings.inference import Backend

log = logging.getLogger(__name__)


class Model:
    """A model file on a backend. It is safe to share between threads."""

    def __init__(
        self,
        file: ModelFile,
        settings: RuntimeSettings = RuntimeSettings(),
        *,
        concurrent: bool = False,
        threads: int | None = None,
        outputs: tuple[str, ...] | None = None,
        review: ReviewSettings = ReviewSettings(),
        early_exit: EarlyExit | None = None,
    ) -> None:
        """With an `early_exit`, an image gets all passes only if it needs them."""
        if file.is_detector:
            raise UctkError("This model finds boxes, not masks. Only `uctk annotate propose` runs it.")
        self.file, self.spec, self.settings = file, file.spec, settings
        self.draws = self.passes = self.spec.draws_for(settings.passes)
        if settings.passes not in (None, self.draws * self.spec.views):
            log.warning(
                "Running %d passes, not %d: this model's members and flips come in groups of %d.",
                self.draws * self.spec.views,
                settings.passes,
                self.spec.views,
            )
        if self.passes > 1 and not self.spec.dropout_width:
            raise UctkError("This model has no dropout, so more passes would all be the same.")
        self.early_exit = early_exit
        self.calibration = self._valid_calibration(
            self.spec.adaptive_calibration if early_exit else self.spec.calibration
        )
        rule = ReviewRule(review, self.calibration)
        self.assessor = Assessor(self.spec.classes, self.spec.views, self.passes, self.calibration, rule)
        reference = self.calibration and self.calibration.ood
        outputs = outputs or CORE_OUTPUTS + ((ood.GRAPH_OUTPUT[reference.method],) if reference else ())
        limits = [rule.entropy_limit(name) for name in self.spec.classes]
        can_exit = partial(can_exit_early, early_exit, limits) if early_exit else None
        self.config = SessionConfig(file, self.passes, 1, outputs, concurrent, threads, can_exit=can_exit)
        self._preprocess = Preprocessor(self.spec)
        self._batcher: Batcher | None = None

    def _valid_calibration(self, fit: Calibration | None) -> Calibration | None:
        if fit and fit.graph_hash != self.file.graph_hash:
            log.warning("The calibration is dropped: it was made for other weights or another precision.")
        elif fit and fit.passes != self.passes:
            log.warning(
                "The calibration is dropped: it was made for %d passes, not %d.",
                fit.passes * self.spec.views,
                self.draws * self.spec.views,
            )
        else:
            return fit
        return None

    def without_dropout(self) -> "Model":
        """The same model with one draw that drops nothing, which is the first pass of an early exit."""
        settings = replace(self.settings, passes=self.spec.views)
        model = Model(self.file, settings, concurrent=self.config.concurrent, outputs=self.config.outputs)
        model.config = dataclasses.replace(model.config, plain=True)
        return model

    def start(self) -> Batcher:
        """Compile the model, if that has not been done. Call it before threads share the model."""
        if self._batcher is None:
            self.runtime, self.config = choose(self.config, self.settings)
            self._batcher = Batcher(self.runtime, self.config.batch)
        return self._batcher

    @property
    def workers(self) -> int:
        """Threads that keep both the lanes full and the cores busy."""
        self.start()
        return (self.config.threads or cores()) + len(self.runtime.streams) * self.config.batch

    def transform(self, geometry: Geometry) -> ResizeTransform:
        return ResizeTransform.of(geometry, self.spec.size, self.spec.spacing, self.spec.preprocessing)

    def prepare(self, pixels: UInt8Array, geometry: Geometry) -> tuple[Array, ResizeTransform]:
        """A frame as the graph takes it, and the way back to the frame. These are what `infer` takes."""
        return self._preprocess(pixels, geometry)

    def infer(self, model_input: UInt8Array, transform: ResizeTransform) -> Prediction:
        """Run on an image that is already on the model's grid."""
        model_outputs = self.start()(model_input)
        if not all(
            np.isfinite(values).all() for values in vars(model_outputs).values() if values is not None
        ):
            raise InputError(f"the model gave NaN in {self.spec.precision}; export it at a higher precision")
        return Prediction(model_outputs, transform, self.assessor)

    def predict(self, image: Any, spacing: tuple[float, float] | None = None) -> Prediction:
        """Segment a file, a Pillow image, or an (H, W) or (H, W, C) array. Colour is RGB.

        `spacing` is the millimetres between rows and between columns of an array.
        """
        if isinstance(image, str | os.PathLike):
            scan = open_scan(Item(Path(image).parent, Path(image).name))
            if scan.kind != "image":
                raise InputError(f"{image} is a {scan.kind}. Use score_folder, or pass its frames.")
            pixels, geometry = next(scan.frames(1)).load(), scan.geometry
        else:
            pixels = _as_pixels(image, self.spec.channels)
            geometry = Geometry(pixels.shape[:2], spacing=spacing)
        return self.infer(*self.prepare(pixels, geometry))

    def predict_many(self, images: Iterable[Any]) -> Iterator[Prediction]:
        """`predict` on several threads, lazily and in order."""
        return ordered_map(self.predict, images, self.workers)


def _as_pixels(image: Any, channels: int) -> UInt8Array:
    if getattr(image, "mode", None) in ("P", "PA", "CMYK", "YCbCr"):
        image = image.convert("RGBA")
    pixels = np.asarray(image)
    if pixels.ndim not in (2, 3) or pixels.shape[2:] > (max(channels, 4),) or pixels.dtype.kind not in "buif":
        raise InputError(
            f"expected numbers of shape (H, W) or (H, W, C), and got {pixels.dtype} {pixels.shape}"
        )
    check_size(*pixels.shape[:2])
    pixels = to_uint8(pixels)
    return drop_alpha(pixels) if channels in (1, 3) and pixels.shape[2:] in ((2,), (4,)) else pixels


def load(
    path: PathLike | None = None,
    *,
    passes: int | None = None,
    backend: Backend = "auto",
    device: Device = "auto",
    batch_size: int | None = None,
    adaptive: bool = False,
) -> Model:
    """Load a model file, or the bundled model, ready to predict."""
    file, settings = ModelFile.read(path), RuntimeSettings(passes, backend, device, batch_size, adaptive)
    model = Model(file, settings, early_exit=decide(file, settings))
    model.start()
    return model

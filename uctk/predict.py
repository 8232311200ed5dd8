"""A loaded model, and what it says about one image."""

import logging
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from uctk import ood
from uctk.adaptive import decide, is_settled
from uctk.errors import InputError, UctkError
from uctk.io.files import PathLike
from uctk.io.modelfile import ModelFile
from uctk.io.scans import open_scan
from uctk.parallel import cores, ordered_map
from uctk.preprocess import Placement, check_size, drop_alpha, to_uint8
from uctk.records import Array, Bytes, Geometry, Item, Pooled, Scores, Segment, Status
from uctk.review import Rule, predict_dice
from uctk.runtime.batcher import Batcher
from uctk.runtime.choose import choose
from uctk.runtime.plan import CORE_OUTPUTS, Plan
from uctk.segments import segments_2d
from uctk.settings import Backend, Device, ReviewSettings, RuntimeSettings
from uctk.spec import Calibration, Shortcut
from uctk.uncertainty import Evidence, entropy, temper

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
        shortcut: Shortcut | None = None,
    ) -> None:
        """With `shortcut`, which `adaptive.decide` gives, an image gets all passes only if it needs them."""
        if file.is_detector:
            raise UctkError("This model finds boxes, not masks. Only `uctk annotate propose` runs it.")
        self.file, self.spec, self.settings = file, file.spec, settings
        self.passes = settings.passes or self.spec.passes
        if self.passes > 1 and not self.spec.dropout_width:
            raise UctkError("This model has no dropout, so more passes would all be the same.")
        self.shortcut = shortcut
        self.calibration = self._valid_calibration(
            self.spec.adaptive_calibration if shortcut else self.spec.calibration
        )
        self._rule = Rule(review, self.calibration)
        reference = self.calibration and self.calibration.ood
        self._detector = ood.Detector.stored(reference) if reference else None
        outputs = outputs or CORE_OUTPUTS + ((ood.GRAPH_OUTPUT[reference.method],) if reference else ())
        limits = [self._rule.entropy_limit(name) for name in self.spec.classes]
        settled = partial(is_settled, shortcut, limits) if shortcut else None
        self.plan = Plan(file, self.passes, 1, outputs, concurrent, threads, settled=settled)
        self._batcher: Batcher | None = None

    def _valid_calibration(self, fit: Calibration | None) -> Calibration | None:
        if fit and fit.graph_hash != self.file.graph_hash:
            log.warning("The calibration is dropped: it was made for other weights or another precision.")
        elif fit and fit.passes != self.passes:
            log.warning(
                "The calibration is dropped: it was made for %d passes, not %d.", fit.passes, self.passes
            )
        else:
            return fit
        return None

    def start(self) -> Batcher:
        """Compile the model, if that has not been done. Call it before threads share the model."""
        if self._batcher is None:
            self.runtime, self.plan = choose(self.plan, self.settings)
            self._batcher = Batcher(self.runtime, self.plan.batch)
        return self._batcher

    @property
    def workers(self) -> int:
        """Threads that keep both the lanes full and the cores busy."""
        self.start()
        return (self.plan.threads or cores()) + len(self.runtime.lanes) * self.plan.batch

    def place(self, geometry: Geometry) -> Placement:
        return Placement.of(geometry, self.spec.size, self.spec.spacing)

    def infer(self, grid: Bytes, place: Placement) -> "Prediction":
        """Run on an image that is already on the model's grid."""
        pooled = self.start()(grid)
        if not all(np.isfinite(values).all() for values in vars(pooled).values() if values is not None):
            raise InputError(f"the model gave NaN in {self.spec.precision}; export it at a higher precision")
        return Prediction(self, pooled, place)

    def predict(self, image: Any, spacing: tuple[float, float] | None = None) -> "Prediction":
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
        place = self.place(geometry)
        return self.infer(place.image_to_grid(pixels, self.spec.channels), place)

    def predict_many(self, images: Iterable[Any]) -> Iterator["Prediction"]:
        """`predict` on several threads, lazily and in order."""
        return ordered_map(self.predict, images, self.workers)

    def ood_score(self, pooled: Pooled) -> float | None:
        return self._detector.score(ood.descriptor(self._detector.method, pooled)) if self._detector else None

    def assess(self, evidence: Evidence, ood_scores: Sequence[float | None]) -> list[Scores]:
        """Each class's scores, for one frame or for all slices of a volume."""
        found, went_on = evidence.scores(self.spec.classes), evidence.overlap.shape[1] > 1
        known = [score for score in ood_scores if score is not None]
        for scores in found:
            scores.ood_score = float(np.mean(known)) if known else None
            if self.calibration and scores.coverage and scores.name in self.calibration.quality:
                predict_dice(scores, self.calibration.quality[scores.name])
            scores.passes = self.spec.views * (self.passes if went_on else 1)
            self._rule.apply(scores)
        return found


def _as_pixels(image: Any, channels: int) -> Bytes:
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


@dataclass
class Prediction:
    """Maps are at the input's own size, and are worked out when first read."""

    model: Model
    pooled: Pooled
    place: Placement

    @cached_property
    def mask(self) -> Bytes:
        """(H, W) labels: 0 for background, k for the model's k-th class."""
        return self.place.labels_to_frame(self.pooled.probabilities)

    @cached_property
    def _tempered(self) -> Array:
        fit = self.model.calibration
        return temper(self.pooled.probabilities, fit.temperature if fit else 1)

    @cached_property
    def _grid_entropy(self) -> Array:
        return entropy(self._tempered) if self.model.calibration else self.pooled.entropy

    @cached_property
    def probabilities(self) -> Array:
        """(K, H, W), background first."""
        maps = np.empty((len(self._tempered), *self.place.geometry.shape), np.float32)
        for label in range(1, len(maps)):
            maps[label] = self.place.to_frame(self._tempered[label])
        maps[0] = 1 - maps[1:].sum(0)
        return maps.clip(0, 1, out=maps)

    @cached_property
    def entropy(self) -> Array:
        """(H, W), in nats."""
        return self.place.to_frame(self._grid_entropy)

    @property
    def nats_per_level(self) -> float:
        return math.log(len(self.pooled.probabilities)) / 255

    @cached_property
    def entropy_levels(self) -> Bytes:
        """(H, W) as written to disk: 255 is the most that K classes allow, ln K."""
        return self.place.to_frame((self._grid_entropy / self.nats_per_level + 0.5).astype(np.uint8))

    @cached_property
    def evidence(self) -> Evidence:
        return Evidence.of(self.pooled)

    @cached_property
    def scores(self) -> list[Scores]:
        """One for each foreground class."""
        return self.model.assess(self.evidence, [self.model.ood_score(self.pooled)])

    @cached_property
    def segments(self) -> list[Segment]:
        classes, spacing = self.model.spec.classes, self.place.geometry.spacing
        return segments_2d(self.mask, self.entropy_levels, self.nats_per_level, classes, spacing)

    @property
    def worst(self) -> Scores:
        return max(
            self.scores, key=lambda s: (s.status == "review", s.status == "empty", s.segment_entropy or 0)
        )

    @property
    def status(self) -> Status:
        return self.worst.status

    def __getattr__(self, name: str) -> Any:
        """Any field of Scores, such as `segment_entropy`, is that of the most doubtful class."""
        if name in Scores.__dataclass_fields__:
            return getattr(self.worst, name)
        raise AttributeError(name)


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
    model = Model(file, settings, shortcut=decide(file, settings))
    model.start()
    return model

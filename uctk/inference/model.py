"""A model file on a backend, shared by threads."""

import contextlib
import dataclasses
import logging
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from msgspec.structs import replace

from uctk.core.calibration import Calibration
from uctk.core.errors import InputError, UctkError
from uctk.core.files import PathLike
from uctk.core.model_file import ModelFile
from uctk.core.parallel import Timer, cores, live_map
from uctk.core.records import Array, ModelOutputs, UInt8Array
from uctk.core.spec import EarlyExit, Spec
from uctk.data.preprocess import Preprocessor, ResizeTransform
from uctk.data.readers.scan import Geometry
from uctk.inference.arrays import as_frame
from uctk.inference.backends.choose import choose
from uctk.inference.backends.session import CORE_OUTPUTS, Runtime, SessionConfig
from uctk.inference.early_exit import can_exit_early, decide
from uctk.inference.prediction import Prediction
from uctk.inference.quality import OOD_GRAPH_OUTPUT, Assessor
from uctk.inference.status import ReviewRule
from uctk.inference.views import run_views, views_of
from uctk.settings import ReviewSettings, RuntimeSettings
from uctk.settings.base import Device
from uctk.settings.inference import Backend

log = logging.getLogger(__name__)

_Request = tuple[Array, Future[ModelOutputs]]


@dataclass
class Usage:
    """What a batcher has given its device to do."""

    images: int = 0
    slots: int = 0
    """Room for images in the batches that ran."""
    busy_seconds: float = 0
    """With at least one batch under way."""


class Batcher:
    """Lets any number of threads share a device, and gathers their images into full batches.

    It has no threads of its own: a caller that finds a batch ready and a stream free runs it. A short
    batch costs the device as much as a full one, so it runs only once no other image can join it.
    """

    def __init__(self, stages: Sequence[Runtime], batch: int) -> None:
        """The stages take turns on their streams, so that no more run at once than one stage has."""
        self._stages = stages
        self._batch = batch
        self._stream_count = len(stages[0].streams)
        self._free = list(range(self._stream_count))
        self._waiting: list[deque[_Request]] = [deque() for _ in stages]
        self._callers: Counter[int] = Counter()
        self._change = threading.Condition()
        self._busy_since = 0.0
        self.usage = Usage()

    @contextlib.contextmanager
    def expecting(self) -> Iterator[None]:
        """Meanwhile this thread may yet bring an image, so a short batch waits for it."""
        thread = threading.get_ident()
        with self._change:
            self._callers[thread] += 1
        try:
            yield
        finally:
            with self._change:
                self._callers[thread] -= 1
                if not self._callers[thread]:
                    del self._callers[thread]
                    if self._ready_stage() is not None:
                        self._change.notify_all()

    @property
    def _is_idle(self) -> bool:
        return len(self._free) == self._stream_count

    def _ready_stage(self) -> int | None:
        """The last stage that should run now."""
        if not self._free:
            return None
        for stage, waiting in reversed(list(enumerate(self._waiting))):
            # Few images reach a later stage, and all behind them wait for their results.
            may_be_short = self._is_idle if stage else len(waiting) >= len(self._callers)
            if len(waiting) >= self._batch or (waiting and may_be_short):
                return stage
        return None

    def _take(self, stage: int) -> tuple[int, list[_Request]]:
        """A free stream's number, and a batch for it."""
        if self._is_idle:
            self._busy_since = time.perf_counter()
        waiting = self._waiting[stage]
        requests = [waiting.popleft() for _ in range(min(self._batch, len(waiting)))]
        self.usage.images += len(requests)
        self.usage.slots += self._batch
        return self._free.pop(), requests

    def _run(self, stage: int, stream: int, requests: list[_Request]) -> None:
        try:
            results = self._stages[stage].streams[stream](np.stack([image for image, _ in requests]))
            for index, (_, future) in enumerate(requests):
                future.set_result(ModelOutputs(**{name: values[index] for name, values in results.items()}))
        except BaseException as error:
            for _, future in requests:
                if not future.done():
                    future.set_exception(error)
        finally:
            with self._change:
                self._free.append(stream)
                if self._is_idle:
                    self.usage.busy_seconds += time.perf_counter() - self._busy_since
                self._change.notify_all()

    def __call__(self, image: Array, stage: int = 0) -> ModelOutputs:
        future: Future[ModelOutputs] = Future()
        with self.expecting():
            self._waiting[stage].append((image, future))
            while True:
                with self._change:
                    if future.done():
                        return future.result()
                    if (ready := self._ready_stage()) is None:
                        self._change.wait()
                        continue
                    stream, requests = self._take(ready)
                self._run(ready, stream, requests)


def _draws(spec: Spec, passes: int | None) -> int:
    draws = spec.draws_for(passes)
    if draws > 1 and not spec.dropout_width:
        raise UctkError(
            f"This model has no dropout, so it has {spec.passes_per_draw} different pass(es) and no more."
        )
    if passes not in (None, draws * spec.passes_per_draw):
        message = "Running %d passes, not %d: this model's members and flips come in groups of %d."
        log.warning(message, draws * spec.passes_per_draw, passes, spec.passes_per_draw)
    return draws


def _valid_calibration(
    fit: Calibration | None, file: ModelFile, draws: int, views: bool
) -> Calibration | None:
    if fit and fit.graph_hash != file.graph_hash:
        log.warning("The calibration is dropped: it was made for other weights or another precision.")
        return None
    if fit and views and not fit.views:
        log.warning("The calibration was made without --views. Its checks apply, but nothing is certified.")
        return fit.unproven()
    if fit and fit.views and not views:
        log.warning("The calibration is dropped: it was made with --views.")
        return None
    if fit and fit.passes != draws:
        message = "The calibration is dropped: it was made for %d passes, not %d."
        log.warning(message, fit.passes * file.spec.passes_per_draw, draws * file.spec.passes_per_draw)
        return None
    return fit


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
        self.file = file
        self.spec = file.spec
        self.settings = settings
        # Views do more than dropout for their cost, so they replace it unless passes are asked for too.
        plain = settings.views and settings.passes is None
        self.draws = 1 if plain else _draws(self.spec, settings.passes)
        self._views = views_of(self.spec) if settings.views else None
        self.early_exit = early_exit
        fit = self.spec.adaptive_calibration if early_exit else self.spec.calibration
        self.calibration = _valid_calibration(fit, file, self.draws, settings.views)
        rule = ReviewRule(review, self.calibration)
        self.assessor = Assessor(
            self.spec.classes,
            self.spec.passes_per_draw,
            self.draws,
            self.calibration,
            rule,
            with_views=settings.views,
        )
        reference = self.calibration and self.calibration.ood
        if outputs is None:
            outputs = (*CORE_OUTPUTS, OOD_GRAPH_OUTPUT[reference.method]) if reference else CORE_OUTPUTS
        limits = [rule.entropy_limit(name) for name in self.spec.classes]
        can_exit = partial(can_exit_early, early_exit, limits) if early_exit else None
        region = self.spec.region
        if settings.dense or (region and region.draws != self.draws):
            region = None
        self.config = SessionConfig(
            file, self.draws, 1, outputs, concurrent, threads, plain=plain, can_exit=can_exit, region=region
        )
        self._preprocess = Preprocessor(self.spec)
        self._batcher: Batcher | None = None
        self._can_exit: Callable[[Array], bool] | None = None

    def without_dropout(self) -> "Model":
        """The same model with one draw that drops nothing, which is the first pass of an early exit."""
        settings = replace(self.settings, passes=self.spec.passes_per_draw)
        model = Model(self.file, settings, concurrent=self.config.concurrent, outputs=self.config.outputs)
        model.config = dataclasses.replace(model.config, plain=True)
        return model

    def start(self) -> Batcher:
        """Compile the model, if that has not been done. Call it before threads share the model."""
        if self._batcher is None:
            self.runtime, self.config, first_pass = choose(self.config, self.settings)
            self._can_exit = self.config.can_exit if first_pass else None
            stages = [first_pass, self.runtime] if first_pass else [self.runtime]
            self._batcher = Batcher(stages, self.config.batch)
        return self._batcher

    def expecting(self) -> AbstractContextManager[None]:
        """Put all of a thread's work on a frame inside this, and batches wait for the frames on their way."""
        return self.start().expecting()

    @property
    def workers(self) -> int:
        """Threads that keep both the streams full and the cores busy."""
        self.start()
        batch = self.config.batch
        gathering = batch - 1
        return (self.config.threads or cores()) + len(self.runtime.streams) * batch + gathering

    def transform(self, geometry: Geometry) -> ResizeTransform:
        return ResizeTransform.of(geometry, self.spec.size, self.spec.spacing, self.spec.preprocessing)

    def prepare(self, pixels: UInt8Array, geometry: Geometry) -> tuple[Array, ResizeTransform]:
        """A frame as the graph takes it, and the way back to the frame. These are what `infer` takes."""
        return self._preprocess(pixels, geometry)

    def _outputs(self, model_input: Array) -> ModelOutputs:
        batcher = self.start()
        first = batcher(model_input)
        if self._can_exit is None:
            return first
        if self._can_exit(first.probabilities):
            # Members and flips alone do not stand for the spread of all passes.
            return dataclasses.replace(first, overlap=first.overlap[..., :1, :1])
        return dataclasses.replace(batcher(model_input, stage=1), features=first.features, gram=first.gram)

    def infer(self, model_input: Array, transform: ResizeTransform) -> Prediction:
        """Run on what `prepare` gave."""
        model_outputs = self._outputs(model_input)
        if not all(
            np.isfinite(values).all() for values in vars(model_outputs).values() if values is not None
        ):
            raise InputError(f"the model gave NaN in {self.spec.precision}; export it at a higher precision")
        return Prediction(model_outputs, transform, self.assessor)

    def predict_frame(self, pixels: UInt8Array, geometry: Geometry, timer: Timer | None = None) -> Prediction:
        """`timer` takes the resizing as part of decoding."""
        if self._views is None:
            with timer("decode") if timer else contextlib.nullcontext():
                prepared = self.prepare(pixels, geometry)
            return self.infer(*prepared)

        def run(view: UInt8Array) -> ModelOutputs:
            return self.infer(*self.prepare(view, geometry)).outputs

        transform = self.transform(geometry)
        is_slice = geometry.thickness is not None  # A volume's slices all need the same views.
        outputs = run_views(run, pixels, transform, self._views, cascade=not is_slice)
        return Prediction(outputs, transform, self.assessor)

    def predict(self, image: Any, spacing: float | tuple[float, float] | None = None) -> Prediction:
        """Segment a file, a Pillow image, or an (H, W) or (H, W, C) array or tensor. Colour is RGB.

        `spacing` is a pixel's side in mm, or its height and width. It beats what a file states.
        """
        pixels, geometry = as_frame(image, spacing, self.spec.channels)
        prediction = self.predict_frame(pixels, geometry)
        prediction.pixels = pixels
        return prediction

    def predict_many(self, images: Iterable[Any]) -> Iterator[Prediction]:
        """`predict` on several threads, lazily and in order. Each result comes as soon as it is ready."""

        def predict(image: Any) -> Prediction:
            with self.expecting():
                return self.predict(image)

        return live_map(predict, images, self.workers)


def load(
    path: PathLike | None = None,
    *,
    passes: int | None = None,
    backend: Backend = "auto",
    device: Device = "auto",
    batch_size: int | None = None,
    adaptive: bool = False,
    views: bool = False,
    dense: bool = False,
) -> Model:
    """Load a model file, or the bundled model, ready to predict."""
    file = ModelFile.read(path)
    settings = RuntimeSettings(passes, backend, device, batch_size, adaptive, views, dense)
    model = Model(file, settings, early_exit=decide(file, settings))
    model.start()
    return model

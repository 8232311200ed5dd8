"""The API behind `uctk calibrate`."""

import logging
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from uctk.calibrate.cases import collect
from uctk.calibrate.early_exit import as_adaptive
from uctk.calibrate.fallback import carried_over, for_one_pass
from uctk.calibrate.fit import CalibrationReport, Subject, fit_all
from uctk.calibrate.measure import Measurement, labelled_items, measure
from uctk.core.calibration import PREDICTIONS, Calibration, CalibrationFile
from uctk.core.errors import UctkError
from uctk.core.files import PathLike
from uctk.core.model_file import BUNDLED, ModelFile
from uctk.core.output_file import check_output, output_file
from uctk.core.parallel import Progress, silent
from uctk.core.spec import EarlyExit
from uctk.data.datasets.discover import discover
from uctk.data.datasets.masks import LabelDecoder
from uctk.data.datasets.sample import sample_inputs
from uctk.data.datasets.seen import UNRECORDED
from uctk.data.readers.scans import is_volume
from uctk.inference.backends.session import OUTPUTS
from uctk.inference.early_exit import measure_early_exit, objection
from uctk.inference.model import Model
from uctk.inference.saved.predictor import SavedPredictions
from uctk.settings import CalibrateSettings, GroupSettings, InputSettings, PredictionSettings, RuntimeSettings

log = logging.getLogger(__name__)

_EARLY_EXIT_FRAMES = 128


def _read_model(path: PathLike | None) -> ModelFile:
    file = ModelFile.read(path)
    file.spec = replace(file.spec, training_images=file.training_images)
    if not file.spec.training_images or UNRECORDED in file.spec.provenance:
        log.warning(
            "Some or all of this model's training is not on record, so those images cannot be left out."
        )
    return file


def uncalibrated(file: ModelFile, runtime: RuntimeSettings) -> Model:
    bare = ModelFile(file.proto, replace(file.spec, calibration=None, adaptive_calibration=None))
    return Model(bare, runtime, concurrent=True, outputs=OUTPUTS)


def _subject(model: Model, earlier: Calibration | None) -> Subject:
    if earlier and earlier.graph_hash != model.file.graph_hash:
        earlier = None
    return Subject(model.spec.classes, model.file.graph_hash, model.draws, earlier, model.settings.views)


def _fit(subject: Subject, measured: Measurement, settings: CalibrateSettings) -> CalibrationReport:
    report = fit_all(
        subject, measured.cases, measured.groups, settings, patients_known=measured.patients_known
    )
    report.left_out = measured.left_out
    return report


def _fit_adaptive(
    model: Model,
    earlier: Calibration | None,
    measured: Measurement,
    settings: CalibrateSettings,
    inputs: InputSettings,
    progress: Progress,
) -> tuple[EarlyExit | None, CalibrationReport | None]:
    """The early exit on these inputs and, if it is of use, the fits for runs that take it."""
    if any(map(is_volume, measured.items)):
        raise UctkError("Volumes always get all passes. Leave out --adaptive.")
    model_inputs = sample_inputs(measured.items, _EARLY_EXIT_FRAMES, model.spec)
    early_exit = measure_early_exit(model.file, model.draws, model_inputs)
    if early_exit is None or objection(early_exit):
        log.warning("Every image will get all passes: %s.", objection(early_exit))
        return early_exit, None
    decoder = LabelDecoder.of(model.spec.classes, inputs)
    first_passes = collect(model.without_dropout(), measured.items, inputs.stride, decoder, progress).cases
    judged = [as_adaptive(*pair, early_exit) for pair in zip(first_passes, measured.cases, strict=True)]
    subject = _subject(model, earlier)
    return early_exit, fit_all(
        subject, judged, measured.groups, settings, on_entropy=True, patients_known=measured.patients_known
    )


def calibrate_model(
    source: PathLike,
    output: PathLike,
    model: PathLike | None = None,
    settings: CalibrateSettings = CalibrateSettings(),
    *,
    masks: PathLike | None = None,
    runtime: RuntimeSettings = RuntimeSettings(),
    inputs: InputSettings = InputSettings(),
    groups: GroupSettings = GroupSettings(),
    progress: Progress = silent,
) -> CalibrationReport:
    """Write a copy of a model with fits to a labelled folder. Its training images there are left out."""
    check_output(Path(output), ".onnx", "calibrate", [Path(model or BUNDLED)])
    file = _read_model(model)
    spec = file.spec
    loaded = uncalibrated(file, runtime)
    items = labelled_items(source, masks, inputs, spec.channels, spec.classes)
    measured = measure(loaded, items, spec.training_images, inputs, groups, progress)
    report = _fit(_subject(loaded, spec.calibration), measured, settings)
    if not report.calibration.views:  # Views bring their own number of draws.
        spec = spec.with_draws(report.calibration.passes)
    early_exit = spec.early_exit
    adaptive = None
    if runtime.adaptive and loaded.draws > 1:
        earlier = spec.adaptive_calibration or for_one_pass(spec.calibration)
        early_exit, report.adaptive = _fit_adaptive(loaded, earlier, measured, settings, inputs, progress)
        adaptive = report.adaptive.calibration if report.adaptive else None
    elif spec.adaptive_calibration:
        adaptive = carried_over(spec.adaptive_calibration, report.calibration, spec.draws)
    spec = replace(spec, calibration=report.calibration, early_exit=early_exit, adaptive_calibration=adaptive)
    with output_file(Path(output), "calibrate"):
        ModelFile(file.proto, spec).write(Path(output))
    return report


def calibrate_predictions(
    source: PathLike,
    output: PathLike,
    predictions: Sequence[PathLike],
    settings: CalibrateSettings = CalibrateSettings(),
    *,
    masks: PathLike | None = None,
    saved: PredictionSettings = PredictionSettings(),
    inputs: InputSettings = InputSettings(),
    groups: GroupSettings = GroupSettings(),
    progress: Progress = silent,
) -> CalibrationReport:
    """Write fits to folders of saved predictions as JSON. `saved.calibration` is an earlier such file."""
    check_output(Path(output), ".json", "calibrate", [Path(saved.calibration)] if saved.calibration else [])
    listed = discover(source, inputs, masks).items
    predictor = SavedPredictions(predictions, listed, saved)
    classes = predictor.assessor.classes
    if not predictor.assessor.has_confidence:
        raise UctkError("One folder of hard masks has no confidence. Give probabilities, or several folders.")
    subject = Subject(classes, PREDICTIONS, len(predictions), predictor.assessor.calibration)
    if subject.earlier:
        predictor = SavedPredictions(predictions, listed, replace(saved, classes=classes, calibration=None))
    items = predictor.attach(labelled_items(source, masks, inputs, None, classes))
    report = _fit(subject, measure(predictor, items, b"", inputs, groups, progress), settings)
    with output_file(Path(output), "calibrate"):
        CalibrationFile(classes=classes, calibration=report.calibration).write(Path(output))
    return report

"""The API behind `uctk calibrate`."""

import dataclasses
import logging
from pathlib import Path

from msgspec.structs import replace

from uctk.calibrate.cases import Case, collect
from uctk.calibrate.early_exit import as_adaptive
from uctk.calibrate.fit import CalibrationReport, fit_all
from uctk.core.errors import UctkError
from uctk.core.files import PathLike, check_output
from uctk.core.model_file import BUNDLED, ModelFile
from uctk.core.parallel import Progress, silent
from uctk.core.records import Array
from uctk.core.spec import EarlyExit, Spec
from uctk.data.annotations.attach import discover_labelled
from uctk.data.datasets.discover import warn_of_unpaired
from uctk.data.datasets.item import Item
from uctk.data.datasets.masks import LabelDecoder, parse_values
from uctk.data.datasets.patients import independent_groups
from uctk.data.datasets.sample import sample_frames
from uctk.data.readers.scans import format_of
from uctk.inference.backends.session import OUTPUTS
from uctk.inference.early_exit import measure_early_exit, objection
from uctk.inference.model import Model
from uctk.settings import CalibrateSettings, GroupSettings, InputSettings, RuntimeSettings

log = logging.getLogger(__name__)

_EARLY_EXIT_FRAMES = 128


def _inputs(source: PathLike, masks: PathLike | None, inputs: InputSettings, spec: Spec) -> list[Item]:
    items = discover_labelled(source, inputs, masks, spec.channels, spec.classes).items
    warn_of_unpaired(items)
    return [item for item in items if item.labelled]


def _cases(model: Model, items: list[Item], inputs: InputSettings, progress: Progress) -> list[Case]:
    decoder = LabelDecoder(len(model.spec.classes), parse_values(inputs.mask_values), model.spec.classes)
    return collect(model, items, inputs.stride, decoder, progress)


def measure(
    source: PathLike,
    model: PathLike | None,
    masks: PathLike | None = None,
    runtime: RuntimeSettings = RuntimeSettings(),
    inputs: InputSettings = InputSettings(),
    groups: GroupSettings = GroupSettings(),
    progress: Progress = silent,
) -> tuple[Model, list[Item], list[Case], Array]:
    """The model without any earlier calibration, the labelled inputs, their cases, and each case's group."""
    read = ModelFile.read(model)
    bare = ModelFile(read.proto, replace(read.spec, calibration=None, adaptive_calibration=None))
    loaded, items = (
        Model(bare, runtime, concurrent=True, outputs=OUTPUTS),
        _inputs(source, masks, inputs, read.spec),
    )
    group = independent_groups(items, groups, progress)
    cases = _cases(loaded, items, inputs, progress)
    return loaded, items, cases, group[[case.item for case in cases]]


def _first_passes(
    loaded: Model, items: list[Item], inputs: InputSettings, progress: Progress
) -> tuple[EarlyExit | None, list[Case]]:
    """The short cut on these inputs, and their cases after one pass without dropout."""
    spec = loaded.spec
    if any(format_of(item.name) == "nifti" for item in items):
        raise UctkError("Volumes always get all passes. Leave out --adaptive.")
    model_inputs = sample_frames(items, _EARLY_EXIT_FRAMES, spec.channels, spec.size, spec.spacing)
    one = Model(loaded.file, replace(loaded.settings, passes=1), concurrent=True, outputs=OUTPUTS)
    one.config = dataclasses.replace(one.config, plain=True)
    return measure_early_exit(loaded.file, loaded.passes, model_inputs), _cases(one, items, inputs, progress)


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
    """Write a copy of a model with fits to a labelled folder that it was not trained on."""
    check_output(Path(output), ".onnx", [Path(model or BUNDLED)])
    loaded, items, cases, case_groups = measure(source, model, masks, runtime, inputs, groups, progress)
    report = fit_all(loaded, cases, case_groups, settings)
    spec = replace(loaded.spec, passes=loaded.passes, calibration=report.calibration)
    if runtime.adaptive and loaded.passes > 1:
        early_exit, first_passes = _first_passes(loaded, items, inputs, progress)
        if early_exit is None or objection(early_exit):
            log.warning("Every image will get all passes: %s.", objection(early_exit))
        else:
            judged = [as_adaptive(*pair, early_exit) for pair in zip(first_passes, cases, strict=True)]
            report.adaptive = fit_all(loaded, judged, case_groups, settings, on_entropy=True)
        spec = replace(
            spec, early_exit=early_exit, adaptive_calibration=report.adaptive and report.adaptive.calibration
        )
    ModelFile(loaded.file.proto, spec).write(Path(output))
    return report

"""The API behind `uctk calibrate`."""

import dataclasses
import logging
from pathlib import Path

from msgspec.structs import replace

from uctk.adaptive import measure_shortcut, objection
from uctk.calibrate.adaptive import as_adaptive
from uctk.calibrate.cases import Case, collect
from uctk.calibrate.fit import Findings, fit_all
from uctk.duplicates import independent_groups
from uctk.errors import UctkError
from uctk.io.discover import warn_of_unpaired
from uctk.io.files import PathLike, check_output
from uctk.io.masks import Labelling, parse_values
from uctk.io.modelfile import BUNDLED, ModelFile
from uctk.io.sample import sample_frames
from uctk.io.scans import format_of
from uctk.labels.attach import discover_labelled
from uctk.parallel import Progress, silent
from uctk.predict import Model
from uctk.records import Array, Item
from uctk.runtime.plan import OUTPUTS
from uctk.settings import CalibrateSettings, GroupSettings, InputSettings, RuntimeSettings
from uctk.spec import Shortcut, Spec

log = logging.getLogger(__name__)

_SHORTCUT_FRAMES = 128


def _inputs(source: PathLike, masks: PathLike | None, inputs: InputSettings, spec: Spec) -> list[Item]:
    items = discover_labelled(source, inputs, masks, spec.channels, spec.classes).items
    warn_of_unpaired(items)
    return [item for item in items if item.labelled]


def _cases(model: Model, items: list[Item], inputs: InputSettings, progress: Progress) -> list[Case]:
    labelling = Labelling(len(model.spec.classes), parse_values(inputs.mask_values), model.spec.classes)
    return collect(model, items, inputs.stride, labelling, progress)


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


def _glanced(
    loaded: Model, items: list[Item], inputs: InputSettings, progress: Progress
) -> tuple[Shortcut | None, list[Case]]:
    """The short cut on these inputs, and their cases after one pass without dropout."""
    spec = loaded.spec
    if any(format_of(item.name) == "nifti" for item in items):
        raise UctkError("Volumes always get all passes. Leave out --adaptive.")
    grids = sample_frames(items, _SHORTCUT_FRAMES, spec.channels, spec.size, spec.spacing)
    one = Model(loaded.file, replace(loaded.settings, passes=1), concurrent=True, outputs=OUTPUTS)
    one.plan = dataclasses.replace(one.plan, plain=True)
    return measure_shortcut(loaded.file, loaded.passes, grids), _cases(one, items, inputs, progress)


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
) -> Findings:
    """Write a copy of a model with fits to a labelled folder that it was not trained on."""
    check_output(Path(output), ".onnx", [Path(model or BUNDLED)])
    loaded, items, cases, case_groups = measure(source, model, masks, runtime, inputs, groups, progress)
    findings = fit_all(loaded, cases, case_groups, settings)
    spec = replace(loaded.spec, passes=loaded.passes, calibration=findings.calibration)
    if runtime.adaptive and loaded.passes > 1:
        shortcut, glanced = _glanced(loaded, items, inputs, progress)
        if shortcut is None or objection(shortcut):
            log.warning("Every image will get all passes: %s.", objection(shortcut))
        else:
            judged = [as_adaptive(*pair, shortcut) for pair in zip(glanced, cases, strict=True)]
            findings.adaptive = fit_all(loaded, judged, case_groups, settings, on_entropy=True)
        spec = replace(
            spec, shortcut=shortcut, adaptive_calibration=findings.adaptive and findings.adaptive.calibration
        )
    ModelFile(loaded.file.proto, spec).write(Path(output))
    return findings

"""The API behind `uctk calibrate`."""

from pathlib import Path

from msgspec.structs import replace

from uctk.calibrate.cases import Case, collect
from uctk.calibrate.fit import Findings, fit_all
from uctk.duplicates import independent_groups
from uctk.io.discover import warn_of_unpaired
from uctk.io.files import PathLike, check_output
from uctk.io.masks import Labelling, parse_values
from uctk.io.modelfile import BUNDLED, ModelFile
from uctk.labels.attach import discover_labelled
from uctk.parallel import Progress, silent
from uctk.predict import Model
from uctk.records import Array
from uctk.runtime.plan import OUTPUTS
from uctk.settings import CalibrateSettings, GroupSettings, InputSettings, RuntimeSettings


def measure(
    source: PathLike,
    model: PathLike | None,
    masks: PathLike | None = None,
    runtime: RuntimeSettings = RuntimeSettings(),
    inputs: InputSettings = InputSettings(),
    groups: GroupSettings = GroupSettings(),
    progress: Progress = silent,
) -> tuple[Model, list[Case], Array]:
    """The model without any earlier calibration, its cases, and each case's group."""
    read = ModelFile.read(model)
    loaded = Model(
        ModelFile(read.proto, replace(read.spec, calibration=None)), runtime, concurrent=True, outputs=OUTPUTS
    )
    items = discover_labelled(source, inputs, masks, read.spec.channels, read.spec.classes).items
    warn_of_unpaired(items)
    items = [item for item in items if item.labelled]
    group = independent_groups(items, groups, progress)
    labelling = Labelling(len(read.spec.classes), parse_values(inputs.mask_values), read.spec.classes)
    cases = collect(loaded, items, inputs.stride, labelling, progress)
    return loaded, cases, group[[case.item for case in cases]]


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
    loaded, cases, case_groups = measure(source, model, masks, runtime, inputs, groups, progress)
    findings = fit_all(loaded, cases, case_groups, settings)
    spec = replace(loaded.spec, passes=loaded.passes, calibration=findings.calibration)
    ModelFile(loaded.file.proto, spec).write(Path(output))
    return findings

"""Stores in a model the threshold that an audit learned, for the next archive."""

import math
from pathlib import Path

from msgspec.structs import replace

from uctk.calibrate.guarantee import CONFIDENCE
from uctk.core.calibration import Calibration, QualityFit
from uctk.core.errors import UctkError
from uctk.core.model_file import BUNDLED, ModelFile
from uctk.core.output_file import check_output, output_file
from uctk.settings import CalibrateSettings

STORABLE_SCORES = ("segment_entropy", "predicted_dice")


def _audited(fit: QualityFit | None, score: str, threshold: float, decisions: int) -> QualityFit:
    fit = fit or QualityFit("segment_entropy", (), (), None, "segment_entropy", None, 0)
    fit = replace(fit, cases=decisions, basis="audit")
    # A stored threshold is exclusive, and an audit's includes the mask that lies on it.
    if score == "segment_entropy":
        return replace(fit, accept_on="segment_entropy", threshold=math.nextafter(threshold, math.inf))
    if not fit.weights:
        raise UctkError("This model predicts no Dice for some class, so it cannot take a threshold on that.")
    return replace(fit, accept_on="predicted_dice", threshold=math.nextafter(threshold, -math.inf))


def store_audit_threshold(
    model: Path | None,
    output: Path,
    model_hash: str,
    score: str,
    threshold: float,
    risk: float,
    decisions: int,
) -> None:
    """Write a copy of a model in which masks at `threshold`, or on its good side, are `ok`.

    The threshold holds for every class, and is marked as not certified. The other fits stay.
    """
    source = model or BUNDLED
    check_output(output, ".onnx", "audit", [source])
    if score not in STORABLE_SCORES:
        raise UctkError(f"A model takes a threshold on {' or '.join(STORABLE_SCORES)}, and not on {score}.")
    file = ModelFile.read(model)
    if file.hash != model_hash:
        raise UctkError(f"{source} is not the model that made the audited masks. Name that one with --model.")
    spec = file.spec
    calibration = spec.calibration
    if calibration is None or calibration.graph_hash != file.graph_hash:
        min_dice = CalibrateSettings().min_dice
        calibration = Calibration(file.graph_hash, spec.draws, 1.0, min_dice, risk, CONFIDENCE, {}, None)
    fits = {
        name: _audited(calibration.quality.get(name), score, threshold, decisions) for name in spec.classes
    }
    with output_file(output, "audit"):
        audited = replace(calibration, risk=risk, quality=fits)
        ModelFile(file.proto, replace(spec, calibration=audited)).write(output)

"""What `uctk calibrate` stores in a model."""

from pathlib import Path
from typing import Literal

import msgspec

from uctk.core.errors import UctkError
from uctk.core.versions import Record, check_version

FILE_FORMAT_VERSION = 1
PREDICTIONS = "predictions"
"""The `graph_hash` of a fit to saved predictions, which has no model."""


class QualityFit(Record, frozen=True, omit_defaults=True):
    """How one class's scores become a predicted Dice and a decision."""

    score: str
    """The score that ranks masks, or `combination`."""
    inputs: tuple[str, ...]
    weights: tuple[float, ...]
    """The intercept, then one weight for each input, on the logit of Dice. Empty if no Dice is predicted."""
    interval: tuple[float, float] | None
    """Bounds of the 90% interval in units of sqrt(d (1 - d)), where d is the predicted Dice."""
    accept_on: Literal["segment_entropy", "predicted_dice"]
    threshold: float | None
    """Masks on the good side of this are accepted. None leaves the default rule."""
    cases: int
    """Independent cases that the threshold was tested on, or an audit's decisions."""
    basis: Literal["certified", "uncertified", "audit"] = "certified"
    """All three are applied. `uncertified` is the strictest at hand after a calibration that proved
    nothing, and `audit` was learned on one archive and is not certified for any other."""

    @property
    def is_certified(self) -> bool:
        return self.threshold is not None and self.basis == "certified"


class RangeFit(Record, frozen=True):
    """For each measurement of one class: what 90% of |ln(true / measured)| stay under, per unit of doubt."""

    main: dict[str, float]
    minor: dict[str, float]
    """For segments far smaller than their frame's largest. Many are stray pieces of a larger object."""


class OodReference(Record, frozen=True):
    """Statistics of the reference images, as little-endian float32. No image is among them."""

    method: Literal["mahalanobis", "spectral"]
    threshold: float
    arrays: dict[str, bytes]


class Calibration(Record, frozen=True, omit_defaults=True):
    """A fit to labelled data, valid only for the graph and passes that it names."""

    graph_hash: str
    passes: int
    """Dropout draws, or folders of predictions."""
    temperature: float
    min_dice: float
    risk: float
    confidence: float
    quality: dict[str, QualityFit]
    ood: OodReference | None
    views: bool = False
    """Whether it is for runs with `--views`."""
    ranges: dict[str, RangeFit] = {}

    def unproven(self) -> "Calibration":
        """The same checks, with no guarantee."""
        fits = {name: msgspec.structs.replace(fit, basis="uncertified") for name, fit in self.quality.items()}
        return msgspec.structs.replace(self, quality=fits)


class CalibrationFile(Record, frozen=True, kw_only=True):
    """A fit to saved predictions, as JSON."""

    format_version: int = FILE_FORMAT_VERSION
    classes: tuple[str, ...]
    calibration: Calibration

    def write(self, path: Path) -> None:
        from uctk.core.files import write_bytes  # `--help` loads this module, and need not load that.

        write_bytes(path, msgspec.json.format(msgspec.json.encode(self)))

    @staticmethod
    def read(path: Path) -> "CalibrationFile":
        text = path.read_bytes()
        try:
            fields = msgspec.json.decode(text, type=dict)
            if "format_version" in fields:
                check_version(fields["format_version"], FILE_FORMAT_VERSION, path)
            return msgspec.json.decode(text, type=CalibrationFile)
        except msgspec.DecodeError as error:
            raise UctkError(f"{path} is not a file from `uctk calibrate --predictions`: {error}") from error

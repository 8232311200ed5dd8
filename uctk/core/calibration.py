"""What `uctk calibrate` stores in a model."""

from typing import Literal

from uctk.core.versions import Record


class QualityFit(Record, frozen=True):
    """How one class's scores become a predicted Dice and a decision."""

    score: str
    """The score that ranks masks, or `combination`."""
    inputs: tuple[str, ...]
    weights: tuple[float, ...]
    """The intercept, then one weight for each input, on the logit of Dice."""
    interval: tuple[float, float] | None
    """Bounds of the 90% interval in units of sqrt(d (1 - d)), where d is the predicted Dice."""
    accept_on: Literal["segment_entropy", "predicted_dice"]
    threshold: float | None
    """Masks on the good side of this are accepted. None where nothing could be certified."""
    cases: int
    """Independent cases that the threshold was tested on."""


class OodReference(Record, frozen=True):
    """Statistics of the reference images, as little-endian float32. No image is among them."""

    method: Literal["mahalanobis", "spectral"]
    threshold: float
    arrays: dict[str, bytes]


class Calibration(Record, frozen=True):
    """A fit to labelled data, valid only for the graph and passes that it names."""

    graph_hash: str
    passes: int
    temperature: float
    min_dice: float
    risk: float
    confidence: float
    quality: dict[str, QualityFit]
    ood: OodReference | None

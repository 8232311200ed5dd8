"""What a calibration promises."""

from typing import Annotated, Literal

from uctk.settings.base import Fraction, Settings


class CalibrateSettings(Settings, frozen=True):
    heading = "The promise"

    min_dice: Annotated[Fraction, "A mask with a lower Dice is bad."] = 0.7
    risk: Annotated[Fraction, "The share of bad masks allowed among the accepted."] = 0.1
    ood: Annotated[
        Literal["mahalanobis", "spectral", "none"], "How out-of-distribution images are found."
    ] = "mahalanobis"

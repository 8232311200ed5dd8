"""How a network becomes a model file."""

from typing import Annotated

from uctk.core.spec import DropoutSites, Precision
from uctk.settings.base import (
    DEFAULT_DROPOUT,
    DEFAULT_PASSES,
    DEFAULT_SIZE,
    Passes,
    Positive,
    Rate,
    Seed,
    Settings,
    Size,
)


class ExportSettings(Settings, frozen=True):
    """None means: as the checkpoint says, or the default where it does not."""

    arch: Annotated[str | None, "smp architecture. Default: found from the weights."] = None
    encoder: Annotated[str | None, "smp encoder name. A bare state dict needs it."] = None
    arch_options: Annotated[str | None, "Other arguments of the smp model, as JSON."] = None
    size: Annotated[Size | None, f"Model grid: N or HEIGHT,WIDTH. Default: {DEFAULT_SIZE}."] = None
    mean: Annotated[tuple[float, ...] | None, "Channel means on a scale of 0 to 1. Default: ImageNet's."] = (
        None
    )
    std: Annotated[tuple[Positive, ...] | None, "Channel standard deviations, likewise."] = None
    grey: Annotated[bool, "Turn colour images grey before a three-channel network."] = False
    classes: Annotated[tuple[str, ...] | None, "Names of the foreground classes."] = None
    dropout: Annotated[Rate | None, f"Channel dropout rate. Default: {DEFAULT_DROPOUT}."] = None
    dropout_sites: Annotated[DropoutSites | None, "Where dropout acts. Default: bottleneck."] = None
    passes: Annotated[
        Passes | None, f"Dropout passes for each member and flip. Default: {DEFAULT_PASSES}."
    ] = None
    flips: Annotated[bool | None, "Mirror half of the passes left to right. Default: as a run's model."] = (
        None
    )
    seed: Annotated[Seed, "Seed of the dropout masks."] = 0
    precision: Annotated[Precision, "int8 needs --images."] = "fp32"
    images: Annotated[
        str | None, "Typical images: they calibrate int8, and check precisions and --adaptive."
    ] = None

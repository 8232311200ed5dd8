"""Which inputs are taken, and how their masks are read."""

from typing import Annotated, Literal

from uctk.settings.base import Count, Settings


class InputSettings(Settings, frozen=True):
    heading = "Reading inputs and labels"

    mask_suffix: Annotated[
        tuple[str, ...], "More name endings that mark a mask beside its image, such as _seg."
    ] = ()
    mask_values: Annotated[
        tuple[str, ...], "Grey level or #rrggbb colour of each label in the masks, background first."
    ] = ()
    label_map: Annotated[
        tuple[str, ...] | None,
        "What a label's name, value or colour counts as, such as cyst=lesion,muscle=background,3=ignore. "
        "* stands for every other label.",
    ] = None
    unpaired: Annotated[
        Literal["empty", "skip"] | None,
        "An image with no mask file shows nothing (empty), or is left out (skip). By default "
        "evaluate and calibrate do not compare it, and train stops.",
    ] = None
    unreviewed: Annotated[
        Literal["skip", "accept"] | None,
        "A label that a model made and nobody changed is left out (skip), or is truth because a person "
        "has checked it (accept). By default it stops the run.",
    ] = None
    stride: Annotated[Count, "Take every Nth frame of a clip."] = 1
    files: Annotated[str | None, "A table whose `path` column lists the only inputs to take."] = None

"""Which inputs are taken, and how their masks are read."""

from typing import Annotated, Literal

from uctk.settings.base import Count, Settings


class InputSettings(Settings, frozen=True):
    heading = "Reading inputs and labels"

    mask_suffix: Annotated[
        tuple[str, ...], "More name endings that mark a mask beside its image, such as _seg."
    ] = ()
    mask_pattern: Annotated[
        tuple[str, ...] | None,
        "How masks are named, in place of the usual prefixes and endings: roi_* or, where the images' "
        "names change too, bus_*=roi_*.",
    ] = None
    mask_values: Annotated[
        tuple[str, ...], "Grey level or #rrggbb colour of each label in the masks, background first."
    ] = ()
    label_map: Annotated[
        tuple[str, ...] | None,
        "What a label's name, value or colour counts as, such as cyst=lesion,muscle=background,3=ignore. "
        "* stands for every other label.",
    ] = None
    outlines: Annotated[
        Literal["fill", "keep"] | None,
        "A mask that is a thin closed line is filled, or kept as it is. By default it stops the run.",
    ] = None
    unpaired: Annotated[
        Literal["empty", "skip"] | None,
        "An image with no mask file shows nothing (empty), or is left out (skip), as is one whose mask "
        "has the wrong size. By default evaluate and calibrate do not compare it, and train stops.",
    ] = None
    unreviewed: Annotated[
        Literal["skip", "accept"] | None,
        "A label that a model made and nobody changed is left out (skip), or is truth because a person "
        "has checked it (accept). By default it stops the run.",
    ] = None
    stride: Annotated[Count, "Take every Nth frame of a clip."] = 1
    files: Annotated[str | None, "A table whose `path` column lists the only inputs to take."] = None

"""Converting labels, and the steps of a labelling project."""

from typing import Annotated, Literal

from uctk.settings.base import (
    Count,
    LabelFormat,
    Seed,
    Settings,
)
from uctk.settings.training import Augmentations, BufferSize, Keep, TrainSettings

ShapeKind = Literal["masks", "polygons", "boxes"]


class RetrainSettings(TrainSettings, frozen=True):
    """Training in a labelling project."""

    annotator: Annotated[Literal["segmenter", "yolo"], "`yolo` needs the yolo extra, which is AGPL."] = (
        "segmenter"
    )
    yolo_scale: Annotated[Literal["n", "s", "m", "l", "x"], "The size of YOLOv8."] = "n"
    augment: Augmentations = ("scanner", "ultrasound")
    keep: Keep = "best"
    buffer_size: BufferSize = 0


class ProposeSettings(Settings, frozen=True):
    heading = "Choosing the batch"

    size: Annotated[Count, "Images in the batch."] = 100
    to: Annotated[LabelFormat, "The format of the reviewers' tool."] = "cvat"
    shapes: Annotated[ShapeKind | None, "Default: masks, or boxes where reviewers have drawn only boxes."] = (
        None
    )
    select: Annotated[
        Literal["random", "uncertainty"], "`uncertainty` takes doubtful images that are unlike each other."
    ] = "random"
    candidates: Annotated[Count, "With `uncertainty`, the images weighed for each that is taken."] = 10
    per_clip: Annotated[Count, "The most frames from one clip or patient."] = 3
    near_duplicates: Annotated[bool, "Also take images that repeat one in the project."] = False
    seed: Annotated[Seed, "Seed of the choice."] = 0


class ImportSettings(Settings, frozen=True):
    heading = "What counts as reviewed"

    files: Annotated[
        str | None, "A table whose `path` column lists the images that were reviewed, with any `decision`."
    ] = None
    accept: Annotated[bool, "A person has checked the proposals that came back unchanged."] = False
    revert: Annotated[bool, "Let the proposal or an earlier label replace a later one."] = False


class ConvertSettings(Settings, frozen=True):
    heading = "Converting"

    shapes: Annotated[ShapeKind | None, "Redraw the shapes. Default: each stays what it is."] = None
    images: Annotated[str | None, "The folder of the images, if it is not found by itself."] = None
    classes: Annotated[tuple[str, ...], "Names for the numbers in masks or YOLO files that have none."] = ()
    copy_images: Annotated[bool, "Put the images beside the labels."] = True
    take: Annotated[
        Literal["accepted", "fix"] | None,
        "From a scored folder: the certified, accepted and corrected masks (the default), or those to fix.",
    ] = None
    encoding: Annotated[str | None, "That of the JSON or XML files, such as gbk. Default: UTF-8."] = None

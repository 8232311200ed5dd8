"""What a run flags and what it writes."""

from typing import Annotated

from msgspec import Meta

from uctk.core.errors import UctkError
from uctk.settings.base import (
    LabelFormat,
    Settings,
    Share,
)

DEFAULT_REVIEW_ENTROPY = 0.2


class ReviewSettings(Settings, frozen=True):
    heading = "Flagging masks"

    review_above: Annotated[
        Annotated[float, Meta(ge=0, le=0.7)] | None,
        f"Flag masks whose segment entropy, in nats, is above this. Default: the model's "
        f"certified threshold if it has one, else {DEFAULT_REVIEW_ENTROPY}.",
    ] = None
    review_share: Annotated[
        Share | None, "Flag this share of each class's masks, highest segment entropy first."
    ] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.review_above is not None and self.review_share is not None:
            raise UctkError("Give either review-above or review-share, not both.")

    @property
    def sets_a_rule(self) -> bool:
        return self.review_above is not None or self.review_share is not None


class PredictionSettings(Settings, frozen=True):
    heading = "With --predictions"

    classes: Annotated[
        tuple[str, ...], "Names of the foreground classes. Default: nnU-Net's own, or numbers."
    ] = ()
    stretch: Annotated[bool, "Maps of another size cover the whole image, and are resized to it."] = False
    calibration: Annotated[str | None, "The file that `uctk calibrate --predictions` wrote."] = None


class SpacingSettings(Settings, frozen=True):
    heading = "Sizes in millimetres"

    spacing: Annotated[
        str | float | None,
        "A pixel's side in mm, or HEIGHTxWIDTH, for inputs that state none. Or a table with a `path` "
        "column and a column of spacings.",
    ] = None
    spacing_column: Annotated[str, "The name of that column."] = "spacing"


class OutputSettings(Settings, frozen=True):
    heading = "What is written"

    report: Annotated[bool, "Write report.html and the previews that it shows."] = True
    dicom_seg: Annotated[bool, "Also write the masks of DICOM inputs as DICOM SEG."] = False
    seg_keep_patient: Annotated[
        bool, "Copy the patient and study into each DICOM SEG, so that a PACS files it with its source."
    ] = False
    export_review: Annotated[LabelFormat | None, "Write the `review` images for a labelling tool too."] = None
    overwrite: Annotated[
        bool, "Replace results of other inputs, models or settings. Your own files and edits stay."
    ] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.seg_keep_patient and not self.dicom_seg:
            raise UctkError("seg-keep-patient needs dicom-seg.")

"""What a run flags and what it writes."""

from typing import Annotated, Literal

from msgspec import Meta

from uctk.core.errors import UctkError
from uctk.settings.base import (
    LabelFormat,
    NonNegative,
    Settings,
    Share,
)

DEFAULT_REVIEW_ENTROPY = 0.2
DEFAULT_REVIEW_SHARE = 0.1
_MOST_SEGMENT_ENTROPY = 0.7

Score = Literal[
    "segment_entropy",
    "image_entropy",
    "mutual_information",
    "soft_dice",
    "pairwise_dice",
    "predicted_dice",
    "ood_score",
]


class ReviewSettings(Settings, frozen=True):
    heading = "Flagging masks"

    review_above: Annotated[
        NonNegative | None,
        f"Flag masks whose score is above this. Default: the model's certified threshold if it has one, "
        f"else a segment entropy of {DEFAULT_REVIEW_ENTROPY} nats.",
    ] = None
    review_share: Annotated[Share | None, "Flag this share of each class's masks, worst score first."] = None
    review_on: Annotated[
        Score | None,
        f"The score that flags and ranks masks, in place of segment entropy. With no limit or share given, "
        f"its worst {DEFAULT_REVIEW_SHARE:.0%} are flagged.",
    ] = None
    review_below: Annotated[Share | None, "With --review-on a Dice score: flag masks under this."] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        limits = {"above": self.review_above, "below": self.review_below, "share": self.review_share}
        given = [f"review-{name}" for name, limit in limits.items() if limit is not None]
        if len(given) > 1:
            raise UctkError(f"Give either {given[0]} or {given[1]}, not both.")
        if self.review_above is not None and self.sign < 0:
            raise UctkError(f"A high {self.score} is good. Give review-below or review-share.")
        if self.review_below is not None and self.sign > 0:
            raise UctkError(f"A low {self.score} is good. Give review-above, or review-on a Dice score.")
        if self.score == "segment_entropy" and (self.review_above or 0) > _MOST_SEGMENT_ENTROPY:
            raise UctkError(
                f"review-above cannot be {self.review_above}: segment entropy is at most ln 2, or 0.693."
            )

    @property
    def score(self) -> Score:
        return self.review_on or "segment_entropy"

    @property
    def sign(self) -> int:
        """Times this, a higher score is worse."""
        return -1 if self.score.endswith("dice") else 1

    @property
    def limit(self) -> float | None:
        return self.review_above if self.sign > 0 else self.review_below

    @property
    def share(self) -> float | None:
        """Only segment entropy has a default limit. The scales of the others differ between models."""
        if self.review_share is None and self.limit is None and self.score != "segment_entropy":
            return DEFAULT_REVIEW_SHARE
        return self.review_share

    @property
    def sets_a_rule(self) -> bool:
        return self.review_on is not None or self.limit is not None or self.share is not None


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


class BreakdownSettings(Settings, frozen=True):
    heading = "Groups"

    by: Annotated[
        Annotated[tuple[str, ...], Meta(min_length=1)],
        "folder, DICOM's scanner or month, or a column of --table. Several make a group of each combination.",
    ] = ("folder",)
    table: Annotated[str | None, "A table with a `path` column and the columns named in --by."] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.table and self.by == ("folder",):
            raise UctkError("Name the table's column with --by.")

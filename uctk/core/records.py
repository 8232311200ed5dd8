"""What a model gives: its outputs, and the scores, rows and segments made from them."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
UInt8Array = NDArray[np.uint8]
Box = tuple[int, int, int, int]
"""Left, top, right, bottom, in pixels. Right and bottom are exclusive."""
Status = Literal["ok", "review", "empty", "error"]
STATUSES: tuple[Status, ...] = ("review", "empty", "error", "ok")
"""In the order of the ranked list."""
IGNORE = 255
"""The label of a pixel that no metric or loss may count."""
SIZES = ("long_axis", "short_axis", "perimeter", "area")
"""What is measured of a segment."""
Unit = Literal["px", "mm"]


def size_column(name: str, unit: Unit) -> str:
    return "area_mm2" if (name, unit) == ("area", "mm") else f"{name}_{unit}"


SIZE_COLUMNS = {size_column(name, unit): name for unit in get_args(Unit) for name in SIZES}


def _with_class_column(record: object) -> dict[str, Any]:
    return {"class" if name == "class_name" else name: value for name, value in vars(record).items()}


@dataclass
class Scores:
    """How far one class's mask can be trusted. Entropies are in nats; None means undefined."""

    class_name: str
    segment_entropy: float | None = None
    image_entropy: float | None = None
    mutual_information: float | None = None
    soft_dice: float | None = None
    pairwise_dice: float | None = None
    area_fraction: float | None = None
    """The share of the model's input that has this class."""
    main_part: float | None = None
    """The share of the mask that lies in each frame's largest connected part."""
    off_centre: float | None = None
    """The squared sideways offset of its centroid, in widths. Sonographers centre their target."""
    predicted_dice: float | None = None
    predicted_dice_low: float | None = None
    predicted_dice_high: float | None = None
    ood_score: float | None = None
    passes: int | None = None
    """Those that were run, flips and members included."""
    status: Status = "review"
    reason: str = ""

    def to_dict(self) -> dict[str, Any]:
        """Under the names of the columns of scores.csv."""
        return _with_class_column(self)


@dataclass
class Row(Scores):
    """A line of scores.csv."""

    path: str = ""
    frame: int | None = None
    area_px: int | None = None
    area_mm2: float | None = None
    volume_mm3: float | None = None
    mask: str | None = None
    entropy: str | None = None
    true_px: int | None = None
    dice: float | None = None
    iou: float | None = None
    precision: float | None = None
    recall: float | None = None
    hd95_px: float | None = None
    hd95_mm: float | None = None
    mask_hash: str | None = None
    """Of this class's pixels."""
    image_hash: str | None = None
    """Of the input's bytes."""
    slices: int | None = None
    preview_slice: int | None = None
    rule_status: Status | None = None
    """What the rule says, where a person's decision or an audit may have changed `status`."""
    priority: float | None = None
    """Ranks the row where the usual scores do not, as under `--review-on`."""

    @property
    def key(self) -> str:
        """Names this very mask of this very image."""
        return json.dumps([self.path, self.frame, self.class_name, self.mask_hash, self.image_hash])

    @property
    def doubt(self) -> float:
        """What ranks the rows of one status, highest first."""
        if self.priority is not None:
            return self.priority
        if self.predicted_dice is not None:
            return 1 - self.predicted_dice
        return self.segment_entropy or 0


@dataclass(frozen=True)
class Segment:
    """One connected component. The box is in the input's own pixels, or voxel indices."""

    class_name: str
    x: int
    y: int
    width: int
    height: int
    area_px: int
    mean_entropy: float | None
    area_mm2: float | None = None
    z: int | None = None
    depth: int | None = None
    volume_mm3: float | None = None
    long_axis_px: float | None = None
    """Its longest diameter. In a volume, the three lengths are those in the slice where it is largest."""
    short_axis_px: float | None = None
    """Its width at right angles to the long axis."""
    perimeter_px: float | None = None
    """The length of its outer edge."""
    long_axis_mm: float | None = None
    short_axis_mm: float | None = None
    perimeter_mm: float | None = None
    range_factors: Mapping[str, float] | None = field(default=None, hash=False)
    """From a calibration, for each of SIZES: nine times in ten, the truth is within this factor."""

    def size(self, name: str, unit: Unit) -> Any:
        return getattr(self, size_column(name, unit))

    @property
    def ranges(self) -> dict[str, tuple[float, float]]:
        """The 90% range of each size that has one, by its name, such as `long_axis_mm`."""
        factors = self.range_factors or {}
        return {
            column: (value / factors[name], value * factors[name])
            for column, name in SIZE_COLUMNS.items()
            if name in factors and (value := getattr(self, column)) is not None
        }

    def to_dict(self) -> dict[str, Any]:
        """Under the names of the columns of segments.csv."""
        values = _with_class_column(self)
        del values["range_factors"]
        for column, (low, high) in self.ranges.items():
            values[f"{column}_low"] = low
            values[f"{column}_high"] = high
        return values


@dataclass
class ModelOutputs:
    """The graph's outputs for one frame, at the model's input size."""

    probabilities: Array
    """(K, h, w), background first: the mean over passes."""
    entropy: Array
    """(h, w): the entropy of that mean."""
    mutual_information: Array
    """A scalar: the mean over the input."""
    overlap: Array
    """(K - 1, P, P): pixels that two passes both give to a class."""
    features: Array | None = field(default=None, repr=False)
    """(D,): statistics of the encoder's maps."""
    gram: Array | None = field(default=None, repr=False)
    """(C, C): the Gram matrix of the decoder's last map, in the first pass."""

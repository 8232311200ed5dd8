"""What a model is. The same spec is stored in checkpoints and in ONNX files."""

from typing import Any, Literal

import msgspec

from uctk.core.calibration import Calibration
from uctk.core.errors import UctkError
from uctk.core.versions import Record, check_version

FORMAT_VERSION = 1

DropoutSites = Literal["bottleneck", "skips", "segnet"]
Precision = Literal["fp32", "fp16", "int8"]


def default_classes(count: int) -> tuple[str, ...]:
    return ("foreground",) if count == 1 else tuple(f"class_{k}" for k in range(1, count + 1))


def imagenet_statistics(channels: int) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Mean and standard deviation. Inputs that are not RGB get the average of the three."""
    if channels == 3:
        return (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
    return (0.449,) * channels, (0.226,) * channels


class Member(Record, frozen=True):
    """One smp network, with the normalisation of its input on a scale of 0 to 1."""

    arch: str
    encoder: str
    in_channels: int
    logits: int
    mean: tuple[float, ...]
    std: tuple[float, ...]
    options: dict[str, Any] = {}


class EarlyExit(Record, frozen=True):
    """How one pass without dropout compares with `passes` of them, on typical images."""

    passes: int
    low: float
    high: float
    """Bounds on the segment entropy of all passes, as multiples of that of the one."""
    mask_dice: float


class Spec(Record, frozen=True, kw_only=True):
    format_version: int = FORMAT_VERSION
    members: tuple[Member, ...]
    classes: tuple[str, ...]
    """Names of the foreground classes. Label 0 is background and label k is classes[k - 1]."""
    channels: int
    size: tuple[int, int]
    """Height and width of the model's grid."""
    spacing: float | None = None
    """Millimetres per grid pixel. If set, scans of known spacing are cropped, not stretched."""
    dropout: float
    dropout_sites: DropoutSites = "bottleneck"
    dropout_width: int = 0
    """Columns of the graph's `dropout` input: the channels of all sites of all members."""
    passes: int = 1
    """Dropout draws for each member and flip."""
    flips: bool = False
    seed: int = 0
    precision: Precision = "fp32"
    calibration: Calibration | None = None
    early_exit: EarlyExit | None = msgspec.field(default=None, name="shortcut")
    adaptive_calibration: Calibration | None = None
    """The fit for runs that take the short cut."""
    provenance: dict[str, Any] = {}

    @property
    def views(self) -> int:
        """Passes that each dropout draw yields."""
        return len(self.members) * (2 if self.flips else 1)

    def to_json(self) -> str:
        return msgspec.json.encode(self).decode()

    @staticmethod
    def from_json(text: str, source: object) -> "Spec":
        try:
            version = msgspec.json.decode(text, type=dict).get("format_version")
            check_version(version, FORMAT_VERSION, source)
            return msgspec.json.decode(text, type=Spec)
        except msgspec.DecodeError as error:
            raise UctkError(f"{source} has damaged metadata: {error}") from error

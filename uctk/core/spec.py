"""What a model is. The same spec is stored in checkpoints and in ONNX files."""

from typing import Any, Literal

import msgspec

from uctk.core.calibration import Calibration
from uctk.core.errors import UctkError
from uctk.core.versions import Record, check_version

FORMAT_VERSION = 2

DropoutSites = Literal["bottleneck", "skips", "segnet"]
Precision = Literal["fp32", "fp16", "int8"]
Resize = Literal["area", "bilinear", "bicubic", "nearest", "pool"]
Padding = Literal["none", "centre", "corner"]
Normalise = Literal["fixed", "zscore", "minmax"]
Step = Literal["pad", "clahe", "normalise"]

CLAHE_LIMIT = 2.0


def default_classes(count: int) -> tuple[str, ...]:
    return ("foreground",) if count == 1 else tuple(f"class_{k}" for k in range(1, count + 1))


def imagenet_statistics(channels: int) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Mean and standard deviation. Inputs that are not RGB get the average of the three."""
    if channels == 3:
        return (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
    return (0.449,) * channels, (0.226,) * channels


class Preprocessing(Record, frozen=True):
    """How a frame is prepared, before a member's mean and std. The order is resize, pad, CLAHE, normalise."""

    resize: Resize = "area"
    """OpenCV's filters, and `pool` for torch's adaptive average pooling."""
    antialias: bool = False
    """Pillow's filters in their place. They widen when they shrink an image."""
    pad: Padding = "none"
    """Where a frame that keeps its aspect ratio lies. The rest is zero."""
    clahe: float = 0
    """The clip limit, on 8x8 tiles. 0 for none."""
    normalise: Normalise = "fixed"
    """`zscore` and `minmax` use each image's own statistics."""
    bgr: bool = False
    before_resize: tuple[Step, ...] = ()
    """Steps that act on the frame at its own size."""


class NetworkInput(Record, frozen=True):
    """The image that one network is given."""

    channels: int
    size: tuple[int, int]
    preprocessing: Preprocessing = Preprocessing()


class Member(Record, frozen=True):
    """One network, with the mean and std of its input on a scale of 0 to 1."""

    arch: str
    """smp's name for it, or the name of any other network's class or file."""
    encoder: str
    """Empty, unless it is an smp model."""
    in_channels: int
    logits: int
    mean: tuple[float, ...]
    std: tuple[float, ...]
    options: dict[str, Any] = {}
    input: NetworkInput | None = None
    """Only in an ensemble whose members differ in it."""

    @property
    def title(self) -> str:
        return f"{self.arch} on {self.encoder}" if self.encoder else self.arch


class DropoutLayer(Record, frozen=True):
    """One site's columns of the graph's `dropout` input."""

    width: int
    rate: float


class Split(Record, frozen=True):
    """Where the graph divides, by the names of its tensors."""

    shared: tuple[str, ...]
    """Worked out once for an image. All passes can go on from these."""
    deepest: tuple[str, ...]
    """The last map of each member's encoder, for each flip."""


class EarlyExit(Record, frozen=True):
    """How one pass without dropout compares with `passes` of them, on typical images."""

    passes: int
    low: float
    high: float
    """Bounds on the segment entropy of all passes, as multiples of that of the one."""
    mask_dice: float


class Region(Record, frozen=True):
    """Where `draws` passes can change anything, as measured on typical images."""

    draws: int
    level: float
    """A pixel is in doubt if the first pass gives the foreground more than this."""
    information_factor: float
    """Mutual information for each unit of doubt: of pixels with one pass, against sure ones with all."""


class Spec(Record, frozen=True, kw_only=True):
    format_version: int = FORMAT_VERSION
    members: tuple[Member, ...]
    classes: tuple[str, ...]
    """Names of the foreground classes. Label 0 is background and label k is classes[k - 1]."""
    channels: int
    size: tuple[int, int]
    """The input size: height and width."""
    spacing: float | None = None
    """Millimetres per input pixel. If set, scans of known spacing are cropped, not stretched."""
    preprocessing: Preprocessing = Preprocessing()
    dropout: float
    dropout_sites: DropoutSites | Literal["own", "named"] = "bottleneck"
    dropout_width: int = 0
    """Columns of the graph's `dropout` input: the channels of all sites of all members."""
    dropout_layers: tuple[DropoutLayer, ...] = ()
    """All those columns in order, where their rates differ."""
    draws: int = msgspec.field(default=1, name="passes")
    """Of the dropout masks. Each gives one pass for each member and flip."""
    flips: bool = False
    seed: int = 0
    precision: Precision = "fp32"
    split: Split | None = None
    calibration: Calibration | None = None
    early_exit: EarlyExit | None = msgspec.field(default=None, name="shortcut")
    adaptive_calibration: Calibration | None = None
    """The fit for runs that exit early."""
    region: Region | None = None
    """Set where passes on the doubtful part alone gave the results of passes on the whole image."""
    training_images: bytes = b""
    """Hashes of the images that it was trained on, of one width, end to end."""
    provenance: dict[str, Any] = {}

    @property
    def passes_per_draw(self) -> int:
        return len(self.members) * (2 if self.flips else 1)

    @property
    def passes(self) -> int:
        return self.draws * self.passes_per_draw

    def with_draws(self, draws: int) -> "Spec":
        return msgspec.structs.replace(self, draws=draws)

    def draws_for(self, passes: int | None) -> int:
        """The dropout draws that give so many passes in all, or the next number that can be run."""
        return self.draws if passes is None else -(-passes // self.passes_per_draw)

    @property
    def inputs(self) -> list[NetworkInput]:
        """The distinct images that the members are given."""
        return list(dict.fromkeys(map(self.member_input, range(len(self.members)))))

    def member_input(self, index: int) -> NetworkInput:
        return self.members[index].input or NetworkInput(self.channels, self.size, self.preprocessing)

    def member_planes(self, index: int) -> tuple[int, int | None]:
        return self.input_planes[self.inputs.index(self.member_input(index))]

    @property
    def input_planes(self) -> list[tuple[int, int | None]]:
        """Where each of `inputs` lies in the graph's `image`: its first plane, and its content plane.

        Their planes are stacked, each image in the top left corner. The maps of padded images cannot be
        pooled with those of others as they are. So in an ensemble whose inputs differ, a padded image is
        followed by a plane that starts with the left, top, width and height of its content.
        """
        inputs, first = self.inputs, 0
        planes: list[tuple[int, int | None]] = []
        for wanted in inputs:
            has_content_plane = len(inputs) > 1 and wanted.preprocessing.pad != "none"
            planes.append((first, first + wanted.channels if has_content_plane else None))
            first += wanted.channels + int(has_content_plane)
        return planes

    @property
    def input_shape(self) -> tuple[int, int, int]:
        """Of one image in the graph's `image`."""
        content_planes = sum(plane is not None for _, plane in self.input_planes)
        return sum(wanted.channels for wanted in self.inputs) + content_planes, *self.size

    @property
    def input_type(self) -> Literal["uint8", "float32"]:
        normalised = any(wanted.preprocessing.normalise != "fixed" for wanted in self.inputs)
        has_content_planes = any(plane is not None for _, plane in self.input_planes)
        return "float32" if normalised or has_content_planes else "uint8"

    @staticmethod
    def taking(wanted: NetworkInput) -> "Spec":
        """That of no model in particular, to prepare images with."""
        nobody = Member("", "", wanted.channels, 1, (), ())
        return Spec(
            members=(nobody,),
            classes=(),
            channels=wanted.channels,
            size=wanted.size,
            preprocessing=wanted.preprocessing,
            dropout=0,
        )

    def to_json(self) -> str:
        return msgspec.json.encode(self).decode()

    @staticmethod
    def from_json(text: str, source: object) -> "Spec":
        try:
            version = msgspec.json.decode(text, type=dict).get("format_version")
            check_version(version, FORMAT_VERSION, source)
            # Version 2 only added fields, and their defaults are what version 1 did.
            return msgspec.structs.replace(
                msgspec.json.decode(text, type=Spec), format_version=FORMAT_VERSION
            )
        except msgspec.DecodeError as error:
            raise UctkError(f"{source} has damaged metadata: {error}") from error

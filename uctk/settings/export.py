"""How a network becomes a model file."""

from typing import Annotated, Literal

from msgspec import Meta

from uctk.core.spec import CLAHE_LIMIT, Normalise, Precision, Resize, Step
from uctk.settings.base import (
    DEFAULT_DROPOUT,
    DEFAULT_PASSES,
    DEFAULT_SIZE,
    Count,
    Passes,
    Positive,
    Rate,
    Seed,
    Settings,
    Size,
)

Network = Annotated[
    str | None, "pkg.module:factory or file.py:factory, which builds the network for a state dict."
]
Trust = Annotated[bool, "Allow a source that runs code when loaded: a pickled model, or TorchScript."]

PREPROCESSING = (
    *("size", "resize", "antialias", "pad", "pad_at", "clahe", "clahe_limit"),
    *("normalise", "mean", "std", "grey", "bgr", "before_resize"),
)
WHOLE_MODEL = ("classes", "passes", "flips", "seed", "precision", "int8_weights")
"""The other settings may differ between the members of an ensemble."""


class ExportSettings(Settings, frozen=True):
    """None means: as the source says, or the default where it does not."""

    heading = "The network"
    headings = {
        **dict.fromkeys((*PREPROCESSING, "match"), "Preprocessing, as the network was trained"),
        **dict.fromkeys(("dropout", "dropout_sites", "dropout_at", "passes", "flips", "seed"), "Passes"),
        **dict.fromkeys(("precision", "int8_weights", "images"), "Precision"),
    }

    arch: Annotated[str | None, "smp architecture. Default: found from the weights."] = None
    encoder: Annotated[str | None, "smp encoder name. An smp state dict needs it."] = None
    arch_options: Annotated[str | None, "Arguments of the smp model or of --network, as JSON."] = None
    size: Annotated[
        Size | None, f"Input size: N or HEIGHT,WIDTH. Default: the file's, or {DEFAULT_SIZE}."
    ] = None
    mean: Annotated[tuple[float, ...] | None, "Channel means on a scale of 0 to 1. Default: ImageNet's."] = (
        None
    )
    std: Annotated[tuple[Positive, ...] | None, "Channel standard deviations, likewise."] = None
    grey: Annotated[bool, "Turn colour images grey before a three-channel network."] = False
    classes: Annotated[tuple[str, ...] | None, "Names of the foreground classes."] = None
    dropout: Annotated[Rate | None, f"Rate of the dropout that is added. Default: {DEFAULT_DROPOUT}."] = None
    dropout_sites: Annotated[
        Literal["own", "bottleneck", "skips", "segnet"] | None,
        "Where dropout acts. Default: the network's own layers, or with none or --dropout the bottleneck.",
    ] = None
    passes: Annotated[
        Passes | None, f"Passes in all, members and flips included. Default: {DEFAULT_PASSES} a member."
    ] = None
    flips: Annotated[bool | None, "Mirror half of the passes left to right. Default: as a run's model."] = (
        None
    )
    seed: Annotated[Seed, "Seed of the dropout masks."] = 0
    precision: Annotated[
        Precision | None, "int8 needs --images. Default: fp32, or with a GPU fp16 if it passes its check."
    ] = None
    int8_weights: Annotated[
        bool, "Store a transformer's weights in 8 bits. The file is smaller, not faster."
    ] = False
    images: Annotated[
        str | None, "Typical images: for --match, to calibrate int8, and to check precisions and --adaptive."
    ] = None
    network: Network = None
    trust: Trust = False
    weights: Annotated[str | None, "Which of a checkpoint's weights: raw, ema, or a key. Default: raw."] = (
        None
    )
    channels: Annotated[Count | None, "Channels of the network's input. Default: found by trying."] = None
    head: Annotated[str | None, "Which of several outputs, by name or position. Default: the largest."] = None
    channel: Annotated[
        Annotated[int, Meta(ge=0)] | None, "Take this one sigmoid output of a multi-label network, from 0."
    ] = None
    dropout_at: Annotated[tuple[str, ...] | None, "Modules or ONNX tensors after which dropout is added."] = (
        None
    )
    resize: Annotated[Resize | None, "OpenCV's filter, or `pool` for torch's area mode. Default: area."] = (
        None
    )
    antialias: Annotated[bool, "Resize as Pillow and torchvision do."] = False
    pad: Annotated[bool, "Keep the aspect ratio, and fill the rest with zeros."] = False
    pad_at: Annotated[Literal["centre", "corner"], "Where the padded image lies."] = "centre"
    clahe: Annotated[bool, "Equalise with CLAHE on 8x8 tiles."] = False
    clahe_limit: Annotated[Positive, "Its clip limit."] = CLAHE_LIMIT
    normalise: Annotated[Normalise | None, "By --mean and --std alone, or by each image's own values."] = None
    bgr: Annotated[bool, "Give colour images in OpenCV's order."] = False
    before_resize: Annotated[tuple[Step, ...], "Steps that act on the image at its own size."] = ()
    match: Annotated[str | None, "Masks that your own code made of --images. Finds its preprocessing."] = None

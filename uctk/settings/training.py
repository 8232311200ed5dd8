"""Training and adapting."""

import typing
from typing import Annotated, Literal

from msgspec import Meta

from uctk.core.spec import CLAHE_LIMIT, DropoutSites, Normalise, Preprocessing, Resize
from uctk.settings.base import (
    DEFAULT_DROPOUT,
    DEFAULT_PASSES,
    DEFAULT_SIZE,
    Count,
    Device,
    Fraction,
    NonNegative,
    Passes,
    Positive,
    Rate,
    Seed,
    Settings,
    Share,
    Size,
)

Augmentations = Annotated[
    tuple[Literal["basic", "ultrasound", "scanner", "faint", "none"], ...], "Sets of augmentations."
]
Keep = Annotated[Literal["last", "best"], "The epoch whose weights are kept. `best` flatters validation."]
BufferSize = Annotated[
    int, Meta(ge=0), "Training images named in RUN/buffer.json, for `uctk adapt` to replay. 0 names none."
]


def _under(heading: str, *names: str) -> dict[str, str]:
    return dict.fromkeys(names, heading)


_FIT_HEADINGS = (
    _under("Augmentation", "augment", "flips", "mirror_passes", "balance", "copies")
    | _under("The split", "validation", "split")
    | _under("The replay buffer", "buffer_size", "buffer_images", "exemplars", "old_data")
)


class FitSettings(Settings, frozen=True):
    """What `train` and `adapt` share."""

    heading = "Fitting"
    headings = _FIT_HEADINGS

    loss: Annotated[Literal["ce+dice", "ce", "dice"], "Training loss."] = "ce+dice"
    epochs: Annotated[Count, "Passes over the training set."] = 30
    batch_size: Annotated[Annotated[int, Meta(ge=2)], "Images per step."] = 8
    learning_rate: Annotated[Positive, "AdamW's peak rate, with warm-up and cosine decay."] = 6e-4
    encoder_rate: Annotated[Share, "The encoder's share of that rate."] = 1.0
    weight_decay: Annotated[NonNegative, "AdamW's weight decay."] = 1e-4
    augment: Augmentations = ("basic",)
    keep: Keep = "last"
    flips: Annotated[
        bool, "Mirror images, in training and in the model's passes. Off if a class is named left or right."
    ] = True
    balance: Annotated[bool, "Draw images of rare classes more often."] = True
    validation: Annotated[Fraction, "Share of the data that is held out."] = 0.2
    split: Annotated[str | None, "A table with columns `path` and `split` (train or val)."] = None
    seed: Annotated[Seed, "Seed of the split, the weights and the augmentation."] = 42
    device: Annotated[Device, "Where training runs."] = "auto"
    mixed_precision: Annotated[bool, "Use bf16 or fp16 where the hardware has it."] = True
    buffer_size: BufferSize = 60
    exemplars: Annotated[
        Literal["entropy", "boundary", "typical", "random"] | None,
        "How they are chosen. Default: at random, or by entropy for --method ucbound.",
    ] = None
    buffer_images: Annotated[
        bool, "Also copy them, which are patient images, into RUN/buffer.npz, for use away from the data."
    ] = False
    mirror_passes: Annotated[bool, "Mirror half of the model's passes, if training mirrors images."] = True
    copies: Annotated[Count, "With a frozen encoder: versions of each image, whose features are cached."] = 4

    @property
    def selection(self) -> str:
        return self.exemplars or "random"


class TrainSettings(FitSettings, frozen=True):
    """The default network is that of the UCBound-Net paper."""

    headings = (
        _FIT_HEADINGS
        | _under("The network", "arch", "encoder", "encoder_weights", "decoder_channels", "classes", "gate")
        | _under("The network", "dropout", "dropout_sites", "members", "init", "teacher", "frozen")
        | _under("The network", "frozen_stages")
        | _under(
            "Preprocessing", "size", "spacing", "channels", "resize", "antialias", "pad", "clahe", "normalise"
        )
    )

    arch: Annotated[str, "smp architecture."] = "unet"
    encoder: Annotated[str, "smp encoder name."] = "tu-efficientnet_b2"
    encoder_weights: Annotated[str, "`imagenet` (a download), `none`, or a file of encoder weights."] = (
        "imagenet"
    )
    decoder_channels: Annotated[
        tuple[Count, ...] | None, "Widths of a U-Net's decoder. Fewer than five leave out the deepest stages."
    ] = None
    size: Annotated[Size | None, "Input size: N or HEIGHT,WIDTH. Default: 256, or that of --init."] = None
    spacing: Annotated[
        Positive | None, "Resample scans of known spacing to this many mm, then crop or pad."
    ] = None
    channels: Annotated[Count | None, "Input channels. Default: 1, or those of the volumes."] = None
    classes: Annotated[
        tuple[str, ...] | None, "Names of the foreground classes. Default: found from the masks."
    ] = None
    dropout: Annotated[Rate, "Channel dropout rate."] = DEFAULT_DROPOUT
    dropout_sites: Annotated[DropoutSites, "Where dropout acts."] = "bottleneck"
    init: Annotated[str | None, "A run, a model, `bundled` or a checkpoint, to start from."] = None
    gate: Annotated[bool, "Add a presence head, which learns whether there is a lesion. For one class."] = (
        False
    )
    teacher: Annotated[str | None, "A run, a model or `bundled`, to distil from."] = None
    members: Annotated[Count, "Networks in the ensemble."] = 1
    resize: Annotated[Resize, "The filter that brings images to the input size."] = "area"
    antialias: Annotated[bool, "Widen that filter when it shrinks an image, as Pillow does."] = False
    pad: Annotated[bool, "Keep the aspect ratio, and pad with black."] = False
    clahe: Annotated[bool, "Equalise local contrast."] = False
    normalise: Annotated[Normalise, "ImageNet's mean and std (fixed), or each image's own statistics."] = (
        "fixed"
    )
    frozen: Annotated[
        bool, "Train only a small head on a frozen vision transformer: DINOv2, unless --encoder names one."
    ] = False
    frozen_stages: Annotated[
        Annotated[int, Meta(ge=0)],
        "The encoder's first stages keep their weights. With 3, those down to an eighth of the input's size.",
    ] = 0

    @property
    def input_size(self) -> tuple[int, int]:
        size = self.size or (DEFAULT_SIZE,)
        return size[0], size[-1]

    @property
    def preprocessing(self) -> Preprocessing:
        return Preprocessing(
            resize=self.resize,
            antialias=self.antialias,
            pad="centre" if self.pad else "none",
            clahe=CLAHE_LIMIT if self.clahe else 0,
            normalise=self.normalise,
        )


class Terms(typing.NamedTuple):
    """The parts of the continual objective that are on."""

    distillation: str
    regulariser: bool
    replay: bool


METHODS = {
    "ucbound": Terms("uncertainty", True, True),
    "lwf": Terms("uniform", False, False),
    "replay": Terms("none", False, True),
    "finetune": Terms("none", False, False),
}


class AdaptSettings(FitSettings, frozen=True):
    """The weights, temperature and sharpening are the UCBound-Net paper's."""

    headings = (
        _FIT_HEADINGS
        | _under("The method", "method", "distillation", "regulariser", "replay", "batchnorm", "old_share")
        | _under("The method", "distillation_weight", "regulariser_weight", "replay_weight", "replay_batch")
        | _under("The method", "replay_distillation", "temperature", "sharpening", "passes")
        | _under("Without labels", "no_labels", "steps")
    )

    learning_rate: Annotated[Positive, "AdamW's peak rate: half that of a first task."] = 3e-4
    method: Annotated[Literal["ucbound", "lwf", "replay", "finetune"], "Presets the next three."] = "replay"
    distillation: Annotated[
        Literal["uncertainty", "uniform", "none"] | None, "How the old model's pixels are weighted."
    ] = None
    regulariser: Annotated[Literal["on", "off"] | None, "The calibration regulariser."] = None
    replay: Annotated[Literal["on", "off"] | None, "Training on the exemplar buffer too."] = None
    distillation_weight: Annotated[NonNegative, "Weight of the distillation loss."] = 0.5
    regulariser_weight: Annotated[NonNegative, "Weight of the regulariser."] = 0.3
    replay_weight: Annotated[NonNegative, "Weight of the loss on exemplars."] = 0.5
    replay_batch: Annotated[Count, "Exemplars added to each step."] = 4
    replay_distillation: Annotated[Share, "The old model's share of each exemplar's target."] = 0
    batchnorm: Annotated[Literal["update", "frozen"], "Whether BatchNorm's statistics follow the data."] = (
        "update"
    )
    old_share: Annotated[Rate, "The old weights' share in an average with the new, taken at the end."] = 0
    temperature: Annotated[Positive, "Softens both models' logits in distillation."] = 4.0
    sharpening: Annotated[NonNegative, "Multiplies the entropy before its softmax over pixels."] = 10.0
    passes: Annotated[Passes, "Dropout passes behind each entropy."] = DEFAULT_PASSES
    old_data: Annotated[tuple[str, ...], "The folders of earlier tasks' data, if they have moved."] = ()
    no_labels: Annotated[bool, "Fit the model to images that have no masks."] = False
    steps: Annotated[Annotated[int, Meta(ge=0)], "The most training steps on the model's own masks."] = 60

    @property
    def terms(self) -> Terms:
        preset = METHODS[self.method]
        return Terms(
            self.distillation or preset.distillation,
            self.regulariser == "on" if self.regulariser else preset.regulariser,
            self.replay == "on" if self.replay else preset.replay,
        )

    @property
    def selection(self) -> str:
        return self.exemplars or ("entropy" if self.method == "ucbound" else "random")

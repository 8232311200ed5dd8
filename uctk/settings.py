"""Every setting, with its default, limits and help. The CLI's options are made from these."""

import functools
import typing
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from uctk.errors import UctkError
from uctk.spec import DropoutSites, Precision

MAX_PASSES = 256
DEFAULT_PASSES = 10
DEFAULT_SIZE = 256
DEFAULT_DROPOUT = 0.3
DEFAULT_REVIEW_ENTROPY = 0.2

Count = Annotated[int, Meta(ge=1)]
Passes = Annotated[int, Meta(ge=1, le=MAX_PASSES)]
Seed = Annotated[int, Meta(ge=0, lt=2**31)]
Side = Annotated[int, Meta(ge=32, le=2048)]
Size = Annotated[tuple[Side, ...], Meta(min_length=1, max_length=2)]
Rate = Annotated[float, Meta(ge=0, lt=1)]
Share = Annotated[float, Meta(ge=0, le=1)]
Fraction = Annotated[float, Meta(gt=0, lt=1)]
Positive = Annotated[float, Meta(gt=0, le=1e6)]
NonNegative = Annotated[float, Meta(ge=0, le=1e6)]
Device = Literal["auto", "cpu", "cuda"]
LabelFormat = Literal["coco", "yolo", "voc", "cvat", "labelme", "label-studio", "masks"]
ShapeKind = Literal["masks", "polygons", "boxes"]
Augmentations = Annotated[
    tuple[Literal["basic", "ultrasound", "scanner", "faint", "none"], ...], "Sets of augmentations."
]
Keep = Annotated[Literal["last", "best"], "The epoch whose weights are kept. `best` flatters validation."]
BufferSize = Annotated[
    int, Meta(ge=0), "Training images kept in RUN/buffer.npz for `uctk adapt`. 0 keeps none."
]
Backend = Literal["auto", "openvino", "onnxruntime", "tensorrt", "torch"]


@functools.cache
def hints(cls: type) -> dict[str, Any]:
    """Each field's type, annotated with its help text."""
    return typing.get_type_hints(cls, include_extras=True)


class Settings(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Checks each value against its annotation, however the object was made."""

    def __post_init__(self) -> None:
        for name, hint in hints(type(self)).items():
            value = getattr(self, name)
            try:
                msgspec.structs.force_setattr(self, name, msgspec.convert(value, hint))
            except msgspec.ValidationError as error:
                raise UctkError(f"{name.replace('_', '-')} cannot be {value!r}: {error}") from None


class RuntimeSettings(Settings, frozen=True):
    passes: Annotated[Passes | None, "Dropout passes. Default: the model's own."] = None
    backend: Annotated[Backend, "Inference runtime."] = "auto"
    device: Annotated[Device, "Where the model runs."] = "auto"
    batch_size: Annotated[
        Annotated[int, Meta(ge=1, le=256)] | None,
        "Images per call of the model. Default: 1 on a CPU, 8 on a GPU.",
    ] = None
    adaptive: Annotated[bool, "One pass for each image, and all only where they could change its status."] = (
        False
    )


class ReviewSettings(Settings, frozen=True):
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


class InputSettings(Settings, frozen=True):
    mask_suffix: Annotated[
        tuple[str, ...], "More name endings that mark a mask beside its image, such as _seg."
    ] = ()
    mask_values: Annotated[
        tuple[str, ...], "Grey level or #rrggbb colour of each label in the masks, background first."
    ] = ()
    unpaired: Annotated[
        Literal["empty", "skip"] | None,
        "An image with no mask file shows nothing (empty), or is left out (skip). By default "
        "evaluate and calibrate do not compare it, and train stops.",
    ] = None
    stride: Annotated[Count, "Take every Nth frame of a clip."] = 1
    files: Annotated[str | None, "A table whose `path` column lists the only inputs to take."] = None


class GroupSettings(Settings, frozen=True):
    group_pattern: Annotated[
        str | None, "A regular expression whose first group finds the patient in a path."
    ] = None
    groups: Annotated[str | None, "A table with a `path` column and a column of patients."] = None
    group_column: Annotated[str, "The name of that column."] = "patient"


class OutputSettings(Settings, frozen=True):
    report: Annotated[bool, "Write report.html and the previews that it shows."] = True
    dicom_seg: Annotated[bool, "Also write the masks of DICOM inputs as DICOM SEG."] = False
    export_review: Annotated[LabelFormat | None, "Write the `review` images for a labelling tool too."] = None
    overwrite: Annotated[bool, "Discard results in OUT from other inputs, models or settings."] = False


class ExportSettings(Settings, frozen=True):
    """None means: as the checkpoint says, or the default where it does not."""

    arch: Annotated[str | None, "smp architecture. Default: found from the weights."] = None
    encoder: Annotated[str | None, "smp encoder name. A bare state dict needs it."] = None
    arch_options: Annotated[str | None, "Other arguments of the smp model, as JSON."] = None
    size: Annotated[Size | None, f"Model grid: N or HEIGHT,WIDTH. Default: {DEFAULT_SIZE}."] = None
    mean: Annotated[tuple[float, ...] | None, "Channel means on a scale of 0 to 1. Default: ImageNet's."] = (
        None
    )
    std: Annotated[tuple[Positive, ...] | None, "Channel standard deviations, likewise."] = None
    grey: Annotated[bool, "Turn colour images grey before a three-channel network."] = False
    classes: Annotated[tuple[str, ...] | None, "Names of the foreground classes."] = None
    dropout: Annotated[Rate | None, f"Channel dropout rate. Default: {DEFAULT_DROPOUT}."] = None
    dropout_sites: Annotated[DropoutSites | None, "Where dropout acts. Default: bottleneck."] = None
    passes: Annotated[
        Passes | None, f"Dropout passes for each member and flip. Default: {DEFAULT_PASSES}."
    ] = None
    flips: Annotated[bool, "Add passes on the image mirrored left to right."] = False
    seed: Annotated[Seed, "Seed of the dropout masks."] = 0
    precision: Annotated[Precision, "int8 needs --images."] = "fp32"
    images: Annotated[
        str | None, "Typical images: they calibrate int8, and check precisions and --adaptive."
    ] = None


class FitSettings(Settings, frozen=True):
    """What `train` and `adapt` share."""

    loss: Annotated[Literal["ce+dice", "ce", "dice"], "Training loss."] = "ce+dice"
    epochs: Annotated[Count, "Passes over the training set."] = 30
    batch_size: Annotated[Annotated[int, Meta(ge=2)], "Images per step."] = 8
    learning_rate: Annotated[Positive, "AdamW's peak rate, with warm-up and cosine decay."] = 6e-4
    encoder_rate: Annotated[Share, "The encoder's share of that rate."] = 1.0
    weight_decay: Annotated[NonNegative, "AdamW's weight decay."] = 1e-4
    augment: Augmentations = ("basic",)
    keep: Keep = "last"
    flips: Annotated[bool, "Mirror half of the exported model's passes, if training mirrors images."] = True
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

    @property
    def selection(self) -> str:
        return self.exemplars or "random"


class TrainSettings(FitSettings, frozen=True):
    """The default network is that of the UCBound-Net paper."""

    arch: Annotated[str, "smp architecture."] = "unet"
    encoder: Annotated[str, "smp encoder name."] = "tu-efficientnet_b2"
    encoder_weights: Annotated[str, "`imagenet` (a download), `none`, or a file of encoder weights."] = (
        "imagenet"
    )
    decoder_channels: Annotated[tuple[Count, ...] | None, "Widths of a U-Net's decoder."] = None
    size: Annotated[Size, "Model grid: N or HEIGHT,WIDTH."] = (DEFAULT_SIZE,)
    spacing: Annotated[
        Positive | None, "Resample scans of known spacing to this many mm, then crop or pad."
    ] = None
    channels: Annotated[Count | None, "Input channels. Default: 1, or those of the volumes."] = None
    classes: Annotated[
        tuple[str, ...] | None, "Names of the foreground classes. Default: found from the masks."
    ] = None
    dropout: Annotated[Rate, "Channel dropout rate."] = DEFAULT_DROPOUT
    dropout_sites: Annotated[DropoutSites, "Where dropout acts."] = "bottleneck"
    init: Annotated[str | None, "A run or checkpoint of the same network, to start from."] = None
    gate: Annotated[bool, "Learn whether there is a lesion apart from where it is. For one class."] = False
    teacher: Annotated[str | None, "A run or checkpoint to distil from."] = None
    members: Annotated[Count, "Networks in the ensemble."] = 1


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
    files: Annotated[str | None, "A table whose `path` column lists the only images that were reviewed."] = (
        None
    )
    accept: Annotated[bool, "A person has checked the labels, though the file does not show it."] = False
    revert: Annotated[bool, "Let the proposal or an earlier label replace a later one."] = False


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


class ConvertSettings(Settings, frozen=True):
    shapes: Annotated[ShapeKind | None, "Redraw the shapes. Default: each stays what it is."] = None
    images: Annotated[str | None, "The folder of the images, if it is not found by itself."] = None
    classes: Annotated[tuple[str, ...], "Names for the numbers in masks or YOLO files that have none."] = ()
    copy_images: Annotated[bool, "Put the images beside the labels."] = True


class CalibrateSettings(Settings, frozen=True):
    min_dice: Annotated[Fraction, "A mask with a lower Dice is bad."] = 0.7
    risk: Annotated[Fraction, "The share of bad masks allowed among the accepted."] = 0.1
    ood: Annotated[
        Literal["mahalanobis", "spectral", "none"], "How out-of-distribution images are found."
    ] = "mahalanobis"


class BenchSettings(Settings, frozen=True):
    device: Annotated[Device, "Where to measure. A GPU gets a sweep of batches and passes."] = "auto"
    passes: Annotated[Passes | None, "Dropout passes. Default: the model's own."] = None
    images: Annotated[str | None, "Images for the whole-folder runs. Default: simulated ones."] = None
    checkpoint: Annotated[str | None, "Weights for the baselines. Default: random ones."] = None
    baselines: Annotated[bool, "Also time the other ways, and the other precisions."] = True
    folder: Annotated[bool, "Also time whole folders, with masks and maps written."] = True
    seconds: Annotated[Positive | None, "Timing for each way. Default: 5 on a CPU, 1 on a GPU."] = None
    time_limit: Annotated[Positive, "Seconds after which a GPU sweep sets up nothing more."] = 180

"""A training run's folder: its settings, split and checkpoints."""

import dataclasses
import hashlib
import json
import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import msgspec
import torch

from uctk import __version__
from uctk.core.errors import UctkError, first_line
from uctk.core.files import STATE_FOLDER, write_bytes, write_json
from uctk.core.parallel import Progress
from uctk.core.records import Array
from uctk.core.spec import Member, Spec, default_classes, imagenet_statistics
from uctk.data.tables import write_table
from uctk.nn import checkpoint
from uctk.nn.device import pick_device
from uctk.nn.network import Network, build_smp
from uctk.settings import TrainSettings
from uctk.settings.base import Settings
from uctk.settings.training import FitSettings
from uctk.train.data import Dataset
from uctk.train.loop import Epoch, Objective, Supervised, Trainer

log = logging.getLogger(__name__)

RUN_FORMAT_VERSION = 1
_RAREST = -7  # log odds

Start = Callable[[bool], tuple[Network, Objective]]
"""Makes a network and its objective. It is told whether saved weights will replace the network's."""


def describe(data: Dataset, settings: TrainSettings) -> Spec:
    channels, classes = data.frames.shape[1] - 1, data.present.shape[1]
    mean, std = imagenet_statistics(channels)
    options: dict[str, Any] = {}
    if settings.decoder_channels:
        options["decoder_channels"] = list(settings.decoder_channels)
    if settings.gate:
        if classes > 1 or data.present.all():
            raise UctkError("A gate needs one class, and some images that do not show it.")
        options["aux_params"] = {"classes": 1, "pooling": "max", "dropout": 0}
    logits = 1 if classes == 1 else classes + 1
    return Spec(
        members=(Member(settings.arch.lower(), settings.encoder, channels, logits, mean, std, options),),
        classes=data.classes or default_classes(classes),
        channels=channels,
        size=data.frames.shape[2:],
        spacing=settings.spacing,
        dropout=settings.dropout,
        dropout_sites=settings.dropout_sites,
        provenance={"trained_with": f"uctk {__version__}", "epochs": settings.epochs, "loss": settings.loss},
    )


def check_folder(run: Path) -> None:
    if not run.exists() or (run / STATE_FOLDER / "training.json").exists():
        return
    if not run.is_dir() or any(entry.name != STATE_FOLDER for entry in run.iterdir()):
        raise UctkError(f"{run} is not empty and is not a training run. Choose another folder.")


def claim(run: Path, data: Dataset, held: Array, settings: Sequence[Settings], parent: str | None) -> None:
    """Record what is being trained, or check that it is what this folder began to train."""
    values: dict[str, Any] = {}
    for part in settings:
        values |= {k: v for k, v in json.loads(msgspec.json.encode(part)).items() if v is not None}
    digest = hashlib.sha256(data.frames.data)
    digest.update(held.tobytes())
    plan = {
        "format_version": RUN_FORMAT_VERSION,
        **values,
        **dict.fromkeys(("device", "buffer_size", "exemplars")),  # They may change on resuming.
        "earlier run": parent,
        "data or split": digest.hexdigest(),
    }
    record = run / STATE_FOLDER / "training.json"
    if any(record.parent.glob("member-*")):  # Before the first epoch ends there is nothing to keep.
        # A setting that did not exist when the run began had its default.
        defaults = {k: v for part in settings for k, v in msgspec.to_builtins(type(part)()).items()}
        begun = json.loads(msgspec.json.encode(defaults)) | json.loads(record.read_bytes())
        if changed := sorted(key for key in plan | begun if plan.get(key) != begun.get(key)):
            raise UctkError(f"{run} holds a run with another {', '.join(changed)}. Choose another folder.")
    write_json(record, plan)
    write_bytes(run / "settings.toml", msgspec.toml.encode(values))
    sides = (
        {"path": i.name, "split": "val" if h else "train"} for i, h in zip(data.items, held, strict=True)
    )
    write_table(run / "split.csv", ("path", "split"), sides)


def new_network(spec: Spec, weights: str) -> Network:
    member = spec.members[0]
    model = build_smp(member, pretrained=weights == "imagenet")
    if weights not in ("imagenet", "none"):
        if not Path(weights).is_file():
            raise UctkError(f"encoder-weights must be `imagenet`, `none` or a file, and {weights} is none.")
        _load_encoder(model.encoder, Path(weights))
    return Network(spec, member, model)


def _load_encoder(encoder: Any, path: Path) -> None:
    """From a timm or torchvision classifier, an smp encoder or a whole smp model."""
    from timm.models import adapt_input_conv

    def plain(key: str) -> str:  # timm's feature extractors rename stages.0 to stages_0
        return key.removeprefix("encoder.").removeprefix("model.").replace("_", ".")

    found = {plain(key): value for key, value in checkpoint.read_tensors(path)[0].items()}
    try:
        for key, own in encoder.state_dict().items():
            if not key.endswith("num_batches_tracked"):
                value = found[plain(key)]
                if value.ndim == 4 and value.shape[1] == 3 != own.shape[1]:
                    value = adapt_input_conv(own.shape[1], value)
                own.copy_(value.view_as(own))
    except (KeyError, RuntimeError) as error:
        raise UctkError(f"{path} does not fit this encoder at {key}: {first_line(error)}") from error


def objective(spec: Spec, settings: TrainSettings, data: Dataset) -> Supervised:
    own = Supervised(settings, len(spec.classes) + 1, float(data.present.any(1).mean()))
    if not settings.teacher:
        return own
    taught, teachers = checkpoint.load_trained(Path(settings.teacher))
    if (len(taught.classes), taught.channels) != (len(spec.classes), spec.channels):
        raise UctkError("The teacher has another number of classes or channels than the data.")
    teachers = [teacher.to(pick_device(settings.device)) for teacher in teachers]
    return dataclasses.replace(own, teachers=teachers, teacher_size=taught.size)


@torch.no_grad()
def _expect(network: Network, areas: Array) -> None:
    """Start from each class's share of the pixels. From even odds, small objects are lost for many epochs."""
    pixels = torch.from_numpy(areas.sum(0) + 1)
    heads = [m for m in network.model.segmentation_head.modules() if isinstance(m, torch.nn.Conv2d)]
    if (bias := heads[-1].bias) is not None:
        bias.copy_((pixels / pixels[0]).log().clamp(min=_RAREST)[-len(bias) :])


def first_start(spec: Spec, settings: TrainSettings, data: Dataset, member: int) -> Start:
    def begin(resuming: bool) -> tuple[Network, Objective]:
        network = new_network(spec, "none" if resuming or settings.init else settings.encoder_weights)
        _expect(network, data.areas)
        if settings.init and not resuming:
            earlier = checkpoint.read(Path(settings.init))
            try:
                network.model.load_state_dict(earlier[member % len(earlier)].weights)
            except RuntimeError as error:
                raise UctkError(
                    f"{settings.init} is another network than this one: {first_line(error)}"
                ) from error
        return network, objective(spec, settings, data)

    return begin


def train_member(
    run: Path,
    index: int,
    start: Start,
    spec: Spec,
    data: Dataset,
    held: Array,
    settings: FitSettings,
    progress: Progress,
) -> list[Epoch]:
    """Train one network to its checkpoint, unless that is done, and give its history."""
    state, history = (run / STATE_FOLDER / f"member-{index + 1}{end}" for end in (".pt", ".json"))
    if not (history.exists() and checkpoint.member_path(run, index).exists()):
        seed = settings.seed + index
        torch.manual_seed(seed)
        network, minimised = start(state.exists())
        trainer = Trainer(network, minimised, settings)
        epochs = trainer.fit(data, held[data.owner], seed, state, progress)
        minimised.finish(network)
        checkpoint.save(network, spec, checkpoint.member_path(run, index))
        write_json(history, epochs)
    state.unlink(missing_ok=True)
    return list(json.loads(history.read_bytes()))

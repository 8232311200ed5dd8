"""Training on from a run or a model file, which says by itself what network it is and what it is given."""

from pathlib import Path

import torch
from msgspec.structs import replace

from uctk.core.errors import UctkError
from uctk.core.records import Array
from uctk.core.spec import Member, Preprocessing, Spec
from uctk.nn import checkpoint, vit_head
from uctk.nn.checkpoint import Checkpoint
from uctk.nn.network import Network
from uctk.nn.unfold import measure_batchnorms, unmeasured_batchnorms
from uctk.settings import TrainSettings

_MEASURED_FRAMES, _MEASURED_BATCH = 64, 4
_PRESENCE_HEAD = "aux_params"


class _WithPreprocessing(TrainSettings, frozen=True):
    """An export can have steps that `train` has no option for."""

    steps: Preprocessing = Preprocessing()

    @property
    def preprocessing(self) -> Preprocessing:
        return self.steps


def input_settings_of(spec: Spec) -> TrainSettings:
    """Those that prepare frames as a model's are prepared."""
    return _WithPreprocessing(
        size=spec.size,
        spacing=spec.spacing,
        channels=spec.channels,
        classes=spec.classes,
        steps=spec.preprocessing,
    )


def described_origins(settings: TrainSettings) -> list[Checkpoint]:
    """The members of --init. None if there is no --init, or if it is bare weights, which say nothing."""
    members = checkpoint.read(Path(settings.init)) if settings.init else []
    if not members or members[0].spec is None:
        return []
    checkpoint.shared_spec(members)
    return members


def _check_network(settings: TrainSettings, spec: Spec) -> None:
    member = spec.members[0]
    actual = {
        "arch": member.arch,
        "encoder": member.encoder,
        "decoder_channels": tuple(member.options.get("decoder_channels", (256, 128, 64, 32, 16))),
        "channels": spec.channels,
    }
    if settings.frozen and member.arch != vit_head.ARCH:
        raise UctkError(f"{settings.init} has no frozen encoder. Leave out --frozen or --init.")
    default = TrainSettings()
    for name, value in actual.items():
        typed = getattr(settings, name)
        if typed != getattr(default, name) and str(typed).lower() != str(value).lower():
            option = name.replace("_", "-")
            raise UctkError(
                f"{settings.init} is another network than this one: its {option} is {value}, not {typed}. "
                f"Leave out --{option}."
            )


def inherited_input(settings: TrainSettings, spec: Spec) -> TrainSettings:
    """How to prepare frames: as `spec` does, but for any size, spacing or steps that were asked for."""
    _check_network(settings, spec)
    asks_for_steps = settings.preprocessing != Preprocessing()
    return replace(
        input_settings_of(spec),
        size=settings.size or spec.size,
        spacing=settings.spacing or spec.spacing,
        classes=settings.classes,
        steps=settings.preprocessing if asks_for_steps else spec.preprocessing,
    )


def inherited_member(old: Member, new: Member, size: tuple[int, int]) -> Member:
    """The old network, with the outputs that the new data needs."""
    options = old.options | {key: new.options[key] for key in new.options.keys() & {_PRESENCE_HEAD}}
    if new.logits > 1:
        options.pop(_PRESENCE_HEAD, None)
    if old.arch == vit_head.ARCH:
        options["input_size"] = list(size)
    has_same_classes = max(old.logits, 2) == max(new.logits, 2)  # One class can be one logit or two.
    return replace(old, logits=old.logits if has_same_classes else new.logits, options=options)


def load_inherited(network: Network, origin: Checkpoint) -> None:
    """Heads that the old network lacks, or has for other classes, stay as they are."""
    state = network.model.state_dict()
    fitting = {
        key: value
        for key, value in origin.weights.items()
        if key in state and state[key].shape == value.shape
    }
    if misfits := [key for key in state.keys() - fitting.keys() if "_head." not in key]:
        raise UctkError(
            f"{origin.path} cannot be trained at this size: {min(misfits)} depends on it. Leave out --size."
        )
    network.model.load_state_dict(fitting, strict=False)


def make_trainable(network: Network, frames: Array) -> None:
    """Measure the BatchNorm statistics that a model file did not keep. `frames` are as in a Dataset."""
    if norms := unmeasured_batchnorms(network):
        sample = torch.tensor(frames[:: -(-len(frames) // _MEASURED_FRAMES), :-1])
        measure_batchnorms(network, norms, sample.split(_MEASURED_BATCH))

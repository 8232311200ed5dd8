"""An smp model, worked out from a checkpoint's own records, its weights and the user's settings."""

import contextlib
import warnings
from typing import Any

from msgspec.structs import replace
from torch import Tensor, nn

from uctk.core.errors import UctkError
from uctk.core.files import sha256
from uctk.core.model_file import ModelFile
from uctk.core.spec import Member, Spec, imagenet_statistics
from uctk.export.sources.base import Dropout, Size, Traced, arch_options
from uctk.export.sources.module import ModuleSource, OnePass, check_finite
from uctk.nn.checkpoint import Checkpoint, Weights
from uctk.nn.network import ARCHITECTURES, Network, build_smp
from uctk.settings import ExportSettings

_NOT_OPTIONS = {"encoder_name", "encoder_weights", "in_channels", "classes", "activation", "aux_params"}
_PARTS = ("encoder.", "decoder.", "segmentation_head.")


def _unet_options(weights: Weights) -> dict[str, Any]:
    widths: list[int] = []
    while (key := f"decoder.blocks.{len(widths)}.conv2.0.weight") in weights:
        widths.append(len(weights[key]))
    options: dict[str, Any] = {"decoder_channels": widths, "encoder_depth": len(widths)} if widths else {}
    if widths and "decoder.blocks.0.conv1.1.weight" not in weights:
        options["decoder_use_norm"] = False
    return options


def _options(checkpoint: Checkpoint, arch: str, settings: ExportSettings) -> dict[str, Any]:
    options = {k: v for k, v in checkpoint.config.items() if k not in _NOT_OPTIONS and k[0] != "_"}
    if arch == "unet":
        options = _unet_options(checkpoint.weights) | options
    if any(".attention.cSE." in key for key in checkpoint.weights):
        options["decoder_attention_type"] = "scse"
    return options | arch_options(settings)


def _load(model: Any, weights: Weights) -> list[str]:
    """Gives the keys that do not fit. smp's own loader renames those of its older versions, in place."""
    given = {key: value for key, value in weights.items() if key.startswith(_PARTS)}
    with contextlib.suppress(RuntimeError):
        model.load_state_dict(given)
    wanted_shapes = {key: value.shape for key, value in model.state_dict().items()}
    given_shapes = {key: value.shape for key, value in given.items()}
    return [
        key
        for key in wanted_shapes | given_shapes
        if wanted_shapes.get(key) != given_shapes.get(key) and not key.endswith("num_batches_tracked")
    ]


def _identify(checkpoint: Checkpoint, settings: ExportSettings) -> tuple[Member, Any]:
    """What it is, and that model with its weights."""
    weights, config = checkpoint.weights, checkpoint.config
    encoder = settings.encoder or config.get("encoder_name")
    if not encoder:
        raise UctkError(f"{checkpoint.path} does not name its encoder. Give it with --encoder.")
    stems = [v.shape[1] for k, v in weights.items() if k.startswith("encoder.") and v.ndim == 4]
    heads = [v for k, v in sorted(weights.items()) if k.startswith("segmentation_head.") and v.ndim == 4]
    if not stems or not heads:
        raise UctkError(
            f"{checkpoint.path} is not a whole smp model: it lacks an encoder or a head. "
            "For another network, name its class with --network."
        )
    # The stem comes first, unless the keys were sorted. Then it has the fewest inputs, bar depthwise layers.
    fewest = min((channels for channels in stems if channels > 1), default=1)
    guesses = dict.fromkeys([config.get("in_channels", stems[0]), fewest, 1])
    named = settings.arch or config.get("_model_class")
    arches = [named.lower().replace("++", "plusplus").replace("+", "plus")] if named else ARCHITECTURES
    nearest: tuple[list[str], str] | None = None
    failure: UctkError | None = None
    for channels in guesses:
        for arch in arches:
            options = _options(checkpoint, arch, settings)
            member = Member(arch, encoder, channels, len(heads[-1]), *imagenet_statistics(channels), options)
            try:
                model = build_smp(member)
            except UctkError as error:
                failure = failure or error
                continue
            if not (misfits := _load(model, weights)):
                return member, model
            if nearest is None or len(misfits) < len(nearest[0]):
                nearest = misfits, arch
    if nearest is None:
        raise failure or UctkError(f"{checkpoint.path} fits no architecture.")
    misfits, arch = nearest
    part = "encoder" if any(key.startswith("encoder.") for key in misfits) else "arch and --arch-options"
    is_from_timm = any(key.startswith("encoder.model.") for key in weights)
    hint = ""
    if is_from_timm and not encoder.startswith("tu-"):
        hint = " Its encoder is one of timm's, whose names start with tu-."
    raise UctkError(
        f"{checkpoint.path} does not fit {arch} on {encoder}: {len(misfits)} tensor(s) are "
        f"missing, extra or of another shape, such as {misfits[0]}. Check --{part}.{hint}"
    )


def _with_flips_of_its_run(checkpoint: Checkpoint, spec: Spec) -> Spec:
    """In version 1, only the model beside a checkpoint says whether its run has flips."""
    beside = checkpoint.path.with_name("model.onnx")
    if not spec.flips and beside.is_file():
        with contextlib.suppress(UctkError):
            exported = ModelFile.read(beside).spec
            hashes = [source.get("sha256") for source in exported.provenance.get("checkpoints", [])]
            return replace(spec, flips=exported.flips and sha256(checkpoint.path) in hashes)
    return spec


class _NetworkPass(OnePass):
    """With dropout where uctk trains with it, or with none."""

    def __init__(self, network: Network, rate: float) -> None:
        super().__init__()
        self.network = network
        if rate:
            self.sites = [((1, width, 1, 1), rate) for width in network.widths]

    def forward(self, image: Tensor, *masks: Tensor) -> tuple[Tensor, ...]:
        output = self.network.run(image, [mask.mul for mask in masks])
        return output.logits, output.decoded, *(x for x in output.encoded[1:] if x.shape[1])


class SmpSource(ModuleSource):
    def __init__(self, name: str, member: Member, model: nn.Module) -> None:
        super().__init__(name, member.arch, member.in_channels, member.encoder, member.options)
        self.module = model.eval()
        self._member = member
        self._without_dropout: dict[Size, nn.Module] = {}

    @staticmethod
    def read(checkpoint: Checkpoint, settings: ExportSettings) -> "SmpSource":
        spec = checkpoint.spec
        if spec:
            member = spec.members[0]
            model = build_smp(member)
            try:
                model.load_state_dict(checkpoint.weights)
            except RuntimeError as error:
                raise UctkError(f"{checkpoint.path} is damaged: its weights do not fit its spec.") from error
        else:
            with warnings.catch_warnings(action="ignore"):  # smp's, of encoders' old names
                member, model = _identify(checkpoint, settings)
        check_finite(str(checkpoint.path), model)
        source = SmpSource(str(checkpoint.path), member, model)
        source.provenance = {"sha256": sha256(checkpoint.path)}
        source.statistics = checkpoint.statistics
        source.sigmoid_outputs = "sigmoid" in (
            checkpoint.config.get("activation"),
            member.options.get("activation"),
        )
        if spec:
            source.spec = _with_flips_of_its_run(checkpoint, spec)
            source.size = spec.member_input(0).size
            source.statistics = {"mean": list(member.mean), "std": list(member.std)}
            source.provenance |= spec.provenance
        return source

    def network(self, size: Size, sites: Any = "bottleneck") -> Network:
        member = self._member
        spec = Spec(
            members=(member,), classes=(), channels=self.channels, size=size, dropout=0, dropout_sites=sites
        )
        return Network(spec, member, self.module).eval()

    def _module_for(self, size: Size) -> nn.Module:
        if size not in self._without_dropout:
            self._without_dropout[size] = _NetworkPass(self.network(size), rate=0)
        return self._without_dropout[size]

    def trace(self, size: Size, head: str, dropout: Dropout) -> Traced:
        """Its weights are named as in a `Network`, so that it can be trained again from the model file."""
        traced = super().trace(size, head, dropout)
        for name, weight in list(traced.model.graph.initializers.items()):
            weight.name = name.removeprefix("model.").removeprefix("network.")
        return traced

    def run(self, image: Any) -> dict[str, Any]:
        return {"0": super().run(image)["0"]}

    def one_pass(self, size: Size, head: str, dropout: Dropout) -> OnePass:
        if dropout.sites == "none":
            return _NetworkPass(self.network(size), rate=0)
        if dropout.sites in ("auto", "own", "named"):
            as_any_module = super().one_pass(size, head, dropout)
            if as_any_module.sites or dropout.sites != "auto":
                return as_any_module
            return _NetworkPass(self.network(size), dropout.added_rate)
        return _NetworkPass(self.network(size, dropout.sites), dropout.added_rate)

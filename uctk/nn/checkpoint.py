"""Checkpoints: uctk's own, and those that users bring. No pickled code is ever run."""

import json
import logging
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec
import safetensors
import safetensors.torch
from torch import Tensor

from uctk.core.errors import UctkError, first_line, some
from uctk.core.files import atomic, sha256
from uctk.core.model_file import BUNDLED, ModelFile
from uctk.core.spec import Spec
from uctk.nn import pickles
from uctk.nn.network import Network, build_smp
from uctk.nn.unfold import restore_members

log = logging.getLogger(__name__)

Weights = dict[str, Tensor]
_SPEC_KEY = "uctk"
_NESTS = ("state_dict", "model_state_dict", "model", "net", "weights")
"""Where a checkpoint's own weights usually are, when it has others too."""
_SMP_HEAD = "segmentation_head."
_WRAPPERS = re.compile(r"(?<![^.])(module|_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")
_AVERAGED = re.compile(r"(?<![a-z])(ema|swa|avg|average|averaged|shadow)(?![a-z])", re.IGNORECASE)
_DEEPEST_NEST = 6


@dataclass
class Checkpoint:
    path: Path
    weights: Weights
    spec: Spec | None = None
    """Only uctk's own checkpoints have one."""
    config: dict[str, Any] = field(default_factory=dict)
    """The constructor arguments that smp's save_pretrained wrote."""
    statistics: dict[str, list[float]] = field(default_factory=dict)
    """Buffers named `mean` and `std` beside the model, as in smp's Lightning tutorial."""


def member_path(run: Path, index: int) -> Path:
    return run / ("checkpoint.safetensors" if index == 0 else f"checkpoint-{index + 1}.safetensors")


def save(network: Network, spec: Spec, path: Path) -> None:
    """The keys are smp's own, so the file also loads without uctk."""
    weights = {key: value.cpu().contiguous() for key, value in network.model.state_dict().items()}
    alone = msgspec.structs.replace(spec, members=(network.member,))
    with atomic(path, durable=True) as partial:
        partial.write_bytes(safetensors.torch.save(weights, {_SPEC_KEY: alone.to_json()}))


def without_wrappers(key: str) -> str:
    """DataParallel, torch.compile and the like leave their marks anywhere in a key."""
    return _WRAPPERS.sub("", key)


def _nested(content: Any, prefix: str = "", depth: int = 0) -> Iterator[tuple[str, Any]]:
    """Each state dict and each pickled module in a checkpoint, with the keys that lead to it."""
    if pickles.is_module(content):
        yield prefix, content
    elif isinstance(content, dict) and depth < _DEEPEST_NEST:
        named = {key: value for key, value in content.items() if isinstance(key, str)}
        if tensors := {key: value for key, value in named.items() if isinstance(value, Tensor)}:
            yield prefix, tensors
        for key, value in named.items():
            yield from _nested(value, f"{prefix}{key}.", depth + 1)
    elif isinstance(content, list | tuple) and depth == 0:
        for index, value in enumerate(content):
            yield from _nested(value, f"{index}.", depth + 1)


@dataclass
class Contents:
    """All that a file holds."""

    path: Path
    state_dicts: dict[str, Weights]
    """By the keys that lead to each."""
    metadata: dict[str, str] = field(default_factory=dict)
    modules: list[Any] = field(default_factory=list)
    """Those that were pickled whole, as inert objects."""

    @staticmethod
    def read(path: Path) -> "Contents":
        try:
            if path.suffix == ".safetensors":
                with safetensors.safe_open(path, "pt") as file:
                    weights = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
                    return Contents(path, {"": weights}, file.metadata() or {})
            parts = dict(_nested(pickles.load_inert(path)))
            modules = {name: part for name, part in parts.items() if pickles.is_module(part)}
            parts |= {name: pickles.state_dict_of(module) for name, module in modules.items()}
        except UctkError:
            raise
        except Exception as error:  # torch and safetensors raise many kinds on damaged files
            raise UctkError(f"{path} cannot be read as a checkpoint: {first_line(error)}") from error
        if not any(parts.values()):
            raise UctkError(f"{path} holds no weights. Save them with torch.save(model.state_dict(), path).")
        return Contents(path, parts, modules=list(modules.values()))

    @property
    def tensors(self) -> Weights:
        """All of them, under their whole keys."""
        return {
            without_wrappers(nest + key): value
            for nest, weights in self.state_dicts.items()
            for key, value in weights.items()
        }

    def prefixes(self, part: str) -> list[str]:
        """All that comes before this part of a key. Each is one copy of a network."""
        pattern = re.compile(rf"(.*\.|){re.escape(part)}")
        return list(dict.fromkeys(match[1] for key in self.tensors if (match := pattern.match(key))))

    def under(self, prefix: str) -> Weights:
        return {k.removeprefix(prefix): v for k, v in self.tensors.items() if k.startswith(prefix)}

    def statistics(self, prefix: str) -> dict[str, list[float]]:
        """Buffers named `mean` and `std` in or beside a network."""
        tensors, statistics = self.tensors, {}
        for level in (re.sub(r"[^.]*\.$", "", prefix), prefix):
            for name in ("mean", "std"):
                if level + name in tensors:
                    statistics[name] = tensors[level + name].flatten().tolist()
        return statistics


def choose_copy(path: Path, prefixes: list[str], wanted: str | None) -> str:
    """Which of a file's copies of a network to take. `wanted` is `raw`, `ema` or a copy's name."""
    names = {prefix.rstrip(".") or "top": prefix for prefix in prefixes}
    averaged = [name for name in names if _AVERAGED.search(name)]
    raw = [name for name in names if name not in averaged]
    if wanted in names:
        chosen = [wanted]
    else:
        chosen = {None: raw or averaged, "raw": raw, "ema": averaged}.get(wanted, [])
        chosen = [name for name in chosen if name.partition(".")[0] in _NESTS] or chosen
    if len(chosen) != 1:
        problem = "several models" if chosen else f"no {wanted} weights"
        raise UctkError(f"{path} holds {problem}. Choose with --weights: {some(list(names), 10)}.")
    if others := [name for name in names if name != chosen[0]]:
        kind = "EMA" if chosen[0] in averaged else "raw"
        log.info(
            "Taking the %s weights `%s` of %s. --weights picks others: %s.",
            kind,
            chosen[0],
            path,
            some(others),
        )
    return names[chosen[0]]


def read_tensors(path: Path) -> tuple[Weights, dict[str, str]]:
    """A file's main state dict and its text metadata."""
    contents = Contents.read(path)
    usual = [weights for nest, weights in contents.state_dicts.items() if nest.partition(".")[0] in _NESTS]
    return max(usual or contents.state_dicts.values(), key=len), contents.metadata


def _pickled_config(model: Any) -> dict[str, str]:
    """What the constructor of a pickled smp model was told, and its weights do not show."""
    config = {}
    for name, module in pickles.named_modules(model):
        if name.endswith("segmentation_head.2.activation."):
            config["activation"] = type(module).__name__.lower()
        if "decoder." in name and module.get("interpolation_mode", "nearest") != "nearest":
            config["decoder_interpolation"] = module["interpolation_mode"]
    return config


def _read_file(path: Path, wanted: str | None) -> Checkpoint:
    contents = Contents.read(path)
    if not (prefixes := contents.prefixes(_SMP_HEAD)):
        whole = ", or, if you trust the file to run its code, pass --trust" if contents.modules else ""
        raise UctkError(f"{path} holds no smp model. Name its class with --network pkg.module:Class{whole}.")
    prefix = choose_copy(path, prefixes, wanted)
    spec = Spec.from_json(contents.metadata[_SPEC_KEY], path) if _SPEC_KEY in contents.metadata else None
    config = _pickled_config(contents.modules[0]) if contents.modules else {}
    return Checkpoint(path, contents.under(prefix), spec, config, contents.statistics(prefix))


def _named(path: Path) -> Path:
    return (
        BUNDLED
        if str(path) == "bundled" and not path.is_file() and not member_path(path, 0).exists()
        else path
    )


def source_hash(path: Path) -> str:
    """Of the file that holds the weights, or of a run's first."""
    path = _named(path)
    return sha256(member_path(path, 0) if path.is_dir() else path)


def read(path: Path, weights: str | None = None) -> list[Checkpoint]:
    """A file, a folder from smp's save_pretrained, or all members of a run, a uctk model or `bundled`."""
    path = _named(path)
    if path.suffix.lower() == ".onnx":
        restored = restore_members(ModelFile.read(path), path)
        return [Checkpoint(path, network.model.state_dict(), spec) for spec, network in restored]
    if not path.exists():
        raise UctkError(f"The checkpoint {path} does not exist.")
    if path.is_file():
        return [_read_file(path, weights)]
    members: list[Checkpoint] = []
    while (file := member_path(path, len(members))).exists():
        members.append(_read_file(file, weights))
    if members:
        return members
    files = [file for name in ("model.safetensors", "pytorch_model.bin") if (file := path / name).exists()]
    if not files or not (path / "config.json").exists():
        raise UctkError(f"{path} is neither a finished uctk run nor a folder from smp's save_pretrained.")
    checkpoint = _read_file(files[0], weights)
    try:
        checkpoint.config = json.loads((path / "config.json").read_bytes())
    except ValueError as error:
        raise UctkError(f"{path / 'config.json'} is not JSON: {error}") from error
    return [checkpoint]


def shared_spec(checkpoints: Sequence[Checkpoint]) -> Spec:
    """That of the first. Members are trained side by side only if all are given the same image."""
    specs = [checkpoint.spec for checkpoint in checkpoints if checkpoint.spec]
    path = checkpoints[0].path
    if len(specs) < len(checkpoints):
        raise UctkError(f"{path} does not say what network it is. Make a model of it with `uctk export`.")
    if len({spec.inputs[0] for spec in specs}) > 1:
        raise UctkError(
            f"The members of {path} differ in size or preprocessing. Train on from each member's own run "
            "or model, and join the results with `uctk export`."
        )
    return specs[0]


def load_trained(path: Path) -> tuple[Spec, list[Network]]:
    """The networks of a uctk run, checkpoint or model."""
    checkpoints = read(path)
    spec = shared_spec(checkpoints)
    networks = []
    for checkpoint in checkpoints:
        member = (checkpoint.spec or spec).members[0]
        model = build_smp(member)
        model.load_state_dict(checkpoint.weights)
        networks.append(Network(spec, member, model).eval())
    return spec, networks

"""Checkpoints: uctk's own, and those that users bring. No pickled code is ever run."""

import json
import pickle
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec
import safetensors
import safetensors.torch
import torch
from torch import Tensor

from uctk.core.errors import UctkError, first_line
from uctk.core.files import atomic, sha256
from uctk.core.model_file import BUNDLED, ModelFile
from uctk.core.spec import Spec
from uctk.nn.network import Network, build_smp
from uctk.nn.unfold import restore_members

Weights = dict[str, Tensor]
_SPEC_KEY = "uctk"
_NESTS = ("state_dict", "model_state_dict", "model", "net", "weights")
_HEAD = "segmentation_head."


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
    own = msgspec.structs.replace(spec, members=(network.member,))
    with atomic(path, durable=True) as partial:
        partial.write_bytes(safetensors.torch.save(weights, {_SPEC_KEY: own.to_json()}))


class _Inert(dict[Any, Any]):
    """Stands in for each class or function that a pickle names, and does nothing."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


def read_tensors(path: Path) -> tuple[Weights, dict[str, str]]:
    """A file's state dict and its text metadata."""
    try:
        if path.suffix == ".safetensors":
            with safetensors.safe_open(path, "pt") as file:
                return {key: file.get_tensor(key) for key in file.keys()}, file.metadata() or {}  # noqa: SIM118
        # Lightning saves settings and callbacks beside the weights. They load as inert objects.
        named = torch.serialization.get_unsafe_globals_in_checkpoint(path) if _is_zip(path) else []
        with torch.serialization.safe_globals([(type("Inert", (_Inert,), {}), name) for name in named]):
            content = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise UctkError(
            f"{path} is not a checkpoint that loads without running pickled code. "
            "Save the weights alone: torch.save(model.state_dict(), path)."
        ) from error
    except Exception as error:  # torch and safetensors raise many kinds on damaged files
        raise UctkError(f"{path} cannot be read as a checkpoint: {first_line(error)}") from error
    while isinstance(content, dict) and (
        key := next((k for k in _NESTS if isinstance(content.get(k), dict)), None)
    ):
        content = content[key]
    tensors = {k: v for k, v in content.items() if isinstance(v, Tensor)} if isinstance(content, dict) else {}
    if not tensors:
        raise UctkError(
            f"{path} holds no state dict, and pickled models are not loaded because they can run "
            "code. Save the weights alone: torch.save(model.state_dict(), path)."
        )
    return tensors, {}


def _is_zip(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(2) == b"PK"


def _read_file(path: Path) -> Checkpoint:
    tensors, metadata = read_tensors(path)
    prefixes = sorted({key.partition(_HEAD)[0] for key in tensors if _HEAD in key})
    if len(prefixes) != 1:
        found = f"several models ({', '.join(prefixes)})" if prefixes else "no smp model"
        raise UctkError(f"{path} holds {found}. Save one smp model's state dict.")
    weights = {k.removeprefix(prefixes[0]): v for k, v in tensors.items() if k.startswith(prefixes[0])}
    spec = Spec.from_json(metadata[_SPEC_KEY], path) if _SPEC_KEY in metadata else None
    statistics: dict[str, list[float]] = {
        name: tensors[name].flatten().tolist() for name in ("mean", "std") if name in tensors
    }
    return Checkpoint(path, weights, spec, statistics=statistics)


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


def read(path: Path) -> list[Checkpoint]:
    """A file, a folder from smp's save_pretrained, or all members of a run, a uctk model or `bundled`."""
    path = _named(path)
    if path.suffix.lower() == ".onnx":
        restored = restore_members(ModelFile.read(path), path)
        return [Checkpoint(path, network.model.state_dict(), spec) for spec, network in restored]
    if not path.exists():
        raise UctkError(f"The checkpoint {path} does not exist.")
    if path.is_file():
        return [_read_file(path)]
    members: list[Checkpoint] = []
    while (file := member_path(path, len(members))).exists():
        members.append(_read_file(file))
    if members:
        return members
    files = [file for name in ("model.safetensors", "pytorch_model.bin") if (file := path / name).exists()]
    if not files or not (path / "config.json").exists():
        raise UctkError(f"{path} is neither a finished uctk run nor a folder from smp's save_pretrained.")
    checkpoint = _read_file(files[0])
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

"""Reads what `torch.save` wrote without running any of it. Only tensors and plain containers come to life."""

import pickle
import warnings
import zipfile
from collections import OrderedDict
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from uctk.core.errors import UctkError

_TENSOR_PARTS: dict[tuple[str, str], Any] = {
    ("collections", "OrderedDict"): OrderedDict,
    ("torch._utils", "_rebuild_tensor"): lambda *given: torch._utils._rebuild_tensor(*given),
    ("torch._utils", "_rebuild_tensor_v2"): lambda *given: torch._utils._rebuild_tensor(*given[:4]),
    ("torch._utils", "_rebuild_parameter"): lambda data, *_: data,
    ("torch._utils", "_rebuild_parameter_with_state"): lambda data, *_: data,
    ("torch._tensor", "_rebuild_from_type_v2"): lambda rebuild, subclass, given, state: rebuild(*given),
}


class Inert(dict[Any, Any]):
    """Stands in for each class or function that a pickle names. An object's attributes become its items."""

    def __init__(self, *arguments: object, **options: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        if isinstance(state, dict):
            self.update(state)

    def __hash__(self) -> int:  # type: ignore[override]
        return id(self)

    def __call__(self, *arguments: object) -> "Inert":
        return Inert()

    def append(self, item: object) -> None:
        pass


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return _TENSOR_PARTS.get((module, name)) or type(name, (Inert,), {})


def archive_entries(path: Path) -> set[str]:
    """The names inside one of torch's ZIP files, without their common folder. None for any other file."""
    try:
        with zipfile.ZipFile(path) as archive:
            return {name.partition("/")[2] for name in archive.namelist()}
    except zipfile.BadZipFile:
        return set()


def is_torchscript(path: Path) -> bool:
    """By the test with which torch.load hands a file to TorchScript, which runs it."""
    with path.open("rb") as file:
        if not torch.serialization._is_zipfile(file):
            return False
        return "constants.pkl" in torch._C.PyTorchFileReader(file).get_all_records()


def load_inert(path: Path) -> Any:
    if is_torchscript(path):
        raise UctkError(
            f"{path} is TorchScript, which runs code when it is loaded. If you trust it, pass --trust."
        )
    reader = SimpleNamespace(
        __name__=__name__,
        Unpickler=_Unpickler,
        load=lambda file, **options: _Unpickler(file, **options).load(),
    )
    with warnings.catch_warnings(action="ignore"):
        return torch.load(path, map_location="cpu", pickle_module=reader, weights_only=False)


def is_module(content: Any) -> bool:
    return isinstance(content, Inert) and isinstance(content.get("_modules"), dict)


def named_modules(module: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Of a module that was pickled whole, each with the start of its keys."""
    yield prefix, module
    for name, child in module["_modules"].items():
        if is_module(child):
            yield from named_modules(child, f"{prefix}{name}.")


def state_dict_of(model: Any) -> dict[str, Tensor]:
    return {
        prefix + name: value
        for prefix, module in named_modules(model)
        for name, value in {**module.get("_parameters", {}), **module.get("_buffers", {})}.items()
        if isinstance(value, Tensor)
    }

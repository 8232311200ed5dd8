"""PyTorch networks other than smp's state dicts: the user's own class, pickled models, TorchScript, .pt2."""

import copy
import functools
import importlib
import importlib.util
import os
import sys
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn

from uctk.core.errors import UctkError, first_line
from uctk.core.files import sha256
from uctk.export.sources.base import Source, arch_options, refuse_3d
from uctk.export.sources.module import ModuleSource
from uctk.export.sources.program import GRAPH_ENTRY, NeedsTrustError, Program
from uctk.export.sources.smp import SmpSource
from uctk.export.sources.torchscript import TorchScriptSource
from uctk.nn import checkpoint, pickles
from uctk.nn.checkpoint import Contents, choose_copy, without_wrappers
from uctk.settings import ExportSettings


@contextmanager
def _users_code(action: str) -> Iterator[None]:
    """It finds modules in the working folder, as `python` would, and may raise anything."""
    sys.path.insert(0, os.getcwd())
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except UctkError:
        raise
    except Exception as error:
        raise UctkError(f"{action}: {first_line(error)}") from error
    finally:
        sys.path.remove(os.getcwd())


def from_module(name: str, module: nn.Module, settings: ExportSettings, **known: Any) -> ModuleSource:
    """The caller's module keeps its mode, device and type."""
    while isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        module = module.module
    module = copy.deepcopy(getattr(module, "_orig_mod", module)).cpu().float().eval()
    activation = dict(module.named_modules()).get("segmentation_head.2.activation")  # smp's
    known["sigmoid_outputs"] = isinstance(activation, nn.Sigmoid)
    if isinstance(module, torch.jit.ScriptModule):
        return TorchScriptSource.of(name, module, settings, arch=module.original_name, **known)
    return ModuleSource.of(name, module, settings, **known)


def _with_classes(value: Any) -> Any:
    """JSON cannot hold a class, so text such as "torch.nn.Conv2d" stands for it."""
    if isinstance(value, str) and value.startswith("torch.nn."):
        return functools.reduce(getattr, value.split(".")[1:], torch)
    if isinstance(value, dict):
        return {key: _with_classes(item) for key, item in value.items()}
    return value


def _build(settings: ExportSettings) -> nn.Module:
    place, _, factory = str(settings.network).rpartition(":")
    if not place or not factory:
        raise UctkError(f"--network is pkg.module:factory or file.py:factory, and not {settings.network}.")
    with _users_code(f"--network {settings.network} cannot be built"):
        if place.endswith(".py"):
            sys.path.insert(0, str(Path(place).absolute().parent))  # For what it imports from beside it.
            described = importlib.util.spec_from_file_location(f"uctk_network_{Path(place).stem}", place)
            assert described is not None and described.loader is not None
            code = sys.modules[described.name] = importlib.util.module_from_spec(described)
            described.loader.exec_module(code)
        else:
            code = importlib.import_module(place)
        make: Any = functools.reduce(getattr, factory.split("."), code)
        module = make(**_with_classes(arch_options(settings)))
    if not isinstance(module, nn.Module):
        raise UctkError(f"--network {settings.network} gives {type(module).__name__}, and not an nn.Module.")
    return module


def _from_factory(path: Path, settings: ExportSettings) -> ModuleSource:
    module, contents = _build(settings), Contents.read(path)
    wanted = module.state_dict()
    plain = {key: without_wrappers(key) for key in wanted if not key.endswith("num_batches_tracked")}

    def misfits(prefix: str) -> list[str]:
        given = contents.under(prefix)
        shapes = {name: wanted[key].shape for key, name in plain.items()}
        wrong = [name for name, shape in shapes.items() if name not in given or given[name].shape != shape]
        # Layers that the network lacks. What lies beside it, such as a loss's weights, does not count.
        parts = {name.partition(".")[0] for name in shapes}
        extra = [name for name in given if name not in shapes and name.partition(".")[0] in parts]
        return wrong + [name for name in extra if not name.endswith("num_batches_tracked")]

    prefixes = contents.prefixes(next(iter(plain.values()), "")) or [""]
    if not (fitting := [prefix for prefix in prefixes if not misfits(prefix)]):
        nearest = min(map(misfits, prefixes), key=len)
        raise UctkError(
            f"{path} does not fit {settings.network}: {len(nearest)} tensor(s) are missing, extra or of "
            f"another shape, such as {nearest[0]}. Check --network and --arch-options."
        )
    prefix = choose_copy(path, fitting, settings.weights)
    given = contents.under(prefix)
    module.load_state_dict(wanted | {key: given[name] for key, name in plain.items()})
    # A mean and std inside the network are applied by the network.
    statistics = {name: values for name, values in contents.statistics(prefix).items() if name not in wanted}
    return from_module(str(path), module, settings, statistics=statistics, options=arch_options(settings))


def _pickled_modules(content: Any) -> dict[str, nn.Module]:
    if isinstance(content, nn.Module):
        return {"": content}
    items = content.items() if isinstance(content, dict) else []
    return {f"{key}.": value for key, value in items if isinstance(value, nn.Module) and value.state_dict()}


def _from_pickle(path: Path, settings: ExportSettings) -> ModuleSource:
    with _users_code(
        f"{path} cannot be loaded. Run this where its classes can be imported, or give --network"
    ):
        modules = _pickled_modules(torch.load(path, map_location="cpu", weights_only=False))
    if not modules:
        raise UctkError(f"{path} holds its model too deep inside. Name its class with --network.")
    return from_module(str(path), modules[choose_copy(path, list(modules), settings.weights)], settings)


def _from_program(path: Path, settings: ExportSettings) -> ModuleSource:
    shape: list[Any]
    try:
        program = Program(path)
        module, shape = program.eval(), program.input_shape
    except (NeedsTrustError, KeyError, ValueError, StopIteration, zipfile.BadZipFile) as error:
        if not settings.trust:
            cause = (
                error if isinstance(error, NeedsTrustError) else "is of another version of torch, or damaged"
            )
            raise UctkError(
                f"{path} {cause}. torch's loader can run a file's code: if you trust it, pass --trust."
            ) from error
        with _users_code(f"{path} cannot be loaded"):
            exported = torch.export.load(path)
            image = next(n for n in exported.graph.nodes if n.name in exported.graph_signature.user_inputs)
            shape = [side if isinstance(side, int) else None for side in image.meta["val"].shape]
            module = exported.module(check_guards=False)  # type: ignore[assignment]
    if len(shape) != 4:
        raise refuse_3d(str(path))
    size = tuple(shape[2:]) if all(shape[2:]) else None
    return ModuleSource.of(str(path), module, settings, arch=path.name, channels=shape[1] or 0, size=size)


def _open_file(path: Path, settings: ExportSettings) -> ModuleSource | None:
    """None for weights that should be an smp model's."""
    entries = pickles.archive_entries(path)
    if GRAPH_ENTRY in entries or path.suffix == ".pt2":
        return _from_program(path, settings)
    if "constants.pkl" in entries and settings.trust:
        with _users_code(f"{path} cannot be loaded"):
            script = torch.jit.load(path, map_location="cpu")
        return from_module(str(path), script, settings)
    if settings.network:
        return _from_factory(path, settings)
    if settings.trust and not settings.encoder and Contents.read(path).modules:
        return _from_pickle(path, settings)
    return None


def open_path(path: Path, settings: ExportSettings) -> list[Source]:
    if path.is_file() and path.suffix.lower() != ".onnx" and (source := _open_file(path, settings)):
        source.provenance = {"sha256": sha256(path)}
        return [source]
    if settings.network:
        raise UctkError(f"--network needs the file of a state dict, and {path} is a folder.")
    return [SmpSource.read(member, settings) for member in checkpoint.read(path, settings.weights)]

"""Tells what a source is, and opens it."""

import os
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from uctk.core.errors import UctkError, require, some
from uctk.core.files import sha256
from uctk.export.sources.base import Source
from uctk.export.sources.onnx_file import OnnxSource, read_onnx
from uctk.settings import ExportSettings
from uctk.settings.export import WHOLE_MODEL

_PATH_SETTINGS = ("images", "match")
_LISTS = ("size", "mean", "std", "dropout_at", "before_resize")


def _read_member_file(path: Path, settings: ExportSettings) -> tuple[Path, ExportSettings]:
    """A source with settings of its own. Its paths start from the file's folder."""
    try:
        typed = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (UnicodeDecodeError, tomllib.TOMLDecodeError) as error:
        raise UctkError(f"{path} is not TOML in UTF-8: {error}") from error
    values = {key.replace("-", "_"): value for key, value in typed.items()}
    source = values.pop("source", None)
    if not isinstance(source, str) or source.endswith(".toml"):
        raise UctkError(f'{path} must name its network, as in: source = "unet.pth"')
    allowed = set(ExportSettings.__struct_fields__) - {*WHOLE_MODEL, "trust"}
    if unknown := [key for key in values if key not in allowed]:
        raise UctkError(f"{path} has settings that one member cannot have: {some(unknown)}.")
    if "network" in values and not settings.trust:
        raise UctkError(f"{path} names code to run as its `network`. If you trust it, pass --trust.")
    for key, value in values.items():
        if key in _PATH_SETTINGS and isinstance(value, str):
            values[key] = str(path.parent / value)
        elif key in _LISTS and not isinstance(value, list):
            values[key] = [value]
    try:
        return path.parent / source, replace(settings, **values)
    except UctkError as error:
        raise UctkError(f"{path}: {error}") from error


def _open(given: Any, settings: ExportSettings) -> Sequence[Source]:
    if isinstance(given, Path) and given.suffix.lower() == ".onnx" and given.is_file():
        proto = read_onnx(given)
        if not any(entry.key == "uctk" for entry in proto.metadata_props):
            source = OnnxSource(given, proto, settings)
            source.provenance = {"sha256": sha256(given)}
            return [source]
    if isinstance(given, Path) and not given.exists() and str(given) != "bundled":
        raise UctkError(f"The source {given} does not exist.")
    require("segmentation_models_pytorch", "train", "Exporting anything but an ONNX file")
    from uctk.export.sources import torch_files

    if isinstance(given, Path):
        return torch_files.open_path(given, settings)
    if not isinstance(given, torch_files.nn.Module):
        raise UctkError(f"A source is a path or an nn.Module, and not {type(given).__name__}.")
    return [torch_files.from_module(type(given).__name__, given, settings)]


def listed(sources: Any, settings: ExportSettings) -> list[tuple[Any, ExportSettings]]:
    """Each path or module with its settings, from one source, one such pair, or a sequence of either."""

    def is_pair(given: Any) -> bool:
        return isinstance(given, tuple) and len(given) == 2 and isinstance(given[1], ExportSettings)

    pairs = []
    for given in sources if isinstance(sources, list | tuple) and not is_pair(sources) else [sources]:
        source, its_settings = given if is_pair(given) else (given, settings)
        if isinstance(source, str | os.PathLike):
            source = Path(source)
            if source.suffix == ".toml" and source.is_file():
                source, its_settings = _read_member_file(source, its_settings)
        pairs.append((source, its_settings))
    if not pairs:
        raise UctkError("There is nothing to export: give at least one source.")
    return pairs


def open_sources(sources: Any, settings: ExportSettings) -> list[tuple[Source, ExportSettings]]:
    """Each network with its settings. A training run may hold several."""
    return [
        (source, its_settings)
        for given, its_settings in listed(sources, settings)
        for source in _open(given, its_settings)
    ]

"""A file from `torch.export.save`, read as data.

torch's own loader unpickles parts of such a file and evaluates others. This one reads the graph's JSON and
the raw weights, and calls nothing but ATen's operators and arithmetic on sizes.
"""

import json
import math
import operator
import zipfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from uctk.core.errors import UctkError

GRAPH_ENTRY = "models/model.json"
_PAYLOADS = (("data/weights", "model_weights_config.json"), ("data/constants", "model_constants_config.json"))
_STORED_INPUTS = ("parameter", "buffer", "tensor_constant")
_ARITHMETIC: dict[str, Any] = {
    **{
        f"_operator.{name}": getattr(operator, name)
        for name in (
            "add",
            "sub",
            "mul",
            "floordiv",
            "truediv",
            "mod",
            "neg",
            "eq",
            "ne",
            "lt",
            "le",
            "gt",
            "ge",
        )
    },
    "math.trunc": math.trunc,
    "math.ceil": math.ceil,
    "math.floor": math.floor,
    "torch.sym_max": max,
    "torch.sym_min": min,
    "torch.sym_int": int,
    "torch.sym_float": float,
}
_FILE_OPERATORS = ("from_file", "save")
_LITERALS = ("as_int", "as_ints", "as_float", "as_floats", "as_bool", "as_bools", "as_string", "as_strings")
_LISTS = ("as_tensors", "as_sym_ints", "as_sym_floats", "as_sym_bools", "as_optional_tensors")
_POSITIONAL = 1


class NeedsTrustError(UctkError):
    """The file holds more than data."""


def _dtype(number: int) -> torch.dtype:
    from torch._export.serde.serialize import deserialize_scalar_type

    return deserialize_scalar_type(number)  # type: ignore[arg-type]


def _function(target: str) -> Any:
    if target in _ARITHMETIC:
        return _ARITHMETIC[target]
    name, _, overload = target.removeprefix("torch.ops.aten.").partition(".")
    if target.startswith("torch.ops.aten.") and name not in _FILE_OPERATORS:
        function = getattr(getattr(torch.ops.aten, name, None), overload, None)
        if isinstance(function, torch._ops.OpOverload):
            return function
    raise NeedsTrustError(f"calls {target}")


def _argument(given: dict[str, Any], values: dict[str, Any]) -> Any:
    ((kind, content),) = given.items()
    if kind in ("name", "as_name"):
        return values[content]
    if kind in _LITERALS:
        return float(content) if kind == "as_float" else content  # Infinity is stored as text.
    if kind in _LISTS:
        return [_argument(item, values) for item in content]
    if kind in ("as_tensor", "as_optional_tensor", "as_sym_int", "as_sym_float", "as_sym_bool"):
        return _argument(content, values)
    if kind == "as_scalar_type":
        return _dtype(content)
    if kind == "as_device":
        return torch.device("cpu")
    if kind == "as_memory_format":
        return torch.contiguous_format
    if kind in ("as_none", "as_layout"):
        return None
    raise NeedsTrustError(f"has an argument of the kind {kind}")


def _store(where: dict[str, Any], result: Any, values: dict[str, Any]) -> None:
    ((kind, content),) = where.items()
    if kind in ("name", "as_name"):
        values[content] = result
    elif isinstance(content, list):
        for item, part in zip(content, result, strict=True):
            _store(item, part, values)
    elif isinstance(content, dict):
        _store(content, result, values)


def _stored_tensors(archive: zipfile.ZipFile, root: str) -> dict[str, Tensor]:
    tensors = {}
    for folder, index in _PAYLOADS:
        for name, entry in json.loads(archive.read(f"{root}{folder}/{index}"))["config"].items():
            if entry["use_pickle"]:
                raise NeedsTrustError(f"has {name} as a pickle")
            meta, data = entry["tensor_meta"], bytearray(archive.read(f"{root}{folder}/{entry['path_name']}"))
            sizes, strides = ([side["as_int"] for side in meta[key]] for key in ("sizes", "strides"))
            flat = torch.frombuffer(data or bytearray(8), dtype=_dtype(meta["dtype"]))
            tensors[name] = flat.as_strided(sizes, strides, meta["storage_offset"]["as_int"]).clone()
    return tensors


def _updates_statistics(node: dict[str, Any]) -> bool:
    given = {argument["name"]: argument["arg"] for argument in node["inputs"]}
    return given.get("training") == {"as_bool": True} and "as_tensor" in given.get("running_mean", {})


class Program(nn.Module):
    def __init__(self, path: Path) -> None:
        super().__init__()
        with zipfile.ZipFile(path) as archive:
            entry = next(name for name in archive.namelist() if name.endswith(GRAPH_ENTRY))
            described = json.loads(archive.read(entry))["graph_module"]
            tensors = _stored_tensors(archive, entry.removesuffix(GRAPH_ENTRY))
        graph, signature = described["graph"], described["signature"]
        self._nodes = [node for node in graph["nodes"] if "assert" not in node["target"]]
        self._functions = [_function(node["target"]) for node in self._nodes]
        self._outputs = [
            spec["user_output"]["arg"] for spec in signature["output_specs"] if "user_output" in spec
        ]
        self._stored: list[str] = []
        self.weights = nn.ParameterList()
        images = []
        for ((kind, spec),) in (spec.items() for spec in signature["input_specs"]):
            if kind in _STORED_INPUTS:
                self._stored.append(spec["arg"]["name"])
                self.weights.append(nn.Parameter(tensors[spec[f"{kind}_name"]], requires_grad=False))
            elif kind == "user_input" and "as_tensor" in spec["arg"]:
                images.append(spec["arg"]["as_tensor"]["name"])
        if len(images) != 1:
            raise UctkError(f"{path} has {len(images)} inputs. Export it with the image alone.")
        self._image = images[0]
        self.input_shape = [side.get("as_int") for side in graph["tensor_values"][self._image]["sizes"]]
        """None for a side that is free."""
        if any(map(_updates_statistics, self._nodes)):
            raise UctkError(f"{path} was exported in training mode. Call .eval() first, and export it again.")

    def forward(self, image: Tensor) -> list[Any]:
        values = dict(zip(self._stored, self.weights, strict=True)) | {self._image: image}
        for node, function in zip(self._nodes, self._functions, strict=True):
            by_position = [x for x in node["inputs"] if x.get("kind", _POSITIONAL) == _POSITIONAL]
            by_name = [x for x in node["inputs"] if x not in by_position]
            result = function(
                *(_argument(x["arg"], values) for x in by_position),
                **{x["name"]: _argument(x["arg"], values) for x in by_name},
            )
            results = result if len(node["outputs"]) > 1 else [result]
            for where, part in zip(node["outputs"], results, strict=False):
                _store(where, part, values)
        return [_argument(output, values) for output in self._outputs]

"""What nnU-Net leaves beside its predictions. Its pickles are never opened."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from uctk.core.errors import UctkError


@dataclass(frozen=True)
class NnUNetFolder:
    classes: tuple[str, ...] = ()
    reoriented: bool = False
    """Its arrays are in RAS order, whatever the input's is."""

    @staticmethod
    def read(folder: Path) -> "NnUNetFolder":
        labels = _json(folder / "dataset.json").get("labels", {})
        if any(isinstance(label, list) and len(label) > 1 for label in labels.values()):
            raise UctkError(
                f"{folder} was predicted by regions, which overlap. uctk takes classes that exclude each "
                "other: save one region's probability in a folder of its own."
            )
        numbers = {name: label[0] if isinstance(label, list) else label for name, label in labels.items()}
        named = [
            name for name, label in numbers.items() if isinstance(label, int) and label and name != "ignore"
        ]
        reader = _json(folder / "plans.json").get("image_reader_writer", "")
        return NnUNetFolder(tuple(sorted(named, key=numbers.__getitem__)), reader.endswith("WithReorient"))


def _json(path: Path) -> dict[str, Any]:
    if not path.is_file():
        return {}
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise UctkError(f"{path} is not nnU-Net's JSON: {error}") from error

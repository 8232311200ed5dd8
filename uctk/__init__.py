"""Ultrasound segmentation that says how far each mask can be trusted."""

import importlib
from typing import TYPE_CHECKING, Any

from uctk.errors import InputError, UctkError
from uctk.privacy import disable_telemetry

disable_telemetry()

__version__ = "0.1.0"

if TYPE_CHECKING:
    from uctk.bench.run import benchmark as benchmark
    from uctk.calibrate.run import calibrate_model as calibrate_model
    from uctk.duplicates import find_duplicates as find_duplicates
    from uctk.export import export_model as export_model
    from uctk.folders import evaluate_folder as evaluate_folder
    from uctk.folders import score_folder as score_folder
    from uctk.predict import Model as Model
    from uctk.predict import Prediction as Prediction
    from uctk.predict import load as load
    from uctk.train.pipeline import adapt_model as adapt_model
    from uctk.train.pipeline import train_model as train_model

# Imported on first use, so that `import uctk` is quick and needs no extra.
_HOMES = {
    "benchmark": "bench.run",
    "calibrate_model": "calibrate.run",
    "find_duplicates": "duplicates",
    "export_model": "export",
    "evaluate_folder": "folders",
    "score_folder": "folders",
    "Model": "predict",
    "Prediction": "predict",
    "load": "predict",
    "adapt_model": "train.pipeline",
    "train_model": "train.pipeline",
}

__all__ = ["InputError", "UctkError"]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'uctk' has no attribute {name!r}")
    return getattr(importlib.import_module(f"uctk.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, *_HOMES]

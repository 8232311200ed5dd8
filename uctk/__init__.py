"""Ultrasound segmentation that says how far each mask can be trusted."""

import importlib
from typing import TYPE_CHECKING, Any

from uctk.errors import InputError, UctkError
from uctk.privacy import disable_telemetry

disable_telemetry()

__version__ = "0.1.0"

if TYPE_CHECKING:
    from uctk.annotate.importing import import_labels as import_labels
    from uctk.annotate.importing import start_project as start_project
    from uctk.annotate.proposing import propose_batch as propose_batch
    from uctk.annotate.retraining import retrain as retrain
    from uctk.annotate.status import export_labels as export_labels
    from uctk.annotate.status import project_status as project_status
    from uctk.bench.run import benchmark as benchmark
    from uctk.calibrate.run import calibrate_model as calibrate_model
    from uctk.duplicates import find_duplicates as find_duplicates
    from uctk.export import export_model as export_model
    from uctk.folders import evaluate_folder as evaluate_folder
    from uctk.folders import score_folder as score_folder
    from uctk.labels.compare import compare_labels as compare_labels
    from uctk.labels.read import read_labels as read_labels
    from uctk.labels.write import convert_labels as convert_labels
    from uctk.predict import Model as Model
    from uctk.predict import Prediction as Prediction
    from uctk.predict import load as load
    from uctk.train.pipeline import adapt_model as adapt_model
    from uctk.train.pipeline import train_model as train_model

# Imported on first use, so that `import uctk` is quick and needs no extra.
_HOMES = {
    "import_labels": "annotate.importing",
    "start_project": "annotate.importing",
    "propose_batch": "annotate.proposing",
    "retrain": "annotate.retraining",
    "export_labels": "annotate.status",
    "project_status": "annotate.status",
    "benchmark": "bench.run",
    "calibrate_model": "calibrate.run",
    "find_duplicates": "duplicates",
    "export_model": "export",
    "evaluate_folder": "folders",
    "score_folder": "folders",
    "compare_labels": "labels.compare",
    "read_labels": "labels.read",
    "convert_labels": "labels.write",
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

"""Checkpoints to one ONNX file that has proved itself. Needs the `train` extra."""

from uctk.core.errors import require

require("segmentation_models_pytorch", "train", "Exporting")

from uctk.export.exporter import Exported, export_model  # noqa: E402

__all__ = ["Exported", "export_model"]

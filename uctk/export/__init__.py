"""Any network to one ONNX file that has passed its parity check. Only PyTorch sources need torch."""

from uctk.export.exporter import Exported, export_model

__all__ = ["Exported", "export_model"]

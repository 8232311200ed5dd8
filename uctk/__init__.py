"""Ultrasound segmentation that says how far each mask can be trusted."""

import lazy_loader

from uctk.core.privacy import disable_telemetry

disable_telemetry()

__version__ = "0.2.0"

# The public names are listed in __init__.pyi. Each is imported on first use, so that `import uctk` is
# quick and needs no extra.
__getattr__, __dir__, _public = lazy_loader.attach_stub(__name__, __file__)
_NEED_TORCH = ("adapt_model", "adapt_without_labels", "train_model")  # `import *` must work without it.
__all__ = [name for name in _public if name not in _NEED_TORCH]

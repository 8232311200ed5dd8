"""Ultrasound segmentation that says how far each mask can be trusted."""

import lazy_loader

from uctk.core.privacy import disable_telemetry

disable_telemetry()

__version__ = "0.1.0"

# The public names are listed in __init__.pyi. Each is imported on first use, so that `import uctk` is
# quick and needs no extra.
__getattr__, __dir__, _ = lazy_loader.attach_stub(__name__, __file__)
__all__ = ["InputError", "UctkError"]

"""Switches off the telemetry of uctk's dependencies. The package does this before any import."""

import os
import sys

SWITCHES = {
    "ORT_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "YOLO_OFFLINE": "1",  # No look-ups, events or crash reports.
    "YOLO_AUTOINSTALL": "0",
    "YOLO_VERBOSE": "0",
}


def disable_telemetry() -> None:
    os.environ.update(SWITCHES)
    # `import openvino` reports itself unless this import fails. It has no other switch.
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]

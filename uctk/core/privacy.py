"""Switches off the telemetry of uctk's dependencies. The package does this before any import."""

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

RAY_SWITCHES = {"RAY_USAGE_STATS_ENABLED": "0"}
YOLO_SWITCHES = {
    "YOLO_OFFLINE": "1",  # No look-ups, events or crash reports.
    "YOLO_AUTOINSTALL": "0",
    "YOLO_VERBOSE": "0",
}


def disable_telemetry() -> None:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    # Both read their variable only as they load, which the host program may have done already.
    if onnxruntime := sys.modules.get("onnxruntime"):
        onnxruntime.disable_telemetry_events()
    if hub_constants := sys.modules.get("huggingface_hub.constants"):
        hub_constants.HF_HUB_DISABLE_TELEMETRY = True  # type: ignore[attr-defined]
    # `import openvino` reports itself unless this import fails. It has no other switch.
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    for name, value in RAY_SWITCHES.items():
        os.environ.setdefault(name, value)


@contextmanager
def environment(switches: Mapping[str, str]) -> Iterator[None]:
    """Set variables while uctk starts a library, and give the host program its own back."""
    before = {name: os.environ.get(name) for name in switches}
    os.environ.update(switches)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value

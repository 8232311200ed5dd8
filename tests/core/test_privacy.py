import os
import subprocess
import sys

from uctk.core.privacy import environment

HOST_PROGRAM = """
import os, sys, types
import huggingface_hub.constants as hub
calls = []
sys.modules["onnxruntime"] = types.SimpleNamespace(disable_telemetry_events=lambda: calls.append("off"))
assert not hub.HF_HUB_DISABLE_TELEMETRY
import uctk
print(calls, hub.HF_HUB_DISABLE_TELEMETRY, *map(os.environ.get, sys.argv[1:]))
"""


def test_libraries_that_came_first_are_switched_off_and_the_hosts_variables_stay():
    import onnxruntime

    assert callable(onnxruntime.disable_telemetry_events)  # The stand-in has the real name.
    hosts = {"YOLO_VERBOSE": "1", "RAY_USAGE_STATS_ENABLED": "1"}
    variables = {name: value for name, value in os.environ.items() if "TELEMETRY" not in name} | hosts
    variables.pop("DO_NOT_TRACK", None)  # The hub heeds it too.
    command = [sys.executable, "-c", HOST_PROGRAM, *hosts, "YOLO_OFFLINE"]
    printed = subprocess.run(command, env=variables, capture_output=True, text=True, check=True).stdout
    assert printed.split() == ["['off']", "True", "1", "1", "None"]


def test_switches_last_only_for_their_block(monkeypatch):
    monkeypatch.setenv("SET_BY_THE_HOST", "mine")
    with environment({"SET_BY_THE_HOST": "0", "NOT_SET": "0"}):
        assert os.environ["SET_BY_THE_HOST"] == os.environ["NOT_SET"] == "0"
    assert os.environ["SET_BY_THE_HOST"] == "mine"
    assert "NOT_SET" not in os.environ

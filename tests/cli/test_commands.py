import json
import subprocess
import sys

import pytest

from tests.support import cli, table
from uctk.cli import main
from uctk.tools import doctor

WITHOUT_TORCH_OR_NETWORK = """
import os, sys
for name in ("torch", "segmentation_models_pytorch", "ray", "highdicom"):
    sys.modules[name] = None
def refuse(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo", "socket.sendto", "os.fork"):
        print("NETWORK", event, arguments, flush=True)
        os._exit(99)
sys.addaudithook(refuse)
from uctk.cli import main
try:
    main()
finally:
    print("LOADED", *(name for name, module in sys.modules.items() if module))
"""


def bare(*arguments):
    done = subprocess.run(
        [sys.executable, "-c", WITHOUT_TORCH_OR_NETWORK, *map(str, arguments)], capture_output=True, text=True
    )
    assert "NETWORK" not in done.stdout and "Traceback" not in done.stderr, done.stdout + done.stderr
    return done, set(done.stdout.rpartition("LOADED")[2].split())


@pytest.mark.parametrize("command", ["", *main.commands])
def test_help_imports_nothing_heavy(command):
    done, loaded = bare(*command.split(), "--help")
    assert done.returncode == 0 and not loaded & {"numpy", "cv2", "onnx", "openvino"}


@pytest.mark.parametrize("backend", ["openvino", "onnxruntime"])
def test_scoring_needs_no_torch_and_loads_no_telemetry(model, phantoms, tmp_path, backend):
    done, loaded = bare(
        "evaluate", phantoms, "--model", model, "--backend", backend, "--device", "cpu", "-o", tmp_path
    )
    assert (
        done.returncode == 0
        and backend in loaded
        and not any("openvino_telemetry" in name for name in loaded)
    )


@pytest.mark.parametrize("command", ["export", "train"])
def test_a_missing_extra_is_named(tmp_path, command):
    done, _ = bare(command, tmp_path, "-o", tmp_path / "m.onnx")
    assert done.returncode == 2 and "'.[train]'" in done.stderr


def test_the_demo_ranks_the_degraded_images_worst(tmp_path):
    done, _ = bare("demo", "-o", tmp_path)
    assert done.returncode == 0 and (tmp_path / "report.html").exists()
    rows = table(tmp_path / "scores.csv")
    drawn = [row["path"].partition("/")[0] for row in rows if row["status"] != "empty"]
    assert drawn == ["degraded"] * 7 + ["clean"] * 30  # In the other three the model finds nothing.
    assert len(rows) == 40
    assert not any(row["status"] == "ok" for row in rows if row["path"].startswith("degraded"))


def test_doctor_tries_each_backend_and_sees_clashing_wheels(monkeypatch):
    monkeypatch.setattr(doctor, "versions", lambda: {"onnxruntime": "1", "onnxruntime-gpu": "1"})
    said = cli("doctor")
    assert all(f"ok  {backend} on cpu" in said for backend in ("openvino", "onnxruntime", "torch"))
    assert "pip uninstall onnxruntime onnxruntime-gpu" in said and "tensorrt on cuda" in said


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_bench_measures_every_way(model, phantoms, tmp_path, device):
    cli(
        "bench",
        "--model",
        model,
        "--images",
        phantoms,
        "--device",
        device,
        "--seconds",
        0.01,
        "--json",
        tmp_path / "b.json",
    )
    found = json.loads((tmp_path / "b.json").read_text())
    names = {row["name"] for row in found["latency"] + found["folder"]}
    assert {"PyTorch loop", "tiled ONNX, onnxruntime", "uctk torch fp32", "PyTorch loop script"} <= names
    assert all(row["p50_ms"] <= row["p99_ms"] and row["times_the_loop"] for row in found["latency"])
    assert (tmp_path / "b.png").exists()


def test_bench_runs_on_torch_alone(model, phantoms):
    absent = "import sys; sys.modules.update(dict.fromkeys(['openvino', 'onnxruntime', 'onnxscript']))"
    command = [
        sys.executable,
        "-c",
        f"{absent}; from uctk.cli import main; main()",
        "bench",
        "--model",
        model,
    ]
    done = subprocess.run(
        [*command, "--images", phantoms, "--seconds", "0.01"], capture_output=True, text=True
    )
    assert done.returncode == 0 and "uctk torch fp32" in done.stdout and "PyTorch loop" in done.stdout, (
        done.stderr
    )

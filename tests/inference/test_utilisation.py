import time

import pytest

import uctk
from uctk.inference.backends import choose
from uctk.inference.backends.session import Runtime
from uctk.inference.model import Model
from uctk.inference.utilisation import HOST_STAGES, describe_utilisation
from uctk.settings import RuntimeSettings

STAGES = {"open": 1, "decode": 9, "measure": 2, "write": 4, "frames": 10}


@pytest.mark.parametrize(
    ("seconds", "verdict"),
    [
        (
            {"cores_available": 160, "cores_busy": 150, "inference": 134},
            "the cores, most of all by inference",
        ),
        ({"cores_available": 20, "cores_busy": 19, "gpu_busy": 9, "gpu_filled": 9}, "most of all by decode"),
        (
            {"cores_available": 40, "cores_busy": 17, "gpu_busy": 9.8, "gpu_filled": 4.9},
            "50% full. Limited by the GPU",
        ),
        ({"cores_available": 40, "cores_busy": 17, "gpu_busy": 2, "gpu_filled": 2}, "such as the disk"),
    ],
)
def test_the_summary_names_what_limits(seconds, verdict):
    assert verdict in describe_utilisation(STAGES | seconds)[-1]


def test_a_run_that_did_no_work_says_nothing():
    assert describe_utilisation({"wall": 1}) == []


def test_waiting_for_a_device_counts_as_no_stage(model, phantoms, tmp_path, monkeypatch):
    """The stand-in sleeps while it holds a batch, and so does each decoding thread."""
    open_on_cpu, prepare = choose.open_backend, Model.prepare

    def open_stand_in(config, backend, device):
        results = open_on_cpu(config, "openvino", "cpu").streams[0](config.blank()["image"])
        return Runtime("stand-in", device, "", [lambda images: time.sleep(0.3) or results] * 2)

    monkeypatch.setattr(choose, "open_backend", open_stand_in)
    monkeypatch.setattr(choose, "check_against_cpu", lambda *_: None)
    monkeypatch.setattr(Model, "prepare", lambda *arguments: time.sleep(0.3) or prepare(*arguments))
    summary = uctk.score_folder(phantoms, tmp_path, model, runtime=RuntimeSettings(backend="tensorrt"))
    seconds = summary.run["seconds"]
    assert "inference" not in seconds and 0.3 <= seconds["gpu_busy"] <= seconds["frames"]
    assert 0 < sum(seconds[stage] for stage in HOST_STAGES) <= seconds["cores_busy"]

import pytest

from uctk.inference.backends import gpu
from uctk.tools import doctor

CUDA_12 = {"tensorrt-cu12": "11.4.0", "cuda-bindings": "12.9.4"}
CUDA_13 = {"tensorrt-cu13": "11.4.0", "cuda-bindings": "13.5.1"}


@pytest.mark.parametrize(
    ("driver", "packages", "ok", "advice", "extra"),
    [
        ("535.183.01", CUDA_12, True, "driver 535", "cuda12"),
        ("550.54", CUDA_13, False, "tensorrt-cu13, cuda-bindings. Upgrade the driver, or", "cuda12"),
        ("580.65", CUDA_13, True, "driver 580", "tensorrt"),
        ("470.82", CUDA_12, False, "Upgrade the driver to 535", "cuda12"),
    ],
)
def test_the_advice_fits_the_driver(monkeypatch, driver, packages, ok, advice, extra):
    for module in (doctor, gpu):
        monkeypatch.setattr(module, "find_gpu", lambda: gpu.Gpu("T4", "7.5", driver, 15360, 0, 1, 1, 40))
    monkeypatch.setattr(doctor, "versions", lambda: packages)
    monkeypatch.setattr(doctor, "installed", lambda _: False)
    checks = {check.subject: check for check in doctor.diagnose()}
    assert checks["GPU"].ok == ok and advice in checks["GPU"].detail
    assert checks["tensorrt on cuda"].detail.endswith(f"'.[{extra}]'")
    assert checks["onnxruntime on cpu"].detail.endswith("'.[onnxruntime]'")

import os
import shutil
from pathlib import Path

import pytest
from filelock import FileLock
from hypothesis import settings

import uctk  # first, so that telemetry is off before any runtime loads
from tests.support import SHARED, TINY, random_smp, write_phantoms
from uctk.inference.backends.gpu import find_gpu
from uctk.settings import ExportSettings, GroupSettings, TrainSettings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and find_gpu() is None:
        pytest.skip("no NVIDIA GPU")


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("UCTK_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True, scope="session")
def same_precision_everywhere():
    """With a GPU, export would default to fp16."""
    if find_gpu() is None:
        yield
        return
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("uctk.export.exporter.find_gpu", lambda: None)
        yield


@pytest.fixture(scope="session")
def shared():
    if not (SHARED / "data").is_dir():
        pytest.skip("the public data sets are not beside the checkout")
    return SHARED


@pytest.fixture(scope="session")
def phantoms(tmp_path_factory):
    """Twelve labelled images. Tests must not change them."""
    return write_phantoms(tmp_path_factory.mktemp("phantoms"), range(12))


@pytest.fixture(scope="session")
def built(tmp_path_factory):
    """Gives a folder that `make` has filled, once for all workers. Tests must not change it.

    Set UCTK_TEST_MODELS to a folder to keep the models from one run of the tests to the next.
    """
    base = tmp_path_factory.getbasetemp()
    shared_base = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    root = Path(os.environ.get("UCTK_TEST_MODELS") or shared_base / "models")

    def build(name, make):
        folder, done = root / name, root / f"{name}.done"
        with FileLock(root / f"{name}.lock"):
            if not done.exists():
                shutil.rmtree(folder, ignore_errors=True)
                folder.mkdir()
                make(folder)
                done.touch()
        return folder

    return build


@pytest.fixture(scope="session")
def trained(built):
    """A small run that has really learned the simulated lesions."""

    def make(root):
        recipe = TrainSettings(
            **TINY,
            size=(64,),
            epochs=25,
            learning_rate=1e-2,
            augment=("none",),
            classes=("lesion",),
            exemplars="entropy",
            device="cpu",
        )
        uctk.train_model(write_phantoms(root / "data", range(200, 260)), root / "run", recipe)

    return built("trained", make) / "run"


@pytest.fixture(scope="session")
def model(trained):
    return trained / "model.onnx"


@pytest.fixture(scope="session")
def reduced(built, trained):
    """The trained model in fp16 and in int8."""

    def make(root):
        images = str(write_phantoms(root / "images", [seed for seed in range(300, 340) if seed % 4]))
        for precision in ("fp16", "int8"):
            settings = ExportSettings(precision=precision, images=images)
            uctk.export_model(trained, root / f"{precision}.onnx", settings)

    root = built("reduced", make)
    return {precision: root / f"{precision}.onnx" for precision in ("fp16", "int8")}


@pytest.fixture(scope="session")
def calibrated(built, model):
    def make(root):
        uctk.calibrate_model(
            write_phantoms(root / "data", range(400, 520)),
            root / "model.onnx",
            model,
            groups=GroupSettings(one_per_patient=True),
        )

    return built("calibrated", make) / "model.onnx"


@pytest.fixture(scope="session")
def multiclass(built):
    """Random weights: three colour channels, two classes, and an input that is not square."""

    def make(root):
        random_smp(classes=3).save_pretrained(root / "saved")
        settings = ExportSettings(size=(64, 96), classes=("a", "=b"), passes=4)
        uctk.export_model(root / "saved", root / "model.onnx", settings)

    return built("multiclass", make) / "model.onnx"


@pytest.fixture(scope="session")
def ensemble(built):
    """Two random members with flips and no dropout, so four passes."""

    def make(root):
        for seed in (1, 2):
            random_smp(seed=seed, in_channels=1).save_pretrained(root / str(seed))
        settings = ExportSettings(size=(64,), dropout=0, flips=True)
        uctk.export_model([root / "1", root / "2"], root / "model.onnx", settings)

    return built("ensemble", make) / "model.onnx"

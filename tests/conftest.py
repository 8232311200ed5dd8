import pytest
from hypothesis import settings

import uctk  # first, so that telemetry is off before any runtime loads
from tests.support import SHARED, TINY, random_smp, write_phantoms
from uctk.runtime.gpu import find_gpu
from uctk.settings import ExportSettings, TrainSettings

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
def trained(tmp_path_factory):
    """A small run that has really learned the simulated lesions."""
    root = tmp_path_factory.mktemp("trained")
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
    return root / "run"


@pytest.fixture(scope="session")
def model(trained):
    return trained / "model.onnx"


@pytest.fixture(scope="session")
def reduced(trained, tmp_path_factory):
    """The trained model in fp16 and in int8."""
    root = tmp_path_factory.mktemp("reduced")
    images = str(write_phantoms(root / "images", [seed for seed in range(300, 340) if seed % 4]))
    for precision in ("fp16", "int8"):
        uctk.export_model(
            trained, root / f"{precision}.onnx", ExportSettings(precision=precision, images=images)
        )
    return {precision: root / f"{precision}.onnx" for precision in ("fp16", "int8")}


@pytest.fixture(scope="session")
def calibrated(model, tmp_path_factory):
    root = tmp_path_factory.mktemp("calibrated")
    uctk.calibrate_model(write_phantoms(root / "data", range(400, 520)), root / "model.onnx", model)
    return root / "model.onnx"


@pytest.fixture(scope="session")
def multiclass(tmp_path_factory):
    """Random weights: three colour channels, two classes, and a grid that is not square."""
    root = tmp_path_factory.mktemp("multiclass")
    random_smp(classes=3).save_pretrained(root / "saved")
    uctk.export_model(
        root / "saved", root / "model.onnx", ExportSettings(size=(64, 96), classes=("a", "=b"), passes=4)
    )
    return root / "model.onnx"


@pytest.fixture(scope="session")
def ensemble(tmp_path_factory):
    """Two random members with flips and no dropout, so four passes."""
    root = tmp_path_factory.mktemp("ensemble")
    for seed in (1, 2):
        random_smp(seed=seed, in_channels=1).save_pretrained(root / str(seed))
    uctk.export_model(
        [root / "1", root / "2"], root / "model.onnx", ExportSettings(size=(64,), dropout=0, flips=True)
    )
    return root / "model.onnx"

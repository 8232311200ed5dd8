"""The ranges of a segment's sizes."""

import numpy as np
import pytest
from scipy.special import ellipe, expit

from tests.support import cli, save, table
from uctk.calibrate.ranges import SizeError, fit_ranges


def write_cases(root, seeds):
    """Ellipses, and predictions that are off by more the more blurred they are. Gives the true sizes."""
    (root / "maps").mkdir(parents=True)
    y, x = np.mgrid[-40:40, -48:48]
    true = {}
    for seed in seeds:
        rng = np.random.default_rng(seed)
        a, b, blur = rng.uniform((24, 14, 0.02), (32, 20, 0.08))
        error_a, error_b = np.exp(rng.normal(0, 1.5 * blur, 2))
        probability = expit((1 - np.hypot(x / a / error_a, y / b / error_b)) / blur)
        probability[:2, :2] = 0.7  # A stray speck.
        np.save(root / f"maps/{seed}", probability.astype(np.float32))
        save(root / f"in/{seed}.png", rng.integers(0, 255, x.shape, np.uint8))
        save(root / f"in/{seed}_mask.png", np.hypot(x / a, y / b) <= 1)
        perimeter = 4 * a * ellipe(1 - (b / a) ** 2)
        true[f"{seed}.png"] = {
            "long_axis_px": 2 * a,
            "short_axis_mm": b,
            "perimeter_px": perimeter,
            "area_mm2": np.pi * a * b / 4,
        }
    return true


def test_ranges_cover_nine_in_ten_of_new_images(tmp_path):
    write_cases(tmp_path / "fit", range(300))
    true = write_cases(tmp_path / "new", range(300, 600))
    fit = tmp_path / "fit.json"
    assert "get a range" in cli(
        "calibrate", tmp_path / "fit/in", "--predictions", tmp_path / "fit/maps", "-o", fit
    )
    options = "--predictions", tmp_path / "new/maps", "--calibration", fit, "--spacing", 0.5, "--no-report"
    cli("score", tmp_path / "new/in", *options, "-o", tmp_path / "out")
    rows = table(tmp_path / "out/segments.csv")
    specks = [row for row in rows if row["area_px"] == "4"]
    assert len(specks) == 300
    assert {row["area_px_low"] for row in specks} == {""}
    rows = sorted((row for row in rows if row not in specks), key=lambda row: float(row["mean_entropy"]))
    for name in true["300.png"]:
        low, value, high = (
            np.array([float(row[name + end]) for row in rows]) for end in ("_low", "", "_high")
        )
        sizes = np.array([true[row["path"]][name] for row in rows])
        assert 0.85 <= np.mean((low <= sizes) & (sizes <= high)) <= 0.95
        assert ((low < value) & (value < high)).all()
        assert (high / low)[0] < (high / low)[-1]


def errors(values, is_minor=False):
    return [[SizeError("lesion", is_minor, (value,) * 4)] for value in values]


def test_a_patient_counts_once_however_many_frames_there_are():
    groups = np.array([*[0] * 500, *range(1, 19)])
    fits = fit_ranges(["lesion", "absent"], errors([*[1] * 500, *range(2, 20)]), groups)
    assert list(fits) == ["lesion"]
    assert fits["lesion"].main["perimeter"] == pytest.approx(18)  # 0.9 of 19 + 1


def test_too_few_patients_give_no_range():
    assert fit_ranges(["lesion"], errors(range(90)), np.arange(90) % 9) == {}


def test_stray_pieces_do_not_widen_the_main_range():
    fit = fit_ranges(["lesion"], errors([1] * 20) + errors([50] * 20, True), np.arange(40))["lesion"]
    assert (fit.main["area"], fit.minor["area"]) == (1, 50)

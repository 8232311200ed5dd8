"""Each segment's axes, perimeter and area."""

import math

import numpy as np
import pytest
from scipy import ndimage
from scipy.special import ellipe

from tests.support import cli, save, table, write_dicom, write_volume
from uctk.inference.prediction import label_parts, measure_parts

LENGTHS = ("long_axis", "short_axis", "perimeter")


def ellipse(a, b, angle=0.5, spacing=(1, 1), offset=0.3 + 0.2j):
    """Half-axes are in the unit of `spacing`. Gives the mask and its true lengths."""
    rows, columns = (np.arange(-int(a / step) - 3, int(a / step) + 4) * step for step in spacing)
    points = (columns + 1j * rows[:, None] - offset) * np.exp(-1j * angle)
    mask = (points.real / a) ** 2 + (points.imag / b) ** 2 <= 1
    return mask, (2 * a, 2 * b, 4 * a * ellipe(1 - (b / a) ** 2))


def measure(mask, spacing=None):
    return measure_parts("lesion", label_parts(mask), spacing)


def lengths(segment, unit="px"):
    return [segment.size(name, unit) for name in LENGTHS]


@pytest.mark.parametrize("spacing", [(0.1, 0.1), (0.1, 0.25), (0.3, 0.2)])
def test_drawn_ellipses_are_measured_within_two_percent(spacing):
    rng = np.random.default_rng(1)
    for angle in (0, np.pi / 4, np.pi / 2, *rng.uniform(0, np.pi, 40)):
        b = rng.uniform(16, 50) * max(spacing)
        a = b * rng.uniform(1, 3.5)
        mask, true = ellipse(a, b, angle, spacing, complex(*rng.random(2)) * min(spacing))
        (segment,) = measure(mask, spacing)
        assert lengths(segment, "mm") == pytest.approx(true, rel=0.02)
        assert segment.area_mm2 == pytest.approx(math.pi * a * b, rel=0.01)
        assert lengths(segment) == lengths(measure(mask)[0])


def test_corners_and_spikes_count_and_holes_do_not():
    mask = np.zeros((200, 300), bool)
    mask[50:130, 20:140] = True
    (rectangle,) = measure(mask)
    assert rectangle.long_axis_px == pytest.approx(math.hypot(80, 120), rel=0.015)
    assert rectangle.perimeter_px == pytest.approx(400, rel=0.02)
    mask[60:120, 30:130] = False
    mask[80:90, 70:90] = True
    ring, island = measure(mask)
    assert lengths(ring) == lengths(rectangle)
    assert island.area_px == 200
    assert island.long_axis_px == pytest.approx(math.hypot(10, 20), abs=1.5)
    disc = np.pad(ellipse(40, 40)[0], 30)
    disc[73, 73:143] = True
    assert measure(disc)[0].long_axis_px == pytest.approx(109, abs=1.5)


def test_a_pixel_and_a_line():
    mask = np.zeros((9, 40), bool)
    mask[0, 0] = True
    mask[8, 10:] = True
    pixel, line = measure(mask, (2, 0.5))
    assert lengths(pixel)[:2] == [1, 1]
    assert lengths(pixel, "mm")[:2] == [2, 0.5]
    assert lengths(line)[:2] == pytest.approx([30, 1], abs=1.01)


def test_every_part_of_noise_gets_its_own_outline():
    mask = np.random.default_rng(0).random((60, 80)) < 0.42
    segments = measure(mask)
    assert len(segments) == ndimage.label(mask, np.ones((3, 3)))[1] > 20
    for segment in segments:
        assert max(segment.width, segment.height) - 1.1 <= segment.long_axis_px
        assert segment.long_axis_px <= math.hypot(segment.width, segment.height) + 1
        assert 0 < segment.short_axis_px <= segment.long_axis_px


@pytest.fixture
def score(tmp_path):
    """Scores one ellipse as two pictures and as a DICOM file with pixels of 0.5 by 0.2 mm."""
    mask = ellipse(40, 20, 0)[0]
    height, width = mask.shape
    pixels = mask.astype(np.uint8) * 200
    save(tmp_path / "in/a.png", pixels)
    save(tmp_path / "in/b.png", pixels)
    write_dicom(tmp_path / "in/c.dcm", pixels, region=(0, 0, width - 1, height - 1))
    (tmp_path / "maps").mkdir()
    for name in "abc":
        np.save(tmp_path / "maps" / name, mask * 0.9)

    def run(*options, code=0):
        arguments = tmp_path / "in", "--predictions", tmp_path / "maps", "-o", tmp_path / "out"
        printed = cli("score", *arguments, *options, code=code)
        if code:
            return printed
        rows = table(tmp_path / "out/segments.csv")
        assert [float(row["long_axis_px"]) for row in rows] == pytest.approx([80] * 3, rel=0.02)
        return [float(row["long_axis_mm"] or "nan") for row in rows]

    return run


def test_one_spacing_is_for_the_inputs_that_state_none(score, tmp_path):
    assert score() == pytest.approx([np.nan, np.nan, 20], rel=0.02, nan_ok=True)
    assert score("--spacing", "0.1") == pytest.approx([8, 8, 20], rel=0.02)
    areas = {row["path"]: float(row["area_mm2"]) for row in table(tmp_path / "out/scores.csv")}
    assert areas["a.png"] == pytest.approx(math.pi * 8, rel=0.01)
    for pair in ("0.1x0.3", "0.1,0.3", "0,1 x 0,3 mm", "0.1\\0.3"):
        assert score("--spacing", pair) == pytest.approx([24, 24, 20], rel=0.02)


def test_a_table_gives_each_image_its_spacing(score, tmp_path):
    sizes = tmp_path / "sizes.csv"
    sizes.write_text("Filename;Pixel size(mm)\na.png;0,25\nc.dcm;1\nelsewhere.png;3\n")
    options = "--spacing", sizes, "--spacing-column", "pixel size(mm)"
    assert score(*options) == pytest.approx([20, np.nan, 80], rel=0.02, nan_ok=True)
    sizes.write_text("Filename;Pixel size(mm)\na.png;0,5\n")
    assert score(*options) == pytest.approx([40, np.nan, 20], rel=0.02, nan_ok=True)
    sizes.write_text("path,spacing\na.png,wide\n")
    assert "the `spacing` of a.png is 'wide'" in score("--spacing", sizes, code=2)
    sizes.write_text("path,spacing\nz.png,1\n")
    assert "lists none of the inputs" in score("--spacing", sizes, code=2)


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ("0", "from 0.0001"),
        ("-1", "from 0.0001"),
        ("nan", "neither"),
        ("1,5", "1.5 or 1x5"),
        ("x.csv", "neither"),
    ],
)
def test_a_bad_spacing_is_refused(score, typed, message):
    assert message in score("--spacing", typed, code=2)


def test_a_volume_is_measured_in_its_largest_slice(tmp_path):
    mask, true = ellipse(20, 10, spacing=(0.25, 0.5))
    slices = np.stack([ndimage.binary_erosion(mask, iterations=steps) for steps in (6, 3)] + [mask])
    write_volume(tmp_path / "in/v.nii.gz", slices * 100, (0.5, 0.25, 3))
    write_volume(tmp_path / "maps/v.nii.gz", slices * 0.9, (0.5, 0.25, 3), np.float32)
    cli("score", tmp_path / "in", "--predictions", tmp_path / "maps", "-o", tmp_path / "out", "--spacing", 9)
    (row,) = table(tmp_path / "out/segments.csv")
    assert [float(row[f"{name}_mm"]) for name in LENGTHS] == pytest.approx(true, rel=0.02)

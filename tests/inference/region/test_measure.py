import numpy as np
import pytest
from msgspec.structs import replace

import uctk
from tests.support import cli, table
from uctk.core.model_file import ModelFile
from uctk.core.spec import Region
from uctk.core.uncertainty import pool
from uctk.data.datasets.sample import sample_inputs
from uctk.inference.region import measure
from uctk.inference.region.chain import find_chain
from uctk.inference.region.pooling import pool_region
from uctk.inference.region.tiles import Tiler, block_pixels, doubtful_blocks

GOOD = measure.Trial(True, True, 0.06, 0.12, entropy_error=0.01, work_share=0.4)


def disc_passes():
    """(P, 2, 96, 96): a disc whose logits each pass shifts a little."""
    rows, columns = np.mgrid[:96, :96]
    logits = np.maximum((12 - np.hypot(rows - 30, columns - 40)) / 2, -5)
    shifts = np.linspace(-0.2, 0.2, 5)[[2, 0, 1, 3, 4], None, None]
    foreground = 1 / (1 + np.exp(-logits - shifts))
    return np.stack([1 - foreground, foreground], 1).astype(np.float32)


def test_pooling_keeps_the_overlaps_and_estimates_the_information_left_out():
    passes = disc_passes()
    dense = pool(list(passes))
    pixels = block_pixels(doubtful_blocks(passes[0], 0.1), (96, 96))
    inside = passes.reshape(5, 2, -1)[..., pixels]
    bare, filled = (pool_region(passes[0], inside, pixels, Region(5, 0.1, factor)) for factor in (0, 1))
    np.testing.assert_array_equal(filled.overlap, dense.overlap)
    np.testing.assert_allclose(filled.entropy.ravel()[pixels], dense.entropy.ravel()[pixels], atol=1e-6)
    assert bare.mutual_information < 0.8 * dense.mutual_information
    assert filled.mutual_information == pytest.approx(dense.mutual_information, rel=0.02)


def test_a_mask_that_only_later_passes_find_fails_every_level(model):
    tiler = Tiler(find_chain(ModelFile.read(model)))
    passes = disc_passes()[..., :64, :64]
    assert all(trial.keeps_mask for trial in measure.trials(passes, tiler))
    passes[1:, :, 62, 2] = 0.1, 0.9
    assert not any(trial.keeps_mask for trial in measure.trials(passes, tiler))


def test_a_level_is_fitted():
    assert measure.fit_region(10, 0.1, [GOOD] * 8) == Region(10, 0.1, 0.5)


@pytest.mark.parametrize(
    "change",
    [
        {"keeps_mask": False},
        {"has_mask": False},
        {"information_left_out": 0.9},
        {"entropy_error": 0.5},
        {"work_share": 3},
    ],
)
def test_a_level_is_refused(change):
    assert measure.fit_region(10, 0.1, [GOOD] * 7 + [GOOD._replace(**change)]) is None


def test_a_measured_model_scores_as_a_dense_run_does(model, phantoms, tmp_path, monkeypatch):
    monkeypatch.setattr(measure, "_LARGEST_WORK_SHARE", 2)  # Its image has only 16 blocks.
    monkeypatch.setattr(measure, "_LARGEST_ERROR", 0.2)
    file = ModelFile.read(model)
    region = measure.measure_region(file, file.spec.draws, sample_inputs(phantoms, 12, file.spec))
    path = tmp_path / "region.onnx"
    ModelFile(file.proto, replace(file.spec, region=region)).write(path)
    assert uctk.load(path).config.region == region is not None
    assert uctk.load(path, passes=file.spec.draws + 1).config.region is None

    cli("score", phantoms, "-o", tmp_path / "region", "--model", path)
    cli("score", phantoms, "-o", tmp_path / "dense", "--model", path, "--dense")
    ours, dense = (table(tmp_path / name / "scores.csv") for name in ("region", "dense"))
    for row, expected in zip(ours, dense, strict=True):
        assert row["status"] == expected["status"] and row["passes"] == expected["passes"]
        assert float(row["segment_entropy"] or 0) == pytest.approx(
            float(expected["segment_entropy"] or 0), abs=1e-4
        )
    assert [row["image_entropy"] for row in ours] != [row["image_entropy"] for row in dense]

    cli(
        "score",
        phantoms,
        "-o",
        tmp_path / "flagged",
        "--model",
        path,
        "--review-on",
        "image_entropy",
        "--review-share",
        0.5,
    )
    flagged = table(tmp_path / "flagged/scores.csv")
    assert {row["image_entropy"] for row in flagged} == {row["image_entropy"] for row in dense}

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import uctk
from tests.support import cli, outputs, table, write_phantoms
from uctk.calibrate.cases import Case
from uctk.calibrate.early_exit import as_adaptive
from uctk.core.model_file import ModelFile
from uctk.core.records import Scores
from uctk.core.spec import EarlyExit
from uctk.core.uncertainty import binary_entropy
from uctk.data.simulate import probe_images
from uctk.inference.backends import openvino
from uctk.inference.backends.session import SessionConfig
from uctk.inference.early_exit import can_exit_early
from uctk.settings import ExportSettings


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    return write_phantoms(tmp_path_factory.mktemp("images"), range(700, 800))


@pytest.fixture(scope="module")
def steady(trained, tmp_path_factory):
    """Its passes differ little."""
    path = tmp_path_factory.mktemp("steady") / "model.onnx"
    uctk.export_model(trained, path, ExportSettings(dropout=0.05, passes=6, flips=True))
    return path


def scored(images, out, model, *options):
    said = cli("score", images, "-o", out, "--model", model, "--no-report", *options)
    return said, {row["path"]: row for row in table(out / "scores.csv")}


def test_the_status_is_that_of_all_passes_and_most_images_need_one(images, steady, tmp_path):
    limit = np.median(
        [float(row["segment_entropy"] or 0) for row in scored(images, tmp_path / "a", steady)[1].values()]
    )
    _, full = scored(images, tmp_path / "a", steady, "--review-above", limit)
    _, quick = scored(images, tmp_path / "b", steady, "--review-above", limit, "--adaptive")
    assert np.mean([quick[name]["status"] == row["status"] for name, row in full.items()]) >= 0.99
    early = [row for row in quick.values() if row["passes"] == "2"]
    assert 50 < len(early) < 100 and {row["passes"] for row in full.values()} == {"6"}
    assert not any(row["mutual_information"] or row["pairwise_dice"] for row in early)
    for name in (name for name, row in quick.items() if row["passes"] == "6" and row["segment_entropy"]):
        for score in ("segment_entropy", "pairwise_dice"):
            assert float(quick[name][score]) == pytest.approx(float(full[name][score]), abs=1e-3)
    before = outputs(tmp_path / "b")
    assert (
        "100 from an earlier run"
        in scored(images, tmp_path / "b", steady, "--review-above", limit, "--adaptive")[0]
    )
    assert outputs(tmp_path / "b") == before
    assert "review-above" in cli(
        "score", images, "-o", tmp_path / "b", "--model", steady, "--no-report", "--adaptive", code=2
    )


@pytest.mark.parametrize("kind", ["fp16", "int8", "multiclass"])
def test_going_on_from_the_encoders_maps_equals_running_it_all(reduced, multiclass, kind):
    file = ModelFile.read(reduced.get(kind, multiclass))
    image = probe_images(1, file.spec.channels, file.spec.size)
    whole, staged = (
        openvino.open_runtime(SessionConfig(file, 4, can_exit=can_exit)).streams[0]
        for can_exit in (None, lambda _: False)
    )
    assert np.abs(whole(image)["probabilities"] - staged(image)["probabilities"]).mean() < 1e-4
    layers = [
        op.get_rt_info()["originalLayersNames"].astype(str)
        for op in staged.args[2].get_compiled_model().get_runtime_model().get_ops()
    ]
    encoder = {
        node.name for node in file.proto.graph.node if node.op_type == "Conv" and ".encoder." in node.input[1]
    }
    first = [
        op.get_rt_info()["originalLayersNames"].astype(str)
        for op in staged.args[1].get_compiled_model().get_runtime_model().get_ops()
    ]
    assert encoder and sum("conv" in name.lower() for name in layers) <= sum(
        "conv" in name.lower() for name in first
    ) - len(encoder)


def test_diverse_passes_are_found_out(images, trained, tmp_path):
    uctk.export_model(trained, tmp_path / "m.onnx", ExportSettings(dropout=0.5, dropout_sites="skips"))
    said, rows = scored(images, tmp_path / "out", tmp_path / "m.onnx", "--adaptive")
    assert "too diverse" in said and {row["passes"] for row in rows.values()} == {"10"}


def test_a_guarantee_holds_only_in_the_mode_that_it_was_made_in(images, steady, tmp_path):
    for name, options in {"full": (), "both": ("--adaptive",)}.items():
        cli(
            "calibrate",
            images,
            "--one-per-patient",
            "--model",
            steady,
            "-o",
            tmp_path / f"{name}.onnx",
            "--risk",
            0.3,
            *options,
        )
    said, rows = scored(images, tmp_path / "full", tmp_path / "full.onnx", "--adaptive")
    assert "not calibrated with --adaptive" in said and {row["passes"] for row in rows.values()} == {"6"}
    said, rows = scored(images, tmp_path / "both", tmp_path / "both.onnx", "--adaptive")
    assert "Certified" in said and json.loads((tmp_path / "both/run.json").read_bytes())["model"]["shortcut"]
    assert any(row["passes"] == "2" and row["predicted_dice"] for row in rows.values())
    name = next(name for name, row in rows.items() if row["passes"] == "2")
    assert uctk.load(tmp_path / "both.onnx", adaptive=True).predict(images / name).passes == 2


def test_where_it_cannot_apply_it_says_so(phantoms, steady, tmp_path):
    said, rows = scored(phantoms, tmp_path, steady, "--adaptive", "--review-share", 0.1)
    assert "Every image gets all passes" in said and {row["passes"] for row in rows.values()} == {"6"}


@given(st.floats(0.8, 0.999), st.floats(0.001, 0.69), st.floats(0.001, 0.69))
def test_calibration_sees_the_decision_that_scoring_makes(p, full, limit):
    early_exit, one = EarlyExit(10, 0.9, 1.3, 1), float(binary_entropy(np.array(p)))
    decisive = one if can_exit_early(early_exit, [limit], np.array([[[1 - p]], [[p]]])) else full
    cases = (Case(0, [Scores("a", entropy)], [1], {}, np.zeros(0)) for entropy in (one, full))
    assert (as_adaptive(*cases, early_exit).scores[0].segment_entropy < limit) == (decisive < limit)

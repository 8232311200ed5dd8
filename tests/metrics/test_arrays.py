"""The public helpers for a program's own arrays."""

import io
import json
import re
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from medpy.metric import binary
from PIL import Image
from scipy import special, stats

import uctk
from tests.support import ROOT, small_phantom

RNG = np.random.default_rng(0)
P = RNG.random((40, 50))
TRUTH = RNG.random((40, 50)) < P**2
CLASSES = special.softmax(2 * RNG.normal(size=(3, 40, 50)), 0)


def reference_ece(maps, truth):
    confidence = maps.max(0).ravel()
    gaps = (maps.argmax(0) == truth).ravel() - confidence
    bins = np.minimum(confidence * 15, 14).astype(int)
    return sum(abs(gaps[bins == each].sum()) for each in range(15)) / len(gaps)


def test_dice_takes_masks_as_people_hold_them():
    expected = binary.dc(P > 0.5, TRUTH)
    for true in (TRUTH, TRUTH * 255, TRUTH.astype(float), TRUTH.tolist(), Image.fromarray(TRUTH)):
        assert uctk.dice(P > 0.5, true) == pytest.approx(expected)
    assert uctk.dice([[0, 0]], [[0, 0]]) == 1
    assert uctk.dice([1, 1, 0], [2, 2, 0]) == 0
    assert uctk.dice([1, 2, 2, 1], [1, 2, 0, 255]) == pytest.approx((1 + 2 / 3) / 2)
    assert uctk.dice([1, 2, 2, 1], [1, 2, 0, 255], label=2) == pytest.approx(2 / 3)


def test_entropy_finds_the_axis_of_the_classes():
    expected = stats.entropy(CLASSES)
    for maps in (CLASSES, np.moveaxis(CLASSES, 0, -1), CLASSES[None]):
        assert uctk.entropy(maps).squeeze() == pytest.approx(expected)
    assert uctk.entropy(P) == pytest.approx(stats.entropy([P, 1 - P]))
    assert uctk.entropy([0, 0.5, 1]) == pytest.approx([0, np.log(2), 0])
    assert uctk.segment_entropy(P) == pytest.approx(stats.entropy([P, 1 - P])[P > 0.5].mean())
    assert uctk.segment_entropy(P / 2) is None


def test_ece_matches_its_definition():
    both = np.stack([1 - P, P])
    for maps in (P, P[None], both, np.dstack(both)):
        assert uctk.ece(maps, TRUTH * 255) == pytest.approx(reference_ece(both, TRUTH))
    labels = RNG.integers(3, size=P.shape)
    assert uctk.ece(np.stack([CLASSES] * 3), np.stack([labels] * 3)) == pytest.approx(
        reference_ece(CLASSES, labels)
    )
    dot = np.zeros_like(TRUTH)
    dot[15, 20] = True
    near = np.s_[..., 5:26, 10:31]
    assert uctk.ece(P, dot, near_truth=True) == pytest.approx(reference_ece(both[near], dot[near]))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: uctk.dice(P, TRUTH), "p > 0.5"),
        (lambda: uctk.dice(TRUTH, TRUTH.T), "differ in shape"),
        (lambda: uctk.entropy(P * 9), "logits"),
        (lambda: uctk.entropy(P * np.nan), "from 0 to 1"),
        (lambda: uctk.entropy(P, axis=0), "do not add up"),
        (lambda: uctk.ece(CLASSES[1:], TRUTH), "background first"),
        (lambda: uctk.ece(P, TRUTH * 2), "the label 2"),
        (lambda: uctk.measure_mask(TRUTH, spacing=0), "cannot be 0"),
    ],
)
def test_a_mistake_is_named(call, message):
    with pytest.raises(uctk.InputError, match=re.escape(message)):
        call()


def test_a_prediction_is_plain_data_and_a_picture(model):
    image, truth = small_phantom(1)
    prediction = uctk.load(model).predict(image, spacing=0.5)
    values = json.loads(json.dumps(prediction.to_dict()))
    assert values["area_px"] == prediction.mask.sum() > 0
    assert values["segment_entropy"] == prediction.segment_entropy
    assert values["segments"][0]["long_axis_mm"] == uctk.measure_mask(prediction.mask, 0.5)[0].long_axis_mm
    assert "predicted_dice" in dir(prediction)
    plain = np.asarray(prediction.overlay(doubt=False))
    drawn = (plain != image[..., None]).any(2)
    assert 0 < drawn.sum() < prediction.mask.sum() / 2
    assert prediction.mask[drawn].all()
    assert np.array_equal(Image.open(io.BytesIO(prediction._repr_png_())), prediction.overlay())
    assert (np.asarray(prediction.overlay(truth=np.roll(truth, 9))) == (255, 102, 217)).all(2).any()


def test_the_manuals_example_runs_and_gives_the_tables(model, phantoms, tmp_path, monkeypatch):
    (tmp_path / "model.onnx").symlink_to(model)
    (tmp_path / "scans").symlink_to(phantoms)
    monkeypatch.chdir(tmp_path)
    page = (ROOT / "docs/questions.md").read_text(encoding="utf-8")
    names = {}
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], names)
    for name in ("scores", "segments"):
        written = pd.read_csv(f"results/{name}.csv")
        assert list(names[name]) == list(written)
        assert names[name].area_px.tolist() == written.area_px.tolist()
    assert json.loads(json.dumps(names["summary"].to_dict()))["inputs"] == 12


def test_every_name_of_import_star_comes_without_torch():
    uses = "from uctk import *; dice, load, settings.ReviewSettings"
    program = f"import sys; {uses}; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", program], check=True)

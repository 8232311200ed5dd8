import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from uctk.core import uncertainty
from uctk.core.records import ModelOutputs
from uctk.data.preprocess import ResizeTransform
from uctk.data.readers.scan import Geometry

seeds = st.integers(0, 1000)


def random_passes(seed, classes):
    return (
        np.random.default_rng(seed)
        .dirichlet([0.5] * classes, (4, 6, 7))
        .transpose(0, 3, 1, 2)
        .astype(np.float32)
    )


def pool(passes):
    masks = (
        np.stack([passes.argmax(1) == k for k in range(1, passes.shape[1])]).reshape(
            -1, len(passes), passes[0, 0].size
        )
        * 1.0
    )
    total = stats.entropy(passes.mean(0))
    return ModelOutputs(
        passes.mean(0),
        total,
        (total - stats.entropy(passes, axis=1).mean(0)).mean(),
        masks @ masks.transpose(0, 2, 1),
    )


@given(seeds, st.integers(2, 5))
def test_entropy_and_argmax_match_the_libraries(seed, classes):
    p = random_passes(seed, classes)[0]
    assert uncertainty.entropy(p) == pytest.approx(stats.entropy(p), abs=1e-5)
    assert uncertainty.entropy(torch.from_numpy(p)).numpy() == pytest.approx(stats.entropy(p), abs=1e-5)
    assert (uncertainty.argmax(p) == p.argmax(0)).all()
    assert (uncertainty.temper(p, 2.5).argmax(0) == p.argmax(0)).all()


def test_certainty_has_no_entropy():
    assert (uncertainty.binary_entropy(np.array([0, 1], np.float32)) == 0).all()


@given(seeds, st.integers(2, 3))
def test_scores_follow_their_definitions(seed, classes):
    passes = random_passes(seed, classes)
    scores = uncertainty.UncertaintySums.of(pool(passes)).scores("ab"[: classes - 1])[-1]
    p, mask = passes.mean(0)[-1], passes.mean(0).argmax(0) == classes - 1
    pairs = itertools.combinations(passes.argmax(1) == classes - 1, 2)
    assert scores.segment_entropy == pytest.approx(stats.entropy([p[mask], 1 - p[mask]]).mean(), abs=1e-5)
    assert scores.soft_dice == pytest.approx(2 * (p * mask).sum() / (p + mask).sum(), abs=1e-5)
    assert scores.pairwise_dice == pytest.approx(
        np.mean([2 * (a & b).sum() / (a.sum() + b.sum()) for a, b in pairs])
    )


def test_slices_add_up_to_their_volume():
    first, second = random_passes(0, 3), random_passes(1, 3)
    summed = (
        uncertainty.UncertaintySums.of(pool(first)) + uncertainty.UncertaintySums.of(pool(second))
    ).scores("ab")[0]
    whole = uncertainty.UncertaintySums.of(pool(np.concatenate([first, second], 2))).scores("ab")[0]
    for name in ("segment_entropy", "image_entropy", "mutual_information", "soft_dice", "pairwise_dice"):
        assert getattr(summed, name) == pytest.approx(getattr(whole, name), abs=1e-5)


def test_more_passes_extend_the_same_masks():
    few, many = uncertainty.dropout_masks(0.3, 500, 3, 7), uncertainty.dropout_masks(0.3, 500, 60, 7)
    assert (many[:3] == few).all()
    assert (many == 0).mean() == pytest.approx(0.3, abs=0.01)
    assert many.mean() == pytest.approx(1, abs=0.02)


@given(seeds, st.integers(2, 5), st.integers(1, 40), st.integers(1, 40))
def test_labels_are_picked_after_resizing(seed, classes, height, width):
    p = random_passes(seed, classes)[0]
    p[1] *= seed % 2  # a class that is absent
    transform = ResizeTransform.of(Geometry((height, width)), p.shape[1:], None)
    resized = np.stack([transform.restore_map(plane) for plane in p])
    picked = np.take_along_axis(resized, transform.restore_labels(p)[None].astype(int), 0)[0]
    assert picked == pytest.approx(resized.max(0), abs=1e-6)


def test_a_fixed_spacing_crops_one_axis_and_pads_the_other():
    pixels = np.arange(1, 8 * 20 + 1, dtype=np.uint8).reshape(8, 20)
    transform = ResizeTransform.of(Geometry((8, 20), spacing=(2, 2)), (12, 12), 2)
    model_input = transform.resize_image(pixels, 1)[0]
    assert (model_input[2:10] == pixels[:, 4:16]).all() and not model_input[:2].any()
    back = transform.restore_map(model_input)
    assert (back[:, 4:16] == pixels[:, 4:16]).all() and not back[:, :4].any()

import cv2
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from medpy.metric import binary
from sklearn import metrics as sk
from torchmetrics.functional.classification import multiclass_calibration_error

from uctk.metrics import ranking
from uctk.metrics.calibration import BINS, Reliability
from uctk.metrics.overlap import Confusion, hd95

seeds = st.integers(0, 1000)


def blobs(rng, shape):
    noise = rng.standard_normal((int(np.prod(shape[:-1])), shape[-1]))
    smooth = cv2.GaussianBlur(noise, (0, 0), 2).reshape(shape)
    return smooth > np.quantile(smooth, 0.7)


@given(seeds, st.sampled_from([((30, 40), (0.3, 0.7)), ((5, 20, 20), (4.0, 1.0, 0.5))]))
def test_overlap_and_distance_match_medpy(seed, grid):
    (shape, spacing), rng = grid, np.random.default_rng(seed)
    a, b = blobs(rng, shape), blobs(rng, shape)
    counts = Confusion.of(a, b)
    expected = [measure(a, b) for measure in (binary.dc, binary.jc, binary.precision, binary.recall)]
    assert [counts.dice, counts.iou, counts.precision, counts.recall] == pytest.approx(expected)
    assert hd95(a, b, spacing) == pytest.approx(binary.hd95(a, b, spacing))


def test_empty_masks_have_no_distance():
    empty, full = np.zeros((4, 4), bool), np.ones((4, 4), bool)
    assert hd95(empty, full, (1, 1)) is None and Confusion.of(empty, full).precision is None
    assert (Confusion.of(empty, empty).dice, Confusion.of(empty, full).dice) == (1, 0)


@pytest.mark.filterwarnings("ignore:The y_prob")
@given(seeds, st.integers(2, 4))
def test_streamed_calibration_matches_the_libraries(seed, classes):
    rng = np.random.default_rng(seed)
    p = (rng.dirichlet([0.4] * classes, (20, 30)) * 0.999 + 0.001 / classes).astype(np.float32)
    truth = np.where(rng.random((20, 30)) < 0.7, p.argmax(2), rng.integers(classes, size=(20, 30))).astype(
        np.uint8
    )
    halves = Reliability(), Reliability()
    for half, rows in zip(halves, np.s_[:7, 7:], strict=True):
        half.update(p[rows].transpose(2, 0, 1), truth[rows])
    found = (halves[0] + Reliability.from_lists(halves[1].to_lists())).summary()
    flat, labels = p.reshape(-1, classes), truth.ravel()
    ece = multiclass_calibration_error(torch.tensor(flat), torch.tensor(labels).long(), classes, BINS)
    brier = np.mean([sk.brier_score_loss(labels == k, flat[:, k]) for k in range(classes)])
    assert found == pytest.approx(
        {"ece": float(ece), "nll": sk.log_loss(labels, flat), "brier": brier}, abs=1e-5
    )


def test_counts_go_on_past_float32_and_certainty_is_in_the_last_bin():
    counts, truth = Reliability(), np.zeros((4097, 4097), np.uint8)
    counts.update(np.broadcast_to(np.array([1, 0], np.float32)[:, None, None], (2, *truth.shape)), truth)
    assert counts.pixels[-1] == counts.confidence[-1] == 4097**2 and counts.summary()["ece"] == 0


def test_aurc_by_hand():
    dice = np.array([0.9, 0.5, 0.7])
    assert ranking.aurc(np.array([3, 2, 1]), dice) == pytest.approx((0.1 + 0.3 + 0.3) / 3)
    assert ranking.excess_aurc(np.array([3, 2, 1]), dice) == pytest.approx(0.1 / 3)
    assert ranking.aurc(np.zeros(3), dice) == pytest.approx(0.3)


@given(seeds)
def test_auroc_matches_sklearn_with_ties(seed):
    score, positive = np.random.default_rng(seed).integers(5, size=30), np.arange(30) % 3 == 0
    assert ranking.auroc(score, positive) == pytest.approx(sk.roc_auc_score(positive, score))


def test_frames_of_one_case_do_not_narrow_the_interval():
    values = np.random.default_rng(0).random(20)
    repeated = np.repeat(values, 50)
    once = ranking.bootstrap(lambda i: values[i].mean(), np.arange(20))
    assert ranking.bootstrap(lambda i: repeated[i].mean(), np.repeat(np.arange(20), 50)) == pytest.approx(
        once
    )
    assert once[1] - once[0] == pytest.approx(2 * 1.96 * values.std() / 20**0.5, rel=0.15)

"""The audit's statistics, against enumeration, scipy and simulation."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binom, hypergeom

from uctk.review.draws import Draws
from uctk.review.ladder import ALPHA, BAD, GOOD, UNKNOWN, Ladder, boundaries, most_bad, most_bad_of


@pytest.mark.parametrize(("cut", "risk"), [(9, 0.1), (20, 0.1), (30, 0.1), (16, 0.25), (14, 0.5)])
def test_a_false_cut_passes_in_at_most_5_percent_of_all_orders(cut, risk):
    (boundary,) = boundaries(np.array([cut]), risk, horizon=cut, length=cut)
    fewest_false = int(most_bad(cut, risk)) + 1
    chances = []
    for bad in (fewest_false - 1, fewest_false):
        orders = np.array(list(itertools.combinations(range(cut), bad)), int)
        counts = (orders[:, :, None] <= np.arange(cut)).sum(1)
        chances.append((counts <= boundary).any(1).mean())
    assert chances[0] == 1  # A true cut passes once all of it is judged, at the latest.
    assert chances[1] <= ALPHA


def test_a_large_false_cut_passes_almost_as_often_as_is_allowed():
    (boundary,) = boundaries(np.array([10**6]), 0.1, horizon=160, length=600)
    counts = (np.random.default_rng(0).random((20_000, 600), np.float32) < 0.1).cumsum(1, dtype=np.int16)
    assert 0.04 < (counts <= boundary).any(1).mean() < ALPHA


def test_a_larger_budget_leaves_the_boundary_as_it_was():
    cuts = np.array([40, 300, 5000])
    assert (boundaries(cuts, 0.1, 160, 500)[:, :200] == boundaries(cuts, 0.1, 160, 200)).all()


@given(st.integers(0, 1000), st.floats(0, 0.2), st.floats(0, 0.2))
def test_fewer_verdicts_never_prove_more(seed, bad_share, hidden_share):
    random = np.random.default_rng(seed)
    ladder = Ladder(500, 60, 0.1, 160, seed, 200)
    verdicts = np.where(random.random(500) < bad_share, BAD, GOOD)
    fewer = np.where(random.random(500) < hidden_share, UNKNOWN, verdicts)
    assert set(ladder.proved(fewer)) <= set(ladder.proved(verdicts))


@given(st.integers(1, 3000), st.data())
def test_the_bound_on_misses_is_the_hypergeometric_one(population, data):
    sample = data.draw(st.integers(1, min(population, 40)))
    bad = data.draw(st.integers(0, sample))
    bound = most_bad_of(population, sample, bad)
    assert hypergeom.cdf(bad, population, bound, sample) > ALPHA - 1e-9
    assert bound == population or hypergeom.cdf(bad, population, bound + 1, sample) < ALPHA + 1e-9


def audit(is_bad, seed, decisions=200):
    """Gives the draws, the verdicts and the largest cut that was proved at any time."""
    draws = Draws.plan(len(is_bad), 0, 0.1, 200, seed)
    verdicts = np.full(len(is_bad), UNKNOWN)
    while waiting := draws.draw(verdicts, draws.batch_size(verdicts))[: decisions - draws.spent(verdicts)]:
        verdicts[waiting] = np.where(is_bad[waiting], BAD, GOOD)
    return draws, verdicts, draws.proved(verdicts).max(initial=0)


def rising(seed, masks=4000):
    risks = 0.01 + 0.9 / (1 + np.exp((0.45 - np.arange(masks) / masks) * 10))
    return np.random.default_rng(seed).random(masks) < risks


def is_false(is_bad, cut):
    return is_bad[:cut].sum() > most_bad(cut, 0.1)


def test_200_decisions_certify_most_of_what_is_possible():
    shares, false_claims = [], 0
    for seed in range(60):
        is_bad = rising(seed)
        _, verdicts, cut = audit(is_bad, seed)
        possible = np.flatnonzero(is_bad.cumsum() <= most_bad(np.arange(1, len(is_bad) + 1), 0.1))[-1] + 1
        assert (verdicts != UNKNOWN).sum() <= 200
        shares.append(cut / possible)
        false_claims += is_false(is_bad, cut)
    assert np.mean(shares) > 0.55 and false_claims <= 3


def test_a_risk_just_over_the_limit_is_seldom_certified():
    is_bad = np.diff(most_bad(np.arange(1, 2001), 0.1) + 1, prepend=0) > 0
    false_claims = sum(audit(is_bad, seed)[2] > 0 for seed in range(200))
    assert false_claims <= binom.ppf(0.95, 200, ALPHA)  # So few runs scatter about the true share.


def test_the_forecast_is_about_what_follows():
    forecasts, reached = [], []
    for seed in range(15):
        draws, verdicts, _ = audit(rising(seed), seed, decisions=110)
        forecasts.append(draws.forecast(verdicts, 90))
        reached.append(audit(rising(seed), seed)[2])
    assert np.mean(forecasts) == pytest.approx(np.mean(reached), rel=0.2)


@given(st.integers(1, 60), st.integers(1, 80), st.integers(0, 100))
def test_any_small_audit_ends_within_its_budget(masks, budget, seed):
    is_bad = np.random.default_rng(seed).random(masks) < 0.05
    draws = Draws.plan(masks, 0, 0.1, budget, seed)
    verdicts = np.full(masks, UNKNOWN)
    while waiting := draws.draw(verdicts, 4):
        assert (verdicts[waiting] == UNKNOWN).all() and len(set(waiting)) == len(waiting)
        verdicts[waiting] = np.where(is_bad[waiting], BAD, GOOD)
    assert (verdicts != UNKNOWN).sum() <= budget

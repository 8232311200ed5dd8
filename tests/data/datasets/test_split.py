import numpy as np
import pytest

from uctk.data.datasets.split import validation_split


@pytest.mark.parametrize("seed", range(20))
def test_what_was_trained_on_is_never_held_out_and_what_was_held_out_stays(seed):
    rng = np.random.default_rng(seed)
    groups = rng.integers(60, size=120)
    trained, validated = rng.random(120) < 0.2, rng.random(120) < 0.03
    held = validation_split(groups, 0.25, seed, trained=trained, validated=validated)
    barred = np.isin(groups, groups[trained])
    assert not set(groups[held]) & set(groups[~held])
    assert not held[barred].any() and held[validated & ~barred].all()
    assert abs(held.sum() - 30) <= 3

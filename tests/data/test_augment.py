import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from tests.support import cli, small_phantom
from uctk.core.records import IGNORE
from uctk.data import augment

IMAGE, MASK = small_phantom(1)
EFFECTS = [effect for group in (*augment.EFFECTS.values(), *augment.ARTEFACTS) for effect in group]


@pytest.mark.parametrize("channels", [1, 2, 3])
@pytest.mark.parametrize("effect", EFFECTS)
def test_an_effect_changes_a_copy(effect, channels):
    image = np.dstack([IMAGE] * channels)
    changed = effect(image, np.random.default_rng(0))
    assert changed.shape == image.shape and changed.dtype == np.uint8
    assert (changed != image).any() and (image[..., 0] == IMAGE).all()


@given(st.integers(0, 1000), st.sampled_from([*augment.WARPS["basic"], *augment.WARPS["scanner"]]))
def test_a_warp_moves_the_labels_with_the_image(seed, warp):
    image, labels = warp(MASK[..., None] * np.uint8(200), MASK * np.uint8(3), np.random.default_rng(seed))
    assert set(np.unique(labels)) <= {0, 3}
    assert ((image[..., 0] > 100) != (labels == 3)).mean() < 0.005


def test_a_faint_target_keeps_its_labels_and_its_surroundings():
    image, labels = augment.faint_target(IMAGE[..., None], MASK, np.random.default_rng(0))
    change = image[..., 0] - IMAGE.astype(float)
    assert (labels == MASK).all() and change[MASK == 1].mean() > 5 > 10 * np.abs(change[MASK == 0]).mean()


def test_two_different_artefacts_are_drawn(monkeypatch):
    drawn = []
    monkeypatch.setattr(
        augment, "ARTEFACTS", [[lambda image, rng, k=k: drawn.append(k) or image] for k in range(3)]
    )
    for seed in range(20):
        augment.augment(IMAGE[..., None], MASK, ["ultrasound"], np.random.default_rng(seed))
    assert {frozenset(drawn[i : i + 2]) for i in range(0, 40, 2)} == set(
        map(frozenset, [(0, 1), (0, 2), (1, 2)])
    )


def test_the_contact_sheet_shows_a_folder(phantoms, tmp_path):
    cli("augmentations", phantoms, "-o", tmp_path / "sheet.png")
    assert np.asarray(Image.open(tmp_path / "sheet.png")).std() > 20
    assert "also an input" in cli("augmentations", phantoms, "-o", phantoms / "p1.png", code=2)


@pytest.mark.parametrize("name", ["basic", "scanner"])
def test_without_flips_left_stays_left_and_ignored_stays_ignored(name):
    labels = np.zeros((64, 64), np.uint8)
    labels[16:30, 14:28], labels[16:30, 36:50], labels[36:48, 20:44] = 1, 2, IGNORE
    swaps = {True: 0, False: 0}
    for flips, seed in itertools.product(swaps, range(60)):
        moved = augment.augment(labels[..., None], labels, [name], np.random.default_rng(seed), flips)[1]
        assert set(np.unique(moved)) == {0, 1, 2, IGNORE}
        left, right, below = (np.argwhere(moved == label).mean(0) for label in (1, 2, IGNORE))
        swaps[flips] += left[1] > right[1] or left[0] > below[0]
    assert swaps[False] == 0 and swaps[True] > 20


def test_ignored_pixels_are_no_faint_target():
    image = IMAGE[..., None]
    faint = augment.faint_target(image, np.full_like(MASK, IGNORE), np.random.default_rng(0))[0]
    assert (faint == image).all()

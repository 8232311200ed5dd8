import cv2
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from uctk.core.intensity import normalise
from uctk.core.spec import Preprocessing
from uctk.data.preprocess import ResizeTransform
from uctk.data.readers.scan import Geometry

PIXELS = np.random.default_rng(0).integers(10, 200, (90, 130, 3), np.uint8)


def prepared(pixels=PIXELS, **steps):
    steps = Preprocessing(**steps)
    transform = ResizeTransform.of(Geometry(pixels.shape[:2]), (32, 32), None, steps)
    return transform.resize_image(pixels, 3, steps.normalise).transpose(1, 2, 0)


def test_each_resize_is_that_of_its_library():
    assert np.array_equal(
        prepared(resize="bicubic"), cv2.resize(PIXELS, (32, 32), interpolation=cv2.INTER_CUBIC)
    )
    assert np.array_equal(
        prepared(resize="bilinear", antialias=True), Image.fromarray(PIXELS).resize((32, 32), 2)
    )
    pooled = torch.nn.functional.interpolate(
        torch.tensor(PIXELS).permute(2, 0, 1)[None].float(), 32, mode="area"
    )
    assert np.abs(prepared(resize="pool") - pooled[0].permute(1, 2, 0).numpy()).max() <= 0.501
    assert np.array_equal(prepared(bgr=True), prepared()[..., ::-1])


@pytest.mark.parametrize("method", ["zscore", "minmax"])
def test_scoring_and_training_normalise_alike(method):
    found = prepared(normalise=method) / 255
    statistics = (found.mean(), found.std()) if method == "zscore" else (found.min(), found.max())
    assert statistics == pytest.approx((0, 1), abs=1e-4)
    np.testing.assert_allclose(normalise(torch.tensor(prepared()).float(), method) / 255, found, atol=1e-4)
    assert not prepared(np.full_like(PIXELS, 7), normalise=method).any()


@given(st.integers(40, 120), st.integers(40, 120), st.sampled_from(["centre", "corner"]), st.booleans())
def test_padding_keeps_shapes_and_comes_off_again(height, width, place, first):
    steps = Preprocessing(pad=place, before_resize=("pad",) if first else ())
    transform = ResizeTransform.of(Geometry((height, width)), (128, 160), None, steps)
    disc = cv2.circle(np.zeros((height, width), np.uint8), (width - 18, 18), 15, 1, -1)
    small = transform.resize_labels(disc)
    rows, columns = np.nonzero(small)
    assert np.ptp(rows) == pytest.approx(np.ptp(columns), rel=0.05)
    assert np.mean(small != (transform.resize_image(disc * 255, 1)[0] > 127)) < 0.02
    restored = transform.restore_labels(np.stack([1 - small, small]).astype(np.float32))
    assert (restored != disc).sum() < 0.1 * disc.sum()
    ones = transform.resize_image(np.full((height, width), 255, np.uint8), 1)
    assert ones.mean() / 255 == pytest.approx(np.prod(transform.content[2:]), abs=0.01)

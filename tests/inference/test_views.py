import cv2
import numpy as np
import pytest
from msgspec.structs import replace

import uctk
from tests.support import small_phantom
from uctk.core.spec import Member, Preprocessing, Spec
from uctk.core.uncertainty import pool
from uctk.data.preprocess import Preprocessor
from uctk.data.readers.scan import Geometry
from uctk.inference.views import VIEWS, run_views, views_of
from uctk.metrics.overlap import Confusion

SPEC = Spec(
    members=(Member("unet", "resnet18", 1, 1, (0.5,), (0.2,)),),
    classes=("lesion",),
    channels=1,
    size=(96, 128),
    dropout=0,
)


def frame(centre=(110, 90), level=255):
    return cv2.ellipse(np.zeros((240, 300), np.uint8), centre, (30, 22), 20, 0, 360, level, -1)


def look(pixels, spec=SPEC, geometry=None, **options):
    """With a model whose probability is the image's brightness."""
    geometry = geometry or Geometry(pixels.shape[:2])
    preprocess = Preprocessor(spec)

    def run(shown):
        p = preprocess(shown, geometry)[0][0].astype(np.float32) / 255
        return pool([np.stack([1 - p, p])])

    transform = preprocess(pixels, geometry)[1]
    return run(pixels), run_views(run, pixels, transform, views_of(spec), **options)


@pytest.mark.parametrize(
    ("changes", "geometry"),
    [
        ({}, None),
        ({}, Geometry((240, 300), region=(40, 10, 260, 200))),
        ({"size": (128, 128), "preprocessing": Preprocessing(pad="corner")}, None),
        ({"size": (128, 128), "preprocessing": Preprocessing(pad="corner", before_resize=("pad",))}, None),
        ({"spacing": 0.3}, Geometry((240, 300), spacing=(0.1, 0.15))),
    ],
)
def test_every_view_is_brought_back_to_the_same_place(changes, geometry):
    plain, viewed = look(frame(), replace(SPEC, **changes), geometry, cascade=False)
    overlap = viewed.overlap[0]
    assert overlap.shape == (4, 4)
    assert overlap.min() > 0.93 * np.count_nonzero(plain.probabilities[1] > 0.5)
    centres = [cv2.moments(outputs.probabilities[1]) for outputs in (plain, viewed)]
    for axis in ("m10", "m01"):
        assert centres[1][axis] / centres[1]["m00"] == pytest.approx(
            centres[0][axis] / centres[0]["m00"], abs=0.1
        )
    assert np.allclose(viewed.probabilities.sum(0), 1, atol=1e-5)


def test_a_target_that_the_zoom_cuts_off_is_not_outvoted():
    pixels = np.zeros((240, 300), np.uint8)
    pixels[100:140, :20] = 255
    _, viewed = look(pixels, cascade=False)
    assert viewed.probabilities[1, 44:52, :7].min() > 0.99


@pytest.mark.parametrize(("level", "views"), [(255, 2), (0, 2), (170, 4), (100, 4)])
def test_only_a_doubtful_frame_gets_all_views(level, views):
    assert look(frame(level=level))[1].overlap.shape == (1, views, views)


def test_a_colour_frame_gives_what_its_grey_does():
    grey = frame(level=170)
    assert np.array_equal(look(np.dstack([grey] * 3))[1].probabilities, look(grey)[1].probabilities)


@pytest.mark.parametrize(
    ("changes", "mirrored"),
    [
        ({}, True),
        ({"classes": ("left kidney",)}, False),
        ({"classes": ("RV", "LV")}, False),
        ({"classes": ("benign", "malignant"), "flips": True}, True),
        ({"provenance": {"checkpoints": [{"mirrored": False}]}}, False),
    ],
)
def test_no_mirror_where_classes_may_have_sides(changes, mirrored):
    views = views_of(replace(SPEC, **changes))
    assert len(views) == len(VIEWS)
    assert any(view.across < 0 for view in views) == mirrored


def test_views_keep_a_models_threshold_and_drop_its_guarantee(calibrated):
    plain, viewed = (uctk.load(calibrated, views=views) for views in (False, True))
    fit, viewed_fit = (model.calibration.quality["lesion"] for model in (plain, viewed))
    assert (viewed_fit.threshold, viewed_fit.is_certified) == (fit.threshold, False)
    assert fit.is_certified
    predictions = [viewed.predict(small_phantom(seed)[0]) for seed in range(600, 612)]
    assert {prediction.passes for prediction in predictions} == {2, 4}
    for seed, prediction in enumerate(predictions, start=600):
        if seed % 4:
            assert Confusion.of(prediction.mask > 0, small_phantom(seed)[1] > 0).dice > 0.8

import threading

import numpy as np
import pytest
from PIL import Image

import uctk
from tests.support import small_phantom
from uctk.core.parallel import ordered_map
from uctk.inference import prediction
from uctk.metrics.overlap import Confusion

IMAGE, MASK = small_phantom(1)


@pytest.fixture(scope="module")
def loaded(model):
    return uctk.load(model, device="cpu")


def test_a_prediction_is_at_the_size_of_its_input(loaded):
    found = loaded.predict(IMAGE, spacing=(0.5, 0.25))
    assert found.probabilities.shape == (2, *IMAGE.shape) and found.entropy.shape == IMAGE.shape
    assert Confusion.of(found.mask == 1, MASK == 1).dice > 0.8
    assert sum(segment.area_mm2 for segment in found.segments) == found.mask.sum() / 8
    assert found.segment_entropy == found.scores[0].segment_entropy > 0
    assert found.mutual_information > 0 and 0.9 < found.pairwise_dice <= 1


@pytest.mark.parametrize(
    "same",
    [
        IMAGE / 255,
        IMAGE.astype(np.uint16) * 257,
        IMAGE.astype(np.int64),
        IMAGE[..., None],
        np.dstack([IMAGE] * 3),
        np.dstack([IMAGE] * 3 + [np.full_like(IMAGE, 255)]),
        np.asfortranarray(IMAGE),
        Image.fromarray(IMAGE).convert("P"),
    ],
)
def test_every_form_of_an_array_gives_the_same_result(loaded, same):
    assert loaded.predict(same).scores == loaded.predict(IMAGE).scores


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (np.zeros((3, 50, 60)), "shape"),
        (np.zeros((0, 5)), "no pixels"),
        (np.full((9, 9), np.nan), "nan"),
        (IMAGE - 300.0, "values"),
        (None, "shape"),
    ],
)
def test_a_bad_array_is_named(loaded, bad, cause):
    with pytest.raises(uctk.InputError, match=cause):
        loaded.predict(bad)


def test_paths_and_many_images_keep_their_order(loaded, phantoms):
    paths = [phantoms / f"p{seed}.png" for seed in range(12)]
    assert [found.scores for found in loaded.predict_many(paths)] == [
        loaded.predict(small_phantom(s)[0]).scores for s in range(12)
    ]


def test_one_pass_leaves_out_what_it_cannot_know(model):
    found = uctk.load(model, passes=1, device="cpu").predict(IMAGE)
    assert found.mutual_information is None and found.pairwise_dice is None and found.segment_entropy > 0


def test_the_bundled_model_finds_a_clear_lesion():
    from uctk.core.model_file import BUNDLED
    from uctk.data.simulate import phantom

    image, mask = phantom(1)
    found = uctk.load(device="cpu").predict(image)
    assert Confusion.of(found.mask == 1, mask == 1).dice > 0.85
    assert found.predicted_dice is not None
    assert BUNDLED.stat().st_size <= 25_000_000


def test_asking_for_the_passes_that_a_model_has_changes_nothing():
    image = small_phantom(2)[0]
    usual = uctk.load(device="cpu").predict(image)
    assert uctk.load(device="cpu", passes=usual.passes).predict(image).scores == usual.scores
    assert usual.predicted_dice is not None


def test_typed_passes_count_members_and_flips(model):
    assert [uctk.load(model, device="cpu", passes=n).predict(IMAGE).passes for n in (4, 6)] == [4, 6]


def test_torch_tensors_are_taken_as_they_come(loaded):
    import torch

    tensor = torch.tensor(IMAGE / 255, dtype=torch.float32, requires_grad=True)
    assert loaded.predict(tensor).scores == loaded.predict(IMAGE).scores
    assert loaded.predict(tensor.bfloat16()).scores == loaded.predict(tensor.bfloat16().float()).scores


def test_a_live_source_gets_each_result_before_its_next_frame(loaded):
    answered = threading.Semaphore(0)

    def camera():
        for _ in range(3):
            yield IMAGE
            assert answered.acquire(timeout=60)

    count = 0
    for _ in loaded.predict_many(camera()):
        count += 1
        answered.release()
    assert count == 3


def test_two_frames_are_measured_at_once(loaded, monkeypatch):
    both_inside, label_parts = threading.Barrier(2), prediction.label_parts

    def meet(mask):
        both_inside.wait(timeout=60)
        return label_parts(mask)

    predictions = [loaded.predict(IMAGE) for _ in range(2)]
    monkeypatch.setattr(prediction, "label_parts", meet)
    first, second = ordered_map(lambda each: each.segments, predictions, threads=2)
    assert first == second != []

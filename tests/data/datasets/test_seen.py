import hashlib
from types import SimpleNamespace

import cv2
import numpy as np

from tests.support import small_phantom
from uctk.data.datasets import seen

PICTURE, VOLUME = SimpleNamespace(kind="image"), SimpleNamespace(kind="volume")


def hashes(scan, images):
    return [seen.frame_hash(scan, image) for image in images]


def test_a_copy_is_known_at_another_size_gain_and_compression_and_other_images_are_not():
    images = [small_phantom(seed)[0] for seed in range(60)]
    record = seen.merge_hashes(*hashes(PICTURE, images[:30]))
    assert len(record) == 30 * 32
    copies = [
        cv2.imdecode(cv2.imencode(".jpg", cv2.resize(image // 4 * 3, (150, 110)))[1], cv2.IMREAD_COLOR)
        for image in images
    ]
    assert seen.were_seen(hashes(PICTURE, copies), record).tolist() == [True] * 30 + [False] * 30


def test_a_volume_is_known_only_by_an_equal_slice_that_shows_something():
    image, flat = small_phantom(1)[0], np.zeros((96, 112), np.uint8)
    record = seen.merge_hashes(*hashes(VOLUME, [flat, image]))
    volumes = [b"".join(hashes(VOLUME, slices)) for slices in ([flat, image ^ 1], [flat], [~image, image])]
    assert seen.were_seen(volumes, record).tolist() == [False, False, True]


def test_the_hash_stays_what_stored_models_hold():
    noise = np.frombuffer(hashlib.shake_128(b"image").digest(32 * 32), np.uint8).reshape(32, 32)
    assert seen.were_seen(
        hashes(PICTURE, [noise]),
        bytes.fromhex("e3af21d3100f2e8ad6a9c1ce2bb1f25bab7f79a3d8229518bd595bf788c1d1f1"),
    ).all()

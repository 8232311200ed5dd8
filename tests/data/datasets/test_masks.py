import cv2
import numpy as np
import pytest
from PIL import Image

from tests.support import save, small_phantom
from uctk import InputError
from uctk.data.datasets.masks import LabelDecoder, parse_values

MASK = small_phantom(1)[1]
WHITE, ZERO = MASK * np.uint8(255), np.zeros_like(MASK)
LABELS = np.repeat(np.arange(3, dtype=np.uint8), 8)[:, None].repeat(8, 1)


def read(tmp_path, name, pixels, classes, values=()):
    with Image.open(save(tmp_path / name, pixels)) as picture:
        return LabelDecoder(classes, parse_values(values)).from_picture(picture)


def paletted(indices, colours):
    picture = Image.fromarray(indices).convert("P")
    picture.putpalette(colours)
    return picture


@pytest.mark.parametrize("classes", [1, None])
@pytest.mark.parametrize(
    ("name", "pixels", "wrong"),
    [
        ("a.png", MASK, 0),
        ("a.png", WHITE, 0),
        ("a.png", MASK > 0, 0),
        ("a.png", MASK.astype(np.uint16) * 65535, 0),
        ("a.png", np.dstack([WHITE] * 4), 0),
        ("a.png", np.dstack([WHITE] * 3 + [ZERO + 255]), 0),
        ("a.png", np.dstack([ZERO] * 3 + [WHITE]), 0),
        ("a.png", np.dstack([ZERO + 255] * 3 + [WHITE]), 0),
        ("a.png", np.dstack([ZERO, ZERO, MASK * 128]), 0),
        ("a.png", paletted(MASK, [0, 0, 0, 128, 0, 0]), 0),
        ("a.png", paletted(1 - MASK, [255, 255, 255, 0, 0, 0]), 0),
        ("a.png", cv2.GaussianBlur(WHITE, (3, 3), 0), 8),
        ("a.jpg", WHITE, 0),
        ("a.jpg", np.dstack([WHITE, ZERO, ZERO]), 25),
    ],
)
def test_binary_masks_read_the_same(tmp_path, name, pixels, wrong, classes):
    assert (read(tmp_path, name, pixels, classes) != MASK).sum() <= wrong


def test_labels_stay_apart_or_join_as_the_model_needs(tmp_path):
    assert (read(tmp_path, "a.png", LABELS, 2) == LABELS).all()
    assert (read(tmp_path, "a.png", paletted(LABELS, [0, 0, 0, 128, 0, 0, 0, 128, 0]), None) == LABELS).all()
    assert (read(tmp_path, "a.png", LABELS * 127, 1) == (LABELS > 0)).all()


def test_unknown_values_need_a_list(tmp_path):
    colours = np.array([[0, 0, 0], [255, 0, 0], [0, 255, 0]], np.uint8)[LABELS]
    for pixels, values in ((LABELS * 127, ("0", "127", "254")), (colours, ("0", "#ff0000", "#00ff00"))):
        with pytest.raises(InputError, match="--mask-values"):
            read(tmp_path, "a.png", pixels, 2)
        assert (read(tmp_path, "a.png", pixels, 2, values) == LABELS).all()
        with pytest.raises(InputError, match="does not list"):
            read(tmp_path, "a.png", pixels, 1, values[:2])

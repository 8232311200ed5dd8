import tracemalloc
import zipfile

import numpy as np
import pytest

import uctk
from tests.data.annotations.conftest import coco
from uctk.annotate.compare import compare
from uctk.data.annotations.documents import put, put_json
from uctk.data.annotations.records import Labelled
from uctk.data.shapes import Shape, shapes_of

LARGE = 10_000, 10_000


@pytest.mark.parametrize(
    ("entries", "cause"),
    [
        ([{"bbox": [0, 0, 1, 1]}] * 20_001, "20,000 shapes"),
        ([{"bbox": [0, 0, *LARGE]}] * 3, "250 megapixels"),
        ([{"segmentation": [[0, 0, 9000, 1] * 300]}], "5,000,000 pixels long"),
    ],
)
def test_an_image_with_too_much_on_it_is_refused(tmp_path, entries, cause):
    put_json(tmp_path / "a.json", coco({"a.png": entries}, size=LARGE))
    with pytest.raises(uctk.UctkError, match=f"a.json.*a.png.*limit of {cause}"):
        uctk.read_labels(tmp_path / "a.json")


def test_files_that_would_fill_the_memory_are_refused_unread(tmp_path):
    content = b"[" + b"[]," * 6_000_000 + b"[]]"
    put(tmp_path / "a.json", content)
    with zipfile.ZipFile(tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED) as zipped:
        zipped.writestr("a.json", content)
    with (tmp_path / "b.json").open("wb") as sparse:
        sparse.truncate(129 * 10**6)
    for name, cause in (("a.json", "5,000,000 lists"), ("a.zip", "100 times its size"), ("b.json", "128 MB")):
        with pytest.raises(uctk.UctkError, match=f"{name}.*limit of {cause}"):
            uctk.read_labels(tmp_path / name)


def test_a_mask_of_noise_is_refused():
    specks = np.zeros((300, 300), np.uint8)
    specks[::2, ::2] = 1
    with pytest.raises(uctk.InputError, match="limit of 20,000"):
        shapes_of(specks, ["a"])


def test_comparing_specks_takes_memory_for_each_and_not_for_each_pair():
    specks = tuple(
        Shape.of_box("a", (x, y, x + 2, y + 2)) for x in range(0, 300, 4) for y in range(0, 160, 4)
    )
    image = Labelled("a.png", 300, 160, specks)
    tracemalloc.start()
    metrics = compare([(image, image)], ["a"])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert metrics["accepted"] == 3000 and peak < 3000**2 * 2


def test_shapes_that_all_overlap_are_refused():
    image = Labelled("a.png", 9, 9, (Shape.of_box("a", (0, 0, 5, 5)),) * 200)
    with pytest.raises(uctk.UctkError, match=r"a\.png cannot be compared.*limit of 25,000"):
        compare([(image, image)], ["a"])

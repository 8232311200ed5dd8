import numpy as np
import pytest

from tests.support import save
from uctk.data.annotations import marks
from uctk.data.annotations.records import Labelled, Labels
from uctk.data.shapes import Shape

SIZE = 40, 60


@pytest.fixture(autouse=True)
def record_of_outlines(tmp_path_factory, monkeypatch):
    """The shapes that one test gives to a model, another gives to a person."""
    folder = tmp_path_factory.mktemp("outlines")
    monkeypatch.setattr(marks, "cache_folder", lambda: folder)
    return folder


def coco(images, categories=("a",), size=(60, 40)):
    """`images` has each file's annotations, whose categories count from 1."""
    entries = [entry | {"image_id": i} for i, listed in enumerate(images.values()) for entry in listed]
    return {
        "images": [
            {"id": i, "file_name": n, "width": size[0], "height": size[1]} for i, n in enumerate(images)
        ],
        "categories": [{"id": i, "name": name} for i, name in enumerate(categories, start=1)],
        "annotations": [{"category_id": 1} | entry for entry in entries],
    }


def ring_and_island():
    mask = np.zeros(SIZE, bool)
    mask[4:20, 5:25] = True
    mask[8:14, 10:18] = False
    mask[10:12, 12:14] = True
    mask[30:36, 50:60] = True
    return mask


@pytest.fixture
def labels(tmp_path):
    """A mask with a hole and three parts, a box, polygons, an empty image and a model's shape."""
    shapes = {
        "a.png": (Shape.of_mask("4A", ring_and_island()), Shape.of_box("no", (30, 2, 41, 9))),
        "sub dir/größe #1.jpg": (
            Shape.of_polygons("2", [(2, 2, 30, 4, 12, 25), (40, 20, 55, 20, 55, 38, 40, 38)]),
        ),
        "empty.png": (),
        "model.png": (Shape.of_polygons("2", [(10, 10, 30, 10, 20, 30)], 0.75),),
    }
    files = {name: save(tmp_path / "source" / name, np.full(SIZE, 90, np.uint8)) for name in shapes}
    images = [
        Labelled(name, *SIZE[::-1], own, "model" if name == "model.png" else "human")
        for name, own in shapes.items()
    ]
    return Labels(["2", "4A", "no"], images, files)

"""Each shape keeps its image and its class, through any format and through CVAT's matching of frames."""

import os
from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import Image

import uctk
from tests.support import save
from uctk.data.annotations.read import FORMATS
from uctk.data.annotations.records import Labelled, Labels
from uctk.data.annotations.write import write_labels
from uctk.data.shapes import Shape, paint

CLASSES = ["benign", "malignant", "4A", "10", "2", "nódulo sólido"]
FOLDERS = ["", "p1/", "p2/", "p10/", "p1/left/", "p2/left/", "Praxis Süd/", "train/"]
FILES = ["img1.png", "img2.png", "img10.png", "a (1).png", "1.png"]
SIZE = 24, 32


def random_shape(rng, name, left):
    """In a strip of its own, since some formats cannot hold shapes that overlap."""
    top = int(rng.integers(12))
    mask = rng.random((8, 6)) < 0.7
    mask[0, 0] = True
    return [
        Shape.of_box(name, (left, top, left + 6, top + 9)),
        Shape.of_polygons(name, [(left, top, left + 6, top + 2, left + 3, top + 10)]),
        Shape.of_mask(name, mask, left, top),
    ][rng.integers(3)]


def random_set(seed, folder):
    """Each image's grey level tells which it is."""
    rng = np.random.default_rng(seed)
    classes = rng.permutation(CLASSES)[: rng.integers(1, 7)].tolist()
    names = rng.permutation([f + n for f in FOLDERS for n in FILES])[:12].tolist()
    labels = Labels(classes)
    for grey, name in enumerate(names, start=1):
        shapes = tuple(random_shape(rng, str(rng.choice(classes)), 8 * i) for i in range(rng.integers(4)))
        mark = str(rng.choice(["human", "model", "certified", "accepted", "corrected"]))
        labels.images.append(Labelled(name, *SIZE[::-1], shapes, mark))
        labels.files[name] = save(folder / name, np.full(SIZE, 10 * grey, np.uint8))
    return labels


def grey_of(file):
    with Image.open(file) as picture:
        return picture.getpixel((0, 0))


def by_picture(labels):
    return {
        grey_of(labels.files[image.name]): (
            image.name,
            image.mark,
            paint(image.shapes, [CLASSES.index(shape.name) + 1 for shape in image.shapes], SIZE).tobytes(),
        )
        for image in labels.images
    }


@pytest.mark.parametrize("seed", range(12))
def test_a_random_set_comes_back_from_every_format_in_turn(seed, tmp_path):
    labels = random_set(seed, tmp_path / "source")
    expected = by_picture(labels)
    rng = np.random.default_rng(seed)
    for kind in rng.permutation(list(FORMATS)).tolist():
        labels.classes = rng.permutation(labels.classes).tolist()
        write_labels(labels, tmp_path / kind, kind)
        labels = uctk.read_labels(tmp_path / kind)
        assert by_picture(labels) == expected, kind


UPLOADS = {
    "the contents of the folder": lambda name: name,
    "the folder": lambda name: f"images/{name}",
    "single files": lambda name: name.rpartition("/")[2],
}


@pytest.mark.parametrize("upload", UPLOADS)
@pytest.mark.parametrize("seed", range(4))
def test_cvat_puts_each_label_on_its_image(seed, upload, tmp_path):
    """CVAT sorts its frames by path. It looks an image up by its path less the extension, then by its id."""
    labels = random_set(seed, tmp_path / "source")
    if seed == 0:  # In one folder, and in no order
        labels.files = {f"{grey_of(file)}.png": file for file in labels.files.values()}
        for image, name in zip(labels.images, labels.files, strict=True):
            image.name = name
    write_labels(labels, tmp_path / "out", "cvat")
    images = tmp_path / "out/images"
    frames = sorted((UPLOADS[upload](p.relative_to(images).as_posix()), p) for p in images.rglob("*.png"))
    numbers = {os.path.splitext(path)[0]: number for number, (path, _) in enumerate(frames)}
    tree = ElementTree.parse(tmp_path / "out/annotations.xml")
    for image in tree.iterfind("image"):
        path, file = frames[numbers.get(os.path.splitext(image.get("name"))[0], int(image.get("id")))]
        assert file == images / image.get("name")
        image.set("name", path)
    tree.write(tmp_path / "out/export.xml")
    back = by_picture(uctk.read_labels(tmp_path / "out/export.xml"))
    assert {grey: rest[1:] for grey, rest in back.items()} == {
        g: rest[1:] for g, rest in by_picture(labels).items()
    }

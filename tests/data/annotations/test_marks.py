import dataclasses
import json
import shutil
from xml.etree import ElementTree

import numpy as np
import pytest
from msgspec.structs import replace

import uctk
from tests.data.annotations.conftest import SIZE, coco
from tests.support import cli, save
from uctk.data.annotations.documents import put_json
from uctk.data.annotations.marks import TABLE, as_truth
from uctk.data.annotations.read import FORMATS
from uctk.data.annotations.records import Labelled, Labels
from uctk.data.annotations.write import write_labels
from uctk.data.shapes import Shape

MARKS = {f"{mark}.png": mark for mark in ("model", "certified", "accepted", "corrected", "human")}
MARKS["blank.png"] = "model"


def triangle(x, name="a"):
    return Shape.of_polygons(name, [(x + 0.123456, -3, x + 20.7, 8, x + 4, 30.5)])


@pytest.fixture
def marked(tmp_path):
    images = [
        Labelled(name, *SIZE[::-1], () if name == "blank.png" else (triangle(3 * i),), mark)
        for i, (name, mark) in enumerate(MARKS.items())
    ]
    files = {name: save(tmp_path / "source" / name, np.full(SIZE, 90, np.uint8)) for name in MARKS}
    return Labels(["a", "b"], images, files)


def marks_in(path):
    return {image.name: image.mark for image in uctk.read_labels(path).images}


def forget(record_of_outlines):
    for path in record_of_outlines.iterdir():
        path.unlink()


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize("shapes", ["masks", "polygons", "boxes"])
def test_marks_survive_conversions(marked, tmp_path, record_of_outlines, kind, shapes):
    write_labels(marked, tmp_path / "first", kind)
    forget(record_of_outlines)
    assert marks_in(tmp_path / "first") == MARKS
    cli("convert", tmp_path / "first", "-o", tmp_path / "second/set", "--to", "yolo", "--shapes", shapes)
    forget(record_of_outlines)
    assert marks_in(shutil.make_archive(tmp_path / "zipped", "zip", tmp_path / "second")) == MARKS


@pytest.mark.parametrize(
    ("kind", "name"), [("coco", "a.json"), ("cvat", "a.xml"), ("label-studio", "a.json")]
)
def test_a_lone_file_keeps_its_marks(marked, tmp_path, record_of_outlines, kind, name):
    write_labels(marked, tmp_path / "out" / name, kind)
    forget(record_of_outlines)
    assert marks_in(tmp_path / "out" / name) == MARKS


@pytest.mark.parametrize("kind", ["coco", "cvat", "voc", "yolo", "labelme", "masks"])
def test_an_edit_in_place_makes_a_correction(marked, tmp_path, kind):
    write_labels(marked, tmp_path / "out", kind)
    edits = {"model.png": (triangle(30),), "certified.png": (), "accepted.png": (triangle(6, "b"),)}
    images = [replace(i, shapes=edits[i.name], mark="human") if i.name in edits else i for i in marked.images]
    write_labels(dataclasses.replace(marked, images=images), tmp_path / "edited", kind)
    shutil.copy(tmp_path / "out" / TABLE, tmp_path / "edited")
    assert marks_in(tmp_path / "edited") == MARKS | dict.fromkeys(edits, "corrected")


def test_renaming_a_class_reviews_nothing(marked, tmp_path):
    write_labels(marked, path := tmp_path / "a.json", "coco")
    path.write_text(path.read_text().replace('"name":"a"', '"name":"nodule"'))
    assert marks_in(path) == MARKS


@pytest.mark.parametrize("kind", ["coco", "cvat", "voc", "yolo", "labelme", "masks"])
def test_a_tool_that_drops_every_mark_makes_no_label(marked, tmp_path, kind):
    write_labels(marked, tmp_path / "out", "cvat")
    bare = [replace(image, mark="human") for image in uctk.read_labels(tmp_path / "out").images]
    write_labels(dataclasses.replace(marked, images=bare), tmp_path / "back", kind)
    assert not (tmp_path / "back" / TABLE).exists()
    back = marks_in(tmp_path / "back")
    assert (back["model.png"], back["certified.png"], back["human.png"]) == ("model", "model", "human")


def test_cvat_keeps_the_stamps_on_shapes_and_a_tag_accepts(marked, tmp_path, record_of_outlines):
    write_labels(marked, tmp_path / "out", "cvat")
    forget(record_of_outlines)
    declared = {label["name"]: label for label in json.loads((tmp_path / "out/labels.json").read_bytes())}
    assert "uctk_mark" in [attribute["name"] for attribute in declared["a"]["attributes"]]
    assert declared["reviewed"]["type"] == "tag"
    tree = ElementTree.parse(tmp_path / "out/annotations.xml")
    for image in tree.iterfind("image"):
        image.attrib.pop("uctk_mark", None)
    ElementTree.SubElement(tree.find("image[@name='model.png']"), "tag", label="reviewed")
    tree.write(tmp_path / "export.xml")
    assert marks_in(tmp_path / "export.xml") == MARKS | {"model.png": "accepted", "blank.png": "human"}


def test_a_submitted_task_and_a_ticked_flag_accept(marked, tmp_path):
    write_labels(marked, path := tmp_path / "tasks.json", "label-studio")
    tasks = json.loads(path.read_bytes())
    tasks[0]["annotations"] = tasks[0].pop("predictions")
    put_json(path, tasks)
    write_labels(marked, tmp_path / "labelme", "labelme")
    ticked = tmp_path / "labelme/model.json"
    ticked.write_text(ticked.read_text().replace('"reviewed":false', '"reviewed":true'))
    assert marks_in(path) == marks_in(tmp_path / "labelme") == MARKS | {"model.png": "accepted"}


def test_another_programs_predictions_are_a_models(tmp_path):
    box = {"bbox": [1, 1, 5, 5]}
    images = {"a.png": [box | {"score": 0.9}], "b.png": [box | {"score": 0.9}, box], "c.png": [box]}
    put_json(tmp_path / "a.json", coco(images))
    assert marks_in(tmp_path / "a.json") == {"a.png": "model", "b.png": "corrected", "c.png": "human"}


def test_only_reviewed_labels_are_truth(marked):
    def names(**options):
        return {image.name[:-4] for image in as_truth(marked, "it", **options).images}

    with pytest.raises(uctk.UctkError, match=r"2 of the 6.*--unreviewed skip.*--unreviewed accept"):
        names(training=True)
    assert names(training=False, unreviewed="skip") == {"accepted", "corrected", "human"}
    assert names(training=True, unreviewed="skip") == {"certified", "accepted", "corrected", "human"}
    assert len(names(training=False, unreviewed="accept")) == 6

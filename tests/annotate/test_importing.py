"""Only what a person changed or accepted is stored, and on the image that they saw."""

import json
import signal
import subprocess
import sys
from urllib.parse import parse_qs, urlsplit

import cv2
import numpy as np
import pytest
from msgspec.structs import replace

import uctk
from tests.annotate.conftest import reviewed, stored, truth
from tests.support import cli, outputs, save, small_phantom, write_dicom
from uctk.data.annotations.read import FORMATS
from uctk.data.annotations.records import Labelled
from uctk.data.shapes import Shape
from uctk.settings import ProposeSettings, RetrainSettings

DRAWN = (Shape.of_box("3", (1, 1, 9, 9)),)


def marks(project):
    return {name: image.mark for name, image in stored(project).items()}


def unmarked(image, redraw=lambda shape: shape):
    return replace(image, mark="human", shapes=tuple(replace(redraw(s), score=None) for s in image.shapes))


@pytest.mark.parametrize("kind", [kind for kind in FORMATS if kind != "label-studio"])
def test_images_that_nobody_opened_do_not_become_empty(project, tmp_path, kind):
    first, *others = map(unmarked, uctk.propose_batch(project, ProposeSettings(6)).proposals)
    folder = reviewed(tmp_path / "back", [replace(first, shapes=DRAWN), *others], kind)
    assert "Left out 5 that nobody changed" in cli("annotate", "import", project, folder)
    assert marks(project) == {first.name: "human"}
    (tmp_path / "done.csv").write_text(f"path\n{others[0].name}\n")
    cli("annotate", "import", project, folder, "--files", tmp_path / "done.csv")
    assert marks(project) == {first.name: "human", others[0].name: "accepted"}


@pytest.mark.parametrize("has_stamps", [True, False])
def test_a_coco_batch_that_was_edited_in_place_is_taken(proposed, has_stamps):
    project, batch = proposed("coco")
    path = batch.folder / "annotations/instances_default.json"
    content = json.loads(path.read_bytes())
    if not has_stamps:  # As the first release wrote it
        (batch.folder / "made-by-model.csv").unlink()
        for image in content["images"]:
            image["made_by_model"] = bool(image.pop("uctk_mark"))
    edited = content["annotations"][-1]
    edited["segmentation"] = [[2, 2, 20, 2, 20, 20]]
    path.write_text(json.dumps(content))
    assert len(uctk.import_labels(project, batch.folder).unreviewed) == 4
    (image,) = stored(project).values()
    assert (image.name, image.mark) == (content["images"][edited["image_id"] - 1]["file_name"], "corrected")
    assert (image.shapes[-1].box, image.shapes[-1].score) == ((2, 2, 20, 20), None)


def traced(shape):
    """As labelling tools turn a mask into a polygon: through the centres of its outermost pixels."""
    pixels = shape.mask(shape.bounds).astype(np.uint8)
    contours, _ = cv2.findContours(pixels, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_TC89_KCOS)
    return Shape.of_polygons(shape.name, [contour[:, 0] + shape.bounds[:2] for contour in contours])


@pytest.mark.parametrize("redraw", [traced, Shape.as_box])
def test_a_tool_that_redraws_the_proposals_reviews_nothing(proposed, tmp_path, redraw):
    project, batch = proposed()
    back = reviewed(tmp_path / "back.json", [unmarked(image, redraw) for image in batch.proposals])
    assert "--accept" in cli("annotate", "import", project, back, code=2)


def test_a_runs_masks_are_taken_only_where_they_were_accepted(archive, model, tmp_path):
    (tmp_path / "some.csv").write_text("path\np601.png\np602.png\np603.png")
    cli("score", archive, "-o", out := tmp_path / "out", "--model", model, "--files", tmp_path / "some.csv")
    uctk.start_project(project := tmp_path / "one", archive, ["lesion"])
    command = "annotate", "import", project, out / "masks", "--files"
    assert "--accept" in cli(*command, tmp_path / "some.csv", code=2)
    (tmp_path / "decisions.csv").write_text("path,decision\np601.png,reject\np602.png,accept\np603.png,fix")
    cli(*command, tmp_path / "decisions.csv", "--accept")
    assert marks(project) == {"p602.png": "accepted"}


def test_marks_go_through_a_project(project, tmp_path):
    expected = {"p600.png": "certified", "p601.png": "accepted", "p602.png": "corrected", "p603.png": "human"}
    images = [replace(truth(name), mark=mark) for name, mark in expected.items()]
    said = cli("annotate", "import", project, reviewed(tmp_path / "set", images, "yolo"))
    assert "3 image(s) reviewed, 0 of them empty; 1 certified" in said
    cli("annotate", "export", project, "-o", tmp_path / "all", "--to", "masks")
    assert {image.name: image.mark for image in uctk.read_labels(tmp_path / "all").images} == expected
    later = [replace(truth("p603.png"), shapes=DRAWN, mark="certified"), replace(images[0], mark="accepted")]
    result = uctk.import_labels(project, reviewed(tmp_path / "later.json", later))
    assert (result.outdated, result.stored) == (["p603.png"], ["p600.png"])


def test_a_models_output_is_no_test_set(archive, tmp_path):
    labels = reviewed(tmp_path / "test.json", [replace(truth("p600.png"), mark="certified")])
    command = "annotate", "start", tmp_path / "project", archive, "--classes", "3,4A", "--test", labels
    assert "no person has changed or accepted" in cli(*command, code=2)


def test_a_label_never_lands_on_another_patients_image(tmp_path):
    pixels = small_phantom(1)[0]
    save(tmp_path / "archive/p1/img1.png", pixels)
    uctk.start_project(project := tmp_path / "project", tmp_path / "archive", ["3"])
    image = Labelled("p2/img1.png", *pixels.shape[::-1], DRAWN)
    said = cli("annotate", "import", project, reviewed(tmp_path / "a/a.json", [image]), code=2)
    assert "Not among the project's images" in said
    folder = reviewed(tmp_path / "mail", [replace(image, name="img1.png")], "labelme")
    save(folder / "img1.png", small_phantom(2)[0])
    assert "is not the project's p1/img1.png" in cli("annotate", "import", project, folder, code=2)
    save(folder / "img1.png", pixels, format="JPEG")
    assert uctk.import_labels(project, folder).stored == ["p1/img1.png"]


def test_a_batch_with_namesakes_comes_back_from_cvat(tmp_path):
    for seed, name in enumerate(["p1/b.png", "p2/a.png", "p2/b.png"]):
        save(tmp_path / "archive" / name, small_phantom(seed)[0])
    uctk.start_project(project := tmp_path / "project", tmp_path / "archive", ["3"])
    batch = uctk.propose_batch(project, ProposeSettings(near_duplicates=True))
    back = [replace(i, name="images/p2~~b.png", shapes=DRAWN, mark="human") for i in batch.proposals[:1]]
    assert (batch.folder / back[0].name).read_bytes() == (tmp_path / "archive/p2/b.png").read_bytes()
    assert uctk.import_labels(project, reviewed(tmp_path / "back/a.json", back)).stored == ["p2/b.png"]


def test_a_batch_has_three_images_of_a_dicom_patient(tmp_path):
    for seed in range(8):
        write_dicom(tmp_path / f"archive/{seed}.dcm", small_phantom(seed)[0], PatientID=str(seed // 6))
    uctk.start_project(tmp_path / "project", tmp_path / "archive", ["3"])
    batch = uctk.propose_batch(tmp_path / "project", ProposeSettings(near_duplicates=True))
    assert sorted(int(image.source[0]) // 6 for image in batch.proposals) == [0, 0, 0, 1, 1]


def test_label_studio_finds_every_round_under_the_project(project):
    for _ in range(2):
        batch = uctk.propose_batch(project, ProposeSettings(2, "label-studio"))
        addresses = [task["data"]["image"] for task in json.loads((batch.folder / "tasks.json").read_bytes())]
        served = [project / parse_qs(urlsplit(address).query)["d"][0] for address in addresses]
        assert served == [project / "images" / image.name for image in batch.proposals]


def test_no_file_of_the_users_is_deleted_or_replaced(project, tmp_path, monkeypatch):
    def stop(*_, **__):
        raise KeyboardInterrupt

    names = ["rounds.csv", "models.csv", "images/p600.png", "rounds/001/notes.txt", "imports/001/notes.txt"]
    theirs = dict.fromkeys((*names, "models/001/notes.txt", "curves.png"), b"mine")
    for name, content in theirs.items():
        (project / name).parent.mkdir(parents=True, exist_ok=True)
        (project / name).write_bytes(content)
    labels = [truth(f"p{seed}.png") for seed in range(600, 606)]
    uctk.import_labels(project, reviewed(tmp_path / "a.json", labels))
    uctk.propose_batch(project, ProposeSettings(2))
    monkeypatch.setattr("uctk.annotate.retraining._train", stop)
    for epochs in (1, 1, 2):
        with pytest.raises(KeyboardInterrupt):
            uctk.retrain(project, RetrainSettings(epochs=epochs))
        (project / "models/002/notes.txt").write_bytes(b"mine")
    assert theirs.items() <= outputs(project).items() and (project / "models/002/notes.txt").exists()
    assert sorted(path.name for path in (project / "models").iterdir()) == ["001", "002", "003"]
    (copy,) = (name for name, image in stored(project).items() if image.source == "p600.png")
    assert np.array_equal(cv2.imread(str(project / "images" / copy), 0), small_phantom(600)[0])


KILLED = """
import os, signal, sys, uctk
os.rename = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
getattr(uctk, sys.argv[1])(*sys.argv[2:])
"""


def test_what_a_killed_command_left_goes_with_the_next(project, tmp_path):
    labels = reviewed(tmp_path / "a.json", [truth("p600.png")])
    for function, *arguments in (
        ("convert_labels", labels, tmp_path / "out", "voc"),
        ("import_labels", project, labels),
    ):
        killed = subprocess.run([sys.executable, "-c", KILLED, function, *arguments])
        assert killed.returncode == -signal.SIGKILL and list(tmp_path.rglob(".uctk-partial-*"))
        getattr(uctk, function)(*arguments)
        assert not list(tmp_path.rglob(".uctk-partial-*"))

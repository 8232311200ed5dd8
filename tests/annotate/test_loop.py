import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from msgspec.structs import replace
from PIL import Image

import uctk
from tests.annotate.conftest import reviewed, stored, truth
from tests.support import TINY, cli, outputs, save, small_phantom, table, write_dicom, write_video
from uctk.annotate.project import Project
from uctk.data.annotations.read import FORMATS
from uctk.data.shapes import Shape
from uctk.nn.checkpoint import read_tensors
from uctk.settings import ImportSettings, ProposeSettings, RetrainSettings


def test_two_rounds_learn_from_boxes_and_save_work(archive, tmp_path):
    project, test = tmp_path / "project", [truth(f"p{seed}.png") for seed in range(600, 610)]
    cli(
        "annotate",
        "start",
        project,
        archive,
        "--classes",
        "3,4A",
        "--test",
        reviewed(tmp_path / "test.json", test),
    )
    first = uctk.propose_batch(project, ProposeSettings(45, near_duplicates=True)).proposals
    assert not any(image.shapes for image in first)
    uctk.import_labels(project, reviewed(tmp_path / "1", [truth(image.name) for image in first], "voc"))
    recipe = RetrainSettings(
        **TINY, size=(64,), epochs=40, learning_rate=1e-2, augment=("none",), dropout=0.1
    )
    one = uctk.retrain(project, recipe)
    assert uctk.retrain(project) == one

    second = uctk.propose_batch(
        project, ProposeSettings(12, "yolo", select="uncertainty", near_duplicates=True)
    ).proposals
    assert len({image.name for image in (*first, *second, *test)}) == 67
    assert all(shape.is_box and 0 < shape.score <= 1 for image in second for shape in image.shapes)
    checked = reviewed(tmp_path / "2", [truth(image.name) for image in second], "yolo")
    uctk.import_labels(project, checked, ImportSettings(accept=True))
    said = cli("annotate", "retrain", project, "--epochs", 1, "--learning-rate", 1e-6)
    two = project / "models/002"
    before, after = (read_tensors(folder / "run/checkpoint.safetensors")[0] for folder in (one, two))
    assert torch.allclose(
        before["segmentation_head.0.weight"], after["segmentation_head.0.weight"], atol=1e-4
    )
    sides = [{row["path"]: row["split"] for row in table(folder / "run/split.csv")} for folder in (one, two)]
    assert all(sides[1][name] == "train" for name, side in sides[0].items() if side == "train")
    assert not sides[1].keys() & {image.name for image in test}

    status = uctk.project_status(project)
    assert "57 image(s) reviewed" in said and status.waiting == 0
    assert (
        status.rounds[0]["saved"] == 0 and status.rounds[1]["saved"] > 0.2 and status.models[0]["map50"] > 0.2
    )
    assert {"curves.png", "rounds.csv", "rounds/002/report/confusion.png"} <= outputs(project).keys()


def test_yolo_trains_in_our_loop_and_proposes_without_torch(project, tmp_path):
    uctk.import_labels(
        project, reviewed(tmp_path / "1.json", [truth(f"p{seed}.png") for seed in range(600, 640)])
    )
    recipe = RetrainSettings(
        annotator="yolo", size=(64,), epochs=25, batch_size=4, learning_rate=3e-3, augment=("none",)
    )
    folder = uctk.retrain(project, recipe)
    assert Image.open.__module__ == "PIL.Image"
    assert json.loads((folder / "validation/metrics.json").read_bytes())["found"] >= 0.5
    script = "import sys, uctk; sys.modules['torch'] = None\n"
    script += "print(sum(len(i.shapes) for i in uctk.propose_batch(sys.argv[1]).proposals))"
    assert (
        int(subprocess.run([sys.executable, "-c", script, project], capture_output=True, check=True).stdout)
        > 0
    )
    assert "finds boxes" in cli(
        "score", project / "images", "-o", tmp_path / "out", "--model", folder / "run/model.onnx", code=2
    )
    assert not sys.modules["ultralytics.utils"].ONLINE


@pytest.mark.parametrize("kind", FORMATS)
def test_proposals_do_not_pass_for_reviewed_labels(proposed, kind):
    project, batch = proposed(kind)
    assert "--accept" in cli("annotate", "import", project, batch.folder, code=2)
    assert not stored(project)
    cli("annotate", "import", project, batch.folder, "--accept")
    (row,) = uctk.project_status(project).rounds
    assert (row["reviewed"], row["accepted"], row["saved"]) == (
        5,
        sum(len(i.shapes) for i in batch.proposals),
        1,
    )
    assert all(shape.score for image in stored(project).values() for shape in image.shapes)


def test_human_work_is_never_lost(proposed, tmp_path):
    project, batch = proposed("voc")
    a, b, c, *_ = (replace(image, mark="human") for image in reversed(batch.proposals))
    drawn = (Shape.of_box("3", (1, 1, 9, 9)),)
    junior = reviewed(tmp_path / "junior.json", [replace(a, shapes=drawn), replace(b, shapes=()), c])
    assert len(uctk.import_labels(project, junior, ImportSettings(accept=True)).stored) == 3
    status, now = uctk.project_status(project), stored(project)
    assert (status.reviewed, status.empty, status.waiting) == (3, 1, 2)
    assert now[a.name].shapes[0].score is None and now[c.name].shapes == c.shapes

    files = outputs(project)
    assert len(uctk.import_labels(project, junior).unchanged) == 3
    assert outputs(project) == files and files["imports/001/original/junior.json"] == junior.read_bytes()

    senior = reviewed(tmp_path / "senior.json", [replace(a, shapes=(Shape.of_box("3", (1, 1, 9, 10)),))])
    uctk.import_labels(project, senior)
    assert uctk.import_labels(project, junior).outdated == [a.name]
    assert sorted(uctk.import_labels(project, batch.folder, ImportSettings(accept=True)).outdated) == sorted(
        [a.name, b.name]
    )
    assert stored(project)[a.name].shapes[0].box == (1, 1, 9, 10) and not stored(project)[b.name].shapes
    assert uctk.import_labels(project, junior, ImportSettings(revert=True)).stored == [a.name]

    assert "reshaped" in cli("annotate", "compare", junior, senior, "-o", tmp_path / "compared")
    assert json.loads((tmp_path / "compared/metrics.json").read_bytes())["reshaped"] == 1
    cli("annotate", "export", project, "-o", tmp_path / "all", "--to", "labelme")
    assert len(uctk.read_labels(tmp_path / "all").files) == 5


def test_every_problem_is_listed_and_nothing_is_half_imported(project, tmp_path):
    good, other = truth("p600.png"), truth("p601.png")
    images = [
        good,
        replace(other, shapes=(other.shapes[0].named("6"),)),
        replace(good, name="lost.png"),
        replace(good, name="p602.png", width=7),
    ]
    said = cli("annotate", "import", project, reviewed(tmp_path / "bad.json", images), code=2)
    assert all(part in said for part in ("'6'", "lost.png", "p602.png", "Nothing was imported"))
    assert outputs(project).keys() == {"project.json"}


def test_an_import_that_dies_leaves_no_trace(project, tmp_path, monkeypatch):
    labels = reviewed(tmp_path / "labels.json", [truth("p600.png")])
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", lambda _: (_ for _ in ()).throw(OSError(28, "No space left on device")))
        assert "No space" in cli("annotate", "import", project, labels, code=2)
    assert not stored(project)
    assert uctk.import_labels(project, labels).stored == ["p600.png"]


def test_names_and_classes_as_tools_change_them(project, tmp_path):
    image = truth("p600.png")
    renamed = replace(image, name="/data/upload/3/0a1b2c3d-p600.png", shapes=(image.shapes[0].named(" 4a"),))
    uctk.import_labels(project, reviewed(tmp_path / "labels.json", [renamed]))
    assert stored(project)["p600.png"].shapes[0].name == "4A"


@pytest.mark.parametrize("select", ["random", "uncertainty"])
def test_a_batch_has_no_near_duplicates_and_few_frames_of_a_clip(tmp_path, select):
    rng, archive = np.random.default_rng(0), tmp_path / "archive"
    scenes = [rng.integers(30, 255, (12, 12), np.uint8).repeat(8, 0).repeat(8, 1) for _ in range(24)]
    write_video(archive / "clip.avi", scenes[:20])
    write_dicom(archive / "scan.dcm", scenes[20])
    (
        save(archive / "a.png", scenes[21]),
        save(archive / "a.jpg", scenes[22]),
        save(archive / "copy.jpg", scenes[21]),
    )
    uctk.start_project(tmp_path / "project", archive, ["x"])
    first, second = (
        uctk.propose_batch(tmp_path / "project", ProposeSettings(50, "yolo", select=select)) for _ in range(2)
    )
    sources = sorted(image.source for image in first.proposals)
    assert len(sources) == 6 and sources.count("clip.avi") == 3 and not {"a.png", "copy.jpg"} <= set(sources)
    assert [image.source for image in second.proposals] == ["clip.avi"] * 3
    assert not any(b"SECRET" in content for content in outputs(tmp_path / "project").values())
    shutil.rmtree(archive)  # The project has its own copies.
    assert (
        len(uctk.import_labels(tmp_path / "project", first.folder, ImportSettings(accept=True)).stored) == 6
    )


def test_a_runs_review_images_come_back_into_a_project(model, tmp_path):
    archive, project, out = (tmp_path / name for name in ("archive", "project", "out"))
    write_video(archive / "p/clip.avi", [small_phantom(seed)[0] for seed in (1, 2, 3)])
    write_dicom(archive / "scan.dcm", small_phantom(5)[0])
    cli("score", archive, "-o", out, "--model", model, "--review-above", 0, "--export-review", "cvat")
    uctk.start_project(project, archive, ["lesion"])
    listed = out / "review/1/annotations.xml"
    (tmp_path / "wrong.xml").write_text(listed.read_text().replace("_000002", "_000007"))
    assert "no frame 7" in cli("annotate", "import", project, tmp_path / "wrong.xml", "--accept", code=2)
    assert "--accept" in cli("annotate", "import", project, listed, code=2)
    assert [
        len(uctk.import_labels(project, listed, ImportSettings(accept=True)).stored) for _ in range(2)
    ] == [4, 0]
    found = [(image.source, image.frame) for image in stored(project).values()]
    assert found == [("p/clip.avi", 0), ("p/clip.avi", 1), ("p/clip.avi", 2), ("scan.dcm", None)]
    assert outputs(project / "images") == outputs(out / "review/1/images")


def test_uncertainty_takes_the_doubtful_images(archive, model, tmp_path):
    qualities = {}
    for select in ("random", "uncertainty"):
        uctk.start_project(tmp_path / select, archive, ["lesion"])
        batch = uctk.propose_batch(tmp_path / select, ProposeSettings(8, select=select), model=model)
        qualities[select] = np.mean([image.quality for image in batch.proposals])
    assert qualities["uncertainty"] < qualities["random"]


def test_a_project_is_locked_and_versioned(project):
    with Project.open(project):
        assert "Another command" in cli("annotate", "status", project, code=2)
    about = json.loads((project / "project.json").read_bytes())
    (project / "project.json").write_text(json.dumps(about | {"format_version": 3, "new": 1}))
    assert "Upgrade uctk" in cli("annotate", "status", project, code=2)

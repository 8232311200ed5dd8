import shutil

import numpy as np
import pytest
from PIL import Image

from tests.data.datasets.support import (
    BOTH,
    FIRST,
    HEIGHT,
    SECOND,
    WIDTH,
    assert_truth,
    block,
    speckle,
    truth,
    write_coco,
)
from tests.support import cli, save, small_phantom, table
from uctk import UctkError
from uctk.core.records import IGNORE
from uctk.data.annotations.attach import discover_labelled
from uctk.settings import InputSettings


def scans(root, *names):
    for seed, name in enumerate(names):
        save(root / name, speckle(seed))
    return root


@pytest.mark.parametrize("path", ["p2/img1.png", "p2\\img1.png", "/old/p2/img1.png", "p2/img1.jpg"])
def test_the_label_of_a_missing_image_goes_on_no_other(tmp_path, path):
    scans(tmp_path, "p1/img1.png", "p1/img2.png")
    labels = write_coco(tmp_path / "a.json", {path: {"lesion": FIRST}, "p1/img2.png": {"lesion": SECOND}})
    assert_truth(truth(tmp_path), None, SECOND)
    assert_truth(truth(tmp_path / "p1", masks=labels), None, SECOND)
    (stray,) = discover_labelled(tmp_path, InputSettings(), None, 1).stray_masks
    assert path in stray and "it is not" in stray


@pytest.mark.parametrize("command", ["evaluate", "calibrate", "train"])
def test_commands_stop_when_only_missing_images_are_labelled(tmp_path, model, command):
    source = scans(tmp_path / "in", "p1/img1.png")
    write_coco(source / "a.json", {"p2/img1.png": {"lesion": FIRST}})
    options = (
        ("-o", tmp_path / "run") if command == "train" else ("--model", model, "-o", tmp_path / "out.onnx")
    )
    assert "'p2/img1.png' (it is not in/p1/img1.png)" in cli(command, source, *options, code=2)


@pytest.mark.parametrize("layout", ["{}/img1.{}", "{}/{}/img1.{}"])
def test_a_voc_file_labels_only_the_image_of_its_own_folder(tmp_path, layout):
    def name(patient, folder, ending):
        return layout.format(*(patient, ending) if layout.count("{}") == 2 else (patient, folder, ending))

    scans(tmp_path, name("p1", "JPEGImages", "png"), name("p3", "JPEGImages", "png"))
    corners = "<xmin>2</xmin><ymin>2</ymin><xmax>30</xmax><ymax>30</ymax>"
    box = f"<object><name>a</name><bndbox>{corners}</bndbox></object>"
    size = f"<size><width>{WIDTH}</width><height>{HEIGHT}</height></size>"
    for patient in ("p2", "p3"):
        (path := tmp_path / name(patient, "Annotations", "xml")).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"<annotation><filename>img1.png</filename>{size}{box}</annotation>")
    (tmp_path / "p2/JPEGImages").mkdir()
    assert [labels is not None for labels in truth(tmp_path).values()] == [False, True]


def test_a_subset_never_takes_the_labels_of_another(tmp_path):
    scans(tmp_path, "images/train/a.png", "images/val/a.png", "images/val/normal.png")
    (tmp_path / "labels/val").mkdir(parents=True)
    (tmp_path / "labels/val/a.txt").write_text("0 0.25 0.25 0.5 0.25 0.5 0.5 0.25 0.5\n")
    (tmp_path / "data.yaml").write_text("names: [nodule]\n")
    with pytest.raises(UctkError, match="None of the images"):
        truth(tmp_path / "images/train", masks=tmp_path / "data.yaml")
    labels = truth(tmp_path / "images/val", masks=tmp_path / "data.yaml", unpaired="empty")
    assert_truth(labels, block(24, 18, 48, 36), 0 * FIRST)


def test_a_bare_name_is_as_ambiguous_when_only_some_files_are_listed(tmp_path):
    scans(tmp_path, "p1/a.png", "p2/a.png")
    labels = write_coco(tmp_path / "x.json", {"a.png": {"lesion": FIRST}})
    (tmp_path / "files.csv").write_text("path\np1/a.png\n")
    with pytest.raises(UctkError, match="could be any of"):
        truth(tmp_path, masks=labels, files=str(tmp_path / "files.csv"))


def test_shapes_are_matched_by_name_and_none_is_merged_unasked(tmp_path):
    write_coco(scans(tmp_path, "a.png") / "x.json", {"a.png": {"muscle": SECOND, "Lesion": FIRST}})
    assert_truth(truth(tmp_path, ("lesion", "muscle")), BOTH)
    with pytest.raises(UctkError, match=r"'muscle'.*--label-map"):
        truth(tmp_path)
    assert_truth(truth(tmp_path, label_map=("muscle=background",)), FIRST)
    assert_truth(truth(tmp_path, label_map=("muscle=ignore",)), FIRST + IGNORE * SECOND)
    assert_truth(truth(tmp_path, (), label_map=("muscle=background",)), FIRST)


def test_reserved_labels_are_no_classes(tmp_path):
    hole = block(20, 16, 30, 24)
    labels = {"nodule": FIRST, "_background_": hole, "__ignore__": SECOND}
    write_coco(scans(tmp_path, "a.png") / "x.json", {"a.png": labels}, ["background"])
    assert_truth(truth(tmp_path), FIRST - hole + IGNORE * SECOND)
    assert discover_labelled(tmp_path, InputSettings(), None, 1).classes == ("nodule",)


def test_annotations_reach_scans_whatever_they_are_called(tmp_path):
    names = "Segmentation study/a.png", "p01.png", "p01_tumor.png"
    write_coco(scans(tmp_path, *names) / "x.json", {name: {"lesion": FIRST} for name in names})
    assert_truth(truth(tmp_path), FIRST, FIRST, FIRST)


def test_a_clips_frames_get_their_own_labels(tmp_path):
    save(tmp_path / "in/c.tif", speckle(), save_all=True, append_images=[Image.fromarray(speckle(1))] * 2)
    frames = {"c.tif_000000.png": {"lesion": FIRST}, "c.tif_000002.png": {"lesion": SECOND}}
    labels = write_coco(tmp_path / "x.json", frames)
    for frame, expected in enumerate((FIRST, None, SECOND)):
        assert_truth(truth(tmp_path / "in", masks=labels, frame=frame), expected)


@pytest.fixture
def scored(tmp_path, model):
    for seed in (1, 2, 3):
        save(tmp_path / f"in/p{seed}.png", small_phantom(seed)[0])
    cli("score", tmp_path / "in", "--model", model, "-o", tmp_path / "out")
    return tmp_path


@pytest.mark.parametrize("command", ["evaluate", "calibrate", "train"])
def test_untouched_model_masks_are_not_truth_wherever_they_lie(scored, model, command):
    shutil.copytree(scored / "out/masks", scored / "copy")
    (scored / "files.csv").write_text("path\np1.png\np2.png\n")
    options = ("-o", scored / "run") if command == "train" else ("--model", model, "-o", scored / "new.onnx")
    for masks in ("out/masks", "copy"):
        output = cli(
            command,
            scored / "in",
            "--masks",
            scored / masks,
            "--files",
            scored / "files.csv",
            *options,
            code=2,
        )
        assert "2 image(s) are a model's output" in output and "--unreviewed accept" in output


@pytest.mark.parametrize("kind", [None, "masks", "coco", "voc"])
def test_only_changed_or_accepted_output_is_truth(scored, kind):
    corrected = small_phantom(5)[1]
    save(scored / "out/masks/p2.png.png", 255 * corrected)
    masks = scored / "out/masks"
    if kind:
        cli("convert", masks, "--images", scored / "in", "--to", kind, "-o", scored / "set")
    source, masks = (scored / "set", None) if kind else (scored / "in", masks)
    with pytest.raises(UctkError, match="--unreviewed skip"):
        truth(source, masks=masks)
    assert_truth(truth(source, masks=masks, unreviewed="skip", unpaired="empty"), corrected)
    items = discover_labelled(source, InputSettings(unreviewed="accept"), masks, 1).items
    assert [item.review == "accepted" for item in items] == [True, False, True]


def test_accepted_output_can_be_evaluated(scored, model):
    masks = ("--masks", scored / "out/masks", "--unreviewed", "accept")
    cli("evaluate", scored / "in", *masks, "--model", model, "-o", scored / "again")
    assert np.allclose([float(row["dice"]) for row in table(scored / "again/scores.csv")], [1, 1, 1])

"""Files as other programs write them."""

import base64
import json
import zipfile
from urllib.parse import parse_qs, urlsplit

import numpy as np
import pytest
from PIL import Image

import uctk
from tests.data.annotations.conftest import SIZE, coco
from tests.support import cli, save
from uctk.data.annotations.documents import put, put_json
from uctk.data.annotations.write import write_labels
from uctk.data.classes import IGNORED

GREY = np.full(SIZE, 90, np.uint8)
BOX = {"bbox": [10, 10, 20, 10]}
TRIANGLE = {"points": [[10, 10], [50, 10], [50, 50]], "polygonlabels": ["nodule"]}
ORIGINAL = {"original_width": SIZE[1], "original_height": SIZE[0]}


def shapes_by_image(labels):
    return {image.name: [shape.name for shape in image.shapes] for image in labels.images}


@pytest.mark.parametrize("path", ["p2/img1.png", "C:\\scans\\p2\\img1.png", "/old/p2/img1.png"])
def test_the_label_of_a_lost_image_goes_to_no_other(tmp_path, path):
    save(tmp_path / "set/p1/img1.png", GREY)
    put_json(tmp_path / "set/a.json", coco({path: [BOX]}))
    assert "were not found" in cli("convert", tmp_path / "set", "-o", tmp_path / "out", "--to", "coco")
    assert not list((tmp_path / "out").rglob("*.png"))
    put_json(tmp_path / "other/a.json", coco({"p1/img1.png": [BOX]}))
    assert "no image in common" in cli("annotate", "compare", tmp_path / "set", tmp_path / "other", code=2)


def test_namesakes_that_show_other_pictures_are_not_compared(tmp_path):
    for patient, grey in (("p1", GREY), ("p2", GREY + 50)):
        save(tmp_path / patient / "img1.png", grey)
        put_json(tmp_path / patient / "a.json", coco({"img1.png": [BOX]}))
    assert "no image in common" in cli("annotate", "compare", tmp_path / "p1", tmp_path / "p2", code=2)


def test_convert_takes_only_the_listed_images(tmp_path):
    put_json(tmp_path / "a.json", coco({"p1/a.png": [BOX], "p2/a.png": [BOX]}))
    put(tmp_path / "files.csv", b"path\np2/a.png")
    cli(
        "convert",
        tmp_path / "a.json",
        "-o",
        tmp_path / "b.json",
        "--to",
        "coco",
        "--files",
        tmp_path / "files.csv",
    )
    assert shapes_by_image(uctk.read_labels(tmp_path / "b.json")) == {"p2/a.png": ["a"]}


def test_reserved_labels_and_roboflows_category_are_no_classes(tmp_path):
    content = coco(
        {"a.png": [BOX | {"category_id": 4}, BOX | {"category_id": 3}]},
        ["my-project", "_background_", "__ignore__", "nodule"],
    )
    content["categories"][3]["supercategory"] = "my-project"
    put_json(tmp_path / "a.json", content)
    for kind in ("coco", "cvat", "labelme", "label-studio"):
        uctk.convert_labels(tmp_path / "a.json", tmp_path / kind, kind)
        labels = uctk.read_labels(tmp_path / kind)
        assert (labels.classes, shapes_by_image(labels)) == (["nodule"], {"a.png": ["nodule", IGNORED]})


def test_convert_maps_labels(tmp_path):
    put_json(tmp_path / "a.json", coco({"a.png": [BOX, BOX | {"category_id": 2}]}, ["cyst", "mass"]))
    cli("convert", tmp_path / "a.json", "-o", tmp_path / "b.json", "--to", "coco", "--label-map", "*=lesion")
    assert shapes_by_image(uctk.read_labels(tmp_path / "b.json")) == {"a.png": ["lesion", "lesion"]}


def test_each_video_of_a_cvat_project_has_its_own_size_and_frames(tmp_path):
    tasks = "".join(
        f"<task><id>{number}</id><size>5</size><source>{video}</source>"
        f"<original_size><width>{side}</width><height>{side}</height></original_size></task>"
        for number, video, side in ((8, "small.mp4", 50), (9, "large.mp4", 300))
    )
    tracks = "".join(
        f'<track id="{number}" task_id="{number}" label="a">'
        f'<box frame="{frame}" outside="0" xtl="{x}" ytl="0" xbr="{x + 10}" ybr="10"/>'
        f'<box frame="{frame + 1}" outside="1" xtl="0" ytl="0" xbr="1" ybr="1"/></track>'
        for number, frame, x in ((8, 1, 0), (9, 7, 200))
    )
    text = f"<annotations><meta><project><tasks>{tasks}</tasks></project></meta>{tracks}</annotations>"
    put(tmp_path / "project.xml", text.encode())
    images = uctk.convert_labels(tmp_path / "project.xml", tmp_path / "out", "masks").images
    assert [(i.source, i.frame, i.width, len(i.shapes)) for i in images] == [
        ("small.mp4", 1, 50, 1),
        ("small.mp4", 2, 50, 0),
        ("large.mp4", 2, 300, 1),
        ("large.mp4", 3, 300, 0),
    ]
    assert np.count_nonzero(Image.open(tmp_path / "out/masks/large.mp4_000002.png")) == 100


def test_yolos_background_images_are_counted_or_taken_as_empty(tmp_path):
    for name in ("lesion", "normal"):
        save(tmp_path / f"set/images/train/{name}.jpg", GREY)
    put(tmp_path / "set/labels/train/lesion.txt", b"0 0.5 0.5 0.2 0.2")
    put(tmp_path / "set/data.yaml", b"names: [nodule]")
    command = "convert", tmp_path / "set", "--to", "coco", "-o"
    assert "1 image(s) with no .txt file" in cli(*command, tmp_path / "a")
    cli(*command, tmp_path / "b", "--unpaired", "empty")
    assert shapes_by_image(uctk.read_labels(tmp_path / "b")) == {"lesion.jpg": ["nodule"], "normal.jpg": []}


def test_labels_that_ignore_exif_rotation_are_refused(tmp_path):
    exif = Image.Exif()
    exif[274] = 6
    save(tmp_path / "set/a.jpg", GREY, exif=exif)
    put_json(tmp_path / "set/a.json", coco({"a.jpg": [BOX]}))
    assert "EXIF rotation" in cli(
        "convert", tmp_path / "set", "-o", tmp_path / "out", "--to", "masks", code=2
    )


def test_label_studios_uploads_and_json_min(tmp_path):
    for name in ("benign (1).png", "benign (2).png", "benign (3).png"):
        save(tmp_path / name, GREY)
    rows = [{"id": i, "image": f"/data/upload/4/0a1b2c3{i}-benign_{i}.png"} for i in (1, 2, 3)]
    rows[0] |= {"annotation_id": 7, "label": [TRIANGLE | ORIGINAL]}
    rows[1] |= {"annotation_id": 8}
    put_json(tmp_path / "export.json", rows)
    labels = uctk.read_labels(tmp_path)
    assert shapes_by_image(labels) == {"benign (1).png": ["nodule"], "benign (2).png": []}
    assert labels.images[0].shapes[0].box == (6, 4, 30, 20)
    assert labels.left_out == {"tasks that were not annotated": 1}


def test_label_studios_png_export_is_named(tmp_path):
    save(tmp_path / "set/images/a.png", GREY)
    save(tmp_path / "set/masks/task-1-annotation-1-by-1-tag-nodule-0.png", GREY)
    assert "as JSON" in cli("convert", tmp_path / "set", "-o", tmp_path / "out", "--to", "coco", code=2)


@pytest.mark.parametrize("is_root_set", [False, True])
def test_label_studio_finds_several_sets_under_one_root(labels, tmp_path, monkeypatch, is_root_set):
    root = tmp_path if is_root_set else tmp_path / "sets"
    if is_root_set:
        monkeypatch.setenv("LABEL_STUDIO_LOCAL_FILES_DOCUMENT_ROOT", str(root))
    for folder in (tmp_path / "sets/1", tmp_path / "sets/second set"):
        write_labels(labels, folder, "label-studio")
        addresses = [task["data"]["image"] for task in json.loads((folder / "tasks.json").read_bytes())]
        served = [root / parse_qs(urlsplit(address).query)["d"][0] for address in addresses]
        assert served == [folder / "images" / image.name for image in labels.images]
        assert all(path.is_file() for path in served)


def labelme(label, **more):
    shape = {"label": label, "points": [[1, 1], [20, 1], [20, 20]]}
    return {"shapes": [shape], "imagePath": "a.png", "imageWidth": SIZE[1], "imageHeight": SIZE[0]} | more


def test_labelme_in_another_encoding(tmp_path):
    save(tmp_path / "set/a.png", GREY)
    put(tmp_path / "set/a.json", json.dumps(labelme("结节"), ensure_ascii=False).encode("gbk"))
    command = "convert", tmp_path / "set", "-o", tmp_path / "out", "--to", "coco"
    assert "a.json is not UTF-8 text" in cli(*command, code=2)
    cli(*command, "--encoding", "gbk")
    assert uctk.read_labels(tmp_path / "out").classes == ["结节"]


def test_xml_in_another_encoding(tmp_path):
    put(tmp_path / "a.xml", '<annotations><image name="größe.png"/></annotations>'.encode("cp1252"))
    with pytest.raises(uctk.UctkError, match=r"a\.xml is not UTF-8 text"):
        uctk.read_labels(tmp_path / "a.xml")


def test_labelme_with_its_image_inside_or_in_another_folder(tmp_path):
    picture = save(tmp_path / "elsewhere/a.png", GREY).read_bytes()
    put_json(tmp_path / "inside/a.json", labelme("a", imageData=base64.b64encode(picture).decode()))
    put_json(tmp_path / "apart/a.json", labelme("a", imagePath="..\\elsewhere\\a.png"))
    for name in ("inside", "apart"):
        cli("convert", tmp_path / name, "-o", tmp_path / f"{name}-out", "--to", "coco")
        assert (tmp_path / f"{name}-out/images/default/a.png").read_bytes() == picture


def test_labelmes_voc_export_means_the_images_and_not_their_previews(tmp_path):
    for folder in ("JPEGImages", "AnnotationsVisualization"):
        save(tmp_path / folder / "a.jpg", GREY)
    put(tmp_path / "Annotations/a.xml", b"<annotation><filename>a.jpg</filename></annotation>")
    assert uctk.read_labels(tmp_path).files == {"a.jpg": tmp_path / "JPEGImages/a.jpg"}


@pytest.mark.parametrize("encoding", ["utf-8", "cp437"])
def test_a_zip_file_that_does_not_flag_its_names(tmp_path, encoding):
    name = "größe.png".encode(encoding)
    with zipfile.ZipFile(path := tmp_path / "set.zip", "w") as zipped:
        zipped.writestr("x" * len(name), save(tmp_path / "a.png", GREY).read_bytes())
        zipped.writestr("a.json", json.dumps(coco({"größe.png": [BOX]})))
    path.write_bytes(path.read_bytes().replace(b"x" * len(name), name))
    assert list(uctk.read_labels(path).files) == ["größe.png"]

import json
import shutil
from xml.etree import ElementTree

import numpy as np
import pytest
from pycocotools.coco import COCO

import uctk
from tests.data.annotations.conftest import SIZE, ring_and_island
from tests.support import cli, table
from uctk.data.annotations.read import FORMATS
from uctk.data.annotations.write import write_labels
from uctk.data.shapes import paint


def painted(labels):
    numbers = {"2": 1, "4A": 2, "no": 3}
    return {
        i.name: paint(i.shapes, [numbers[s.name] for s in i.shapes], SIZE).tobytes() for i in labels.images
    }


@pytest.mark.parametrize("second", FORMATS)
@pytest.mark.parametrize("first", FORMATS)
def test_every_pixel_survives_any_two_formats(labels, tmp_path, first, second):
    write_labels(labels, tmp_path / "first", first)
    cli("convert", tmp_path / "first", "-o", tmp_path / "second", "--to", second)
    back = uctk.read_labels(tmp_path / "second")
    assert painted(back) == painted(labels)
    assert back.files.keys() == labels.files.keys()
    if "masks" not in (first, second):
        assert {i.name: len(i.shapes) for i in back.images} == {i.name: len(i.shapes) for i in labels.images}


@pytest.mark.parametrize("kind", FORMATS)
def test_a_models_labels_are_marked(labels, tmp_path, kind):
    write_labels(labels, tmp_path / "out", kind)
    assert [(row["path"], row["quality"]) for row in table(tmp_path / "out/made-by-model.csv")] == [
        ("model.png", "0.75")
    ]
    scores = [shape.score for image in uctk.read_labels(tmp_path / "out").images for shape in image.shapes]
    assert list(filter(None, scores)) == ([] if kind in ("yolo", "masks") else [0.75])


@pytest.mark.parametrize("shapes", ["masks", "polygons"])
def test_pycocotools_reads_our_coco(labels, tmp_path, shapes):
    write_labels(labels, tmp_path / "cvat", "cvat")
    cli("convert", tmp_path / "cvat", "-o", tmp_path / "one.json", "--to", "coco", "--shapes", shapes)
    coco = COCO(tmp_path / "one.json")
    assert isinstance(coco.anns[1]["segmentation"], dict if shapes == "masks" else list)
    assert np.array_equal(coco.annToMask(coco.anns[1]), ring_and_island())
    assert (coco.anns[1]["area"], coco.anns[1]["bbox"]) == (ring_and_island().sum(), [5, 4, 55, 32])


@pytest.mark.parametrize(
    ("kind", "theirs"), [("coco", "coco_instances"), ("cvat", "cvat"), ("voc", "voc"), ("yolo", "yolo")]
)
def test_datumaro_reads_what_we_write(labels, tmp_path, kind, theirs):
    import datumaro

    if kind == "yolo":  # Its reader takes only boxes.
        for image in labels.images:
            image.shapes = tuple(shape.as_box() for shape in image.shapes)
    write_labels(labels, tmp_path / "out", kind)
    dataset = datumaro.Dataset.import_from(str(tmp_path / "out"), theirs)
    names = dataset.categories()[datumaro.AnnotationType.label]
    item = next(item for item in dataset if item.id == "a")
    boxes = {names[a.label].name: a.get_bbox() for a in item.annotations if a.type.name == "bbox"}
    masks = {names[a.label].name: a.image for a in item.annotations if a.type.name == "mask"}
    assert boxes["no"] == pytest.approx([30, 2, 11, 7], abs=1e-3)
    assert kind == "yolo" or np.array_equal(masks["4A"], ring_and_island())
    assert item.media.data.shape[:2] == SIZE


def test_label_studio_accepts_our_tasks_and_configuration(labels, tmp_path):
    from label_studio_sdk.label_interface import LabelInterface

    write_labels(labels, tmp_path / "out", "label-studio")
    interface = LabelInterface((tmp_path / "out/config.xml").read_text())
    interface.validate()
    tasks = json.loads((tmp_path / "out/tasks.json").read_bytes())
    assert ["predictions" in task for task in tasks] == [False, False, False, True]
    assert interface.validate_prediction(tasks[3]["predictions"][0])
    regions = [region for task in tasks[:3] for region in task["annotations"][0]["result"]]
    assert len(regions) == 3 and all(map(interface.validate_region, regions))


def test_files_from_other_programs_load(shared):
    root = shared / "data/formats/annotations"
    found = {
        path.name: uctk.read_labels(path)
        for path in [*root.glob("datumaro/*/*"), *root.glob("label_studio/*/*.json")]
    }
    assert len(found) == 14 and all(any(image.shapes for image in own.images) for own in found.values())
    for name in (name for name in found if name.startswith("yolo") and "segmentation" not in name):
        assert [(s.name, s.box) for s in found[name].images[0].shapes] == [
            ("label_2", (0, 2, 4, 4)),
            ("label_4", (3, 3, 5, 6)),
        ]
    assert found["coco_instances"].images[1].shapes[1].mask((0, 0, 5, 10)).sum(0).tolist() == [
        10,
        10,
        0,
        0,
        0,
    ]
    assert found["for_images"].left_out["shapes of the kind skeleton"] == 2


def test_a_zip_file_with_turned_shapes(tmp_path):
    root = ElementTree.Element("annotations")
    image = ElementTree.SubElement(root, "image", name="../../x.png", width="100", height="100")
    ElementTree.SubElement(image, "box", label="a", xtl="10", ytl="40", xbr="90", ybr="60", rotation="45")
    ElementTree.SubElement(image, "ellipse", label="a", cx="50", cy="50", rx="30", ry="10", rotation="90")
    (tmp_path / "in").mkdir()
    ElementTree.ElementTree(root).write(tmp_path / "in/annotations.xml")
    (found,) = uctk.read_labels(shutil.make_archive(tmp_path / "job", "zip", tmp_path / "in")).images
    box, ellipse = found.shapes
    assert found.name == "x.png"
    assert box.mask((0, 0, 100, 100))[75, 75] and not box.mask((0, 0, 100, 100))[25, 75]  # clockwise
    assert ellipse.box == pytest.approx((40, 20, 60, 80))


def coco_with(**annotation):
    image = {"id": 1, "file_name": "a.png", "width": 6, "height": 4}
    entry = {"image_id": 1, "category_id": 1} | annotation
    return json.dumps({"images": [image], "categories": [{"id": 1, "name": "a"}], "annotations": [entry]})


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.json", '{"images": [', "a.json cannot be read"),
        ("a.json", "{}", "known format"),
        ("a.json", coco_with(), "lacks 'bbox'"),
        ("a.json", coco_with(bbox=[0, 0, 1e9, 2]), "none may pass"),
        ("a.json", coco_with(segmentation=[[0, 0, 1, float("nan"), 2, 2]]), "polygon"),
        ("a.json", coco_with(segmentation={"size": [4, 6], "counts": [3, 4]}), "cover 7 pixels"),
        ("a.json", coco_with(segmentation={"size": [99999, 99999], "counts": "0"}), "megapixels"),
        ("a.json", coco_with(bbox=[0, 0, 1, 1], category_id=7), "not listed"),
        ("a.xml", "<annotation><object><name>a</name></object></annotation>", "lacks one of xmin"),
        ("labels/a.txt", "0 0.5 0.5 0.2 0.2", "was not found"),
    ],
)
def test_bad_files_are_named_and_nothing_is_written(tmp_path, name, text, cause):
    (path := tmp_path / "in" / name).parent.mkdir(parents=True)
    path.write_text(text)
    source = path.parent if name.endswith(".txt") else path
    assert cause in cli("convert", source, "-o", tmp_path / "out", "--to", "voc", code=2)
    assert [entry.name for entry in tmp_path.iterdir()] == ["in"]


def test_convert_replaces_nothing(labels, tmp_path):
    write_labels(labels, tmp_path / "out", "labelme")
    assert "already exists" in cli(
        "convert", tmp_path / "out", "-o", tmp_path / "out", "--to", "labelme", code=2
    )


@pytest.mark.parametrize("kind", FORMATS)
def test_evaluate_reads_each_format_as_it_reads_masks(phantoms, model, tmp_path, kind):
    cli("convert", phantoms, "-o", tmp_path / "data", "--to", kind)
    found, expected = (
        sorted(
            (row["path"].rpartition("/")[2], row["dice"])
            for row in table(uctk.evaluate_folder(data, tmp_path / out, model).output / "scores.csv")
        )
        for data, out in ((tmp_path / "data", "a"), (phantoms, "b"))
    )
    assert found == expected and all(dice for _, dice in found)


def test_calibrate_reads_a_file_of_annotations(phantoms, model, tmp_path):
    cli("convert", phantoms, "-o", tmp_path / "labels.xml", "--to", "cvat")
    found, expected = (
        uctk.calibrate_model(phantoms, tmp_path / "m.onnx", model, masks=masks)
        for masks in (tmp_path / "labels.xml", None)
    )
    assert found.calibration == expected.calibration


def test_classes_that_the_model_lacks_are_listed(labels, multiclass, tmp_path):
    write_labels(labels, tmp_path / "data", "coco")
    assert "'4A', 'no', '2'" in cli(
        "evaluate", tmp_path / "data", "-o", tmp_path / "out", "--model", multiclass, code=2
    )


def test_score_exports_its_review_images_and_keeps_earlier_exports(phantoms, model, tmp_path):
    for _ in range(2):
        cli(
            "score",
            phantoms,
            "-o",
            tmp_path,
            "--model",
            model,
            "--review-share",
            0.25,
            "--export-review",
            "cvat",
            "--overwrite",
        )
    flagged = {
        row["path"]: int(row["area_px"])
        for row in table(tmp_path / "scores.csv")
        if row["status"] == "review"
    }
    for number in "12":
        exported = uctk.read_labels(tmp_path / "review" / number)
        assert flagged and flagged == {
            i.name: sum(sum(s.runs[1::2]) for s in i.shapes) for i in exported.images
        }
        assert exported.files.keys() == flagged.keys() and all(
            0 < image.quality < 1 for image in exported.images
        )


def test_typed_class_names_and_numbers_as_text_are_understood(tmp_path):
    names, box = ["nódule", " no\u0301dule "], ["1", "2", "18", "28"]
    content = {
        "images": [{"id": 1, "file_name": "a.png", "width": 600, "height": 400}],
        "categories": [{"id": i, "name": name} for i, name in enumerate(names)],
        "annotations": [{"image_id": 1, "category_id": i, "bbox": box} for i in (0, 1)],
    }
    (tmp_path / "a.json").write_text(json.dumps(content))
    labels = uctk.read_labels(tmp_path / "a.json")
    assert labels.classes == ["nódule"]
    assert [(s.name, s.box) for s in labels.images[0].shapes] == [("nódule", (1, 2, 19, 30))] * 2


def test_a_broken_yaml_file_is_named_with_its_line(labels, tmp_path):
    write_labels(labels, tmp_path / "yolo", "yolo")
    (tmp_path / "yolo/data.yaml").write_text("names:\n\t0: a")
    with pytest.raises(uctk.UctkError, match=r"data\.yaml.*cannot start any token.*line 2"):
        uctk.read_labels(tmp_path / "yolo")

import json

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from tests.data.datasets.support import (
    BLACK,
    BLUE,
    BOTH,
    FIRST,
    GREEN,
    HEIGHT,
    RED,
    SECOND,
    WIDTH,
    assert_truth,
    block,
    coloured,
    data_set,
    paletted,
    speckle,
    truth,
)
from tests.support import cli, save, small_phantom, table
from uctk import InputError, UctkError
from uctk.core.records import IGNORE
from uctk.data.annotations.attach import discover_labelled
from uctk.data.datasets.item import Item
from uctk.data.datasets.masks import GroundTruth, LabelDecoder
from uctk.data.readers.scans import open_scan
from uctk.settings import InputSettings

MASK = small_phantom(1)[1]
WHITE, ZERO = MASK * np.uint8(255), np.zeros_like(MASK)
TWO = ("benign", "malignant")
RING = block(8, 6, 48, 38) - FIRST
WITH_RING = FIRST + np.uint8(IGNORE) * RING


@pytest.mark.parametrize("classes", [("lesion",), ()])
@pytest.mark.parametrize(
    ("ending", "pixels", "wrong"),
    [
        ("png", MASK, 0),
        ("png", WHITE, 0),
        ("png", MASK > 0, 0),
        ("png", MASK.astype(np.uint16) * 65535, 0),
        ("tif", MASK.astype(np.float32), 0),
        ("tif", cv2.GaussianBlur(MASK.astype(np.float32), (5, 5), 0), 8),
        ("png", np.dstack([WHITE] * 4), 0),
        ("png", np.dstack([WHITE] * 3 + [ZERO + 255]), 0),
        ("png", np.dstack([ZERO] * 3 + [WHITE]), 0),
        ("png", np.dstack([ZERO + 255] * 3 + [WHITE]), 0),
        ("png", np.dstack([WHITE, ZERO, ZERO, MASK * 128]), 0),
        ("png", np.dstack([ZERO, ZERO, MASK * 128]), 0),
        ("png", paletted(MASK, BLACK, (128, 0, 0)), 0),
        ("png", paletted(1 - MASK, (255, 255, 255), BLACK), 0),
        ("png", cv2.GaussianBlur(WHITE, (3, 3), 0), 8),
        ("png", cv2.GaussianBlur(WHITE, (0, 0), 2), 40),
        ("png", cv2.GaussianBlur(WHITE, (0, 0), 4), 120),
        ("jpg", WHITE, 0),
        ("jpg", np.dstack([WHITE, ZERO, ZERO]), 25),
    ],
)
def test_binary_masks_read_the_same(tmp_path, ending, pixels, wrong, classes):
    save(tmp_path / "a.png", small_phantom(1)[0])
    save(tmp_path / f"a_mask.{ending}", pixels)
    assert (truth(tmp_path, classes)["a.png"] != MASK).sum() <= wrong


def test_numbers_and_palette_indices_are_labels(tmp_path):
    data_set(tmp_path, BOTH, paletted(2 * SECOND, BLACK, RED, GREEN), 0 * FIRST)
    for classes in (TWO, ()):
        assert_truth(truth(tmp_path, classes), BOTH, 2 * SECOND, 0 * FIRST)


def test_other_values_need_a_list(tmp_path):
    for pixels, values in (
        (BOTH * 127, "0,127,254"),
        (coloured(BOTH, BLACK, BLUE, RED), "0,#0000ff,#ff0000"),
    ):
        data_set(tmp_path, pixels)
        with pytest.raises(UctkError, match=f"--mask-values '{values}'"):
            truth(tmp_path, TWO)
        assert_truth(truth(tmp_path, TWO, mask_values=values.split(",")), BOTH)
        with pytest.raises(UctkError, match="does not list"):
            truth(tmp_path, mask_values=values.split(",")[:2])


def test_a_jpeg_of_several_labels_takes_the_nearest_listed_value(tmp_path):
    data_set(tmp_path, BOTH * 127, ending="jpg")
    with pytest.raises(UctkError, match="--label-map"):
        truth(tmp_path)
    assert_truth(truth(tmp_path, TWO, mask_values=("0", "127", "254")), BOTH)


@pytest.mark.parametrize(
    ("masks", "other"),
    [
        ([BOTH], "2"),
        ([FIRST, 2 * SECOND], "2"),
        ([255 * FIRST + 100 * SECOND], "100"),
        ([coloured(BOTH, BLACK, RED, BLUE)], "#0000FF"),
        ([coloured(BOTH, BLACK, RED, GREEN)], "#00ff00"),
    ],
)
def test_one_class_takes_no_second_label_unasked(tmp_path, masks, other):
    data_set(tmp_path, *masks)
    with pytest.raises(UctkError, match="--label-map"):
        truth(tmp_path)
    for entry, expected in [
        (f"{other}=background", FIRST),
        ("*=lesion", FIRST + SECOND),
        (f"{other}=ignore", FIRST + IGNORE * SECOND),
    ]:
        np.testing.assert_array_equal(sum(truth(tmp_path, label_map=(entry,)).values()), expected)


def test_one_class_takes_each_way_of_marking_a_lesion(tmp_path):
    assert_truth(truth(data_set(tmp_path / "a", FIRST, 255 * SECOND, FIRST > 0)), FIRST, SECOND, FIRST)
    benign, malignant = coloured(FIRST, BLACK, GREEN), coloured(SECOND, BLACK, RED)
    assert_truth(truth(data_set(tmp_path / "b", benign, malignant)), FIRST, SECOND)


@pytest.mark.parametrize(
    ("file", "text"),
    [
        ("classes.txt", "benign\nmalignant\n"),
        ("classes.txt", "\ufeffBackground\r\n\r\nBenign \r\nmalignant"),
        ("class_names.txt", "__ignore__\n_background_\nbenign\nmalignant\n"),
        ("masks/classes.txt", "background\nbenign\nmalignant\nunused\n"),
        ("dataset.json", json.dumps({"labels": {"background": 0, "malignant": 2, "benign": 1}})),
        ("dataset.json", json.dumps({"labels": {"0": "background", "1": "benign", "2": "malignant"}})),
    ],
)
def test_a_class_list_names_the_numbers(tmp_path, file, text):
    (data_set(tmp_path, BOTH) / file).write_bytes(text.encode())
    assert_truth(truth(tmp_path, TWO), BOTH)
    assert_truth(truth(tmp_path / "images", TWO[::-1]), 2 * FIRST + SECOND)
    assert discover_labelled(tmp_path, InputSettings(), None, 1).classes[:2] in (TWO, ("Benign", "malignant"))
    with pytest.raises(UctkError, match=r"(?i)'benign'.*--label-map"):
        truth(tmp_path, ("cyst", "malignant"))


@given(st.permutations(["a", "b", "c"]), st.permutations(["a", "b", "c"]), st.permutations(["a", "b", "c"]))
def test_each_folder_follows_its_own_list(tmp_path_factory, first, second, classes):
    root = tmp_path_factory.mktemp("lists")
    for folder, names in (("x", first), ("y", second)):
        (data_set(root / folder, BOTH) / "classes.txt").write_text("\n".join(names))
    expected = [
        FIRST * (classes.index(n[0]) + 1) + SECOND * (classes.index(n[1]) + 1) for n in (first, second)
    ]
    assert_truth(truth(root, classes), *expected)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ("bénin\nmalin".encode("cp1252"), "not UTF-8 text: it has another encoding"),
        ("a\nb".encode("utf-16"), "another encoding"),
        ("a\nb".encode("utf-16-le"), "another encoding"),
        (b"benign\nmalignant\nbackground", "from 0 or from 1"),
        (b"background\nbenign", r"value\(s\) 2, which .*classes.txt does not list"),
    ],
)
def test_an_unclear_class_list_says_why(tmp_path, data, cause):
    (data_set(tmp_path, BOTH) / "classes.txt").write_bytes(data)
    with pytest.raises(UctkError, match=cause):
        truth(tmp_path, TWO)


def test_a_model_with_no_names_shares_only_numbers(tmp_path):
    (data_set(tmp_path, BOTH) / "classes.txt").write_text("background\nz\na")
    assert_truth(truth(tmp_path, ("class_1", "class_2")), BOTH)


def test_cvat_masks_are_named_by_their_colours(tmp_path, model):
    source = tmp_path / "in"
    for name, mask, colour in (("a", FIRST, (9, 200, 30)), ("b", SECOND, (240, 10, 99))):
        save(source / f"JPEGImages/{name}.jpg", speckle())
        save(source / f"SegmentationClass/{name}.png", coloured(mask, BLACK, colour))
        save(source / f"SegmentationObject/{name}.png", coloured(mask, BLACK, (128, 0, 0)))
    (source / "labelmap.txt").write_text(
        "# label:color_rgb:parts:actions\nbackground:0,0,0::\nmalignant:240,10,99::\nbenign:9,200,30::\n"
    )
    assert_truth(truth(source, TWO), FIRST, 2 * SECOND)
    cli("convert", source, "--to", "masks", "-o", tmp_path / "masks")
    assert (tmp_path / "masks/classes.txt").read_text().split() == ["malignant", "benign"]
    assert_truth(truth(tmp_path / "masks", TWO), FIRST, 2 * SECOND)
    cli("evaluate", source, "--model", model, "-o", tmp_path / "out")
    assert sorted(int(row["true_px"]) for row in table(tmp_path / "out/scores.csv")) == [
        SECOND.sum(),
        FIRST.sum(),
    ]


def test_255_among_labels_is_ignored_in_the_whole_data_set(tmp_path, model):
    voc = paletted(WITH_RING, BLACK, (128, 0, 0), *[BLACK] * 253, (224, 224, 192))
    source = data_set(tmp_path / "in", WITH_RING, voc, IGNORE * SECOND)
    expected = WITH_RING, WITH_RING, IGNORE * SECOND
    assert_truth(truth(source), *expected)
    assert "255 are ignored" in cli("evaluate", source, "--model", model, "-o", tmp_path / "out")
    assert [int(row["true_px"]) for row in table(tmp_path / "out/scores.csv")].count(FIRST.sum()) == 2
    assert_truth(truth(source, TWO, mask_values=("0", "1")), *expected)
    assert_truth(truth(source, label_map=("255=lesion", "1=lesion")), FIRST + RING, FIRST + RING, SECOND)
    for kind in ("masks", "voc", "coco"):
        cli("convert", source, "--to", kind, "-o", tmp_path / kind)
        assert_truth(truth(tmp_path / kind), *expected)


def test_vocs_void_colour_is_ignored(tmp_path):
    data_set(tmp_path, coloured(FIRST + 2 * RING, BLACK, (128, 0, 0), (224, 224, 192)))
    assert_truth(truth(tmp_path), WITH_RING)


def test_a_mask_that_cannot_be_read_is_an_error_and_not_empty(tmp_path):
    with pytest.raises(InputError, match="labels are lost"):
        truth(data_set(tmp_path / "a", FIRST, ending="jpg"))
    (data_set(tmp_path / "b", FIRST) / "masks/0.png").write_bytes(b"cut short")
    with pytest.raises(InputError, match=r"the mask 0\.png is empty, damaged"):
        truth(tmp_path / "b")


def test_a_stray_low_pixel_does_not_make_white_ignored(tmp_path):
    mask = 255 * FIRST
    mask[9, 20:30] = 1
    assert_truth(truth(data_set(tmp_path, mask, 255 * SECOND)), FIRST, SECOND)


def test_a_class_in_one_mask_outweighs_ignore_in_another(tmp_path):
    save(tmp_path / "a.png", speckle())
    save(tmp_path / "a_mask.png", FIRST + IGNORE * (SECOND + RING))
    save(tmp_path / "a_mask_1.png", SECOND)
    assert_truth(truth(tmp_path), WITH_RING + SECOND)


@pytest.mark.parametrize(
    ("mask", "ending", "values"),
    [
        (2 - FIRST, "png", "2,1"),
        (255 * (1 - FIRST), "png", "255,0"),
        (255 * (1 - FIRST), "jpg", "255,0"),
        (coloured(FIRST, (68, 1, 84), (253, 231, 36)), "png", "#440154,#fde724"),
    ],
)
def test_a_mask_with_no_clear_background_stops_the_run(tmp_path, model, mask, ending, values):
    source = data_set(tmp_path / "in", mask, ending=ending)
    output = cli("evaluate", source, "--model", model, "-o", tmp_path / "out", code=2)
    assert "no clear background" in output and f"'{values}'" in output
    assert not (tmp_path / "out").exists()
    assert_truth(truth(source, mask_values=values.split(",")), FIRST)


@pytest.mark.parametrize("centre", [(48, 36), (48, 14)])
def test_an_outline_is_filled_or_kept_on_request(tmp_path, centre):
    def ellipse(centre, thickness):
        return cv2.ellipse(0 * FIRST, centre, (34, 24), 0, 0, 360, 1, thickness)

    lines = ellipse((48, 36), 1), ellipse(centre, 1)
    data_set(tmp_path, *(255 * line for line in lines))
    with pytest.raises(UctkError, match="--outlines fill"):
        truth(tmp_path)
    assert_truth(truth(tmp_path, outlines="keep"), *lines)
    assert (truth(tmp_path, outlines="fill")["images/1.png"] != ellipse(centre, -1)).sum() < 40


def test_an_open_line_is_not_called_filled_and_a_thick_ring_is_no_outline(tmp_path):
    data_set(tmp_path / "open", cv2.ellipse(0 * FIRST, (48, 36), (34, 24), 0, 0, 330, 255, 1))
    with pytest.raises(InputError, match="not closed"):
        truth(tmp_path / "open", outlines="fill")
    wall = cv2.circle(0 * FIRST, (48, 36), 20, 1, 7)
    assert_truth(truth(data_set(tmp_path / "wall", wall)), wall)


def test_a_scan_is_never_thresholded_as_a_mask(tmp_path):
    for seed, name in enumerate(("p01", "p01_tumor", "p01_other")):
        save(tmp_path / f"{name}.png", speckle(seed))
    with pytest.raises(UctkError, match=r"p01_tumor.png are named like masks, and look like scans"):
        truth(tmp_path)
    save(tmp_path / "p01_mask.png", FIRST)
    with pytest.raises(UctkError, match=r"p01_other.png, p01_tumor.png look like scans.*--mask-pattern"):
        truth(tmp_path)
    assert_truth(truth(tmp_path, mask_pattern=("*_mask",)), FIRST, None, None)


def test_a_mask_may_be_a_whole_multiple_of_its_image(tmp_path):
    data_set(tmp_path, BOTH.repeat(4, 0).repeat(4, 1), BOTH.repeat(3, 0).repeat(3, 1))
    assert_truth(truth(tmp_path, TWO), BOTH, BOTH)


@pytest.mark.parametrize(
    ("mask", "cause"), [(FIRST.repeat(2, 0), f"is {WIDTH}x{2 * HEIGHT}"), (FIRST.T, "EXIF")]
)
def test_a_mask_of_another_size_is_an_error_or_skipped(tmp_path, mask, cause):
    data_set(tmp_path, SECOND, mask)
    with pytest.raises(InputError, match=cause):
        truth(tmp_path)
    assert_truth(truth(tmp_path, unpaired="skip"), SECOND)


def test_a_clip_has_pages_or_a_folder_of_frames(tmp_path):
    def pages(path, *frames):
        save(path, frames[0], save_all=True, append_images=[Image.fromarray(frame) for frame in frames[1:]])

    for name in "ab":
        pages(tmp_path / f"{name}.tif", speckle(0), speckle(1))
    pages(tmp_path / "a_mask.tif", FIRST, 2 * SECOND)
    save(tmp_path / "b_mask/frame1.png", BOTH)
    assert_truth(truth(tmp_path, TWO, frame=0), FIRST, None)
    assert_truth(truth(tmp_path, TWO, frame=1), 2 * SECOND, BOTH)


def test_an_item_that_was_stored_without_a_legend_reads_as_it_did(tmp_path):
    item = Item(data_set(tmp_path, BOTH), "images/0.png", masks=("masks/0.png",))
    for classes, expected in ((["lesion"], FIRST + SECOND), (TWO, BOTH)):
        decoder = LabelDecoder.of(classes, InputSettings())
        np.testing.assert_array_equal(GroundTruth(item, open_scan(item), decoder).labels(0), expected)


@pytest.mark.parametrize(("name", "classes"), [("breast", 1), ("uclm", 1), ("hc18", 1), ("brats", 4)])
def test_public_data_sets_need_no_option(shared, name, classes):
    names = [f"c{k}" for k in range(classes)]
    items = discover_labelled(shared / "data" / name, InputSettings(), None, 1, names).items
    decoder = LabelDecoder.of(names, InputSettings())
    marked = [item for item in items[:: len(items) // 6] if item.masks]
    labels = [GroundTruth(item, open_scan(item), decoder).labels(0) for item in marked]
    assert all(frame.max() <= classes for frame in labels) and (classes > 1 or any(map(np.any, labels)))

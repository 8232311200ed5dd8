import contextlib
import io

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from uctk.annotate.compare import compare
from uctk.data.annotations import brush, coco
from uctk.data.annotations.records import Labelled, Labels
from uctk.data.annotations.write import write_labels
from uctk.data.shapes import Shape, bridged, to_runs

masks = arrays(bool, st.tuples(st.integers(1, 14), st.integers(1, 14))).filter(np.any)


@given(masks)
def test_any_mask_survives_as_runs_and_as_one_polygon(mask):
    window, shape = (3, 5, 3 + mask.shape[1], 5 + mask.shape[0]), Shape.of_mask("a", mask, 3, 5)
    outline = shape.as_polygons(0)
    joined = Shape.of_polygons("a", [bridged([np.reshape(part, (-1, 2)) for part in outline.polygons])])
    for each in (shape, outline, joined):
        assert each.box == shape.box
        assert np.array_equal(each.mask(window), mask)


@given(masks, st.integers(1, 40))
def test_the_brush_code_is_label_studios(mask, zoom):
    from label_studio_sdk.converter import brush as theirs

    mask = mask.repeat(zoom, 0).repeat(zoom, 1)
    assert np.array_equal(
        theirs.decode_rle(brush.encode(to_runs(mask.ravel()))).reshape(*mask.shape, 4)[..., 3] > 0, mask
    )
    painted = np.dstack([mask * value for value in (200, 30, 30, 255)]).astype(np.uint8)[:30, :30]
    assert brush.decode(theirs.encode_rle(painted.ravel()), painted.shape[:2]) == to_runs(
        mask[:30, :30].ravel()
    )


@given(masks, st.integers(1, 30), st.integers(0, 40), st.integers(0, 40))
def test_run_lengths_are_pycocotools_own(mask, zoom, before, after):
    mask = np.pad(mask.repeat(zoom, 0).repeat(zoom, 1), (before, after))
    shape = Shape.of_mask("a", mask)
    theirs = coco_mask.encode(np.asfortranarray(mask, np.uint8))
    theirs["counts"] = theirs["counts"].decode()
    assert coco._run_lengths(shape, Labelled("a.png", *mask.shape[::-1])) == theirs
    assert coco._shape("a", {"segmentation": theirs}) == shape


def random_pairs(seed):
    rng = np.random.default_rng(seed)

    def box(name, corners, score=None):
        return Shape.of_box(name, np.round(corners), score)

    for number in range(40):
        true = [
            box(
                rng.choice(list("abc")),
                np.tile(rng.uniform(0, 60, 2), 2) + np.r_[0, 0, rng.uniform(15, 40, 2)],
            )
            for _ in range(rng.integers(4))
        ]
        found = [
            box(
                shape.name if rng.random() < 0.8 else "d",
                shape.box + rng.normal(0, 2, 4),
                round(rng.random(), 1),
            )
            for shape in true * 2
            if rng.random() < 0.6
        ]
        yield tuple(Labelled(f"{number}.png", 110, 110, tuple(shapes)) for shapes in (found, true))


@pytest.mark.parametrize("seed", range(5))
def test_map_agrees_with_pycocotools(seed, tmp_path):
    pairs = list(random_pairs(seed))
    for name, images in zip(("found", "true"), zip(*pairs, strict=True), strict=True):
        write_labels(Labels(list("abcd"), list(images)), tmp_path / f"{name}.json", "coco")
    with contextlib.redirect_stdout(io.StringIO()):
        theirs = COCOeval(COCO(tmp_path / "true.json"), COCO(tmp_path / "found.json"), "bbox")
        theirs.evaluate(), theirs.accumulate(), theirs.summarize()
    ours = compare(pairs, list("abcd"))
    assert 0.1 < ours["map50"] < 0.9
    assert (ours["map50_95"], ours["map50"]) == pytest.approx(theirs.stats[:2], abs=1e-9)


def test_each_thing_that_a_reviewer_can_do_is_counted():
    def row(*shapes):
        return Labelled(
            "a.png", 200, 20, tuple(Shape.of_box(name, (x, 0, x + width, 10)) for name, x, width in shapes)
        )

    before = row(("a", 0, 10), ("a", 20, 10), ("a", 40, 10), ("a", 70, 10), ("b", 100, 10))
    after = row(("a", 0, 10), ("a", 20, 14), ("a", 40, 25), ("b", 70, 10), ("b", 150, 10))
    found = compare([(before, after)], ["a", "b"])
    assert [found[name] for name in ("accepted", "reshaped", "reclassified", "deleted", "added")] == [
        1,
        2,
        1,
        1,
        1,
    ]
    assert (found["saved"], found["found"]) == (2 / 5, 3 / 5)
    assert found["confusion"] == [[3, 1, 0], [0, 0, 1], [0, 1, 0]]

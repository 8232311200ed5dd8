import pytest

from uctk import UctkError
from uctk.data.classes import BACKGROUND, IGNORED, classes_of, match_classes


def match(labels, classes, *label_map, declared=()):
    return list(match_classes(labels, classes, "It", label_map, declared).values())


def test_names_match_in_any_order_and_spelling():
    labels = ["Left_Ventricle ", "_background_", "atrium", "void"]
    assert match(labels, ["atrium", "left ventricle"]) == ["left ventricle", BACKGROUND, "atrium", IGNORED]
    assert match(["a", "A", "void"], ["A", "a", "void"]) == ["a", "A", "void"]


def test_one_class_takes_the_only_label_or_kinds_of_lesion():
    assert match(["nodule", "background"], ["lesion"]) == ["lesion", BACKGROUND]
    assert match(["Benign", "malignant", "BI-RADS 4a"], ["lesion"]) == ["lesion"] * 3


@pytest.mark.parametrize(
    ("labels", "classes", "declared"),
    [
        (["lesion", "muscle"], ["lesion"], []),
        (["muscle", "nodule"], ["lesion"], []),
        (["muscle"], ["lesion"], ["lesion", "muscle"]),
        (["muscle"], ["benign", "malignant"], []),
        (["benign", "malignant"], ["malignant"], []),
        (["benign", "malignant"], ["thyroid"], []),
    ],
)
def test_a_label_that_is_no_class_stops(labels, classes, declared):
    with pytest.raises(UctkError, match=r"'(muscle|benign)'.*--label-map"):
        match(labels, classes, declared=declared)


def test_the_label_map_settles_it():
    labels = ["nodule", "Muscle", "shadow", "background"]
    expected = ["lesion", BACKGROUND, IGNORED, BACKGROUND]
    assert match(labels, ["lesion"], "muscle=background", "shadow=ignore") == expected
    assert match(labels, ["lesion"], "*=Lesion") == ["lesion"] * 3 + [BACKGROUND]
    assert classes_of([*labels, "NODULE"], ["shadow=muscle"]) == ["nodule", "Muscle"]


@pytest.mark.parametrize(
    ("entries", "cause"),
    [(["a"], "LABEL=CLASS"), (["a=x", "a=y"], "both"), (["a=z"], "The classes are: x, y")],
)
def test_a_wrong_label_map_says_why(entries, cause):
    with pytest.raises(UctkError, match=cause):
        match(["a"], ["x", "y"], *entries)

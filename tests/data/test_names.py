import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from uctk.data.names import Finder

NAMES = ["p1/img1.png", "p1/left/a.png", "p3/left/a.png", "top.png", "up.png", "UP.png", "b (1).png", "c.dcm"]


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("p1/img1.png", ["p1/img1.png"]),
        ("img1", ["p1/img1.png"]),
        (".\\P1\\IMG1.PNG", ["p1/img1.png"]),
        ("images/p1/img1.png", ["p1/img1.png"]),
        ("study/top.png", ["top.png"]),
        ("D:\\old\\place\\p1\\img1.png", ["p1/img1.png"]),
        ("D:\\old\\place\\top.png", ["top.png"]),
        ("left/a.png", ["p1/left/a.png", "p3/left/a.png"]),
        ("UP.png", ["UP.png"]),
        ("./up", ["up.png"]),
        ("Up.png", ["UP.png", "up.png"]),
        ("p2/img1.png", []),
        ("/data/p2/img1.png", []),
        ("p2/left/a.png", []),
        ("p2/top.png", []),
        ("/old/p1/top.png", []),
        ("", []),
    ],
)
def test_folders_must_agree(tmp_path, path, expected):
    finder = Finder(NAMES, tmp_path / "study")
    assert sorted(finder.find(path)) == sorted(finder.find_label(path)) == expected


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("p1/img1.jpg", {"p1/img1.png"}),
        ("p2/img1.jpg", set()),
        ("c.dcm.png", {"c.dcm"}),
        ("/data/upload/7/0a1b2c3d-b_1.png", {"b (1).png"}),
        ("images/0a1b2c3d__img1.png", {"p1/img1.png"}),
        ("p2/0a1b2c3d-img1.png", set()),
    ],
)
def test_tools_may_rename_a_file_but_not_its_folder(path, expected):
    assert Finder(NAMES).find_label(path) == expected


def test_a_path_into_a_folder_beside_the_root_finds_nothing(tmp_path):
    (tmp_path / "jones").mkdir()
    finder = Finder(["a.png", "left/b.png"], tmp_path / "smith")
    assert finder.find("/old/smith/a.png") == {"a.png"}
    assert not finder.find(str(tmp_path / "jones/a.png"))
    assert not finder.find("jones/left/b.png")
    assert not Finder(["a.png"], tmp_path / "p1").find("/gone/p2/a.png")
    assert finder.explain("jones/a.png") == "'jones/a.png' (it is not smith/a.png)"


def test_one_file_has_one_place_for_the_root(tmp_path):
    finder = Finder(["a.png", "b.png"], tmp_path / "new")
    assert all(finder.find_all(["/old/x/a.png", "/old/x/b.png"]).values())
    assert not any(finder.find_all(["/old/x/a.png", "/old/y/b.png"]).values())
    assert finder.find_all(["new/a.png", "/old/y/b.png"]) == {"new/a.png": {"a.png"}, "/old/y/b.png": set()}


def test_a_name_that_is_not_utf8_is_found_as_tables_write_it():
    name = os.fsdecode(b"x/caf\xe9.png")
    assert Finder([name]).find(name.encode("utf-8", "backslashreplace").decode()) == {name}


PATHS = st.builds("{}/{}/{}.png".format, *map(st.sampled_from, (["p1", "p2", "p3"], ["l", "r"], "ab")))


@given(st.sets(PATHS, min_size=1), PATHS)
def test_a_whole_path_finds_its_own_file_or_none(names, path):
    assert Finder(names).find_label(path) == names & {path}

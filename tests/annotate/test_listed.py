from pathlib import Path

import pytest

import uctk
from uctk.annotate.listed import read_verdicts
from uctk.data.annotations.records import Labelled

IMAGES = [
    Labelled("", 1, 1, source=name, frame=frame)
    for name, frame in [("a.png", None), ("c.avi", 3), ("c.avi", 4)]
]


def verdicts(tmp_path, text):
    (tmp_path / "files.csv").write_text(text)
    return read_verdicts(tmp_path / "files.csv", IMAGES, Path("archive"))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("path\nc.avi", [None, "listed", "listed"]),
        ("path;frame;decision\nc.avi;3.0;Accept\nother.png;;accept", [None, "accept", None]),
        ("path,class,decision\na.png,x,accept\na.png,y,reject", ["reject", None, None]),
        ("path,decision\na.png,", ["fix", None, None]),
        ("path,status\na.png,ok", ["fix", None, None]),
        ("path,reviewed\na.png,no", ["fix", None, None]),
    ],
)
def test_only_a_plain_list_or_an_accept_says_that_an_image_was_checked(tmp_path, text, expected):
    assert verdicts(tmp_path, text) == expected


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("path\nb.png", "b.png"),
        ("path,frame\nc.avi,n/a", "whole number"),
        ("path,decision\na.png,ok", "'ok'"),
    ],
)
def test_a_faulty_row_is_named(tmp_path, text, cause):
    with pytest.raises(uctk.UctkError, match=f"files.csv.*{cause}"):
        verdicts(tmp_path, text)

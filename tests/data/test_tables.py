import pytest

from tests.support import table
from uctk import UctkError
from uctk.data.tables import read_by_path, write_table

NAMES = ["x/a, b.png", "x/é.png", "y/c.png", "z/c.png"]
EXPECTED = {"x/a, b.png": "P1", "x/é.png": "P2"}


@pytest.mark.parametrize(
    "text",
    [
        'path,patient\n"x/a, b.png",P1\nx/é.png,P2\n',
        "\ufeffPatient ;File Name\r\nP1; x\\a, b.png\r\n;\r\nP2;./x/e\u0301.png",
        "sep=;\nStudy list\n\npath;age;patient\nA, B;3;P1\n/data/x/é.png;4;P2\n",
        "path\tpatient\na, b.png\tP1\né\tP2\né\tP2\n",
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, text):
    (tmp_path / "t.csv").write_bytes(text.encode())
    assert read_by_path(tmp_path / "t.csv", NAMES, "patient") == EXPECTED


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"path,patient\nc.png,P1", "line 2.*could be y/c.png, z/c.png"),
        (b"path,patient\nnope.png,P1", "not among the inputs"),
        (b"path,patient\ny/c.png,P1\ny/c.png,P2", "line 3.*both"),
        (b"path,patient\ny/c.png", "is empty"),
        (b"path,name\ny/c.png,P1", "no header row"),
        ("path,patient\né.png,P1".encode("cp1252"), "CSV UTF-8"),
    ],
)
def test_an_unclear_table_says_why(tmp_path, data, cause):
    (tmp_path / "t.csv").write_bytes(data)
    with pytest.raises(UctkError, match=cause):
        read_by_path(tmp_path / "t.csv", NAMES, "patient")


def test_names_stay_text_and_stay_paths(tmp_path):
    risky = ["=1+1.png", "+a.png", "-a.png", "@a.png", "\ta.png", "0001", "1E5", "2024/01/05", "MAR1"]
    plain = ["a=1.png", "IM0001", 'q"uo,te\n.png', "é.png"]
    write_table(
        tmp_path / "t.csv",
        ["path", "reason", "x"],
        [{"path": p, "reason": "=x", "x": -0.5} for p in risky + plain],
    )
    rows = table(tmp_path / "t.csv")
    assert [row["path"] for row in rows] == [f"./{name}" for name in risky] + plain
    assert (rows[0]["reason"], rows[0]["x"]) == ("'=x", "-0.5")
    assert (tmp_path / "t.csv").read_bytes().startswith(b"\xef\xbb\xbf")

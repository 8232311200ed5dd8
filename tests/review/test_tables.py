"""Decision tables as people and spreadsheets save them."""

import os

import numpy as np
import pytest

from tests.released.conftest import version_1  # noqa: F401
from tests.review import archives
from tests.review.archives import stored, write_decisions
from tests.support import cli, save, table
from uctk.review.run import audit_results
from uctk.score.report.page import mask_id
from uctk.score.results import Results


@pytest.fixture
def out(tmp_path):
    archives.add_ranked(tmp_path, 4, empties=1)
    archives.add_image(tmp_path, "Müller/=1.png", 0.9)
    archives.add_clip(tmp_path, "clip.avi", [0.9, 0.9, 0.8])
    (tmp_path / "in/broken.png").write_bytes(b"no")
    return archives.score(tmp_path, report=False)


def test_a_table_that_a_spreadsheet_saved_again(out, tmp_path):
    lines = [
        "\ufeffNotes;Path;Frame;Class;Decision;time",
        "fine;./m000.png;;;Accept ;04.01.2027 10:00",
        ";Mu\u0308ller\\=1.png;;;REJECT;",
        ";clip.avi;2,0;;fix;",
        ";m001.png;;;;",
        ";;;;;",
    ]
    (tmp_path / "saved.csv").write_text("\r\n".join(lines), encoding="utf-8")
    assert audit_results(out, tmp_path / "saved.csv").intake.left_out == []
    assert stored(out) == {"m000.png": "accept", "Müller/=1.png": "reject", ("clip.avi", 2): "fix"}


def test_lines_that_cannot_be_used_are_named_and_the_rest_are_kept(out, tmp_path):
    save(out / "masks/m001.png.png", np.zeros((archives.HEIGHT, archives.WIDTH), np.uint8))
    refused = {
        "gone.png,,,accept": "not among the results",
        "m001.png,,,accept": "its mask was edited",
        "broken.png,,,accept": "has no mask",
        "clip.avi,,,accept": "needs a frame",
        "clip.avi,9,,accept": "no such frame",
        "clip.avi,one,,accept": "not a whole number",
        "m002.png,,cyst,accept": "its class is 'cyst'",
        "m002.png,,,maybe": "'maybe' is not accept",
        "m003.png,,,accept": "decides it otherwise",
        "m003.png,,,reject": "decides it otherwise",
    }
    (tmp_path / "d.csv").write_text("\n".join(["path,frame,class,decision", *refused, "m000.png,,,accept"]))
    said = cli("audit", out, "--decisions", tmp_path / "d.csv").splitlines()
    for number, reason in enumerate(refused.values(), start=2):
        assert any(f"line {number}," in line and reason in line for line in said), reason
    assert stored(out) == {"m000.png": "accept"}


def test_an_accepted_empty_does_not_pass_to_another_image_of_that_name(out, tmp_path):
    earlier_id = next(mask_id(row) for row in Results(out).rows if row.path == "e000.png")
    plain = write_decisions(tmp_path / "plain.csv", {"e000.png": "accept", "m000.png": "accept"})
    save(tmp_path / "in/e000.png", archives.grey(99))
    archives.score(tmp_path, report=False)
    (tmp_path / "page.csv").write_text(f"path,decision,mask_id\ne000.png,accept,{earlier_id}\n")
    for path in (plain, tmp_path / "page.csv"):
        (problem,) = audit_results(out, path).intake.left_out
        assert "e000.png: it was scored again" in problem
    assert archives.ok_paths(out) == {"m000.png"}


def test_a_table_saved_again_does_not_pass_old_decisions_to_new_masks(out, tmp_path):
    for index in range(60):  # So that one change begins no new audit.
        archives.add_image(tmp_path, f"more/{index}.png", 0.9)
    archives.score(tmp_path, report=False)
    path = write_decisions(tmp_path / "all.csv", {"m000.png": "accept"})
    audit_results(out, path)
    save(tmp_path / "in/m000.png", archives.grey(99))
    archives.score(tmp_path, report=False)
    os.utime(path)
    assert audit_results(out, path).intake.left_out and not archives.ok_paths(out)


def test_an_older_table_does_not_undo_a_newer_decision(out, tmp_path):
    for decision, time in (("reject", "2027-01-02T10:00:00.000Z"), ("accept", "2027-01-01T10:00:00.000Z")):
        (tmp_path / "d.csv").write_text(
            f"path,decision,reviewer,time\nm000.png,{decision},second shift,{time}\n"
        )
        audit_results(out, tmp_path / "d.csv")
    (row,) = (row for row in table(out / "scores.csv") if row["path"] == "m000.png")
    assert (row["status"], row["reason"]) == ("review", "rejected by second shift")


def test_the_released_pages_table_is_read(version_1):  # noqa: F811
    assert "Took in 8 new decision(s), and left out 0" in cli(
        "audit", "finished", "--decisions", "decisions.csv"
    )
    expected = {
        (row["path"], int(row["frame"])) if row["frame"] else row["path"]: row["decision"]
        for row in table(version_1 / "decisions.csv")
    }
    assert stored(version_1 / "finished") == expected

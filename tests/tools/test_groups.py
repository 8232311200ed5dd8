"""`uctk groups`."""

import numpy as np
import pytest
from PIL import Image
from scipy import stats

import uctk
from tests.support import cli, save, table, write_dicom
from uctk.settings import BreakdownSettings, GroupSettings
from uctk.tools.groups import outliers

PIXELS = np.zeros((16, 16), np.uint8)
SQUARE = np.pad(np.ones((8, 8)), 4)


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    """Three wards, two scanners and two months. Only the scanner matters. Two files are not DICOM."""
    root = tmp_path_factory.mktemp("archive")
    rng = np.random.default_rng(0)
    for index in range(38):
        name = f"{'abc'[index % 3]}/{index}"
        is_old = index < 12
        tags = {
            "ManufacturerModelName": "=Old $1$" if is_old else "New",
            "StudyDate": f"20240{1 + index % 2}17",
            "PatientID": f"SECRET-{index}",
            "PatientBirthDate": "19700301",
        }
        if index < 36:
            write_dicom(root / f"in/{name}.dcm", PIXELS, **tags)
        else:
            save(root / f"in/{name}.png", PIXELS)
        (root / "maps" / name).parent.mkdir(parents=True, exist_ok=True)
        np.save(root / "maps" / name, SQUARE * rng.uniform(*(0.7, 0.9) if is_old else (0.97, 0.99)))
    cli("score", root / "in", "--predictions", root / "maps", "-o", root / "out", "--no-report")
    return root


def test_the_worse_scanner_stands_out(archive):
    said = cli("groups", archive / "out", "--by", "scanner")
    assert "=Old $1$ stands out" in said
    assert "100% to review, against 0% elsewhere" in said
    assert "1 group(s) have under 5 patients" in said
    rows = table(archive / "out/groups.csv")
    assert [(row["group"], row["inputs"], row["review_share"], bool(row["stands_out"])) for row in rows] == [
        ("(unknown)", "2", "0", False),
        ("'=Old $1$", "12", "1", True),
        ("New", "24", "0", False),
    ]
    old = [float(row["segment_entropy"]) for row in table(archive / "out/scores.csv")[:12]]
    assert float(rows[1]["segment_entropy"]) == pytest.approx(np.median(old), abs=1e-5)
    assert Image.open(archive / "out/groups.png").width > 500
    written = b"".join(path.read_bytes() for path in (archive / "out").rglob("*") if path.is_file())
    assert b"SECRET" not in written + said.encode()


def test_folders_and_months_that_do_not_differ_do_not(archive):
    assert "No group is worse" in cli("groups", archive / "out")
    rows = uctk.scores_by_group(archive / "out", BreakdownSettings(by=("month", "folder"))).rows
    assert [row["group"] for row in rows if row["inputs"] == 6] == [
        f"2024-0{month}, {folder}" for month in (1, 2) for folder in "abc"
    ]
    assert not any(row["stands_out"] for row in rows)


def test_a_column_of_a_table_and_patients_that_count_once(archive, tmp_path):
    lines = [
        f"{index}.dcm;{('East', 'EAST ')[index % 2] if index < 12 else 'West'};{index // 6}"
        for index in range(35)
    ]
    (tmp_path / "meta.csv").write_text(
        "\n".join(["File;Site;patient", *lines, "35.dcm;;5", "36.png;;6", "37.png;;7"])
    )
    settings = BreakdownSettings(by=("site",), table=str(tmp_path / "meta.csv"))
    rows = uctk.scores_by_group(archive / "out", settings).rows
    assert [(row["group"], row["inputs"], bool(row["stands_out"])) for row in rows] == [
        ("(unknown)", 3, False),
        ("East", 12, True),
        ("West", 23, False),
    ]
    rows = uctk.scores_by_group(archive / "out", settings, groups=GroupSettings(groups=settings.table)).rows
    assert (rows[1]["patients"], rows[1]["stands_out"]) == (2, "")


def test_no_other_tag_can_be_asked_for(archive):
    assert "is not folder, scanner or month" in cli("groups", archive / "out", "--by", "PatientID", code=2)


def test_the_tests_are_the_textbook_ones():
    rng = np.random.default_rng(0)
    groups = np.repeat([0, 1], [15, 40])
    scores = rng.random(55) + 0.2 * (groups == 0)
    expected = stats.mannwhitneyu(scores[:15], scores[15:], alternative="greater", method="asymptotic")
    assert outliers.of_scores(scores, groups)[0].p_value == pytest.approx(expected.pvalue)
    flagged = scores > 0.7
    counts = [[part.sum(), (~part).sum()] for part in (flagged[:15], flagged[15:])]
    expected = stats.fisher_exact(counts, "greater")
    assert outliers.of_shares(flagged.astype(float), groups)[0].p_value == pytest.approx(expected.pvalue)


def test_chance_seldom_makes_a_group_stand_out():
    rng = np.random.default_rng(0)
    alarms = 0
    for _ in range(100):
        groups = rng.integers(12, size=200)
        scores = rng.random(200)
        findings = {
            ("lesion", "segment_entropy"): outliers.of_scores(scores, groups),
            ("lesion", "review"): outliers.of_shares((scores > 0.95).astype(float), groups),
        }
        alarms += bool(outliers.standing_out(findings))
    assert alarms <= 5

"""`--review-on`, and what `evaluate` ends with."""

import json

import numpy as np
import pytest

from tests.support import cli, save, table

SQUARE = np.pad(np.ones((10, 10), bool), ((5, 25), (5, 25)))
ELSEWHERE = SQUARE[::-1, ::-1]
NOTHING = np.zeros_like(SQUARE)


@pytest.fixture
def run(tmp_path):
    def run(command, cases, *options, code=0):
        """Each case is the truth, the predicted mask, and the probability inside it and outside it."""
        (tmp_path / "maps").mkdir(exist_ok=True)
        for index, (name, (truth, mask, inside, outside)) in enumerate(cases.items()):
            save(
                tmp_path / f"in/{name}.png", np.random.default_rng(index).integers(0, 255, (40, 40), np.uint8)
            )
            save(tmp_path / f"in/{name}_mask.png", truth)
            np.save(tmp_path / "maps" / name, np.where(mask, inside, outside))
        arguments = tmp_path / "in", "--predictions", tmp_path / "maps", "-o", tmp_path / "out", "--no-report"
        return cli(command, *arguments, *options, code=code)

    return run


DOUBTS = {
    "clear": (SQUARE, SQUARE, 0.999, 0.001),
    "faint": (SQUARE, SQUARE, 0.6, 0.001),
    "hazy": (SQUARE, SQUARE, 0.99, 0.1),
    "unsure": (NOTHING, NOTHING, 0, 0.3),
    "blank": (NOTHING, NOTHING, 0, 0.001),
}


@pytest.mark.parametrize(
    ("options", "flagged", "rule"),
    [
        ("", ["faint"], "segment entropy above 0.2 nats"),
        ("--review-on segment_entropy", ["faint"], "segment entropy above 0.2 nats"),
        ("--review-on image_entropy --review-above 0.1", ["unsure", "hazy"], "image entropy above 0.1 nats"),
        ("--review-on image_entropy --review-share 0.6", ["unsure", "hazy", "faint"], "the highest 60%"),
        ("--review-on image_entropy", ["unsure"], "the highest 10% in image entropy"),
        ("--review-on soft_dice --review-below 0.9", ["hazy", "faint"], "soft Dice under 0.9."),
        ("--review-on soft_dice --review-share 0.3", ["hazy"], "the lowest 30% in soft Dice"),
    ],
)
def test_any_score_flags_and_ranks(run, tmp_path, options, flagged, rule):
    assert f"review means {rule}" in run("score", DOUBTS, *options.split())
    rows = table(tmp_path / "out/scores.csv")
    assert [row["path"] for row in rows if row["status"] == "review"] == [f"{name}.png" for name in flagged]
    assert {row["path"]: row["status"] for row in rows}["blank.png"] == "empty"


def test_another_score_needs_no_scoring_and_leaves_no_trace(run, tmp_path):
    run("score", DOUBTS)
    before = table(tmp_path / "out/scores.csv")
    assert "(5 from an earlier run)" in run("score", DOUBTS, "--review-on", "image_entropy")
    run("score", DOUBTS)
    assert table(tmp_path / "out/scores.csv") == before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--review-on mutual_information", "two passes"),
        ("--review-on predicted_dice", "uctk calibrate"),
        ("--review-on ood_score --review-above 3", "uctk calibrate"),
        ("--review-on soft_dice --review-above 0.9", "Give review-below"),
        ("--review-below 0.9", "Give review-above"),
        ("--review-above 0.9", "cannot be 0.9"),
        ("--review-on soft_dice --review-below 0.9 --review-share 0.1", "not both"),
    ],
)
def test_a_rule_that_cannot_work_is_refused_at_once(run, tmp_path, options, message):
    assert message in run("score", DOUBTS, *options.split(), code=2)
    assert not (tmp_path / "out").exists()


def test_evaluate_ends_with_what_matters(run, tmp_path):
    cases = {
        "right": (SQUARE, SQUARE, 0.99, 0),
        "half": (SQUARE, np.roll(SQUARE, 5, 0), 0.99, 0),
        "missed": (SQUARE, NOTHING, 0, 0),
        "misplaced": (SQUARE, ELSEWHERE, 0.6, 0),
        "alarm": (NOTHING, SQUARE, 0.99, 0),
        **{f"normal{index}": (NOTHING, NOTHING, 0, 0) for index in range(4)},
    }
    said = " ".join(run("evaluate", cases).split())
    metrics = json.loads((tmp_path / "out/metrics.json").read_text())
    assert metrics["dice"] == pytest.approx(5.5 / 9)
    assert "Dice where there is a lesion 0.375 (95% interval" in said
    assert "Missed 1 of 4 (25%) got no mask, and 1 more a mask in the wrong place" in said
    assert "False alarms 1 of 5 (20%) without a lesion got a mask" in said
    assert f"ECE near the truth {metrics['ece_box']:.3f}" in said
    assert "Bad among ok 2 of 3 (67%) have Dice under 0.7" in said

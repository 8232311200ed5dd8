"""report.html from disk, in headless Chromium."""

import json
import shutil

import numpy as np
import pytest

import uctk
from tests.review import archives
from tests.review.archives import HOSTILE
from tests.review.browsers import look, overlays, paths, press, search, shown_decisions, tabs
from tests.support import save, table
from uctk.core.records import Row
from uctk.review.run import audit_results
from uctk.score.report.page import write_page
from uctk.settings import AuditSettings


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    root = tmp_path_factory.mktemp("report")
    archives.add_ranked(root, 44, empties=1)
    archives.add_image(root, HOSTILE, 0.9)
    save(root / "in" / HOSTILE.replace(".png", "_mask.png"), np.roll(archives.probabilities(1) > 0, 5, 1))
    archives.add_image(root, "Mu\u0308ller/a.png", 0.9)
    archives.add_clip(root, "clip.avi", [0.9, 0.8, 0.9, 0.9])
    archives.add_volume(root, "volume.nii.gz", [0, 0.9, 0.8])
    (root / "in/broken.png").write_bytes(b"no")
    uctk.evaluate_folder(root / "in", root / "out", predictions=root / "predictions")
    return root / "out"


def address(folder):
    return (folder / "report.html").as_uri()


def saved_table(page, path):
    with page.expect_download() as download:
        page.click("#save")
    download.value.save_as(path)
    return {(row["path"], row["frame"]): row["decision"] for row in table(path)}


def test_the_order_the_search_and_the_end_of_the_list(open_tab, results):
    page = open_tab(address(results))
    worst = [row["path"] for row in table(results / "scores.csv")][:10]
    assert paths(page)[:10] == worst and page.inner_text("#tally") == "0 of 52 decided"
    assert page.locator("#end").is_hidden()
    page.click("#next")
    assert len(paths(page)) == 10 and page.inner_text("#end") == "End of the list. 52 left to decide."
    for text in ("müller ", "MULLER/A", "müller entropy"):
        search(page, text)
        assert paths(page) == ["Mu\u0308ller/a.png"]
    assert page.locator("#tabs b").all_text_contents() == ["1", "1", "0", "0", "0"]
    search(page, "volume")
    assert paths(page) == ["volume.nii.gz · slice 2 of 0–2"]  # noqa: RUF001
    search(page, "broken")
    page.keyboard.press("a")
    assert "no mask to judge" in page.inner_text("#message") and shown_decisions(page) == {}
    assert page.locator("main .accept").is_hidden()


def test_overlays_zoom_and_a_hostile_name(open_tab, results):
    page = open_tab(address(results))
    search(page, "onerror")
    assert paths(page) == [HOSTILE]
    page.click("main .picture")
    assert overlays(page)[0] == {"outline", "doubt", "truth"}
    page.locator("#viewer").get_by_label("Doubt").click()
    press(page, "t", "1")
    shown, outline = overlays(page)
    rows, columns = np.nonzero(outline)
    assert shown <= {"outline"} and page.inner_text("#zoom") == "100%"
    assert (np.ptp(rows) + 1, np.ptp(columns) + 1) == (44 - 12, 58 - 16)
    press(page, "0", "+")
    before = overlays(page)[1]
    page.mouse.move(400, 300)
    page.mouse.down()
    page.mouse.move(440, 300)
    page.mouse.up()
    assert np.nonzero(overlays(page)[1])[1].min() - np.nonzero(before)[1].min() == 40
    press(page, "c")
    assert overlays(page)[0] == set()


def test_keys_decide_only_what_was_seen(open_tab, results):
    page = open_tab(address(results))
    first, second, third, *_ = paths(page)
    press(page, "r")
    look(page)
    for _ in range(3):  # A key that is held down.
        page.keyboard.down("a")
        look(page)
    page.keyboard.up("a")
    assert shown_decisions(page) == {first: "rejected", second: "accepted"}
    press(page, "u")
    assert shown_decisions(page) == {first: "rejected"}

    page.reload()
    assert "not yet saved" in page.inner_text("#tally")
    press(page, "a")
    page.select_option("#sort", "Most doubt")
    press(page, "a")
    page.evaluate("document.getElementById('scroller').scrollTop = 1500")
    page.wait_for_function("() => list.cards[22].picture.images")
    page.evaluate("list.point(2, false)")
    press(page, "a")
    assert "out of view" in page.inner_text("#message")
    assert shown_decisions(page) == {first: "rejected", second: "accepted"}

    page.locator("main .picture").nth(2).click()
    look(page)
    page.dblclick("#deciding .accept")
    press(page, "Escape")
    page.locator("article").first.get_by_role("button", name="Undecide").click()
    assert shown_decisions(page) == {second: "accepted", third: "accepted"}


def test_a_clip_is_one_card_and_is_not_accepted_unseen(open_tab, results, tmp_path):
    page = open_tab(address(results))
    search(page, "clip")
    assert paths(page) == ["clip.avi · frame 1"]
    press(page, "Enter", "r", "Shift+A")
    assert "Watch it through" in page.inner_text("#message") and page.evaluate("decisions.size") == 1
    page.wait_for_function("() => !viewer.player.playing")
    press(page, "Shift+A")
    assert "That was the last one" in page.inner_text("#message")
    press(page, "r", "Escape")
    decisions = saved_table(page, tmp_path / "decisions.csv")
    assert [decisions["clip.avi", frame] for frame in "0123"] == ["accept", "reject", "accept", "accept"]


def test_two_tabs_save_one_table_which_a_copy_loads_and_the_audit_takes(
    open_tab, chromium, results, tmp_path
):
    one, other = open_tab(address(results)), open_tab(address(results))
    search(one, "onerror")
    one.get_by_role("button", name="Reject").click(delay=300)
    search(other, "e000")
    press(other, "a")
    one.wait_for_function("() => decisions.size === 2")
    saved = tmp_path / "decisions.csv"
    assert saved_table(one, saved) == {(f"./{HOSTILE}", ""): "reject", ("e000.png", ""): "accept"}
    other.reload()
    assert other.inner_text("#tally") == "2 of 52 decided"

    copy = shutil.copytree(results, tmp_path / "copy")
    resaved = tmp_path / "resaved.csv"
    resaved.write_text(saved.read_text().replace(",", ";") + "accept;gone.png\naccept;m001.png;;;;m0-0\n")
    with tabs(chromium) as open_elsewhere:
        page = open_elsewhere(address(copy))
        page.set_input_files("#file", resaved)
        page.wait_for_selector("#message")
        assert page.inner_text("#message").splitlines() == [
            "Loaded 2 new decision(s).",
            "Left out 2:",
            "line 4, gone.png: it has no mask among these results",
            "line 5, m001.png: its mask or image has changed",
        ]
    assert len(audit_results(copy, saved, AuditSettings(seed=0)).intake.taken) == 2
    with tabs(chromium) as open_elsewhere:
        page = open_elsewhere(address(copy))
        assert page.inner_text("#tally") == "2 of 52 decided"
        page.set_input_files("#file", copy / "audit.csv")
        page.wait_for_selector("#viewer.auditing")
        assert overlays(page)[0] == {"outline"} and "Audit: 0 of " in page.inner_text("#position")


def test_decisions_that_the_first_release_left_in_the_browser_are_kept(open_tab, results):
    page = open_tab(address(results))
    rows = {row["path"]: row for row in table(results / "scores.csv")}
    for path in ("m043.png", "e000.png"):
        key = json.dumps([path, None, rows[path]["class"], int(rows[path]["area_px"])], separators=(",", ":"))
        page.evaluate(
            "key => localStorage.setItem(`uctk:${location.pathname}:${facts.model}:${key}`, 'accept')", key
        )
    page.reload()
    assert page.inner_text("#tally").startswith("1 of") and shown_decisions(page) == {"m043.png": "accepted"}


def test_fifty_thousand_rows_without_their_pictures(open_tab, results, tmp_path):
    run = json.loads((results / "run.json").read_text()) | {"promised_risk": 0.1}
    metrics = json.loads((results / "metrics.json").read_text())
    metrics["flags"]["bad_share_of_accepted"] = 0.25
    name = run["model"]["classes"][0]
    rows = [Row(name, 0.1, path=f"scan {n}.png", status="ok", mask="m", entropy="e") for n in range(50_000)]
    rows[7].reason = "out of distribution: score 9 is above 3"
    write_page(tmp_path / "report.html", rows, run, metrics, [])
    page = open_tab(address(tmp_path))
    assert page.inner_text("#page").endswith("of 50,000") and page.locator("*").count() < 2000
    assert "at most 10% did not hold" in page.inner_text("#promise")
    search(page, "OOD")
    assert paths(page) == ["scan 7.png"] and "unlike those" in page.inner_text("main .reason")
    page.get_by_text("The picture is missing").wait_for()
    page.click("main .accept")
    assert shown_decisions(page) == {}

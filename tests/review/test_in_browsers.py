"""`uctk review` as a process, with its page in headless Chromium."""

import numpy as np
import pytest
from PIL import Image

import uctk
from tests.review import archives
from tests.review.archives import HEIGHT, LESION, SPECK, WIDTH, certificate, ok_paths, stored
from tests.review.browsers import look, overlays, paths, press, search, serving, shown_decisions, tabs
from tests.support import cli
from uctk.review.store import Store
from uctk.settings import ProposeSettings


@pytest.fixture
def out(tmp_path):
    archives.add_ranked(tmp_path, 6)
    archives.add_volume(tmp_path, "volume.nii.gz", [0, 0.999, 0.99])
    return archives.score(tmp_path)


def stroke(page, *pixels):
    """Drags the mouse through pixels of the scan."""
    to_screen = "p => p.map((value, axis) => (value + 0.5) * viewer.zoom.scale + viewer.zoom.offset[axis])"
    first, *rest = (page.evaluate(to_screen, list(pixel)) for pixel in pixels)
    page.mouse.move(*first)
    page.mouse.down()
    for place in rest:
        page.mouse.move(*place)
    page.mouse.up()


def start_correcting(page):
    press(page, "d")
    page.wait_for_selector("#viewer.editing")


def test_two_tabs_a_reload_and_a_killed_server(open_tab, out, tmp_path):
    with serving(out) as (server, address):
        one, other = open_tab(address), open_tab(address)
        first, second, third, *_ = paths(one)
        press(one, "a")
        other.fill("#reviewer", "night shift")
        other.locator("article").nth(1).get_by_role("button", name="Reject").click(delay=300)
        expected = {first: "accepted", second: "rejected"}
        one.wait_for_selector("main .decision.reject")
        other.reload()
        other.wait_for_selector("article")
        assert shown_decisions(one) == shown_decisions(other) == expected
        press(other, "f")
        expected[third] = "fix"
        assert shown_decisions(other) == expected
        server.kill()
        server.wait()
        press(other, "a")
        assert "Not saved" in other.inner_text("#message") and shown_decisions(other) == expected
    with Store(out) as store:
        decisions = list(store.decisions().values())
    assert [decision.reviewer for decision in decisions] == ["day shift", "night shift", "night shift"]
    assert all(decision.time for decision in decisions)

    with serving(out) as (server, address):
        page = open_tab(address)
        assert shown_decisions(page) == expected
        page.set_input_files("#file", archives.write_decisions(tmp_path / "d.csv", {"m001.png": "reject"}))
        page.get_by_text("Loaded 1 new").wait_for()
        search(page, "volume")
        press(page, "Enter", " ")
        page.wait_for_function("() => !viewer.player.playing")
        assert "slice 2 of" in page.inner_text("#about") and page.evaluate("viewer.player.doubts[1] > 0")
        press(page, "Shift+A")
    assert server.returncode == 0 and ok_paths(out) == {first, "m000.png", "volume.nii.gz"}


def test_correcting_on_a_tablet(chromium, out):
    with serving(out) as (_, address), tabs(chromium, viewport={"width": 768, "height": 1024}) as open_tab:
        page = open_tab(address)
        name = paths(page)[0]
        press(page, "Enter")
        stage, panel = (page.locator(part).bounding_box() for part in ("#stage", "aside"))
        assert stage["y"] + stage["height"] <= panel["y"]
        start_correcting(page)
        stroke(page, (3, 3), (12, 3), (12, 10), (3, 10), (3, 3))
        press(page, "f")
        stroke(page, (7, 6))
        press(page, "d")
        stroke(page, (20, 20))
        press(page, "u")
        stroke(page, (53, 40))
        press(page, "e")
        stroke(page, (28, 8), (28, 34))
        press(page, "Escape")
        assert stored(out) == {} and page.locator("#editing").is_visible()
        press(page, "Enter")
        page.wait_for_selector("#original-switch")
        assert stored(out) == {name: "corrected"}
        press(page, "r", "u")
        page.wait_for_selector("#about .decision.corrected")
    expected = np.zeros((HEIGHT, WIDTH), bool)
    expected[LESION] = expected[2:12, 2:14] = True
    expected[12:30, 27:30] = False
    expected[[2, 2, 11, 11], [2, 13, 2, 13]] = False  # The brush is round.
    assert ((np.asarray(Image.open(out / f"corrections/{name}.png")) > 0) == expected).all()
    assert np.asarray(Image.open(out / f"masks/{name}.png"))[SPECK].all()


def test_an_audit_hides_the_scores_and_ends_with_a_certificate(open_tab, tmp_path):
    archives.add_ranked(tmp_path, 60)
    out = archives.score(tmp_path, report=False)
    with serving(out) as (_, address):
        page = open_tab(address)
        page.click("#audit-button")
        page.fill("#risk", "50")
        page.fill("#budget", "20")
        page.click("#begin")
        page.wait_for_selector("#viewer.auditing")
        assert overlays(page)[0] == {"outline"}
        assert not any(word in page.inner_text("#viewer").lower() for word in ("doubt", "review", ".png"))
        asked = page.evaluate("viewer.player.shot.row.path")
        press(page, "r", "u")
        look(page)
        assert stored(out) == {} and page.evaluate("viewer.player.shot.row.path") == asked
        while page.locator("#audit-dialog").is_hidden():
            press(page, "a")
            page.wait_for_function("() => !audit.isBusy")
        record = certificate(out)
        assert record["statement"] in page.inner_text("#audit-result")
        assert record["finished"] and record["certified"] >= 20 >= record["decisions"]
        page.get_by_role("button", name="Back to the list").click()
        page.locator("#summary", has_text=record["statement"]).wait_for()
        assert "● Certified" in page.locator("main .status").all_text_contents()


def test_a_labelling_projects_batch(open_tab, tmp_path):
    archives.add_ranked(tmp_path, 3)
    project = tmp_path / "project"
    cli("annotate", "start", project, tmp_path / "in", "--classes", "cyst,mass")
    uctk.propose_batch(project, ProposeSettings(3, near_duplicates=True))
    with serving(project) as (_, address):
        page = open_tab(address)
        drawn, empty, _ = paths(page)
        press(page, "Enter")
        start_correcting(page)
        page.select_option("#brush-class", "mass")
        stroke(page, (10, 20), (30, 20))
        press(page, "Enter", "ArrowRight", "a", "r")
    cli("annotate", "export", project, "-o", tmp_path / "labels", "--to", "coco")
    labels = {image.name: image for image in uctk.read_labels(tmp_path / "labels").images}
    assert {name: image.mark for name, image in labels.items()} == {drawn: "corrected", empty: "accepted"}
    assert [(shape.name, shape.box) for shape in labels[drawn].shapes] == [("mass", (9, 19, 32, 22))]

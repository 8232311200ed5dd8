"""The review page, in headless Chromium."""

import io
import json
import shutil

import numpy as np
import pytest
from PIL import Image

import uctk
from tests.support import save, small_phantom, table, write_phantoms
from uctk.core.records import Row
from uctk.score.layout import Layout
from uctk.score.report.page import write_report
from uctk.settings import ReviewSettings

HOSTILE = '=<img src=x onerror=alert(1)> "q" #?%41 {{7}}<!--<script>.png'


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if path is None:
        pytest.skip("Chromium is not installed")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture(scope="module")
def results(calibrated, tmp_path_factory):
    root = tmp_path_factory.mktemp("report")
    write_phantoms(root / "in", range(50))
    save(root / "in" / HOSTILE, small_phantom(1)[0])
    (root / "in/broken.png").write_bytes(b"no")
    uctk.evaluate_folder(root / "in", root / "out", calibrated, review=ReviewSettings(review_share=0.2))
    return root / "out"


@pytest.fixture
def page(browser, results):
    context, problems = browser.new_context(offline=True), []
    page = context.new_page()
    page.on("pageerror", lambda error: problems.append(error))
    page.on("console", lambda message: message.type == "error" and problems.append(message.text))
    page.on(
        "request",
        lambda request: request.url.startswith(("file:", "data:", "blob:")) or problems.append(request.url),
    )
    page.on(
        "dialog",
        lambda dialog: dialog.accept() if dialog.type == "beforeunload" else problems.append(dialog.message),
    )
    page.goto((results / "report.html").as_uri())
    yield page
    context.close()
    assert problems == []


def paths(page):
    return page.locator("main .path").all_text_contents()


def test_the_order_tabs_and_filters(page, results):
    rows = table(results / "scores.csv")
    assert paths(page) == [row["path"].removeprefix("./") for row in rows[:40]]
    page.click("#next")
    assert len(paths(page)) == 12
    page.get_by_role("button", name="Errors").click()
    assert paths(page) == ["broken.png"] and "damaged" in page.inner_text("main .reason")
    page.get_by_role("button", name="Audit").click()
    assert len(paths(page)) == 30 and set(page.locator("main .status").all_text_contents()) == {"● ok"}
    page.get_by_role("button", name="All").click()
    page.select_option("#sort", "Path")
    page.fill("#search", "P1")
    assert paths(page)[:3] == ["p1.png", "p10.png", "p11.png"]


def test_a_hostile_name_stays_text_and_its_overlays_show(page):
    page.fill("#search", "onerror")
    assert paths(page) == [HOSTILE]
    page.click("main .picture")
    page.wait_for_selector("dialog .mask")
    page.evaluate("Promise.all([...document.querySelectorAll('dialog img')].map(image => image.decode()))")

    def tints():
        shot = np.asarray(
            Image.open(io.BytesIO(page.locator("dialog .picture").screenshot())).convert("RGB"), int
        )
        bluer = shot[..., 2] - shot[..., 0]
        return bool((bluer > 100).sum() > 200), bool((bluer < -60).sum() > 200), (bluer > 100).mean() < 0.02

    assert tints() == (True, True, True)
    page.keyboard.press("e")
    assert tints() == (True, False, True)
    page.keyboard.press("c")
    assert tints() == (False, False, True)


def test_keyboard_decisions_survive_a_reload_and_are_saved(page, tmp_path):
    first = paths(page)
    for key in ("a", "r", "a", "ArrowLeft", "u"):
        page.keyboard.press(key)
    page.fill("#search", "onerror")
    page.get_by_role("button", name="Reject").click()
    page.reload()
    with page.expect_download() as download:
        page.click("#save")
    download.value.save_as(tmp_path / "decisions.csv")
    saved = {row["path"]: row["decision"] for row in table(tmp_path / "decisions.csv")}
    assert saved == {first[0]: "accept", first[1]: "reject", f"./{HOSTILE}": "reject"}


def test_fifty_thousand_rows_draw_one_page(page, results, tmp_path):
    rows = (Row("lesion", 0.1, path=f"scan {index}.png", status="ok") for index in range(50_000))
    Layout(tmp_path).claim(set())
    Layout(tmp_path).clear_scratch()
    write_report(Layout(tmp_path), rows, json.loads((results / "run.json").read_text()), None)
    page.goto((tmp_path / "report.html").as_uri())
    assert page.inner_text("#page").endswith("of 50000") and page.locator("*").count() < 1000
    page.fill("#search", "scan 49999")
    assert paths(page) == ["scan 49999.png"]

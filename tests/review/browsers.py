"""Headless Chromium, and `uctk review` as a process."""

import io
import shutil
import subprocess
import sys
from contextlib import contextmanager

import numpy as np
import pytest
from PIL import Image

IS_SHOWN = "!isSaving && !audit.isBusy && (viewer.mode ? viewer.picture : list.card.picture).shownAt !== null"
GLANCE_MS = 230
"""The page takes no decision on a mask that has been on show for under 200 ms."""


def installed(*names):
    return next(filter(None, map(shutil.which, names)), None) or pytest.skip(f"{names[0]} is not installed")


@pytest.fixture(scope="module")
def playwright():
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright


@pytest.fixture(scope="module")
def chromium(playwright):
    return playwright.chromium.launch(
        executable_path=installed("chromium", "chromium-browser", "google-chrome")
    )


@contextmanager
def tabs(browser, **options):
    """Yields a function that opens a tab. No script may fail, and nothing may be asked of another host."""
    context = browser.new_context(**{"viewport": {"width": 1280, "height": 600}} | options)
    problems = []
    own = ("file:", "data:", "blob:", "http://127.0.0.1:")

    def open_tab(address):
        page = context.new_page()
        page.on("pageerror", problems.append)
        page.on("request", lambda request: request.url.startswith(own) or problems.append(request.url))
        page.on("dialog", lambda box: box.accept() if box.type == "beforeunload" else problems.append(box))
        page.goto(address)
        page.wait_for_selector("article")
        return page

    try:
        yield open_tab
    finally:
        context.close()
    assert problems == []


@pytest.fixture
def open_tab(chromium):
    with tabs(chromium) as open_tab:
        yield open_tab


@contextmanager
def serving(folder):
    """Yields the process and the address that it printed."""
    command = [sys.executable, "-m", "uctk", "review", folder, "--reviewer", "day shift"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield server, server.stdout.readline().split()[1]
        finally:
            server.terminate()
            server.communicate()


def look(page):
    """Waits until the page takes the current mask as seen."""
    page.wait_for_function(f"() => {IS_SHOWN}")
    page.wait_for_timeout(GLANCE_MS)


def press(page, *keys):
    for key in keys:
        look(page)
        page.keyboard.press(key)
    page.wait_for_function("() => !isSaving")


def search(page, text):
    page.fill("#search", text)
    page.locator("#search").blur()


def paths(page):
    return page.locator("main .path").all_text_contents()


def shown_decisions(page):
    pairs = zip(paths(page), page.locator("main .decision").all_text_contents(), strict=True)
    return {path: decision.split()[-1].lower() for path, decision in pairs if decision}


def overlays(page):
    """Which overlays colour the picture in the viewer, and the pixels of the outline."""
    look(page)
    return overlays_in(page.locator("#stage").screenshot())


def overlays_in(png):
    shot = Image.open(io.BytesIO(png)).convert("RGB")
    red, green, blue = np.asarray(shot, int).transpose(2, 0, 1)
    tints = {
        "outline": blue - red > 150,
        "doubt": red - blue > 40,
        "truth": (red - green > 100) & (blue > 150),
    }
    assert tints["outline"].mean() < 0.03
    return {name for name, tint in tints.items() if tint.sum() > 200}, tints["outline"]

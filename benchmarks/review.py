"""Times `uctk review` on 50,000 rows: until the server is ready, and from a key to the next mask.

    python benchmarks/review.py FOLDER

FOLDER is filled at the first run. The pictures that come on show are 856x606, and the others are tiny,
so that scoring them takes minutes.
"""

import shutil
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import cv2
import numpy as np
from playwright.sync_api import Page, sync_playwright

import uctk
from uctk.core.pictures import write_image
from uctk.data.simulate import phantom
from uctk.review.draws import Draws
from uctk.review.ladder import GOOD, UNKNOWN
from uctk.review.store import STORE
from uctk.settings import OutputSettings

ROWS = 50_000
KEYS = 40
SIZE = (856, 606)
LOOKING_MS = 500
SEED = 0

# The second animation frame begins once the one that holds the new mask has been drawn.
TIME_KEYS = """() => {
  window.times = [];
  addEventListener("keydown", (event) => { window.pressedAt = event.timeStamp; }, true);
  new MutationObserver(() => requestAnimationFrame(() => requestAnimationFrame(() => {
    times.push([performance.now() - pressedAt, viewer.picture.images.scan.naturalWidth]);
  }))).observe(viewer.picture.layers.mask, { childList: true });
}"""


def audited_ranks() -> set[int]:
    """Those that the first audit with SEED draws if every mask is accepted."""
    draws = Draws.plan(ROWS, 0, 0.1, 200, SEED + 1)
    verdicts = np.full(ROWS, UNKNOWN)
    while waiting := draws.draw(verdicts, 4):
        verdicts[waiting[0]] = GOOD
    return set(draws.drawn)


def make_archive(folder: Path) -> None:
    on_show = audited_ranks() | set(range(ROWS - 2 * KEYS, ROWS))
    for name in ("in", "predictions"):
        (folder / name).mkdir(parents=True, exist_ok=True)
    for rank in range(ROWS):
        if rank in on_show:
            image, mask = (cv2.resize(part, SIZE) for part in phantom(rank))
            mask[300:310, 400:410] = 1
        else:
            image, mask = np.full((8, 8), rank % 256, np.uint8), np.eye(8)
        write_image(folder / f"in/{rank:05d}.png", image)
        sureness = 0.99 - 0.4 * rank / ROWS
        np.save(folder / f"predictions/{rank:05d}.npy", (mask > 0) * np.float32(sureness))
    outputs = OutputSettings(report=False)
    uctk.score_folder(folder / "in", folder / "out", predictions=folder / "predictions", outputs=outputs)


@contextmanager
def serving(out: Path) -> Iterator[str]:
    command = [sys.executable, "-m", "uctk", "review", str(out)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout
            yield server.stdout.readline().split()[1]
        finally:
            server.kill()  # It need not rewrite the tables.


def time_start(out: Path) -> None:
    ready, answered = [], []
    for _ in range(5):
        started = time.perf_counter()
        with serving(out) as address:
            ready.append(time.perf_counter() - started)
            urllib.request.build_opener(urllib.request.ProxyHandler({})).open(address).read()
            answered.append(time.perf_counter() - started)
    print(f"Ready after {np.median(ready):.2f} s, whole page sent after {np.median(answered):.2f} s")


def time_keys(page: Page, name: str) -> None:
    page.wait_for_function("() => viewer.picture.shownAt !== null")
    page.evaluate(TIME_KEYS)
    for pressed in range(1, KEYS + 1):
        page.wait_for_timeout(LOOKING_MS)
        page.keyboard.press("a")
        page.wait_for_function("count => times.length >= count", arg=pressed, polling=200)
    times, widths = np.array(page.evaluate("times")).T
    assert (widths == SIZE[0]).all()
    median, high = np.percentile(times, (50, 95))
    print(f"{name}: median {median:.0f} ms, 95th percentile {high:.0f}, slowest {times.max():.0f}")


def main() -> None:
    folder = Path(sys.argv[1])
    out = folder / "out"
    if not (out / "run.json").exists():
        make_archive(folder)
    (out / STORE).unlink(missing_ok=True)
    time_start(out)
    with serving(out) as address, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1280, "height": 720})
        started = time.perf_counter()
        page.goto(address)
        page.wait_for_function("() => list.card?.picture.images")
        print(f"First cards after {time.perf_counter() - started:.2f} s")
        page.keyboard.press("Enter")
        time_keys(page, "Key to next mask")
        page.reload()
        page.wait_for_selector("article")
        page.evaluate("seed => ask('audit', {}, JSON.stringify({ seed }))", SEED)
        page.click("#audit-button")
        time_keys(page, "Key to next mask in an audit")


if __name__ == "__main__":
    main()

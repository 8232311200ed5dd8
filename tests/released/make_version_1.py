"""Makes version-1.tar.xz: one tiny sample of each thing that users store, from simulated images.

It runs in a checkout of the release, commit bc3cd8a, and needs Chromium:

    PYTHONPATH=. python make_version_1.py version-1.tar.xz
"""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import tarfile
from pathlib import Path

import uctk

# isort: split
from playwright.sync_api import sync_playwright

from tests.support import cli, small_phantom, write_dicom, write_phantoms, write_video
from uctk.settings import RetrainSettings, TrainSettings

ROOT = Path("/tmp/uctk-sample")
NETWORK = {
    "encoder": "tu-test_efficientnet",
    "encoder_weights": "none",
    "decoder_channels": (16, 8, 8, 8, 8),
    "size": (64,),
    "learning_rate": 1e-2,
}
KILLED_AFTER_FOUR_INPUTS = """
import os, signal, uctk
from uctk.score import journal
journal._COMMIT_SECONDS = 0
def progress(step, done, total):
    if done == 4:
        os.kill(os.getpid(), signal.SIGKILL)
uctk.score_folder("archive", "half-finished", "calibrated.onnx", progress=progress)
"""


def make_inputs():
    write_phantoms(Path("training"), range(200, 240))
    write_phantoms(Path("calibration"), range(400, 520))
    write_phantoms(Path("archive/stills"), range(12))
    write_video(Path("archive/clip.avi"), [small_phantom(seed)[0] for seed in (21, 22, 23)])
    write_dicom(Path("archive/scan.dcm"), small_phantom(25)[0], PatientName="", PatientID="1")
    for path in Path().rglob("*"):
        os.utime(path, (1_700_000_000, 1_700_000_000))  # An archive keeps whole seconds exactly.


def make_runs():
    settings = TrainSettings(**NETWORK, epochs=40, classes=("lesion",), buffer_size=6)
    uctk.train_model("training", "run", settings)

    def stop(step, done, total):
        if step == "training" and done > total / 2:
            raise KeyboardInterrupt

    with contextlib.suppress(KeyboardInterrupt):
        uctk.train_model("training", "stopped-run", TrainSettings(**NETWORK, epochs=2), progress=stop)
    cli("calibrate", "calibration", "--model", "run/model.onnx", "--risk", 0.2, "-o", "calibrated.onnx")
    shutil.rmtree("calibration")


def make_results():
    cli("score", "archive", "--model", "calibrated.onnx", "-o", "finished")
    assert subprocess.run([sys.executable, "-c", KILLED_AFTER_FOUR_INPUTS]).returncode == -signal.SIGKILL
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.goto((ROOT / "finished/report.html").as_uri())
        for key in "raraaara":
            page.keyboard.press(key)
        with page.expect_download() as download:
            page.click("#save")
        download.value.save_as("decisions.csv")


def make_project():
    cli("annotate", "start", "project", "training", "--classes", "lesion")
    cli("annotate", "propose", "project", "--size", 10, "--to", "coco", "--model", "run/model.onnx")
    batch = sorted(os.listdir("project/rounds/001/batch/images/default"))
    Path("batch.csv").write_text("\n".join(["path", *batch]))
    cli("convert", "training", "--files", "batch.csv", "--classes", "lesion", "--to", "coco", "-o", "a.json")
    cli("annotate", "import", "project", "a.json")
    uctk.retrain("project", RetrainSettings(**NETWORK, epochs=2, init="run", flips=False))
    cli("annotate", "propose", "project", "--size", 4, "--to", "cvat")
    cli("annotate", "export", "project", "--to", "coco", "-o", "project-labels")
    os.remove("batch.csv")
    os.remove("a.json")


def without_owner(member):
    return member.replace(uid=0, gid=0, uname="", gname="", deep=False)


def main(output):
    output = Path(output).absolute()
    ROOT.mkdir()
    with contextlib.chdir(ROOT):
        make_inputs()
        make_runs()
        make_results()
        make_project()
    with tarfile.open(output, "w:xz", preset=9) as archive:
        archive.add(ROOT, ".", filter=without_owner)
    shutil.rmtree(ROOT)


if __name__ == "__main__":
    main(sys.argv[1])

import errno
import json
import random
import shutil
import signal
import subprocess
import sys

import pytest

import uctk
from tests.score.victim import VICTIM, victim
from tests.support import cli, outputs, save, small_phantom, table, write_phantoms, write_video
from uctk.core import files
from uctk.score.output import open_output


@pytest.fixture
def archive(tmp_path):
    write_phantoms(tmp_path / "in/stills", range(10))
    write_video(tmp_path / "in/clip.avi", [small_phantom(seed)[0] for seed in range(6)])
    (tmp_path / "in/broken.png").write_bytes(b"no")
    return tmp_path / "in"


def test_a_run_killed_at_any_moment_ends_like_an_unbroken_one(model, archive, tmp_path):
    command = ["score", archive, "--model", model, "--device", "cpu", "-o"]
    events = int(victim(-1, 0, *command, tmp_path / "whole").stdout.splitlines()[-1])
    expected = outputs(tmp_path / "whole")
    for moment in random.Random(0).sample(
        range(events - 30), 20
    ):  # Commits are timed, so their number varies.
        out = tmp_path / f"killed-{moment}"
        assert victim(moment, signal.SIGKILL, *command, out).returncode == -signal.SIGKILL
        assert outputs(out).items() <= expected.items(), "a half-written file is in view"
        cli(*command, out, code=1)
        assert outputs(out) == expected


def test_ctrl_c_stops_cleanly(model, archive, tmp_path):
    # A shell's background jobs start with Ctrl-C ignored.
    script = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"
    script += VICTIM.replace("database.set_trace_callback(tick)", "pass")
    command = ["score", archive, "--model", model, "-o", tmp_path / "out"]
    stopped = subprocess.run(
        [sys.executable, "-c", script, "30", "2", *map(str, command)], capture_output=True, text=True
    )
    assert stopped.returncode == 130 and "Traceback" not in stopped.stderr
    cli(*command, code=1)
    assert len(table(tmp_path / "out/scores.csv")) == 17


def test_a_full_disk_stops_the_run_and_loses_nothing(model, archive, tmp_path, monkeypatch):
    command, written, write = ["score", archive, "--model", model, "-o"], [], files.Path.write_bytes
    cli(*command, tmp_path / "whole", code=1)

    def filling(path, data):
        written.append(path)
        if len(written) > 25:
            write(path, bytes(data)[:10])
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(path, data)

    with monkeypatch.context() as patch:
        patch.setattr(files.Path, "write_bytes", filling)
        assert "Make room" in cli(*command, tmp_path / "out", code=2)
    cli(*command, tmp_path / "out", code=1)
    assert outputs(tmp_path / "out") == outputs(tmp_path / "whole")


def test_only_what_changed_is_scored_again(model, archive, tmp_path):
    out = tmp_path / "out"
    uctk.score_folder(archive, out, model)
    save(archive / "stills/p1.png", small_phantom(50)[0])
    save(archive / "broken.png", small_phantom(51)[0])
    save(archive / "new.png", small_phantom(52)[0])
    write_video(archive / "clip.avi", [small_phantom(seed)[0] for seed in range(3)])
    for name in ("p2.png", "p2_mask.png"):
        (archive / "stills" / name).unlink()
    (out / "masks/stills/p3.png.png").unlink()
    assert uctk.score_folder(archive, out, model).run["scored_now"] == 5
    uctk.score_folder(archive, tmp_path / "fresh", model)
    fresh, resumed = outputs(tmp_path / "fresh"), outputs(out)
    assert fresh.items() <= resumed.items() and all(
        "p2.png" in name for name in resumed.keys() - fresh.keys()
    )
    assert "masks/stills/p2.png.png" in resumed
    cli("score", archive, "--model", model, "-o", out, "--overwrite")
    assert outputs(out) == fresh


def test_scoring_one_file_keeps_the_results_of_the_others(model, phantoms, tmp_path):
    cli("score", phantoms, "--model", model, "-o", tmp_path)
    before = outputs(tmp_path)
    assert "11 earlier input(s)" in cli("score", phantoms / "p1.png", "--model", model, "-o", tmp_path)
    assert len(table(tmp_path / "scores.csv")) == 1
    assert uctk.score_folder(phantoms, tmp_path, model).run["scored_now"] == 0 and outputs(tmp_path) == before


def test_other_settings_never_mix(model, calibrated, phantoms, tmp_path):
    out, other = tmp_path / "out", shutil.copytree(phantoms, tmp_path / "other")
    cli("score", phantoms, "--model", model, "-o", out)
    before = outputs(out)
    for arguments, cause in (
        ([phantoms, "--model", calibrated], "model"),
        ([phantoms, "--model", model, "--passes", 3], "passes"),
        ([other, "--model", model], "input"),
    ):
        assert f"another {cause}" in cli("score", *arguments, "-o", out, code=2)
    assert outputs(out) == before
    for folder in (out, tmp_path / "fresh"):
        cli("score", phantoms, "--model", model, "--passes", 3, "--no-report", "--overwrite", "-o", folder)
    assert outputs(out) == outputs(tmp_path / "fresh")


def test_two_runs_cannot_share_a_folder(model, phantoms, tmp_path):
    with open_output(tmp_path):
        assert "Another run" in cli("score", phantoms, "--model", model, "-o", tmp_path, code=2)
    cli("score", phantoms, "--model", model, "-o", tmp_path)
    assert json.loads((tmp_path / "run.json").read_text())["inputs"] == 12

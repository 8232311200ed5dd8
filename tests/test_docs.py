"""The manual's commands and links."""

import re
import shlex
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import uctk
from tests.support import ENCODER, ROOT, cli, write_phantoms
from uctk.cli import main
from uctk.data.annotations.write import write_labels
from uctk.inference.backends.gpu import find_gpu

PAGES = [ROOT / "README.md", ROOT / "export/README.md", *sorted((ROOT / "docs").glob("*.md"))]
TUTORIAL = ROOT / "docs/tutorial.md"
# Commands run as typed, with their real defaults. These only bound how long they train or time, and keep
# training from a download. Of an option that is given twice, the last counts.
SHORTER = {
    "train": ["--epochs", 1, "--encoder-weights", "none"],
    "annotate retrain": ["--epochs", 1, "--encoder-weights", "none"],
    "adapt": ["--epochs", 1],
    "bench": ["--seconds", 0.01],
}


def blocks(page):
    return re.findall(r"```(sh|python)\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def commands(text):
    return re.findall(r"^uctk (.*)$", text, re.MULTILINE)


def commands_of(page):
    return [line for language, text in blocks(page) if language == "sh" for line in commands(text)]


def run(line):
    # An encoder's name describes the reader's own checkpoint, which here is a tiny one.
    name, *arguments = shlex.split(re.sub(r"--encoder \S+", f"--encoder {ENCODER}", line), comments=True)
    needs_gpu = name == "engine" or "tensorrt" in arguments
    if name == "review" or (needs_gpu and find_gpu() is None):  # The server has its own tests.
        assert main.commands[name].make_context(name, arguments).params
        return ""
    more = next((options for start, options in SHORTER.items() if line.startswith(start)), [])
    said = cli(name, *arguments, *more)
    assert said
    return said


@pytest.fixture(scope="module")
def files(tmp_path_factory, trained):
    """What the manual takes its reader to have."""
    root = tmp_path_factory.mktemp("manual")
    for name in ("labelled", "scans", "thyroid", "breast", "junior", "senior"):
        write_phantoms(root / name, range(40, 64))
    write_phantoms(root / "archive", range(40, 250))
    shutil.copytree(trained, root / "trained")
    shutil.copy(trained / "model.onnx", root)
    torch.save(load_file(trained / "checkpoint.safetensors"), root / "unet.pth")
    labels = uctk.read_labels(root / "labelled", classes=["4A"])
    labels.images = labels.images[:12]
    write_labels(labels, root / "corrected", "cvat")
    shutil.make_archive(root / "corrected", "zip", root / "corrected")
    model = uctk.load(root / "model.onnx")
    for fold, power in (("fold-0", 1), ("fold-1", 1.5)):
        (root / fold).mkdir()
        for seed in range(40, 64):
            np.save(
                root / fold / f"p{seed}.npy",
                model.predict(root / f"scans/p{seed}.png").probabilities[1] ** power,
            )
    return root


@pytest.mark.parametrize(
    "page", [page for page in PAGES if commands_of(page) and page != TUTORIAL], ids=lambda page: page.name
)
def test_the_commands_run(page, files, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(files, tmp_path / "work"))
    if not any(line.startswith("train") for line in commands_of(page)):
        (tmp_path / "work/trained").rename("run")
    if any(re.match(r"export .* -o model.onnx", line) for line in commands_of(page)):
        (tmp_path / "work/model.onnx").unlink()
    for line in commands_of(page):
        run(line)


def test_the_tutorial_leads_to_a_certified_set(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    said = ""
    for language, text in blocks(TUTORIAL):
        if language == "python":
            exec(text, {})
        else:
            said += "".join(map(run, commands(text)))
    certified = int(re.search(r"at most 10% of these (\d+) masks would be rejected", said)[1])
    accepted, to_fix = (uctk.read_labels(name).images for name in ("accepted", "to-fix"))
    assert 60 <= certified <= len(accepted) and to_fix
    assert not {image.name for image in accepted} & {image.name for image in to_fix}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, heading in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)", page.read_text(encoding="utf-8")):
        path = page.parent / target if target else page
        assert path.exists(), target
        if heading:
            titles = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE)
            assert heading in [title.lower().replace(" ", "-") for title in titles]


def test_the_python_example_runs(model, phantoms, tmp_path, monkeypatch, capsys):
    (tmp_path / "model.onnx").symlink_to(model)
    (tmp_path / "scans").symlink_to(phantoms)
    monkeypatch.chdir(tmp_path)
    page = (ROOT / "docs/scoring.md").read_text(encoding="utf-8")
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], {})
    assert "(2, 96, 112)" in capsys.readouterr().out

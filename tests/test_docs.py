"""The manual's commands and links."""

import re
import shlex
import shutil

import pytest
import torch
from safetensors.torch import load_file

import uctk
from tests.support import ENCODER, ROOT, cli, write_phantoms
from uctk.cli import main
from uctk.data.annotations.write import write_labels
from uctk.inference.backends.gpu import find_gpu

PAGES = [ROOT / "README.md", ROOT / "export/README.md", *sorted((ROOT / "docs").glob("*.md"))]
NETWORK = ["--encoder", ENCODER, "--size", 64]
TRAINING = [*NETWORK, "--encoder-weights", "none", "--decoder-channels", "16,8,8,8,8", "--epochs", 1]
# Added to a command, so that it takes seconds. Of an option that is given twice, the last counts.
SMALLER = {
    "export unet.pth": NETWORK,
    "train": [*TRAINING, "--no-flips"],
    "adapt": ["--epochs", 1, "--no-flips"],
    "annotate retrain": [*TRAINING, "--no-flips"],
    "annotate propose": ["--size", 3],
    "bench": ["--no-baselines", "--no-folder", "--seconds", 0.01],
}


def commands(page):
    blocks = re.findall(r"```sh\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)
    return re.findall(r"^uctk (.*)$", "\n".join(blocks), re.MULTILINE)


@pytest.fixture(scope="module")
def files(tmp_path_factory, trained):
    """What the manual takes its reader to have."""
    root = tmp_path_factory.mktemp("manual")
    for name in ("labelled", "scans", "archive", "thyroid", "breast", "junior", "senior"):
        write_phantoms(root / name, range(40, 64))
    shutil.copytree(trained, root / "trained")
    shutil.copy(trained / "model.onnx", root)
    torch.save(load_file(trained / "checkpoint.safetensors"), root / "unet.pth")
    labels = uctk.read_labels(root / "labelled", classes=["4A"])
    labels.images = labels.images[:12]
    write_labels(labels, root / "corrected", "cvat")
    shutil.make_archive(root / "corrected", "zip", root / "corrected")
    return root


@pytest.mark.parametrize("page", list(filter(commands, PAGES)), ids=lambda page: page.name)
def test_the_commands_run(page, files, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(files, tmp_path / "work"))
    if not any(line.startswith("train") for line in commands(page)):
        (tmp_path / "work/trained").rename("run")
    for line in commands(page):
        name, *arguments = shlex.split(line, comments=True)
        if (name == "engine" or "tensorrt" in arguments) and find_gpu() is None:
            assert main.commands[name].make_context(name, arguments).params
        else:
            more = next((options for start, options in SMALLER.items() if line.startswith(start)), [])
            assert cli(name, *arguments, *more)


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

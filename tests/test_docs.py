"""The manual's commands and links."""

import re
import shlex

import pytest

from tests.support import ROOT
from uctk.cli import main

PAGES = [ROOT / "README.md", ROOT / "export/README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_parse_and_links_lead_somewhere(page):
    text = page.read_text(encoding="utf-8")
    for line in re.findall(
        r"^uctk ([a-z]+ .*)$", "\n".join(re.findall(r"```sh\n(.*?)```", text, re.DOTALL)), re.MULTILINE
    ):
        name, *arguments = shlex.split(line, comments=True)
        assert main.commands[name].make_context(name, arguments).params
    for target in re.findall(r"\]\((?!http)([^)#]+)", text):
        assert (page.parent / target).exists(), target


def test_the_python_example_runs(model, phantoms, tmp_path, monkeypatch, capsys):
    (tmp_path / "model.onnx").symlink_to(model)
    (tmp_path / "scans").symlink_to(phantoms)
    monkeypatch.chdir(tmp_path)
    exec(
        re.search(r"```python\n(.*?)```", (ROOT / "docs/scoring.md").read_text(encoding="utf-8"), re.DOTALL)[
            1
        ],
        {},
    )
    assert "(2, 96, 112)" in capsys.readouterr().out

import json
import sqlite3
import tarfile
from contextlib import closing
from pathlib import Path

import pytest

MADE_IN = "/tmp/uctk-sample"


@pytest.fixture
def version_1(tmp_path, monkeypatch):
    """The working folder, holding what the first release stored, as if it had been made there."""
    root = tmp_path.resolve()
    with tarfile.open(Path(__file__).with_name("version-1.tar.xz")) as archive:
        archive.extractall(root, filter="data")
    quoted_root = json.dumps(str(root))[1:-1]
    for path in [*root.rglob("*.json"), *root.rglob("*.toml")]:
        if MADE_IN in path.read_text():
            path.write_text(path.read_text().replace(MADE_IN, quoted_root))
    for path in root.rglob("journal.sqlite"):
        with closing(sqlite3.connect(path)) as journal, journal:
            journal.execute("UPDATE notes SET value = replace(value, ?, ?)", (MADE_IN, quoted_root))
    monkeypatch.chdir(root)
    return root

import subprocess
import sys

import pytest

from uctk import UctkError
from uctk.core.files import new_folder
from uctk.core.output_file import check_output, output_file
from uctk.core.ownership import Ledger, OwnedFolder


@pytest.fixture
def folder(tmp_path):
    with OwnedFolder(tmp_path) as owned:
        owned.write_bytes("tables/a.csv", b"first version")
        yield owned


def contents(root):
    return {path.name: path.read_bytes() for path in (root / "tables").iterdir()}


def test_its_own_file_is_replaced_and_removed_with_its_empty_folder(folder, tmp_path):
    folder.write_bytes("tables/a.csv", b"second")
    assert contents(tmp_path) == {"a.csv": b"second"}
    assert folder.remove("tables/a.csv")
    assert not (tmp_path / "tables").exists()


def test_an_edit_of_the_same_size_is_kept_and_a_new_version_goes_beside_it(folder, tmp_path):
    (tmp_path / "tables/a.csv").write_bytes(b"first VERSION")
    folder.write_bytes("tables/a.csv", b"first version")
    assert contents(tmp_path) == {"a.csv": b"first VERSION"}
    (tmp_path / "tables/a.new.csv").write_bytes(b"also mine")
    folder.write_bytes("tables/a.csv", b"second")
    assert not folder.remove("tables/a.csv")
    assert not folder.remove("tables/a.new.csv")
    assert contents(tmp_path) == {
        "a.csv": b"first VERSION",
        "a.new.csv": b"also mine",
        "a.new-2.csv": b"second",
    }
    with Ledger(tmp_path) as ledger:
        states = [ledger.state(f"tables/a{mark}.csv") for mark in ("", ".new", ".new-2", ".absent")]
    assert states == ["changed", "foreign", "intact", "missing"]


@pytest.mark.parametrize("left", [b"", b"first", bytes(13)])
def test_what_a_power_cut_leaves_is_made_again(folder, tmp_path, left):
    (tmp_path / "tables/a.csv").write_bytes(left)
    folder.write_bytes("tables/a.csv", b"first version")
    assert contents(tmp_path) == {"a.csv": b"first version"}


def test_a_users_link_is_neither_followed_nor_replaced(folder, tmp_path):
    (tmp_path / "tables/a.csv").rename(tmp_path / "moved.csv")
    (tmp_path / "tables/a.csv").symlink_to(tmp_path / "moved.csv")
    folder.write_bytes("tables/a.csv", b"second")
    assert not folder.remove("tables/a.csv")
    assert (tmp_path / "tables/a.csv").is_symlink()
    assert (tmp_path / "moved.csv").read_bytes() == b"first version"


def test_a_lone_output_replaces_only_what_its_command_wrote(tmp_path):
    path = tmp_path / "pairs.csv"
    for content in (b"one", b"two"):
        with output_file(path, "duplicates"):
            path.write_bytes(content)
    with pytest.raises(UctkError, match="already exists"):
        check_output(path, ".csv", "another")
    path.write_bytes(b"my notes")
    with pytest.raises(UctkError, match="already exists"):
        check_output(path, ".csv", "duplicates")


def test_the_partial_folder_of_a_killed_command_goes_and_a_live_one_stays(tmp_path):
    killed = "import os, sys, pathlib; from uctk.core.files import new_folder\n"
    killed += "with new_folder(pathlib.Path(sys.argv[1])): os._exit(9)"
    assert subprocess.run([sys.executable, "-c", killed, tmp_path / "a"]).returncode == 9
    assert len(list(tmp_path.iterdir())) == 1
    with new_folder(tmp_path / "a") as first:
        with new_folder(tmp_path / "b"):
            pass
        (first / "file").touch()
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["a", "b", "file"]

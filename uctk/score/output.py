"""Opens OUT: its journal, which locks it, and the record of the files that uctk wrote there."""

import contextlib
import json
import sqlite3
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from uctk.core.errors import UctkError, some
from uctk.core.files import STATE_FOLDER, encode_json, is_damaged
from uctk.core.ownership import LEDGER, OwnedFolder
from uctk.core.versions import check_version
from uctk.score.journal import FORMAT_VERSION, SCHEMA, Journal
from uctk.score.layout import JOURNAL, RESULT_FOLDERS, SUMMARIES, SUMMARY_FILES

_OTHER_USES = {f"{STATE_FOLDER}/training.json": "a training run", "project.json": "a labelling project"}


@dataclass(frozen=True)
class Output:
    root: Path
    journal: Journal
    files: OwnedFolder
    kept: set[str] = field(default_factory=set)
    """The results met so far that the user has changed."""

    def remove(self, source: str) -> None:
        """Delete what was made from one source, but for what the user has changed."""
        self.kept.update(name for name in self.files.names(source) if not self.files.remove(name))


def check_usable(root: Path, input_folders: Iterable[Path]) -> None:
    """Refuse an OUT whose results would lie among the inputs, or among things that are not results."""
    for path in input_folders:
        for folder in RESULT_FOLDERS:
            if path.resolve().is_relative_to((root / folder).resolve()):
                raise UctkError(f"{path} lies in {root / folder}, where results go. Choose another OUT.")
    if root.is_file():
        raise UctkError(f"{root} is a file. OUT must be a folder.")
    if (root / JOURNAL).exists():
        return
    for mark, use in _OTHER_USES.items():
        if (root / STATE_FOLDER).is_dir() and (root / mark).exists():
            raise UctkError(f"{root} is {use}. Choose another OUT.")
    taken = [name for name in (*RESULT_FOLDERS, *SUMMARY_FILES) if (root / name).exists()]
    if taken and not (root / LEDGER).exists():
        raise UctkError(f"{root} already has {some(taken)}, which uctk did not write. Choose another OUT.")


def _explained(error: sqlite3.Error, root: Path) -> UctkError:
    code = getattr(error, "sqlite_errorcode", 0) & 0xFF
    if code == sqlite3.SQLITE_BUSY:
        return UctkError(f"Another run is using {root}. Wait for it, or choose another OUT.")
    remedy = " Make room, then run the same command again." if code == sqlite3.SQLITE_FULL else ""
    return UctkError(f"The record of the run in {root} cannot be used: {error}.{remedy}")


def _adopt_run_record(files: OwnedFolder) -> None:
    """Without a record, other files are known by being written again the same. This one holds times."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        content = (files.root / "run.json").read_bytes()
        if "uctk" in json.loads(content)["versions"] and encode_json(json.loads(content)) == content:
            files.adopt(["run.json"], SUMMARIES)


def _bring_up_to_date(database: sqlite3.Connection, files: OwnedFolder, last_write: float) -> None:
    version = database.execute("PRAGMA user_version").fetchone()[0]
    if version:
        check_version(version, FORMAT_VERSION, files.root)
    if version == FORMAT_VERSION:
        return
    database.execute("BEGIN")
    if version == 1:
        from uctk.score.version_1 import migrate

        migrate(database, files, last_write)
    else:
        for statement in SCHEMA:
            database.execute(statement)
    files.commit()
    database.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
    database.commit()


@contextlib.contextmanager
def open_output(root: Path, repair: bool = False) -> Iterator[Output]:
    """With `repair`, a damaged journal is begun again.

    The lock is the operating system's, so it ends with the process, however that ends.
    """
    path = root / JOURNAL
    path.parent.mkdir(parents=True, exist_ok=True)
    last_write = path.stat().st_mtime if path.exists() else 0
    if path.exists() and is_damaged(path):
        if not repair:
            raise UctkError(
                f"The journal of {root} is damaged. Pass --overwrite to score the inputs again. "
                "Files that you added or changed are kept."
            )
        path.with_name(f"{path.name}-journal").unlink(missing_ok=True)
        path.unlink()
    try:
        with contextlib.closing(sqlite3.connect(path, timeout=0)) as database:
            database.executescript("PRAGMA locking_mode = EXCLUSIVE; BEGIN EXCLUSIVE; COMMIT;")
            with OwnedFolder(root) as files:
                if files.is_new:
                    _adopt_run_record(files)
                _bring_up_to_date(database, files, last_write)
                yield Output(root, Journal(database), files)
            database.commit()
    except sqlite3.Error as error:
        raise _explained(error, root) from error

"""Did uctk write this file, and is it still as written? Nothing else is ever deleted or replaced.

A file's size and hash are recorded before it is moved into place, so that a kill at any moment leaves
no file of uctk's that is not on record.
"""

import contextlib
import hashlib
import itertools
import logging
import os
import shutil
import sqlite3
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Literal, NamedTuple

from uctk.core.files import STATE_FOLDER, is_damaged, sha256, temporary_name
from uctk.core.versions import check_version

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
LEDGER = f"{STATE_FOLDER}/files.sqlite"
_SCHEMA = """
CREATE TABLE IF NOT EXISTS files (
    name BLOB, digest TEXT, size INTEGER, modified INTEGER, source BLOB, PRIMARY KEY (name, digest)
) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS files_of_source ON files (source);
"""

FileState = Literal["intact", "changed", "missing", "foreign"]
"""As uctk wrote it; written by uctk and changed since; not there; never written by uctk."""


class StagedFile(NamedTuple):
    """A finished file that waits in the scratch folder."""

    name: str
    """Where it belongs, from the folder's root and with forward slashes."""
    partial: str
    size: int
    digest: str
    modified: int


def scratch_folder(root: Path) -> Path:
    return root / STATE_FOLDER / "scratch"


def scratch_path(root: Path, name: str) -> Path:
    return scratch_folder(root) / temporary_name(name)


def stage_bytes(root: Path, name: str, data: bytes | memoryview) -> StagedFile:
    """Any thread or process may stage. Only `OwnedFolder.place` touches what users see."""
    partial = scratch_path(root, name)
    partial.write_bytes(data)
    digest = hashlib.sha256(data).hexdigest()
    return StagedFile(name, str(partial), len(data), digest, partial.stat().st_mtime_ns)


def stage_file(name: str, partial: Path) -> StagedFile:
    status = partial.stat()
    return StagedFile(name, str(partial), status.st_size, sha256(partial), status.st_mtime_ns)


def stage_written(root: Path, name: str, write: Callable[[Path], None]) -> StagedFile:
    """For the formats that their library writes to a path."""
    partial = scratch_path(root, name)
    write(partial)
    return stage_file(name, partial)


def _other_names(name: str) -> Iterator[str]:
    """a.new.csv, a.new-2.csv and so on."""
    folder, slash, file = name.rpartition("/")
    extension = ".nii.gz" if file.endswith(".nii.gz") else Path(file).suffix
    for number in itertools.count(1):
        mark = "new" if number == 1 else f"new-{number}"
        yield f"{folder}{slash}{file.removesuffix(extension)}.{mark}{extension}"


def _is_cut_short(path: str, whole: str) -> bool:
    """Whether a file is what a power cut leaves of `whole`: its start, or nothing but zeros."""
    if os.path.islink(path) or not os.path.isfile(path) or os.path.getsize(path) > os.path.getsize(whole):
        return False
    content = Path(path).read_bytes()
    return not content.strip(b"\0") or Path(whole).read_bytes().startswith(content)


class OwnedFolder:
    """A folder that uctk shares with its user, and the record of what uctk wrote there.

    Use it in a `with` block, from one thread. Names run from the root, with forward slashes.
    """

    def __init__(self, root: Path) -> None:
        self.root = root
        scratch_folder(root).mkdir(parents=True, exist_ok=True)
        self.is_new = not (root / LEDGER).exists()
        """Nothing was on record. The caller may `adopt` the files that it can prove to be uctk's."""
        if not self.is_new and is_damaged(root / LEDGER):
            log.warning("The record of what uctk wrote in %s is damaged, and is begun again.", root)
            (root / LEDGER).unlink()
            self.is_new = True
        self._db = sqlite3.connect(root / LEDGER, timeout=60)
        version = self._db.execute("PRAGMA user_version").fetchone()[0]
        if version:
            check_version(version, FORMAT_VERSION, root / LEDGER)
        else:
            self._db.executescript(f"BEGIN; {_SCHEMA} PRAGMA user_version = {FORMAT_VERSION}; COMMIT;")

    def __enter__(self) -> "OwnedFolder":
        return self

    def __exit__(self, *_: object) -> None:
        with contextlib.closing(self._db):
            self._db.commit()

    def commit(self) -> None:
        self._db.commit()

    def clear_scratch(self) -> None:
        """Only for the holder of the folder's lock."""
        shutil.rmtree(scratch_folder(self.root))
        scratch_folder(self.root).mkdir()

    def state(self, name: str, quick: bool = False) -> FileState:
        """With `quick`, a file whose size and time are those on record is not read. Never delete on that."""
        return _state(self._db, self.root, name, quick)

    def digest(self, name: str) -> str | None:
        """The SHA-256 of what uctk last wrote under a name."""
        query = "SELECT digest FROM files WHERE name = ? ORDER BY modified DESC"
        record = self._db.execute(query, (os.fsencode(name),)).fetchone()
        return record[0] if record else None

    def names(self, source: str | None = None) -> list[str]:
        """All names on record, or those that were made from one source."""
        if source is None:
            records = self._db.execute("SELECT DISTINCT name FROM files")
        else:
            records = self._db.execute(
                "SELECT DISTINCT name FROM files WHERE source = ?", (os.fsencode(source),)
            )
        return [os.fsdecode(name) for (name,) in records]

    def sources(self) -> list[str]:
        records = self._db.execute("SELECT DISTINCT source FROM files WHERE source != x''")
        return [os.fsdecode(source) for (source,) in records]

    def _record(self, name: str, staged: StagedFile, source: str) -> None:
        values = os.fsencode(name), staged.digest, staged.size, staged.modified, os.fsencode(source)
        self._db.execute("REPLACE INTO files VALUES (?, ?, ?, ?, ?)", values)

    def adopt(self, names: Iterable[str], source: str = "") -> None:
        """Record files, as they are now, that uctk is known to have written. Absent ones are passed over."""
        for name in names:
            if os.path.isfile(self.root / name):
                self._record(name, stage_file(name, self.root / name), source)

    def expect(self, name: str, source: str = "") -> None:
        """Record that uctk once wrote a file under this name, which has been changed since."""
        self._record(name, StagedFile(name, "", -1, "", 0), source)

    def _is_free(self, name: str, staged: StagedFile) -> bool:
        path = f"{self.root}/{name}"
        if not os.path.lexists(path):
            return True
        state = self.state(name)
        if state == "foreign":  # A file with the very same bytes loses nothing.
            return os.path.isfile(path) and not os.path.islink(path) and sha256(Path(path)) == staged.digest
        return state == "intact" or _is_cut_short(path, staged.partial)

    def _destination(self, staged: StagedFile) -> str | None:
        if self._is_free(staged.name, staged):
            return staged.name
        if self.digest(staged.name) == staged.digest:
            return None  # The user's file was made from this very content.
        return next(name for name in _other_names(staged.name) if self._is_free(name, staged))

    def place(self, files: Sequence[tuple[StagedFile, str]]) -> list[str | OSError | None]:
        """Move staged files, each with the name of its source, into view.

        Gives the name that each got, or the error of its move. Where a file of the user's is in the way,
        the new one goes beside it as NAME.new.EXT, or nowhere (None) if the user's is an edit of it.
        """
        destinations = [self._destination(staged) for staged, _ in files]
        for (staged, source), name in zip(files, destinations, strict=True):
            if name is not None:
                self._record(name, staged, source)
        self._db.commit()
        outcomes = [self._move(staged, name) for (staged, _), name in zip(files, destinations, strict=True)]
        self._db.commit()
        return outcomes

    def _move(self, staged: StagedFile, name: str | None) -> str | OSError | None:
        if name is None:
            os.unlink(staged.partial)
            return None
        path = f"{self.root}/{name}"
        try:
            if not os.path.isdir(os.path.dirname(path)):
                os.makedirs(os.path.dirname(path))
            os.replace(staged.partial, path)
        except OSError as error:
            return error
        self._db.execute(
            "DELETE FROM files WHERE name = ? AND digest != ?", (os.fsencode(name), staged.digest)
        )
        return name

    @contextmanager
    def writing(self, name: str, source: str = "", durable: bool = False) -> Iterator[Path]:
        """Yield a temporary path that becomes `name` if the block succeeds. A user's file stays."""
        partial = scratch_path(self.root, name)
        try:
            yield partial
            if durable:
                with partial.open("rb+") as file:
                    os.fsync(file.fileno())
            (outcome,) = self.place([(stage_file(name, partial), source)])
        finally:
            partial.unlink(missing_ok=True)
        if isinstance(outcome, OSError):
            raise outcome
        if outcome != name:
            beside = f" uctk's own is {outcome}." if outcome else ""
            log.warning("%s is kept: it was changed, or not written by uctk.%s", self.root / name, beside)

    def write_bytes(self, name: str, data: bytes, source: str = "") -> None:
        with self.writing(name, source) as partial:
            partial.write_bytes(data)

    def remove(self, name: str) -> bool:
        """Delete a file if it is as uctk wrote it, and the folders that this empties. Says if it is gone."""
        state = self.state(name)
        if state in ("changed", "foreign"):
            return False
        if state == "intact":
            os.unlink(self.root / name)
            with contextlib.suppress(OSError):  # The folder holds more.
                for folder in Path(name).parents[:-1]:
                    (self.root / folder).rmdir()
        self._db.execute("DELETE FROM files WHERE name = ?", (os.fsencode(name),))
        return True


def _state(ledger: sqlite3.Connection, root: Path, name: str, quick: bool) -> FileState:
    path = f"{root}/{name}"
    try:
        status = os.lstat(path)
    except OSError:
        return "missing"
    query = "SELECT size, modified, digest FROM files WHERE name = ?"
    records = ledger.execute(query, (os.fsencode(name),)).fetchall()
    if not records:
        return "foreign"
    same_size = [record for record in records if record[0] == status.st_size]
    if quick and any(modified == status.st_mtime_ns for _, modified, _ in same_size):
        return "intact"
    if not same_size or os.path.islink(path) or not os.path.isfile(path):
        return "changed"
    return "intact" if sha256(Path(path)) in (digest for _, _, digest in same_size) else "changed"


class Ledger:
    """Reads the record of a folder, and writes nothing there. Use it in a `with` block."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._db: sqlite3.Connection | None = None
        with contextlib.suppress(sqlite3.Error):  # There is none, or it is damaged.
            database = sqlite3.connect(f"{(root / LEDGER).absolute().as_uri()}?mode=rw", uri=True, timeout=60)
            database.execute("SELECT 1 FROM files LIMIT 1")
            self._db = database

    def __enter__(self) -> "Ledger":
        return self

    def __exit__(self, *_: object) -> None:
        if self._db:
            self._db.close()

    @property
    def exists(self) -> bool:
        """Folders of the first release have no record."""
        return self._db is not None

    def state(self, name: str) -> FileState:
        return _state(self._db, self._root, name, quick=True) if self._db else "foreign"

    def written_at(self, name: str) -> int | None:
        """When uctk last wrote a file of this name, in nanoseconds."""
        query = "SELECT max(modified) FROM files WHERE name = ?"
        return self._db.execute(query, (os.fsencode(name),)).fetchone()[0] if self._db else None

    def wrote(self, name: str) -> bool:
        """Whether uctk wrote a file of this name, whatever has become of it."""
        query = "SELECT 1 FROM files WHERE name = ?"
        return bool(self._db and self._db.execute(query, (os.fsencode(name),)).fetchone())

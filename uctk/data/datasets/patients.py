"""Which patient is this? One answer for splitting, proposing, calibrating and bootstrapping.

A patient's ID stays in memory. Only group numbers may be stored.
"""

import re
import unicodedata
from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path

import numpy as np

from uctk.core.errors import InputError, UctkError, some
from uctk.core.parallel import Progress, silent
from uctk.core.records import Array
from uctk.data.datasets.duplicates import SIGNATURE_LENGTH, read_signatures, similarity_blocks
from uctk.data.datasets.item import Item
from uctk.data.readers.scan import Scan
from uctk.data.readers.scans import format_of, open_scan
from uctk.data.tables import read_by_path
from uctk.settings import GroupSettings

_VOLUME_PHASE = re.compile(r"(.+)_frame\d+\.nii(?:\.gz)?")


def named_patients(names: list[str], settings: GroupSettings, root: Path | None = None) -> list[str] | None:
    """Each path's patient by the user's table or pattern. None if there is neither."""
    if settings.groups and settings.group_pattern:
        raise UctkError("Give either groups or group-pattern, not both.")
    if settings.groups:
        patients = read_by_path(
            Path(settings.groups), names, settings.group_column, root=root, other_rows=True
        )
    elif settings.group_pattern:
        try:
            pattern = re.compile(settings.group_pattern)
        except re.error as error:
            raise UctkError(f"group-pattern is not a regular expression: {error}") from error
        matches = {name: pattern.search(name) for name in names}
        patients = {name: match[min(pattern.groups, 1)] for name, match in matches.items() if match}
    else:
        return None
    if missing := [name for name in names if not patients.get(name)]:
        raise UctkError(f"{settings.groups or 'group-pattern'} gives no patient for {some(missing)}.")
    # Spreadsheets turn 007 into 7, and people mix cases. Joining too much cannot leak.
    return [unicodedata.normalize("NFKC", patients[name]).casefold().lstrip("0") or "0" for name in names]


class Patients:
    """By the user's table or pattern, or else by DICOM's Patient ID or a volume's name.

    Making it checks the table or pattern and opens no image. It is safe to share between threads.
    """

    def __init__(self, items: Sequence[Item], settings: GroupSettings = GroupSettings()) -> None:
        names = [item.name for item in items]
        self._one_per_patient = settings.one_per_patient
        named = named_patients(names, settings, items[0].root if items else None)
        self._by_name: dict[str, str | None] = dict(zip(names, named, strict=True)) if named else {}

    def _stated(self, item: Item, scan: Scan | None) -> str | None:
        if phase := _VOLUME_PHASE.fullmatch(item.name):
            return phase[1]
        if scan is None and format_of(item.name) == "dicom":
            try:
                scan = open_scan(item)
            except InputError:
                return None
        return scan.patient if scan else None

    def _lookup(self, item: Item, scan: Scan | None) -> str | None:
        if item.name not in self._by_name:
            self._by_name[item.name] = self._stated(item, scan)
        return self._by_name[item.name]

    def of(self, item: Item, scan: Scan | None = None) -> str:
        """A key that one patient's files share. An open `scan` saves reading a DICOM header."""
        patient = self._lookup(item, scan)
        return f"file {item.name}" if patient is None else f"patient {patient}"

    def is_known(self, item: Item) -> bool:
        """Whether anything says who this is. If not, `of` can only take the file for a patient."""
        return self._one_per_patient or self._lookup(item, None) is not None


def _links_to_first(keys: Sequence[Hashable]) -> Array:
    """(2, rows): each row, and the first that has its key."""
    first_row: dict[Hashable, int] = {}
    return np.array([range(len(keys)), [first_row.setdefault(key, row) for row, key in enumerate(keys)]], int)


def _components(links: Sequence[Array], count: int) -> Array:
    from scipy.sparse import coo_array, csgraph  # slow to import, and scoring imports this module

    ends = np.hstack(links)
    graph = coo_array((np.ones(ends.shape[1]), tuple(ends)), shape=(count, count))
    return csgraph.connected_components(graph, directed=False)[1]


def linked_groups(*groupings: Sequence[Hashable]) -> Array:
    """A number for each row. Rows share one if a chain of equal keys, in any of the groupings, joins them."""
    return _components([_links_to_first(keys) for keys in groupings], len(groupings[0]))


def join_groups(patients: Sequence[str], signatures: Array) -> Array:
    """A number for each row. Rows share one if a chain of patients and near-duplicates joins them."""
    from scipy.sparse import coo_array, csgraph

    links = [_links_to_first(patients)]
    # Each row is linked to the first of its cluster. The frames of a clip would make millions of pairs.
    for rows, similarity in similarity_blocks(signatures):
        near = coo_array(similarity > 0)
        near.resize((len(rows), len(rows)))
        cluster = csgraph.connected_components(near, directed=False)[1]
        links.append(np.stack([rows, rows[np.unique(cluster, return_index=True)[1]][cluster]]))
    return _components(links, len(patients))


def independent_groups(
    items: Sequence[Item],
    patients: Patients | GroupSettings | list[str],
    progress: Progress = silent,
    signatures: Mapping[str, Array] | None = None,
) -> Array:
    """`join_groups` for files. Those whose `scan_signature` is given, by name, are not decoded again."""
    if isinstance(patients, GroupSettings):
        patients = Patients(items, patients)
    keys = patients if isinstance(patients, list) else [patients.of(item) for item in items]
    given = signatures or {}
    rows = np.zeros((len(items), SIGNATURE_LENGTH), np.float16)
    missing = []
    for index, item in enumerate(items):
        if item.name in given:
            rows[index] = given[item.name]
        else:
            missing.append(index)
    rows[missing] = read_signatures([items[index] for index in missing], progress)
    return join_groups(keys, rows)

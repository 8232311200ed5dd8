"""Which inputs come from one patient, and so must stay on one side of a split."""

import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from uctk.core.errors import UctkError, some
from uctk.core.parallel import Progress, silent
from uctk.core.records import Array
from uctk.data.datasets.duplicates import _described, _near_duplicates
from uctk.data.datasets.item import Item
from uctk.data.tables import read_by_path
from uctk.settings import GroupSettings


def named_patients(names: list[str], settings: GroupSettings) -> list[str] | None:
    if settings.groups and settings.group_pattern:
        raise UctkError("Give either groups or group-pattern, not both.")
    if settings.groups:
        found, source = read_by_path(Path(settings.groups), names, settings.group_column), settings.groups
    elif settings.group_pattern:
        try:
            pattern = re.compile(settings.group_pattern)
        except re.error as error:
            raise UctkError(f"group-pattern is not a regular expression: {error}") from error
        matches = {name: pattern.search(name) for name in names}
        found = {name: match[min(pattern.groups, 1)] for name, match in matches.items() if match}
        source = "group-pattern"
    else:
        return None
    if missing := [name for name in names if not found.get(name)]:
        raise UctkError(f"{source} gives no patient for {some(missing)}.")
    # Spreadsheets turn 007 into 7, and people mix cases. Joining too much cannot leak.
    return [unicodedata.normalize("NFKC", found[name]).casefold().lstrip("0") or "0" for name in names]


def independent_groups(
    items: Sequence[Item], patients: GroupSettings | list[str], progress: Progress = silent
) -> Array:
    """A number for each item. Items share one if a chain of patients and near-duplicates joins them."""
    from scipy.sparse import coo_array, csgraph  # slow to import, and scoring imports this module

    named = (
        patients if isinstance(patients, list) else named_patients([item.name for item in items], patients)
    )
    signatures, stated = _described(items, progress)
    first: dict[object, int] = {}
    links = [
        np.array([(i, first.setdefault(patient or i, i)) for i, patient in enumerate(named or stated)]).T
    ]
    # Each row is linked to the first of its cluster. The frames of a clip would make millions of pairs.
    for rows, similarity in _near_duplicates(signatures):
        cluster = csgraph.connected_components(similarity, directed=False)[1]
        links.append(np.stack([rows, rows[np.unique(cluster, return_index=True)[1]][cluster]]))
    ends = np.hstack(links)
    graph = coo_array((np.ones(ends.shape[1]), tuple(ends)), shape=(len(items), len(items)))
    return csgraph.connected_components(graph, directed=False)[1]

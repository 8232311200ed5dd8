"""A validation split that never parts a patient or a pair of near-duplicates."""

import logging
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from pathlib import Path

import numpy as np

from uctk.core.errors import UctkError, some
from uctk.core.records import Array
from uctk.data.tables import read_by_path

log = logging.getLogger(__name__)

_SIDES = {"train": False, "training": False, "val": True, "valid": True, "validation": True}
_SMALLEST_STRATUM = 10


def read_split(
    path: Path, names: list[str], groups: Array, trained: Array | None = None, root: Path | None = None
) -> Array:
    """Whether a table holds each input out. One whose group is trained on, now or earlier, is not."""
    sides = read_by_path(path, names, "split", root=root)
    if missing := [name for name in names if name not in sides]:
        raise UctkError(f"{path} gives no side for {some(missing)}. To leave files out, use --files.")
    if unknown := sorted({side for side in sides.values() if side.lower() not in _SIDES}):
        raise UctkError(f"{path} has the split {some(unknown)}; expected train or val.")
    held = np.array([_SIDES[sides[name].lower()] for name in names])
    seen = ~held if trained is None else ~held | trained
    leaking = held & np.isin(groups, groups[seen])
    if leaking.any():
        log.warning(
            "%d validation input(s) share a patient or a scan with training, and were moved there.",
            leaking.sum(),
        )
    return np.asarray(held & ~leaking)


def validation_split(
    groups: Array,
    share: float,
    seed: int,
    *,
    strata: Sequence[Hashable] | None = None,
    trained: Array | None = None,
    validated: Array | None = None,
) -> Array:
    """Whether each input is held out: whole groups at random, about `share` of each stratum.

    A group with an input that the starting weights were `trained` on is never held out. Any other with
    one that was `validated` on before stays held out. One side is empty if there are too few groups.
    """
    strata = [None] * len(groups) if strata is None else strata
    sizes = Counter(strata)
    strata = [stratum if sizes[stratum] >= _SMALLEST_STRATUM else None for stratum in strata]
    wanted = {stratum: max(share * size, 1) for stratum, size in Counter(strata).items()}
    barred = set() if trained is None else set(groups[trained].tolist())
    members = defaultdict(list)
    for index, group in enumerate(groups.tolist()):
        if group not in barred:
            members[group].append(index)
    kept = set() if validated is None else set(groups[validated].tolist())
    shuffled = np.random.default_rng(seed).permutation(list(members)).tolist()
    held = np.zeros(len(groups), bool)
    for group in sorted(shuffled, key=lambda group: group not in kept):
        counts = Counter(strata[index] for index in members[group])
        nears_the_aim = sum(count * (2 * wanted[stratum] - count) for stratum, count in counts.items()) > 0
        if nears_the_aim or group in kept:
            held[members[group]] = True
            for stratum, count in counts.items():
                wanted[stratum] -= count
    if members and not held.any():
        held[min(members.values(), key=len)] = True
    return held

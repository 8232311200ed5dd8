"""A validation split that never parts a patient or a pair of near-duplicates."""

import logging
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np

from uctk.core.errors import UctkError, some
from uctk.core.records import Array
from uctk.data.tables import read_by_path
from uctk.settings.training import FitSettings
from uctk.train.data import Dataset

log = logging.getLogger(__name__)

_SIDES = {"train": False, "training": False, "val": True, "valid": True, "validation": True}
_SMALLEST_STRATUM = 10


def _from_table(path: Path, names: list[str], groups: Array) -> Array:
    sides = read_by_path(path, names, "split")
    if missing := [name for name in names if name not in sides]:
        raise UctkError(f"{path} gives no side for {some(missing)}. To leave files out, use --files.")
    if unknown := sorted({side for side in sides.values() if side.lower() not in _SIDES}):
        raise UctkError(f"{path} has the split {some(unknown)}; expected train or val.")
    held = np.array([_SIDES[sides[name].lower()] for name in names])
    leaking = held & np.isin(groups, groups[~held])
    if leaking.any():
        log.warning(
            "%d validation input(s) share a patient or a scan with training, and were moved there.",
            leaking.sum(),
        )
    return np.asarray(held & ~leaking)


def _at_random(strata: list[object], groups: Array, share: float, seed: int) -> Array:
    members = defaultdict(list)
    for index, group in enumerate(groups.tolist()):
        members[group].append(index)
    sizes = Counter(strata)
    strata = [stratum if sizes[stratum] >= _SMALLEST_STRATUM else None for stratum in strata]
    wanted = {stratum: max(share * size, 1) for stratum, size in Counter(strata).items()}
    held = np.zeros(len(groups), bool)
    for group in np.random.default_rng(seed).permutation(list(members)):
        own = Counter(strata[index] for index in members[group])
        if sum(count * (2 * wanted[s] - count) for s, count in own.items()) > 0:  # nearer the aim
            held[members[group]] = True
            for stratum, count in own.items():
                wanted[stratum] -= count
    if not held.any():
        held[min(members.values(), key=len)] = True
    return held


def held_out(data: Dataset, groups: Array, settings: FitSettings) -> Array:
    """Whether each item is for validation. Random splits keep the mix of folders and classes."""
    names = [item.name for item in data.items]
    if settings.split:
        held = _from_table(Path(settings.split), names, groups)
    else:
        shown = np.zeros((len(names), data.present.shape[1]), bool)
        np.logical_or.at(shown, data.owner, data.present)
        strata: list[object] = [
            (n.rpartition("/")[0], s.tobytes()) for n, s in zip(names, shown, strict=True)
        ]
        held = _at_random(strata, groups, settings.validation, settings.seed)
    if held.all() or not held.any():
        raise UctkError(
            f"The {len(names)} input(s) form {len(set(groups.tolist()))} group(s) of patients and "
            "near-duplicates, which leaves one side of the split empty. Add data, or name the "
            "patients with --group-pattern or --groups."
        )
    return held

"""Which of a dataset's inputs are held out."""

import itertools
from pathlib import Path

import numpy as np

from uctk.core.errors import UctkError
from uctk.core.records import Array
from uctk.data.datasets.split import read_split, validation_split
from uctk.settings.training import FitSettings
from uctk.train.dataset import Dataset


def held_out(
    data: Dataset,
    groups: Array,
    settings: FitSettings,
    trained: Array | None = None,
    validated: Array | None = None,
) -> Array:
    """Whether each item is for validation. Random splits keep the mix of folders and classes.

    `trained` marks the items that the starting weights or the teacher have seen, and `validated` those
    that measure an earlier task.
    """
    names = [item.name for item in data.items]
    is_truth = data.is_truth
    if not is_truth.any():
        raise UctkError(
            "All of these masks are only certified, so none can measure the model. Add some that a person "
            "has accepted, corrected or drawn."
        )
    if settings.split:
        held = read_split(Path(settings.split), names, groups, trained, data.items[0].root)
    else:
        shown = np.zeros((len(names), data.present.shape[1]), bool)
        np.logical_or.at(shown, data.owner, data.present)
        strata = [(name.rpartition("/")[0], row.tobytes()) for name, row in zip(names, shown, strict=True)]
        # Only truth counts towards the share. Certified masks follow their patients.
        truth_groups = groups[is_truth]
        barred = None if trained is None else np.isin(truth_groups, groups[trained])
        kept = None if validated is None else np.isin(truth_groups, groups[validated])
        truth_strata = list(itertools.compress(strata, is_truth))
        truth_held = validation_split(
            truth_groups,
            settings.validation,
            settings.seed,
            strata=truth_strata,
            trained=barred,
            validated=kept,
        )
        held = np.isin(groups, truth_groups[truth_held])
    if not held.any() and trained is not None and trained.any():
        raise UctkError(
            "Nothing can be held out: the model that training starts from, or the teacher, has seen all "
            "of these inputs or their patients. Add some that it has not seen."
        )
    if held.all() or not held[is_truth].any():
        raise UctkError(
            f"The {len(names)} input(s) form {len(set(groups.tolist()))} group(s) of patients and "
            "near-duplicates, which leaves one side of the split empty. Add data, or name the "
            "patients with --group-pattern or --groups."
        )
    return held

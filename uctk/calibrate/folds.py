"""Cross-validation that never parts a group."""

from collections.abc import Callable

import numpy as np

from uctk.core.records import Array

FOLDS = 10


def out_of_fold(groups: Array, predict: Callable[[Array, Array], Array], seed: int = 0) -> Array:
    """Each row's value from `predict(rows to fit on, rows to predict)`, fitted without its group."""
    distinct, group = np.unique(groups, return_inverse=True)
    fold = np.random.default_rng(seed).permutation(len(distinct))[group] % FOLDS
    values = np.empty(len(groups))
    for held in np.unique(fold):
        values[fold == held] = predict(np.flatnonzero(fold != held), np.flatnonzero(fold == held))
    return values

"""The cases as `--adaptive` would judge them, whatever the threshold turns out to be."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from uctk.calibrate.cases import Case
from uctk.core.spec import EarlyExit


def as_adaptive(one: Case, full: Case, early_exit: EarlyExit) -> Case:
    """All passes decide where the threshold lies in the band around one pass's entropy, and that pass
    decides elsewhere. So a mask is accepted just when its full entropy, held to the band, is under it.
    """
    scores = []
    for first, last in zip(one.scores, full.scores, strict=True):
        judged = dataclasses.replace(
            last if one.borderline else first, mutual_information=None, pairwise_dice=None
        )
        if not one.borderline and first.segment_entropy is not None:
            band = first.segment_entropy * np.array([early_exit.low, early_exit.high])
            judged.segment_entropy = float(np.clip(last.segment_entropy or np.inf, *band))
        scores.append(judged)
    # Either mask may be the one that is written, so the worse counts.
    dice: Sequence[float] = full.dice if one.borderline else np.minimum(one.dice, full.dice).tolist()
    return dataclasses.replace(one, scores=scores, dice=list(dice))

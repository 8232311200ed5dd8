"""All fits, from the measured cases."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from uctk.calibrate import guarantee, quality
from uctk.calibrate.cases import Case
from uctk.calibrate.folds import out_of_fold
from uctk.calibrate.temperature import fit_temperature, held_out_nll
from uctk.core.calibration import Calibration, OodReference, QualityFit
from uctk.core.errors import UctkError
from uctk.core.records import Array
from uctk.inference.model import Model
from uctk.inference.ood import OodDetector
from uctk.inference.quality import expected_dice
from uctk.settings import CalibrateSettings

log = logging.getLogger(__name__)

FEWEST_GROUPS = 10
FEWEST_FOR_OOD = 20
GROUPS_TO_SPLIT = 1000
"""From here on, half of the groups choose and fit the score, and the other half certify it."""
OOD_SHARE = 0.05
_MOST_REFERENCE_FRAMES = 2000


@dataclass
class ClassReport:
    table: list[quality.ScoreCandidate]
    fit: QualityFit
    certificate: guarantee.Certificate
    other_limits: dict[float, float | None] = field(default_factory=dict)
    """Where nothing was certified: the lowest risk that a lower min-dice would have allowed."""


@dataclass
class CalibrationReport:
    calibration: Calibration
    groups: int
    nll: tuple[float, float]
    """Held out, before and after the temperature."""
    classes: dict[str, ClassReport]
    adaptive: "CalibrationReport | None" = None
    """The same for runs that take the short cut."""


def fit_ood(
    method: str, frames: Sequence[Array], groups: Array, fitting: Array
) -> tuple[OodReference, Array]:
    """The reference, and a score for each case from a reference that has not seen its group."""

    def detector(rows: Array) -> OodDetector:
        stacked = np.vstack([frames[i] for i in rows])
        return OodDetector.fit(method, stacked[:: -(-len(stacked) // _MOST_REFERENCE_FRAMES)])

    def score(found: OodDetector, rows: Array) -> Array:
        return np.array([np.mean([found.score(vector) for vector in frames[i]]) for i in rows])

    own, scores = np.flatnonzero(fitting), np.empty(len(frames))
    final = detector(own)
    scores[own] = out_of_fold(groups[own], lambda fit, held: score(detector(own[fit]), own[held]))
    scores[~fitting] = score(final, np.flatnonzero(~fitting))
    return final.store(float(np.quantile(scores[own], 1 - OOD_SHARE, method="higher"))), scores


def score_ood(
    cases: Sequence[Case], groups: Array, fitting: Array, settings: CalibrateSettings
) -> tuple[OodReference | None, Array]:
    """Fit the OOD reference, give each case its score, and say which cases it flags."""
    if settings.ood == "none" or len(np.unique(groups)) < FEWEST_FOR_OOD:
        if settings.ood != "none":
            log.warning("No OOD reference is made: it needs %d independent cases.", FEWEST_FOR_OOD)
        return None, np.zeros(len(cases), bool)
    reference, found = fit_ood(
        settings.ood, [case.descriptors[settings.ood] for case in cases], groups, fitting
    )
    for case, score in zip(cases, found.tolist(), strict=True):
        for scores in case.scores:
            scores.ood_score = score
    return reference, found > reference.threshold


def certifying_cases(
    label: int, cases: Sequence[Case], groups: Array, fitting: Array, is_ood: Array, min_dice: float
) -> Array:
    """The cases that a threshold is tested on: those that it could accept."""
    split = not fitting.all()
    # Frames of one patient fail together, so only one of them, at random, counts.
    rows = np.random.default_rng(0).permutation(np.flatnonzero(~fitting if split else fitting))
    rows = rows[np.unique(groups[rows], return_index=True)[1]]
    # An OOD case is never accepted. Unsplit, the final reference differs a little from those that
    # scored the cases, so a bad case counts against the threshold even if it was flagged.
    gated = is_ood & (split | np.array([case.dice[label] >= min_dice for case in cases]))
    return np.array([i for i in rows if cases[i].scores[label].area_fraction and not gated[i]], int)


def fit_class(
    label: int,
    cases: Sequence[Case],
    groups: Array,
    fitting: Array,
    is_ood: Array,
    settings: CalibrateSettings,
) -> ClassReport | None:
    """None where the model found too few masks of the class."""
    scores, dice = [case.scores[label] for case in cases], np.array([case.dice[label] for case in cases])
    found = np.array([own.segment_entropy is not None for own in scores])
    rows = np.flatnonzero(found & fitting)
    if len(set(groups[rows].tolist())) < FEWEST_GROUPS:
        return None
    own = [scores[i] for i in rows]
    table = quality.compare(own, dice[rows], groups[rows], settings.min_dice)
    chosen = quality.choose(table, dice[rows], groups[rows])
    weights = quality.fit_weights(quality.matrix(own, chosen.inputs), dice[rows])

    # The bound needs a score that its cases had no say in. With few, that is segment entropy.
    split = not fitting.all()
    tested = certifying_cases(label, cases, groups, fitting, is_ood, settings.min_dice)
    confidence = np.array([-(scores[i].segment_entropy or 0) for i in tested])
    if split and len(tested):
        confidence = expected_dice(quality.matrix([scores[i] for i in tested], chosen.inputs), weights)
    certificate = guarantee.certify(confidence, dice[tested] < settings.min_dice, settings.risk)
    threshold = certificate.threshold
    fit = QualityFit(
        chosen.score,
        chosen.inputs,
        tuple(weights.tolist()),
        quality.fit_interval(chosen.predicted, dice[rows]),
        "predicted_dice" if split else "segment_entropy",
        threshold if split or threshold is None else -threshold,
        len(tested),
    )
    lower = [
        limit for limit in (0.6, 0.5, 0.3) if limit < settings.min_dice and threshold is None and len(tested)
    ]
    others = {d: guarantee.certify(confidence, dice[tested] < d, settings.risk).lowest_risk for d in lower}
    return ClassReport(table, fit, certificate, others)


def fit_all(
    model: Model, cases: Sequence[Case], groups: Array, settings: CalibrateSettings, on_entropy: bool = False
) -> CalibrationReport:
    """`groups` has a number for each case. With `on_entropy` the threshold is always on segment entropy."""
    distinct = np.random.default_rng(0).permutation(np.unique(groups))
    if len(distinct) < FEWEST_GROUPS:
        raise UctkError(
            f"Calibration needs {FEWEST_GROUPS} independent cases, and "
            f"{guarantee.fewest_cases(settings.risk)} to "
            f"certify a threshold. With patients and near-duplicates joined, there are {len(distinct)}."
        )
    fitting = np.isin(
        groups, distinct[::2] if len(distinct) >= GROUPS_TO_SPLIT and not on_entropy else distinct
    )
    reference, is_ood = score_ood(cases, groups, fitting, settings)
    classes = {}
    for label, name in enumerate(model.spec.classes):
        if report := fit_class(label, cases, groups, fitting, is_ood, settings):
            classes[name] = report
        else:
            log.warning(
                "%s gets no predicted Dice or threshold: it was found in under %d cases.",
                name,
                FEWEST_GROUPS,
            )
    samples = [case.pixels for case in cases]
    calibration = Calibration(
        graph_hash=model.file.graph_hash,
        passes=model.passes,
        temperature=fit_temperature(samples),
        min_dice=settings.min_dice,
        risk=settings.risk,
        confidence=guarantee.CONFIDENCE,
        quality={name: report.fit for name, report in classes.items()},
        ood=reference,
    )
    return CalibrationReport(calibration, len(distinct), held_out_nll(samples, groups), classes)

"""All fits, from the measured cases."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from msgspec.structs import replace

from uctk.calibrate import guarantee, quality
from uctk.calibrate.cases import Case
from uctk.calibrate.fallback import entropy_limit, no_looser
from uctk.calibrate.folds import out_of_fold
from uctk.calibrate.ranges import fit_ranges
from uctk.calibrate.temperature import fit_temperature, held_out_nll
from uctk.core.calibration import Calibration, OodReference, QualityFit
from uctk.core.errors import UctkError
from uctk.core.records import Array
from uctk.inference.quality import OodDetector, expected_dice
from uctk.settings import CalibrateSettings

log = logging.getLogger(__name__)

FEWEST_GROUPS = 10
FEWEST_FOR_OOD = 20
GROUPS_TO_SPLIT = 1000
"""From here on, half of the groups choose and fit the score, and the other half certify it."""
OOD_SHARE = 0.05
_MOST_REFERENCE_FRAMES = 2000
_LOWER_DICE_LIMITS = (0.6, 0.5, 0.3)


@dataclass
class ClassReport:
    table: list[quality.ScoreCandidate]
    fit: QualityFit
    """As these cases alone give it. What is stored is the calibration's."""
    certificate: guarantee.Certificate
    confidence: Array
    """Of every mask, and not only one for each patient: its predicted Dice, or minus its segment entropy."""
    bad: Array
    other_limits: dict[float, float | None] = field(default_factory=dict)
    """Where nothing was certified: the lowest risk that a lower min-dice would have allowed."""
    more_patients: int | None = None
    """Where nothing was certified: about how many more would do it, if any likely number would."""

    def operating_points(self, stored: QualityFit) -> list[guarantee.OperatingPoint]:
        """Their thresholds are confidences. The entropy limit that `stored` applies is among them."""
        on_entropy = self.fit.accept_on == stored.accept_on == "segment_entropy"
        return guarantee.operating_points(
            self.confidence, self.bad, [-entropy_limit(stored)] if on_entropy else []
        )


@dataclass
class CalibrationReport:
    calibration: Calibration
    groups: int
    nll: tuple[float, float]
    """Held out, before and after the temperature."""
    classes: dict[str, ClassReport]
    patients_known: bool = True
    kept_ood_share: float | None = None
    """Where the earlier OOD reference stays: the share of these cases that it flags."""
    left_out: int = 0
    """Inputs that the model was trained on, with their patients' and their near-duplicates."""
    adaptive: "CalibrationReport | None" = None
    """The same for runs with an early exit."""


@dataclass(frozen=True)
class Subject:
    """What is being calibrated."""

    classes: tuple[str, ...]
    graph_hash: str
    draws: int
    earlier: Calibration | None = None
    views: bool = False


def _ood_scores(detector: OodDetector, frames: Sequence[Array], rows: Array) -> Array:
    return np.array([np.mean([detector.score(vector) for vector in frames[row]]) for row in rows])


def fit_ood(
    method: str, frames: Sequence[Array], groups: Array, fitting: Array
) -> tuple[OodReference, Array]:
    """The reference, and a score for each case from a reference that has not seen its group."""

    def detector(rows: Array) -> OodDetector:
        stacked = np.vstack([frames[row] for row in rows])
        return OodDetector.fit(method, stacked[:: math.ceil(len(stacked) / _MOST_REFERENCE_FRAMES)])

    rows = np.flatnonzero(fitting)
    final = detector(rows)
    scores = np.empty(len(frames))
    scores[rows] = out_of_fold(
        groups[rows], lambda fit, held: _ood_scores(detector(rows[fit]), frames, rows[held])
    )
    scores[~fitting] = _ood_scores(final, frames, np.flatnonzero(~fitting))
    return final.store(float(np.quantile(scores[rows], 1 - OOD_SHARE, method="higher"))), scores


def _flag_ood(cases: Sequence[Case], reference: OodReference, ood_scores: Array | None = None) -> Array:
    """Give each case its OOD score, by default from `reference`, and say which cases are flagged."""
    if ood_scores is None:
        frames = [case.descriptors[reference.method] for case in cases]
        ood_scores = _ood_scores(OodDetector.stored(reference), frames, np.arange(len(cases)))
    for case, ood_score in zip(cases, ood_scores.tolist(), strict=True):
        for scores in case.scores:
            scores.ood_score = ood_score
    return ood_scores > reference.threshold


def score_ood(
    cases: Sequence[Case],
    groups: Array,
    fitting: Array,
    settings: CalibrateSettings,
    earlier: OodReference | None = None,
) -> tuple[OodReference | None, Array]:
    """Fit the OOD reference, give each case its score, and say which cases it flags."""
    if settings.ood in cases[0].descriptors:
        if len(np.unique(groups)) >= FEWEST_FOR_OOD:
            frames = [case.descriptors[settings.ood] for case in cases]
            reference, ood_scores = fit_ood(settings.ood, frames, groups, fitting)
            return reference, _flag_ood(cases, reference, ood_scores)
        if earlier:
            return earlier, _flag_ood(cases, earlier)
        log.warning("No OOD reference is made: it needs %d independent cases.", FEWEST_FOR_OOD)
    return None, np.zeros(len(cases), bool)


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
    scores = [case.scores[label] for case in cases]
    dice = np.array([case.dice[label] for case in cases])
    has_mask = np.array([of_case.segment_entropy is not None for of_case in scores])
    rows = np.flatnonzero(has_mask & fitting)
    if len(np.unique(groups[rows])) < FEWEST_GROUPS:
        return None
    fitted_scores = [scores[row] for row in rows]
    table = quality.compare(fitted_scores, dice[rows], groups[rows], settings.min_dice)
    chosen = quality.choose(table, dice[rows], groups[rows])
    weights = quality.fit_weights(quality.matrix(fitted_scores, chosen.inputs), dice[rows])

    # The bound needs a score that its cases had no say in. With few, that is segment entropy.
    on_dice = not fitting.all()
    tested = certifying_cases(label, cases, groups, fitting, is_ood, settings.min_dice)
    confidence = np.array([-(of_case.segment_entropy or 0) for of_case in scores])
    if on_dice:
        masks = [scores[row] for row in np.flatnonzero(has_mask)]
        confidence[has_mask] = expected_dice(quality.matrix(masks, chosen.inputs), weights)
    bad = dice < settings.min_dice
    certificate = guarantee.certify(confidence[tested], bad[tested], settings.risk)
    threshold = certificate.threshold
    fit = QualityFit(
        chosen.score,
        chosen.inputs,
        tuple(weights.tolist()),
        quality.fit_interval(chosen.predicted, dice[rows]),
        "predicted_dice" if on_dice else "segment_entropy",
        threshold if on_dice or threshold is None else -threshold,
        len(tested),
    )
    report = ClassReport(table, fit, certificate, confidence[has_mask], bad[has_mask])
    if threshold is None and len(tested):
        report.other_limits = {
            limit: guarantee.certify(confidence[tested], dice[tested] < limit, settings.risk).lowest_risk
            for limit in _LOWER_DICE_LIMITS
            if limit < settings.min_dice
        }
        if needed := guarantee.cases_to_certify(report.confidence, report.bad, settings.risk, len(tested)):
            # Some patients give no case: their mask is empty, or out of distribution.
            report.more_patients = math.ceil((needed / len(tested) - 1) * len(np.unique(groups)))
    return report


def _stored_fits(
    subject: Subject, reports: dict[str, ClassReport], certified: set[str]
) -> dict[str, QualityFit]:
    earlier_fits = subject.earlier.quality if subject.earlier else {}
    fits = {}
    for name in subject.classes:
        fit = reports[name].fit if name in reports else None
        if fit is None:
            log.warning("%s was found in under %d cases, too few for a fit.", name, FEWEST_GROUPS)
        if name not in certified:
            fit = no_looser(fit, earlier_fits.get(name))
        if fit:
            fits[name] = fit
    return fits


def fit_all(
    subject: Subject,
    cases: Sequence[Case],
    groups: Array,
    settings: CalibrateSettings,
    *,
    on_entropy: bool = False,
    patients_known: bool = True,
) -> CalibrationReport:
    """`groups` has a number for each case. With `on_entropy` the threshold is always on segment entropy.

    Unless `patients_known`, the groups may not be independent, so nothing counts as certified.
    """
    distinct = np.random.default_rng(0).permutation(np.unique(groups))
    if len(distinct) < FEWEST_GROUPS:
        raise UctkError(
            f"Calibration needs {FEWEST_GROUPS} independent cases, and "
            f"{guarantee.fewest_cases(settings.risk)} to "
            f"certify a threshold. With patients and near-duplicates joined, there are {len(distinct)}."
        )
    halved = len(distinct) >= GROUPS_TO_SPLIT and patients_known and not on_entropy
    fitting = np.isin(groups, distinct[::2] if halved else distinct)

    def fit_classes(is_ood: Array) -> dict[str, ClassReport]:
        return {
            name: report
            for label, name in enumerate(subject.classes)
            if (report := fit_class(label, cases, groups, fitting, is_ood, settings))
        }

    earlier_reference = subject.earlier.ood if subject.earlier else None
    reference, is_ood = score_ood(cases, groups, fitting, settings, earlier_reference)
    reports = fit_classes(is_ood)
    passed = {name for name, report in reports.items() if report.fit.threshold is not None}
    certified = passed if patients_known else set()
    flagged = is_ood
    if earlier_reference and not certified and reference is not earlier_reference:
        # A reference made from these images would let through what the earlier one stops. The predicted
        # Dice can depend on the OOD score, so it is fitted again. The tests are not taken twice.
        reference = earlier_reference
        flagged = _flag_ood(cases, reference)
        for name, refitted in fit_classes(is_ood).items():
            reports[name].table = refitted.table
            reports[name].fit = replace(refitted.fit, threshold=reports[name].fit.threshold)
    fits = _stored_fits(subject, reports, certified)
    if reference is None and any("ood_score" in fit.inputs for fit in fits.values()):
        raise UctkError("A class keeps its earlier fit, which needs an OOD score. Leave out `--ood none`.")
    samples = [case.pixels for case in cases]
    calibration = Calibration(
        graph_hash=subject.graph_hash,
        passes=subject.draws,
        temperature=fit_temperature(samples),
        min_dice=settings.min_dice,
        risk=settings.risk,
        confidence=guarantee.CONFIDENCE,
        quality=fits,
        ood=reference,
        views=subject.views,
        ranges=fit_ranges(subject.classes, [case.size_errors for case in cases], groups),
    )
    if subject.earlier and subject.earlier.views != subject.views and not certified:
        # A model holds one calibration. This one would leave the other mode with no checks.
        log.warning(
            "The earlier calibration stays, for runs %s --views.", "without" if subject.views else "with"
        )
        calibration = subject.earlier.unproven()
    kept_ood_share = float(flagged.mean()) if reference and reference is earlier_reference else None
    nll = held_out_nll(samples, groups)
    return CalibrationReport(calibration, len(distinct), nll, reports, patients_known, kept_ood_share)

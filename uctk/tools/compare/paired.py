"""B less A against the same truth, with intervals that resample whole patients."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from uctk.core.records import Array, Row
from uctk.data.datasets.patients import Patients, linked_groups
from uctk.metrics import ranking
from uctk.metrics.calibration import BINS, Reliability
from uctk.score.results import Results
from uctk.settings import GroupSettings
from uctk.tools.compare.pairs import Pair

Estimate = Callable[[Array], float | None]
"""One run's value of a metric on some cases, which may repeat."""

_OF_A_ROW: dict[str, Callable[[Row], float | None]] = {
    "dice": lambda row: row.dice,
    "dice_where_present": lambda row: row.dice if row.true_px else None,
    "iou": lambda row: row.iou,
    "hd95_px": lambda row: row.hd95_px,
    "hd95_mm": lambda row: row.hd95_mm,
    "missed_share": lambda row: not row.area_px if row.true_px else None,
    "false_alarm_share": lambda row: None if row.true_px else bool(row.area_px),
    "accepted_share": lambda row: row.rule_status == "ok",
}


def case_numbers(pairs: Sequence[Pair], a: Results, b: Results, settings: GroupSettings) -> Array:
    """One for each pair. Inputs share it if either `evaluate` joined them, or `settings` does."""
    items = [b.item(path) for path in dict.fromkeys(pair.b.path for pair in pairs)]
    patients = Patients(items, settings)
    named = {item.name: patients.of(item) for item in items}
    return linked_groups(
        [named[pair.b.path] for pair in pairs],
        [a.patient_groups.get(pair.a.path, pair.a.path) for pair in pairs],
        [b.patient_groups.get(pair.b.path, pair.b.path) for pair in pairs],
    )


def _mean_by_case(values: Array, cases: Array) -> Estimate:
    """Of the rows whose value is not NaN."""
    known = ~np.isnan(values)
    sums = np.bincount(cases, np.where(known, values, 0))
    counts = np.bincount(cases, known)
    return lambda chosen: float(sums[chosen].sum() / count) if (count := counts[chosen].sum()) else None


def _ece_by_case(results: Results, case_of_path: Mapping[str, int]) -> Estimate:
    counts: dict[int, Reliability] = defaultdict(Reliability)
    for path, frame_counts in results.pixel_counts():
        if path in case_of_path:
            counts[case_of_path[path]] += frame_counts["box"]
    gaps = np.zeros((max(case_of_path.values()) + 1, BINS))
    pixels = np.zeros(len(gaps))
    for case, of_case in counts.items():
        gaps[case] = of_case.correct - of_case.confidence
        pixels[case] = of_case.pixels.sum()
    return lambda chosen: (
        float(np.abs(gaps[chosen].sum(0)).sum() / n) if (n := pixels[chosen].sum()) else None
    )


def _difference(of_a: Estimate, of_b: Estimate, cases: Array) -> dict[str, Any] | None:
    def difference(chosen: Array) -> float | None:
        first = of_a(chosen)
        second = of_b(chosen)
        return None if first is None or second is None else second - first

    everyone = np.arange(cases.max() + 1)
    if (value := difference(everyone)) is None:
        return None
    with_values = (case for case in everyone[:, None] if of_a(case) is not None or of_b(case) is not None)
    has_several = len(list(itertools.islice(with_values, 2))) > 1
    interval = ranking.bootstrap(difference, everyone) if has_several else None
    return {"a": of_a(everyone), "b": of_b(everyone), "difference": value, "interval": interval}


def row_differences(pairs: Sequence[Pair], cases: Array, min_dice: float) -> dict[str, Any]:
    """A metric is averaged over the rows where both runs have it. But each accepts its own masks."""
    cases = np.unique(cases, return_inverse=True)[1]
    sides = [pair.a for pair in pairs], [pair.b for pair in pairs]
    columns = {}
    for name, of_row in _OF_A_ROW.items():
        values = np.array([list(map(of_row, rows)) for rows in sides], float)
        values[:, np.isnan(values).any(0)] = np.nan
        columns[name] = values
    is_accepted = columns["accepted_share"] == 1
    columns["bad_share_of_accepted"] = np.where(is_accepted, columns["dice"] < min_dice, np.nan)
    differences = {
        name: _difference(_mean_by_case(first, cases), _mean_by_case(second, cases), cases)
        for name, (first, second) in columns.items()
    }
    return {name: difference for name, difference in differences.items() if difference}


def ece_difference(pairs: Sequence[Pair], cases: Array, a: Results, b: Results) -> dict[str, Any]:
    """Near the truth. Pixels are counted for whole inputs, so the runs must share all their rows of one."""
    rows_of_path: dict[tuple[int, str], int] = defaultdict(int)
    for side, run in enumerate((a, b)):
        for row in run.rows:
            rows_of_path[side, row.path] += row.dice is not None
    for pair in pairs:
        rows_of_path[0, pair.a.path] -= 1
        rows_of_path[1, pair.b.path] -= 1
    if any(rows_of_path[0, pair.a.path] or rows_of_path[1, pair.b.path] for pair in pairs):
        return {}
    of_a = _ece_by_case(a, {pair.a.path: case for pair, case in zip(pairs, cases, strict=True)})
    of_b = _ece_by_case(b, {pair.b.path: case for pair, case in zip(pairs, cases, strict=True)})
    difference = _difference(of_a, of_b, cases)
    return {"ece_box": difference} if difference else {}

"""The API behind `uctk groups`."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from uctk.core.files import PathLike
from uctk.core.parallel import Progress, silent
from uctk.core.plotting import save_figure
from uctk.core.records import Array, Row
from uctk.data.datasets.patients import Patients
from uctk.data.tables import write_table
from uctk.inference.status import in_words
from uctk.score.layout import SUMMARIES
from uctk.score.output import open_output
from uctk.score.results import Results
from uctk.settings import BreakdownSettings, GroupSettings
from uctk.tools.groups import outliers
from uctk.tools.groups.figure import groups_figure
from uctk.tools.groups.names import group_names

TABLE = "groups.csv"
FIGURE = "groups.png"
_STATUS_WORDS = {"review": "to review", "empty": "with nothing found", "error": "failed"}
_TESTED_SCORES = ("segment_entropy", "ood_score")
_MEDIANS = ("image_entropy", "predicted_dice", "ood_score")


@dataclass(frozen=True)
class Breakdown:
    output: Path
    rows: list[dict[str, Any]]
    """Those of groups.csv, for `pandas.DataFrame`. `stands_out` says why a group does, or is empty."""


def _values(rows: Sequence[Row], name: str) -> Array:
    """A score, or 1 for a status, in the rows that have it. An audit's verdicts are not the model's."""
    if name in _STATUS_WORDS:
        return np.array([row.rule_status == name for row in rows], float)
    return np.array([value for row in rows if (value := getattr(row, name)) is not None], float)


def _by_case(cases: Sequence[Sequence[Row]], name: str) -> Array:
    """Each case's mean, or NaN. So a long clip counts no more than one image."""
    return np.array([values.mean() if len(values := _values(rows, name)) else np.nan for rows in cases])


def _quantile(values: Array, level: float) -> float | None:
    known = values[~np.isnan(values)]
    return float(np.quantile(known, level)) if len(known) else None


def _describe(measures: Mapping[str, Array], cases: Sequence[Sequence[Row]]) -> dict[str, Any]:
    """Of one group and class."""
    rows = [row for case in cases for row in case]
    dice = [row.dice for row in rows if row.true_px and row.dice is not None]
    return {
        "inputs": len({row.path for row in rows}),
        "patients": len(cases),
        **{f"{status}_share": float(measures[status].mean()) for status in _STATUS_WORDS},
        "segment_entropy": _quantile(measures["segment_entropy"], 0.5),
        "segment_entropy_q1": _quantile(measures["segment_entropy"], 0.25),
        "segment_entropy_q3": _quantile(measures["segment_entropy"], 0.75),
        **{name: _quantile(measures[name], 0.5) for name in _MEDIANS},
        "dice_where_present": float(np.mean(dice)) if dice else None,
    }


def _explain(measure: str, finding: outliers.Finding) -> str:
    if measure in _STATUS_WORDS:
        return f"{finding.own:.0%} {_STATUS_WORDS[measure]}, against {finding.others:.0%} elsewhere"
    return f"median {in_words(measure)} {finding.own:#.3g}, against {finding.others:#.3g} elsewhere"


def _break_down(
    results: Results, group_of: Mapping[str, str], patient_of: Mapping[str, str]
) -> list[dict[str, Any]]:
    names = sorted(set(group_of.values()))
    numbers = {name: number for number, name in enumerate(names)}
    table: dict[tuple[int, str], dict[str, Any]] = {}
    findings = {}
    for class_name in results.classes:
        rows_of_case = defaultdict(list)
        for row in results.rows:
            if row.class_name == class_name:
                rows_of_case[numbers[group_of[row.path]], patient_of[row.path]].append(row)
        keys = sorted(rows_of_case)
        cases = [rows_of_case[key] for key in keys]
        groups = np.array([number for number, _ in keys])
        measures = {name: _by_case(cases, name) for name in {*_STATUS_WORDS, *_TESTED_SCORES, *_MEDIANS}}
        for number, name in enumerate(names):
            part = slice(*np.searchsorted(groups, [number, number + 1]))
            described = _describe({key: values[part] for key, values in measures.items()}, cases[part])
            table[number, class_name] = {"group": name, "class": class_name, **described}
        for status in _STATUS_WORDS:
            if measures[status].any():
                findings[class_name, status] = outliers.of_shares(measures[status], groups)
        for score in _TESTED_SCORES:
            findings[class_name, score] = outliers.of_scores(measures[score], groups)
    reasons = defaultdict(list)
    for (class_name, measure), finding in outliers.standing_out(findings):
        reasons[finding.group, class_name].append(_explain(measure, finding))
    return [row | {"stands_out": "; ".join(reasons[key])} for key, row in table.items()]


def scores_by_group(
    out: PathLike,
    settings: BreakdownSettings = BreakdownSettings(),
    *,
    groups: GroupSettings = GroupSettings(),
    progress: Progress = silent,
) -> Breakdown:
    """Write groups.csv and groups.png into a finished run, and say which groups are worse than the rest."""
    results = Results(out)
    items = [results.item(path) for path in sorted({row.path for row in results.rows})]
    group_of = group_names(items, settings, progress)
    patients = Patients(items, groups)
    rows = _break_down(results, group_of, {item.name: patients.of(item) for item in items})
    with open_output(results.root) as output:
        # As summaries, they are removed when a later run changes the scores behind them.
        with output.files.writing(TABLE, SUMMARIES) as partial:
            write_table(partial, list(rows[0]), rows)
        with output.files.writing(FIGURE, SUMMARIES) as partial:
            save_figure(groups_figure(rows, ", ".join(settings.by)), partial)
    return Breakdown(results.root, rows)

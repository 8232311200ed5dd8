"""metrics.json and the figures, from the rows and pixel counts of a labelled run."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from uctk.core.calibration import Calibration
from uctk.core.files import encode_json
from uctk.core.plotting import save_figure
from uctk.core.records import Array, Row
from uctk.metrics import ranking
from uctk.metrics.calibration import BINS, BOX_MARGIN, Reliability
from uctk.score.figures import evaluation_figures
from uctk.score.layout import SUMMARIES
from uctk.score.output import Output
from uctk.settings import CalibrateSettings

FORMAT_VERSION = 1
_MEANS = ("dice", "iou", "precision", "recall", "hd95_px", "hd95_mm")
_NUMBERS = (*_MEANS, *ranking.DIRECTIONS, "true_px", "area_px", "predicted_dice_low", "predicted_dice_high")


def _mean(values: Array) -> float | None:
    """Of the values that exist."""
    known = values[~np.isnan(values)] if values.dtype.kind == "f" else values
    return float(known.mean()) if len(known) else None


def _mean_of(values: Array, rows: Array) -> float | None:
    return _mean(values[rows])


class Table:
    """The compared rows as columns. A value that does not exist is NaN."""

    def __init__(self, columns: dict[str, Array]) -> None:
        self.columns = columns

    @staticmethod
    def of(rows: Iterable[Row], groups: Mapping[str, int]) -> "Table":
        lists = defaultdict(list)
        for row in rows:
            if row.dice is not None:
                labels = {
                    "case": groups[row.path],
                    "folder": _folder(row.path),
                    "class": row.class_name,
                    "status": row.status,
                }
                for name, value in (labels | {name: getattr(row, name) for name in _NUMBERS}).items():
                    lists[name].append(value)
        names = (*_NUMBERS, "case", "folder", "class", "status")
        return Table({name: np.array(lists[name], float if name in _NUMBERS else object) for name in names})

    def __getitem__(self, name: str) -> Array:
        return self.columns[name]

    def where(self, chosen: Array) -> "Table":
        return Table({name: values[chosen] for name, values in self.columns.items()})

    def split(self, name: str) -> dict[str, "Table"]:
        rows = defaultdict(list)
        for index, value in enumerate(self[name]):
            rows[value].append(index)
        return {value: self.where(np.array(indices)) for value, indices in rows.items()}

    @property
    def with_masks(self) -> "Table":
        return self.where(~np.isnan(self["segment_entropy"]))

    @property
    def confidences(self) -> dict[str, Array]:
        """Each score that all rows have, as a confidence."""
        signed = {name: sign * self[name] for name, sign in ranking.DIRECTIONS.items()}
        return {name: values for name, values in signed.items() if len(values) and not np.isnan(values).any()}


def _folder(path: str) -> str:
    return path.rpartition("/")[0] or "."


def _overlap(table: Table) -> dict[str, Any]:
    present = table["true_px"] > 0
    has_mask = table["area_px"] > 0
    return {
        "rows": len(present),
        **{name: _mean(table[name]) for name in _MEANS},
        "dice_where_present": _mean(table["dice"][present]),
        "missed_share": _mean(~has_mask[present]),
        "false_alarm_share": _mean(has_mask[~present]),
        "counts": {
            "present": int(present.sum()),
            "missed": int((present & ~has_mask).sum()),
            "misplaced": int((present & has_mask & (table["dice"] == 0)).sum()),
            "absent": int((~present).sum()),
            "false_alarms": int((~present & has_mask).sum()),
            "ok": int((table["status"] == "ok").sum()),
        },
    }


def _pixels(counts: Mapping[str, Reliability]) -> dict[str, float | None]:
    box = counts["box"].summary()
    return counts["image"].summary() | {f"{name}_box": value for name, value in box.items()}


def _flags(table: Table, min_dice: float) -> dict[str, Any]:
    masks = table.with_masks
    dice = masks["dice"]
    entropy = masks["segment_entropy"]
    logit = ranking.logit(dice)

    def ranks(confidence: Array) -> dict[str, Any]:
        interval = ranking.bootstrap(lambda i: ranking.excess_aurc(confidence[i], dice[i]), masks["case"])
        return {
            "aurc": ranking.aurc(confidence, dice),
            "excess_aurc": ranking.excess_aurc(confidence, dice),
            "excess_aurc_interval": interval,
            "auroc": ranking.auroc(-confidence, dice < min_dice),
        }

    scores = {name: ranks(confidence) for name, confidence in masks.confidences.items()}
    bounded = masks.where(~np.isnan(masks["predicted_dice_low"]))
    return {
        "min_dice": min_dice,
        "accepted_share": _mean(table["status"] == "ok"),
        "bad_share_of_accepted": _mean(table["dice"][table["status"] == "ok"] < min_dice),
        "bad_accepted": int((table["dice"][table["status"] == "ok"] < min_dice).sum()),
        "scores": scores,
        "random_aurc": _mean(1 - dice),
        "ideal_aurc": ranking.aurc(dice, dice) if len(dice) else None,
        "entropy_logit_dice_r": ranking.pearson(entropy, logit),
        "entropy_logit_dice_r_interval": ranking.bootstrap(
            lambda i: ranking.pearson(entropy[i], logit[i]), masks["case"]
        ),
        "predicted_dice_mae": _mean(np.abs(masks["predicted_dice"] - dice)),
        "predicted_dice_coverage": _mean(
            (bounded["predicted_dice_low"] <= bounded["dice"])
            & (bounded["dice"] <= bounded["predicted_dice_high"])
        ),
    }


def _pixel_intervals(cases: Sequence[Reliability], suffix: str) -> dict[str, Any]:
    # ECE needs only each bin's gap, so a case is one short row.
    sums = np.array([[*(c.correct - c.confidence), *c.losses, c.pixels.sum()] for c in cases]).reshape(
        -1, BINS + 3
    )

    def statistic(name: str, rows: Array) -> float:
        *gaps, nll, brier, pixels = np.bincount(rows, minlength=len(sums)) @ sums
        return float({"ece": np.abs(gaps).sum(), "nll": nll, "brier": brier}[name] / pixels)

    return {
        name + suffix: ranking.bootstrap(partial(statistic, name), np.arange(len(sums)))
        for name in ("ece", "nll", "brier")
    }


def summarise(
    table: Table,
    counts: Iterable[tuple[str, dict[str, Reliability]]],
    groups: Mapping[str, int],
    min_dice: float,
) -> tuple[dict[str, Any], dict[str, Reliability]]:
    """The metrics, and the pooled counts behind ECE."""
    pooled: dict[str, Reliability] = defaultdict(Reliability)
    by_case: dict[str, dict[int, Reliability]] = defaultdict(lambda: defaultdict(Reliability))
    by_folder: dict[str, dict[str, Reliability]] = defaultdict(lambda: defaultdict(Reliability))
    for path, frame_counts in counts:
        for key, value in frame_counts.items():
            pooled[key] += value
            by_case[key][groups[path]] += value
            by_folder[_folder(path)][key] += value
    intervals = {name: ranking.bootstrap(partial(_mean_of, table[name]), table["case"]) for name in _MEANS}
    where_present = np.where(table["true_px"] > 0, table["dice"], np.nan)
    intervals["dice_where_present"] = ranking.bootstrap(partial(_mean_of, where_present), table["case"])
    for key, suffix in (("image", ""), ("box", "_box")):
        intervals |= _pixel_intervals([case for case in by_case[key].values() if case.pixels.any()], suffix)
    metrics = {
        "format_version": FORMAT_VERSION,
        **_overlap(table),
        **_pixels(pooled),
        "bins": BINS,
        "box_margin_px": BOX_MARGIN,
        "intervals": intervals,
        "flags": _flags(table, min_dice),
        "by_class": {name: _overlap(part) for name, part in table.split("class").items()},
        "by_folder": {
            name: _overlap(part) | _pixels(by_folder[name]) for name, part in table.split("folder").items()
        },
    }
    return metrics, pooled


def write_evaluation(
    output: Output, groups: Mapping[str, int], calibration: Calibration | None
) -> dict[str, Any]:
    """Gives the metrics. Their intervals are bootstrapped by `groups`, which has a number for each input."""
    output.journal.set_note("groups", dict(groups))
    table = Table.of(output.journal.rows(), groups)
    min_dice = (calibration or CalibrateSettings()).min_dice
    metrics, pooled = summarise(table, output.journal.counts(), groups, min_dice)
    output.files.write_bytes("metrics.json", encode_json(metrics), SUMMARIES)
    masks = table.with_masks
    for name, figure in evaluation_figures(pooled, masks["dice"], masks.confidences).items():
        with output.files.writing(f"figures/{name}.png", SUMMARIES) as partial_file:
            save_figure(figure, partial_file)
    return metrics

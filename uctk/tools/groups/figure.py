"""The plot of `uctk groups`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from uctk.core.plotting import COLOURS, new_figure

MOST_SHOWN = 40
_LONGEST_NAME = 36
_USUAL = COLOURS[0]
_STANDS_OUT = COLOURS[5]


def _label(row: dict[str, Any], with_class: bool) -> str:
    name = row["group"].encode(errors="backslashreplace").decode()
    if len(name) > _LONGEST_NAME:
        name = f"...{name[-_LONGEST_NAME:]}"
    class_name = f", {row['class']}" if with_class else ""
    return f"{'* ' if row['stands_out'] else ''}{name}{class_name} ({row['inputs']})"


def groups_figure(rows: Sequence[dict[str, Any]], by: str) -> Figure:
    """Of many groups, it shows those that stand out and then the largest."""
    chosen = sorted(
        range(len(rows)), key=lambda index: (not rows[index]["stands_out"], -rows[index]["inputs"])
    )
    shown = [rows[index] for index in sorted(chosen[:MOST_SHOWN])]
    places = np.arange(len(shown))
    colours = [_STANDS_OUT if row["stands_out"] else _USUAL for row in shown]

    def column(name: str) -> Any:
        return np.array([row[name] for row in shown], float)

    figure, (shares, entropies) = new_figure(2, 1.8 + 0.28 * len(shown))
    shares.barh(places, column("review_share"), 0.6, color=colours)
    shares.barh(places, column("empty_share"), 0.6, column("review_share"), color="0.82")
    shares.set(xlim=(0, 1), xlabel="to review, and in grey nothing found")
    shares.xaxis.set_major_formatter(PercentFormatter(1))
    with_class = len({row["class"] for row in rows}) > 1
    shares.set_yticks(places, [_label(row, with_class) for row in shown], parse_math=False)
    entropies.hlines(places, column("segment_entropy_q1"), column("segment_entropy_q3"), colours, linewidth=2)
    entropies.scatter(column("segment_entropy"), places, color=colours, zorder=3)
    entropies.set(xlabel="segment entropy (nats): median and quartiles", yticks=[])
    for axes in (shares, entropies):
        axes.set_ylim(len(shown) - 0.4, -0.6)
    part = f", {len(shown)} of {len(rows)} groups" if len(shown) < len(rows) else ""
    figure.suptitle(f"Scores by {by}{part}. Inputs in brackets; * stands out.", parse_math=False)
    return figure

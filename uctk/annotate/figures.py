"""The figures of a labelling project."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from uctk.core.plotting import line_styles, new_figure, save_figure
from uctk.core.records import Array

_MOST_NUMBERED = 16
_MOST_NAMED = 40


def confusion_figure(counts: Array, names: Sequence[str], path: Path) -> None:
    """Each column is shaded by its own total, so that rare classes show."""
    figure, axes = new_figure(height=4.6)
    shares = counts / counts.sum(0).clip(1)
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    if len(names) <= _MOST_NUMBERED:
        for (row, column), count in np.ndenumerate(counts):
            colour = "white" if shares[row, column] > 0.6 else "black"
            axes.text(column, row, count, ha="center", va="center", color=colour)
    if len(names) <= _MOST_NAMED:
        axes.set_xticks(range(len(names)), names, rotation=45, ha="right", parse_math=False)
        axes.set_yticks(range(len(names)), names, parse_math=False)
    axes.set(xlabel="after review", ylabel="before review")
    save_figure(figure, path)


def round_curves(series: Mapping[str, Sequence[tuple[int, float]]], path: Path) -> None:
    figure, axes = new_figure()
    for (label, points), style in zip(series.items(), line_styles(), strict=False):
        axes.plot(*zip(*points, strict=True), marker="o", label=label, **style)
    axes.set(xlabel="images that the model learned from", ylim=(0, 1))
    axes.legend(frameon=False, fontsize="small")
    save_figure(figure, path)

"""What all figures share: a palette that colour-blind readers can tell apart, and line styles."""

import itertools
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from uctk.core.files import atomic

COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00")  # Okabe and Ito
_LINES = ("-", "--", "-.")


def line_styles() -> Any:
    return ({"color": c, "linestyle": s} for c, s in zip(itertools.cycle(COLOURS), itertools.cycle(_LINES)))


def new_figure(columns: int = 1, height: float = 4) -> tuple[Figure, Any]:
    figure = Figure((5.2 * columns, height), layout="constrained")
    axes = figure.subplots(1, columns)
    for each in figure.axes:
        each.spines[["top", "right"]].set_visible(False)
    return figure, axes


def save_figure(figure: Figure, path: Path) -> None:
    with atomic(path) as partial:
        figure.savefig(partial, dpi=110, format="png")

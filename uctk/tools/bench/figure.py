"""The benchmark's bar chart."""

from collections.abc import Mapping
from pathlib import Path

from uctk.core.plotting import COLOURS, new_figure, save_figure


def benchmark_figure(speeds: Mapping[str, float], title: str, path: Path) -> None:
    figure, axes = new_figure(height=1.2 + 0.28 * len(speeds))
    figure.set_figwidth(9)
    colours = [COLOURS[0] if name.startswith("uctk") else "grey" for name in speeds]
    axes.bar_label(axes.barh(list(speeds), list(speeds.values()), color=colours), fmt="%.1f", padding=3)
    axes.invert_yaxis()
    axes.set(title=title, xlabel="images per second")
    save_figure(figure, path)

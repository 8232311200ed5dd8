"""Figures, in a palette that colour-blind readers can tell apart and with a line style for each curve."""

import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from uctk.io.files import atomic
from uctk.io.layout import Layout
from uctk.metrics import ranking
from uctk.metrics.calibration import BINS, Reliability
from uctk.records import Array

_COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00")  # Okabe and Ito
_LINES = ("-", "--", "-.")
_MOST_NUMBERED = 16


def _styles() -> Any:
    return ({"color": c, "linestyle": s} for c, s in zip(itertools.cycle(_COLOURS), itertools.cycle(_LINES)))


def _axes(columns: int = 1, height: float = 4) -> tuple[Figure, Any]:
    figure = Figure((5.2 * columns, height), layout="constrained")
    axes = figure.subplots(1, columns)
    for each in figure.axes:
        each.spines[["top", "right"]].set_visible(False)
    return figure, axes


def _save(figure: Figure, path: Path, scratch: Path | None = None) -> None:
    with atomic(path, scratch) as partial:
        figure.savefig(partial, dpi=110, format="png")


def _reliability(counts: Mapping[str, Reliability]) -> Figure:
    figure, axes = _axes()
    for (key, label), style in zip(
        {"image": "whole image", "box": "near the truth"}.items(), _styles(), strict=False
    ):
        if (filled := counts[key].pixels > 0).any():
            pixels = counts[key].pixels[filled]
            text = f"{label}, ECE {counts[key].summary()['ece']:.3f}"
            axes.plot(
                counts[key].confidence[filled] / pixels,
                counts[key].correct[filled] / pixels,
                marker="o",
                label=text,
                **style,
            )
    axes.plot((0.4, 1), (0.4, 1), ":", color="grey", label="calibrated")
    axes.set(title=f"Reliability ({BINS} bins)", xlabel="confidence", ylabel="share of pixels that are right")
    axes.legend(frameon=False)
    return figure


def _risk_coverage(dice: Array, confidences: Mapping[str, Array]) -> Figure:
    figure, axes = _axes()
    coverage = np.arange(1, len(dice) + 1) / len(dice)
    for (name, confidence), style in zip(confidences.items(), _styles(), strict=False):
        risks = ranking.risk_coverage(confidence, dice)
        axes.plot(coverage, risks, label=f"{name.replace('_', ' ')} {risks.mean():.3f}", **style)
    axes.plot(
        coverage,
        ranking.risk_coverage(dice, dice),
        color="black",
        linewidth=1,
        label=f"ideal {ranking.aurc(dice, dice):.3f}",
    )
    axes.axhline(1 - dice.mean(), linestyle=":", color="grey", label=f"random {1 - dice.mean():.3f}")
    axes.set(title="Risk and coverage", xlabel="share of masks accepted", ylabel="mean of 1 - Dice")
    axes.legend(title="AURC", fontsize="small", framealpha=0.8, edgecolor="none")
    return figure


def _entropy_dice(dice: Array, entropy: Array) -> Figure:
    figure, axes = _axes()
    r = ranking.pearson(entropy, ranking.logit(dice))
    axes.scatter(entropy, ranking.logit(dice), s=14, alpha=0.6, color=_COLOURS[0], linewidths=0)
    ticks = np.array([0.01, 0.1, 0.3, 0.5, 0.7, 0.9, 0.99])
    axes.set_yticks(ranking.logit(ticks), [f"{tick:g}" for tick in ticks])
    title = "Segment entropy and Dice" + ("" if r is None else f", r = {r:.2f}")
    axes.set(title=title, xlabel="segment entropy (nats)", ylabel="Dice, on a logit scale")
    return figure


def evaluation_figures(
    layout: Layout, counts: Mapping[str, Reliability], dice: Array, confidences: Mapping[str, Array]
) -> None:
    figures = {"reliability": _reliability(counts)}
    if len(dice):
        figures["risk-coverage"] = _risk_coverage(dice, confidences)
        figures["entropy-dice"] = _entropy_dice(dice, -confidences["segment_entropy"])
    for name, figure in figures.items():
        _save(figure, layout.root / "figures" / f"{name}.png", layout.scratch)


def training_curves(histories: Sequence[Sequence[Mapping[str, Any]]], path: Path) -> None:
    figure, (left, right) = _axes(2)
    for member, (history, colour) in enumerate(zip(histories, itertools.cycle(_COLOURS)), start=1):
        epochs = [epoch["epoch"] for epoch in history]
        for axes, key, line in ((left, "loss", "-"), (left, "val_loss", "--"), (right, "val_dice", "-")):
            label = f"{'validation' if key.startswith('val') else 'training'}, member {member}"
            axes.plot(epochs, [epoch[key] for epoch in history], line, marker=".", color=colour, label=label)
    left.set(xlabel="epoch", ylabel="loss")
    right.set(xlabel="epoch", ylabel="validation Dice")
    left.legend(frameon=False)
    _save(figure, path)


def task_curves(results: Sequence[Mapping[str, Any]], path: Path) -> None:
    figure, axes = _axes()
    for task, style in zip(sorted({row["task"] for row in results}), _styles(), strict=False):
        own = [row for row in results if row["task"] == task]
        label = f"{task}: {own[0]['name']}".replace("$", r"\$")  # A name is not a formula.
        axes.plot(
            [row["stage"] for row in own], [row["dice"] for row in own], marker="o", label=label, **style
        )
    axes.set(xlabel="tasks learned", ylabel="held-out Dice", xticks=sorted({row["stage"] for row in results}))
    axes.legend(frameon=False)
    _save(figure, path)


def confusion_figure(counts: Array, names: Sequence[str], path: Path) -> None:
    """Each column is shaded by its own total, so that rare classes show."""
    figure, axes = _axes(height=4.6)
    shares = counts / counts.sum(0).clip(1)
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    for (row, column), count in np.ndenumerate(counts) if len(names) <= _MOST_NUMBERED else ():
        axes.text(
            column,
            row,
            count,
            ha="center",
            va="center",
            color="white" if shares[row, column] > 0.6 else "black",
        )
    axes.set_xticks(range(len(names)), names, rotation=45, ha="right", parse_math=False)
    axes.set_yticks(range(len(names)), names, parse_math=False)
    axes.set(xlabel="after review", ylabel="before review")
    _save(figure, path)


def round_curves(series: Mapping[str, Sequence[tuple[int, float]]], path: Path) -> None:
    figure, axes = _axes()
    for (label, points), style in zip(series.items(), _styles(), strict=False):
        axes.plot(*zip(*points, strict=True), marker="o", label=label, **style)
    axes.set(xlabel="images that the model learned from", ylim=(0, 1))
    axes.legend(frameon=False, fontsize="small")
    _save(figure, path)


def benchmark_figure(speeds: Mapping[str, float], title: str, path: Path) -> None:
    figure, axes = _axes(height=1.2 + 0.28 * len(speeds))
    figure.set_figwidth(9)
    colours = [_COLOURS[0] if name.startswith("uctk") else "grey" for name in speeds]
    axes.bar_label(axes.barh(list(speeds), list(speeds.values()), color=colours), fmt="%.1f", padding=3)
    axes.invert_yaxis()
    axes.set(title=title, xlabel="images per second")
    _save(figure, path)

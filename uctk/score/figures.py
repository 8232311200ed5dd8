"""The figures of `uctk evaluate`."""

from collections.abc import Mapping

import numpy as np
from matplotlib.figure import Figure

from uctk.core.plotting import COLOURS, line_styles, new_figure
from uctk.core.records import Array
from uctk.metrics import ranking
from uctk.metrics.calibration import BINS, Reliability


def _reliability(counts: Mapping[str, Reliability]) -> Figure:
    figure, axes = new_figure()
    for (key, label), style in zip(
        {"image": "whole image", "box": "near the truth"}.items(), line_styles(), strict=False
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
    figure, axes = new_figure(height=4.8)
    coverage = np.arange(1, len(dice) + 1) / len(dice)
    for (name, confidence), style in zip(confidences.items(), line_styles(), strict=False):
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
    figure.legend(
        loc="outside lower center", ncols=3, title="Area under each curve", fontsize="small", frameon=False
    )
    return figure


def _entropy_dice(dice: Array, entropy: Array) -> Figure:
    figure, axes = new_figure()
    r = ranking.pearson(entropy, ranking.logit(dice))
    axes.scatter(entropy, ranking.logit(dice), s=14, alpha=0.6, color=COLOURS[0], linewidths=0)
    ticks = np.array([0.01, 0.1, 0.3, 0.5, 0.7, 0.9, 0.99])
    axes.set_yticks(ranking.logit(ticks), [f"{tick:g}" for tick in ticks])
    title = "Segment entropy and Dice" + ("" if r is None else f", r = {r:.2f}")
    axes.set(title=title, xlabel="segment entropy (nats)", ylabel="Dice, on a logit scale")
    return figure


def evaluation_figures(
    counts: Mapping[str, Reliability], dice: Array, confidences: Mapping[str, Array]
) -> dict[str, Figure]:
    figures = {"reliability": _reliability(counts)}
    if len(dice):
        figures["risk-coverage"] = _risk_coverage(dice, confidences)
        figures["entropy-dice"] = _entropy_dice(dice, -confidences["segment_entropy"])
    return figures

"""The curves of a training run."""

import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from uctk.core.plotting import COLOURS, line_styles, new_figure, save_figure


def training_curves(histories: Sequence[Sequence[Mapping[str, Any]]], path: Path) -> None:
    figure, (left, right) = new_figure(2)
    for member, (history, colour) in enumerate(zip(histories, itertools.cycle(COLOURS)), start=1):
        epochs = [epoch["epoch"] for epoch in history]
        for axes, key, line in ((left, "loss", "-"), (left, "val_loss", "--"), (right, "val_dice", "-")):
            label = f"{'validation' if key.startswith('val') else 'training'}, member {member}"
            axes.plot(epochs, [epoch[key] for epoch in history], line, marker=".", color=colour, label=label)
    left.set(xlabel="epoch", ylabel="loss")
    right.set(xlabel="epoch", ylabel="validation Dice")
    left.legend(frameon=False)
    save_figure(figure, path)


def task_curves(results: Sequence[Mapping[str, Any]], path: Path) -> None:
    figure, axes = new_figure()
    for task, style in zip(sorted({row["task"] for row in results}), line_styles(), strict=False):
        of_task = [row for row in results if row["task"] == task]
        label = f"{task}: {of_task[0]['name']}".replace("$", r"\$")  # A name is not a formula.
        axes.plot(
            [row["stage"] for row in of_task],
            [row["dice"] for row in of_task],
            marker="o",
            label=label,
            **style,
        )
    axes.set(xlabel="tasks learned", ylabel="held-out Dice", xticks=sorted({row["stage"] for row in results}))
    axes.legend(frameon=False)
    save_figure(figure, path)

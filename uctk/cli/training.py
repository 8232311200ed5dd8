"""The commands that train: train, adapt and augmentations."""

from pathlib import Path
from typing import Any

import click

from uctk.cli import options
from uctk.cli.console import Bar, say, say_table
from uctk.cli.scoring import finish
from uctk.core.errors import UctkError, some
from uctk.settings import AdaptSettings, GroupSettings, InputSettings, TrainSettings


def _learning(command: options.Command) -> options.Command:
    """What `train` and `adapt` both take."""
    for add in (
        click.option("--config", type=options.PATH, help="A TOML file of settings. Options override it."),
        click.option(
            "--masks", type=options.PATH, multiple=True, help="The folder of masks, once for each DATA."
        ),
        options.output("The folder of the run."),
        click.argument("data", nargs=-1, required=True, type=options.PATH),
    ):
        command = add(command)
    return command


@click.command(cls=options.Grouped, first=("output", "masks", "group_pattern", "epochs", "size"))
@_learning
@options.settings(settings=TrainSettings, inputs=InputSettings, groups=GroupSettings)
def train(**arguments: Any) -> None:
    """Train a model on folders of images and masks.

    Writes a checkpoint, model.onnx, metrics and curves. Running the same command again resumes.
    """
    from uctk.train.pipeline import train_model

    summary = train_model(**arguments, progress=Bar())
    model = arguments["output"] / "model.onnx"
    if (summary.metrics or {})["not_held_out"]:
        say(
            f"Wrote {model}. The earlier weights do not record their training images, so none of these "
            "counts as unseen; --split can name those that are. On images that they may have been trained on:"
        )
    else:
        say(f"Wrote {model}. On the held-out data:")
    finish(summary)


def _adapt_without_labels(masks: tuple[Path, ...], **arguments: Any) -> None:
    from uctk.train.unlabelled import adapt_without_labels

    if masks:
        raise UctkError("Give either --masks or --no-labels.")
    report = adapt_without_labels(**arguments, progress=Bar())
    say(f"On {report['held_out']} held-out images:")
    say_table(
        ("", "with a mask", "area fraction", "segment entropy"),
        [(side, *report[side].values()) for side in ("before", "after")],
    )
    if report["mask_agreement"] is not None:
        say(f"The old and the new masks agree at a Dice of {report['mask_agreement']:.3f}.")
    say(f"Wrote {arguments['output'] / 'model.onnx'}. Without labels, nothing here shows that it is better.")
    say("It is not calibrated. Score with it, and then run `uctk audit`.")


@click.command(
    cls=options.Grouped, first=("output", "masks", "group_pattern", "epochs", "method", "no_labels")
)
@click.argument("source", metavar="RUN|MODEL|bundled", type=options.PATH)
@_learning
@options.settings(settings=AdaptSettings, inputs=InputSettings, groups=GroupSettings)
def adapt(**arguments: Any) -> None:
    """Teach a run or a model a new organ or scanner, and measure what it forgets.

    With --no-labels it is fitted to images that have no masks.
    """
    if arguments["settings"].no_labels:
        _adapt_without_labels(**arguments)
        return
    from uctk.train.pipeline import adapt_model

    summary = adapt_model(**arguments, progress=Bar())
    metrics = summary.metrics or {}
    say_table(list(metrics["tasks"][0]), [list(row.values()) for row in metrics["tasks"]])
    if len(metrics["tasks"]) > 1:
        say_table(
            ("", "backward transfer", "average Dice"),
            [("now", metrics["backward_transfer"], metrics["average_dice"])],
        )
    if metrics["not_held_out"]:
        say(f"The model may have been trained on the images that measure {some(metrics['not_held_out'])}.")
    say(f"Wrote {arguments['output'] / 'model.onnx'}. Any earlier calibration does not carry over.")
    finish(summary)


@click.command()
@click.argument("source", metavar="[INPUT]", required=False, type=options.PATH)
@options.output("The PNG file to write.")
@click.option("--seed", type=click.IntRange(0), default=0, show_default=True)
def augmentations(source: Path | None, output: Path, seed: int) -> None:
    """Draw a contact sheet of the augmentations, on your images or simulated ones."""
    from uctk.tools.contact_sheet import draw_contact_sheet

    draw_contact_sheet(source, output, seed)
    say(f"Wrote {output}")


COMMANDS = (train, adapt, augmentations)

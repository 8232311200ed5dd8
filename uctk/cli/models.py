"""The commands that make models: export, train, adapt, augmentations and calibrate."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from uctk.cli import options
from uctk.cli.console import Bar, say, say_table
from uctk.cli.scoring import finish
from uctk.settings import (
    AdaptSettings,
    CalibrateSettings,
    ExportSettings,
    GroupSettings,
    InputSettings,
    RuntimeSettings,
    TrainSettings,
)

if TYPE_CHECKING:
    from uctk.calibrate.fit import ClassFindings


@click.command()
@click.argument("checkpoints", metavar="CKPT...", nargs=-1, required=True, type=options.PATH)
@options.output("The ONNX file to write.")
@options.settings(settings=ExportSettings)
def export(**arguments: Any) -> None:
    """Turn a checkpoint, or several as an ensemble, into one checked model file."""
    from uctk.export import export_model

    done = export_model(**arguments)
    spec, checks = done.spec, done.spec.provenance
    networks = ", ".join(dict.fromkeys(f"{member.arch} on {member.encoder}" for member in spec.members))
    say(
        f"Wrote {done.path}: {networks}, {spec.size[0]}x{spec.size[1]}, "
        f"{spec.passes * spec.views} passes, {spec.precision}."
    )
    say(f"  Input: {spec.channels} channel(s), mean {spec.members[0].mean}, std {spec.members[0].std}.")
    say(f"  In fp32 it differs from PyTorch by at most {checks['difference_from_torch']:.1g} in probability.")
    if figures := checks.get("against_fp32"):
        say(
            "  Mask Dice against fp32 on {images} images: "
            "mean {mean_dice:.4f}, worst {worst_dice:.4f}.".format(**figures)
        )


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


@click.command()
@_learning
@options.settings(settings=TrainSettings, inputs=InputSettings, groups=GroupSettings)
def train(**arguments: Any) -> None:
    """Train a model on folders of images and masks.

    Writes a checkpoint, model.onnx, metrics and curves. Running the same command again resumes.
    """
    from uctk.train.pipeline import train_model

    summary = train_model(**arguments, progress=Bar())
    say(f"Wrote {arguments['output'] / 'model.onnx'}. On the held-out data:")
    finish(summary)


@click.command()
@click.argument("source", metavar="RUN", type=options.PATH)
@_learning
@options.settings(settings=AdaptSettings, inputs=InputSettings, groups=GroupSettings)
def adapt(**arguments: Any) -> None:
    """Teach a trained run a new organ or scanner, and measure what it forgets."""
    from uctk.train.pipeline import adapt_model

    summary = adapt_model(**arguments, progress=Bar())
    metrics = summary.metrics or {}
    say_table(list(metrics["tasks"][0]), [list(row.values()) for row in metrics["tasks"]])
    say_table(
        ("", "backward transfer", "average Dice"),
        [("now", metrics["backward_transfer"], metrics["average_dice"])],
    )
    say(f"Wrote {arguments['output'] / 'model.onnx'}. Any earlier calibration does not carry over.")
    finish(summary)


@click.command()
@click.argument("source", metavar="[INPUT]", required=False, type=options.PATH)
@options.output("The PNG file to write.")
@click.option("--seed", type=click.IntRange(0), default=0, show_default=True)
def augmentations(source: Path | None, output: Path, seed: int) -> None:
    """Draw a contact sheet of the augmentations, on your images or simulated ones."""
    from uctk.contact_sheet import draw_contact_sheet

    draw_contact_sheet(source, output, seed)
    say(f"Wrote {output}")


def _say_class(name: str, found: "ClassFindings", settings: CalibrateSettings) -> None:
    from uctk.calibrate.guarantee import fewest_cases

    say(f"{name}, cross-validated by group:")
    rows = [
        (c.score, c.excess_aurc, c.auroc, c.mae, "chosen" * (c.score == found.fit.score)) for c in found.table
    ]
    say_table(("score", "excess AURC", "AUROC", "Dice error", ""), rows)
    tested = found.certificate
    if tested.threshold is not None:
        say(f"  The threshold accepts {tested.accepted} of {tested.cases} independent cases.")
        return
    needed = fewest_cases(settings.risk)
    cause = (
        f"that takes {needed} independent cases, and there are {tested.cases}"
        if tested.cases < needed
        else f"too many of even the most confident of {tested.cases} cases are bad"
    )
    say(f"  NOT CERTIFIED at risk {settings.risk:g} and Dice {settings.min_dice:g}: {cause}.")
    if tested.lowest_risk is not None:
        limits = {settings.min_dice: tested.lowest_risk} | found.other_limits
        say(
            "  This set could support "
            + "; ".join(f"a risk of about {risk:.2f} at Dice {dice:g}" for dice, risk in limits.items())
            + "."
        )


@click.command()
@options.source
@options.output("The calibrated model file to write.")
@options.model
@options.masks
@options.settings(
    settings=CalibrateSettings, runtime=RuntimeSettings, inputs=InputSettings, groups=GroupSettings
)
def calibrate(**arguments: Any) -> None:
    """Fit a temperature, a predicted Dice, an accept threshold and an OOD reference.

    INPUT is a labelled folder that the model was not trained on.
    """
    from uctk.calibrate.run import calibrate_model
    from uctk.review import Rule
    from uctk.settings import ReviewSettings

    findings = calibrate_model(**arguments, progress=Bar())
    fit = findings.calibration
    say(
        f"{findings.groups} independent cases. Temperature {fit.temperature:.3f}; "
        f"held-out NLL {findings.nll[0]:.4f} -> {findings.nll[1]:.4f}."
    )
    if fit.ood:
        say(f"Out of distribution: a {fit.ood.method} score above {fit.ood.threshold:.3g}.")
    for name, found in findings.classes.items():
        _say_class(name, found, arguments["settings"])
        say(f"  {Rule(ReviewSettings(), fit).describe(name)}")
        if findings.adaptive:
            say(f"  With --adaptive, {Rule(ReviewSettings(), findings.adaptive.calibration).describe(name)}")
    say(f"Wrote {arguments['output']}")


COMMANDS = (export, train, adapt, augmentations, calibrate)

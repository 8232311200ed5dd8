"""The commands about a labelled set's promise: calibrate and duplicates."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from uctk.cli import options
from uctk.cli.console import Bar, say, say_table
from uctk.settings import (
    CalibrateSettings,
    GroupSettings,
    InputSettings,
    RuntimeSettings,
)

if TYPE_CHECKING:
    from uctk.calibrate.fit import ClassReport


def _say_class(name: str, found: "ClassReport", settings: CalibrateSettings) -> None:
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
    from uctk.inference.quality import ReviewRule
    from uctk.settings import ReviewSettings

    report = calibrate_model(**arguments, progress=Bar())
    fit = report.calibration
    say(
        f"{report.groups} independent cases. Temperature {fit.temperature:.3f}; "
        f"held-out NLL {report.nll[0]:.4f} -> {report.nll[1]:.4f}."
    )
    if fit.ood:
        say(f"Out of distribution: a {fit.ood.method} score above {fit.ood.threshold:.3g}.")
    for name, found in report.classes.items():
        _say_class(name, found, arguments["settings"])
        say(f"  {ReviewRule(ReviewSettings(), fit).describe(name)}")
        if report.adaptive:
            rule = ReviewRule(ReviewSettings(), report.adaptive.calibration)
            say(f"  With --adaptive, {rule.describe(name)}")
    say(f"Wrote {arguments['output']}")


@click.command()
@options.source
@options.output("The CSV file of pairs.")
@options.settings(inputs=InputSettings)
def duplicates(source: Path, output: Path, inputs: InputSettings) -> None:
    """List pairs of images that show the same scan."""
    from uctk.core.files import check_output
    from uctk.data.datasets.duplicates import find_duplicates
    from uctk.data.tables import write_table

    check_output(output, ".csv", [Path(inputs.files)] if inputs.files else [])
    pairs = find_duplicates(source, inputs, Bar())
    write_table(output, ("a", "b", "similarity"), ({"a": a, "b": b, "similarity": s} for a, b, s in pairs))
    say(f"Wrote {len(pairs)} pair(s) to {output}")


COMMANDS = (calibrate, duplicates)

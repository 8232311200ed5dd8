"""The commands about a labelled set's promise: calibrate and duplicates."""

from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from uctk.cli import options
from uctk.cli.console import Bar, say, say_table
from uctk.core.errors import UctkError
from uctk.settings import (
    CalibrateSettings,
    GroupSettings,
    InputSettings,
    PredictionSettings,
    RuntimeSettings,
)

if TYPE_CHECKING:
    from uctk.calibrate.fit import CalibrationReport, ClassReport
    from uctk.core.calibration import QualityFit


def _say_scores(name: str, report: "ClassReport") -> None:
    say(f"{name}, cross-validated by group:")
    rows = [
        (row.score, row.excess_aurc, row.auroc, row.mae, "chosen" if row.score == report.fit.score else "")
        for row in report.table
    ]
    say_table(("score", "excess AURC", "AUROC", "Dice error", ""), rows)


def _say_operating_points(report: "ClassReport", stored: "QualityFit") -> None:
    from uctk.calibrate.guarantee import ACCEPT_ALL

    on_dice = report.fit.accept_on == "predicted_dice"
    rows = [
        (
            "any" if point.threshold == ACCEPT_ALL else f"{abs(point.threshold):.3f}",
            f"{point.accepted_share:.0%}",
            f"{point.bad_share:.0%}",
        )
        for point in report.operating_points(stored)
    ]
    say(f"  On these {len(report.bad)} masks, with no promise for others:")
    say_table(
        ("predicted Dice over" if on_dice else "segment entropy under", "accepted", "bad among them"), rows
    )


def _say_shortfall(report: "ClassReport", settings: CalibrateSettings) -> None:
    from uctk.calibrate.guarantee import fewest_cases

    certificate = report.certificate
    needed = fewest_cases(settings.risk)
    if certificate.cases < needed:
        cause = f"that takes {needed} independent cases, and there are {certificate.cases}"
    else:
        cause = f"no threshold passes on {certificate.cases} independent cases"
    say(f"  NOT CERTIFIED at risk {settings.risk:g} and Dice {settings.min_dice:g}: {cause}.")
    if certificate.lowest_risk is None:
        return
    if report.more_patients:
        say(f"  About {report.more_patients} more patients would certify, if their masks are as good.")
    else:
        say("  More patients like these would not certify. Improve the model first, as with `uctk adapt`.")
    limits = {settings.min_dice: certificate.lowest_risk} | report.other_limits
    supported = ", ".join(f"{risk:.2f} at Dice {dice:g}" for dice, risk in limits.items())
    say(f"  This set could support a risk of about {supported}.")


def _say_report(report: "CalibrationReport", settings: CalibrateSettings) -> None:
    from uctk.inference.status import ReviewRule
    from uctk.settings import ReviewSettings

    fit = report.calibration
    counted = "independent cases" if report.patients_known else "distinct scans"
    say(
        f"{report.groups} {counted}. Temperature {fit.temperature:.3f}; "
        f"held-out NLL {report.nll[0]:.4f} -> {report.nll[1]:.4f}."
    )
    if report.kept_ood_share is not None:
        say(f"Out of distribution: the earlier reference stays. It flags {report.kept_ood_share:.0%} here.")
    elif fit.ood:
        say(f"Out of distribution: a {fit.ood.method} score above {fit.ood.threshold:.3g}.")
    for name, of_class in report.classes.items():
        _say_scores(name, of_class)
        certificate = of_class.certificate
        if certificate.threshold is None:
            _say_shortfall(of_class, settings)
        elif report.patients_known:
            say(f"  The threshold accepts {certificate.accepted} of {certificate.cases} independent cases.")
        else:
            say("  NOT CERTIFIED: a threshold passes only if each scan is of another patient.")
        stored = fit.quality.get(name, of_class.fit)
        if not stored.is_certified:
            _say_operating_points(of_class, stored)
        say(f"  {ReviewRule(ReviewSettings(), fit).describe(name)}")
        if name in fit.ranges:
            say("  Each segment's axes, perimeter and area get a range that covers 90% of the true sizes.")
        if report.adaptive:
            rule = ReviewRule(ReviewSettings(), report.adaptive.calibration)
            say(f"  With --adaptive, {rule.describe(name)}")
    if not report.patients_known:
        say(
            "Nothing names the patients, and views of one patient fail together. To certify, name them with "
            "--group-pattern or --groups, or state --one-per-patient."
        )


@click.command(cls=options.Grouped, first=("output", "model", "group_pattern", "min_dice", "risk"))
@options.source
@options.output("The calibrated model file to write, or with --predictions a .json file.")
@options.model
@options.predictions
@options.masks
@options.settings(
    settings=CalibrateSettings,
    groups=GroupSettings,
    inputs=InputSettings,
    runtime=RuntimeSettings,
    saved=PredictionSettings,
)
def calibrate(
    model: Path | None,
    runtime: RuntimeSettings,
    predictions: tuple[Path, ...],
    saved: PredictionSettings,
    **arguments: Any,
) -> None:
    """Fit a temperature, a predicted Dice, an accept threshold and an OOD reference.

    INPUT is a labelled folder. The model's training images in it are left out.
    """
    from uctk.calibrate.run import calibrate_model, calibrate_predictions

    if predictions:
        if model or runtime != RuntimeSettings():
            raise UctkError(
                "With --predictions no model runs. Leave out --model and the options for running one."
            )
        report = calibrate_predictions(**arguments, predictions=predictions, saved=saved, progress=Bar())
    else:
        if saved != PredictionSettings():
            raise UctkError(
                "--classes, --stretch and --calibration are for --predictions. A model has its own."
            )
        report = calibrate_model(**arguments, model=model, runtime=runtime, progress=Bar())
    _say_report(report, arguments["settings"])
    say(f"Wrote {arguments['output']}")


@click.command(cls=options.Grouped, first=("output",))
@options.source
@options.output("The CSV file of pairs.")
@options.settings(inputs=InputSettings)
def duplicates(source: Path, output: Path, inputs: InputSettings) -> None:
    """List pairs of images that show the same scan."""
    from uctk.core.output_file import check_output, output_file
    from uctk.data.datasets.duplicates import MAX_MATCHES, find_duplicates
    from uctk.data.tables import write_table

    check_output(output, ".csv", "duplicates", [Path(inputs.files)] if inputs.files else [])
    pairs = find_duplicates(source, inputs, Bar())
    with output_file(output, "duplicates"):
        write_table(
            output, ("a", "b", "similarity"), ({"a": a, "b": b, "similarity": s} for a, b, s in pairs)
        )
    say(f"Wrote {len(pairs)} pair(s) to {output}")
    if MAX_MATCHES in Counter(first for first, _, _ in pairs).values():
        say(f"Some images repeat often. Each is listed under `a` with its {MAX_MATCHES} closest at most.")


COMMANDS = (calibrate, duplicates)

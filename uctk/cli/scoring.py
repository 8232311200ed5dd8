"""The commands that read folders of images: demo, score and evaluate."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from uctk.cli import options
from uctk.cli.console import Bar, say, say_table
from uctk.settings import (
    GroupSettings,
    InputSettings,
    OutputSettings,
    PredictionSettings,
    ReviewSettings,
    RuntimeSettings,
    SpacingSettings,
)

if TYPE_CHECKING:
    from uctk.core.records import Row
    from uctk.score.run import Summary

SOME_FAILED = 1
_SCORING: dict[str, Any] = {
    "runtime": RuntimeSettings,
    "review": ReviewSettings,
    "saved": PredictionSettings,
    "inputs": InputSettings,
    "scale": SpacingSettings,
    "outputs": OutputSettings,
}
_ray = click.option("--ray", metavar="ADDRESS", help="Run on this Ray cluster, which must see INPUT and OUT.")


def _say_run(summary: "Summary") -> None:
    from uctk.inference.utilisation import describe_utilisation

    run = summary.run
    seconds = run["seconds"]
    earlier = run["inputs"] - run["scored_now"]
    resumed = f" ({earlier} from an earlier run)" if earlier > 0 else ""
    runtime = f"{run['backend']} on {run['device']}"
    say(f"Scored {run['inputs']} input(s){resumed} in {seconds['wall']:.1f} s with {runtime}.")
    say("  " + ", ".join(f"{count} {status}" for status, count in summary.counts.items()))
    if run["left_out"]:
        say("  Left out: " + ", ".join(f"{count} {what}" for what, count in run["left_out"].items()))
    for line in describe_utilisation(seconds):
        say(f"  {line}")
    for name, rule in run["rules"].items():
        say(f"  {name}: {rule}")


def _say_rows(heading: str, rows: "list[Row]", with_class: bool) -> None:
    if rows:
        say(heading)
    for row in rows:
        frame = "" if row.frame is None else f", frame {row.frame}"
        class_name = f" ({row.class_name})" if with_class else ""
        say(f"  {row.path}{frame}{class_name}: {row.reason}")


def _part_of(count: int, total: int) -> str:
    return f"{count} of {total} ({count / total:.0%})"


def _estimate(metrics: dict[str, Any], name: str) -> str:
    interval = metrics["intervals"][name]
    return f"{metrics[name]:.3f}" + (" (95% interval {:.3f} to {:.3f})".format(*interval) if interval else "")


def _findings(metrics: dict[str, Any], promised_risk: float | None) -> dict[str, str]:
    """A mean over all rows would count each empty image that is left empty as a perfect outline."""
    counts = metrics["counts"]
    flags = metrics["flags"]
    target = "lesion" if set(metrics["by_class"]) <= {"lesion", "foreground"} else "target"
    findings = {}
    if counts["present"]:
        findings[f"Dice where there is a {target}"] = _estimate(metrics, "dice_where_present")
        findings["Missed"] = f"{_part_of(counts['missed'], counts['present'])} got no mask"
        if counts["misplaced"]:
            findings["Missed"] += f", and {counts['misplaced']} more a mask in the wrong place"
    findings["False alarms"] = f"not known: there is a {target} in every row"
    if counts["absent"]:
        findings["False alarms"] = (
            f"{_part_of(counts['false_alarms'], counts['absent'])} without a {target} got a mask"
        )
    if metrics["ece_box"] is not None:
        findings["ECE near the truth"] = _estimate(metrics, "ece_box")
    bad = "no mask is ok"
    if counts["ok"]:
        bad = f"{_part_of(flags['bad_accepted'], counts['ok'])} have Dice under {flags['min_dice']:g}"
        if promised_risk:
            side = "within" if flags["bad_share_of_accepted"] <= promised_risk else "OVER"
            bad += f", {side} the certified {promised_risk:.0%}"
    findings["Bad among ok"] = bad
    return findings


def _say_metrics(metrics: dict[str, Any], promised_risk: float | None) -> None:
    if not metrics["rows"]:
        say("No input could be compared with a true mask.")
        return
    say(f"Against the truth, in {metrics['rows']} row(s):")
    findings = _findings(metrics, promised_risk)
    for name, finding in findings.items():
        say(f"  {name:{max(map(len, findings))}}  {finding}")
    if len(metrics["by_class"]) > 1:
        counted = ("present", "missed", "false_alarms", "ok")
        rows = [
            (name, part["dice_where_present"], *(part["counts"][key] for key in counted))
            for name, part in metrics["by_class"].items()
        ]
        say_table(("class", "Dice where present", "present", "missed", "false alarms", "ok"), rows)


def finish(summary: "Summary") -> None:
    """Print the closing summary, and exit with 1 if any input failed."""
    _say_run(summary)
    _say_rows("Most doubtful:", summary.worst, with_class=len(summary.run["rules"]) > 1)
    _say_rows("Errors:", summary.errors, with_class=False)
    if summary.metrics:
        _say_metrics(summary.metrics, summary.run["promised_risk"])
    page = summary.output / "report.html"
    say(f"Open {page}" if page.exists() else f"Results are in {summary.output}")
    if summary.counts["error"]:
        sys.exit(SOME_FAILED)


@click.command()
@options.output("The folder for the images and the results.", default="demo-output", show_default=True)
def demo(output: Path) -> None:
    """Score and evaluate simulated images with the bundled model."""
    from uctk.tools.demo import run_demo

    finish(run_demo(output, Bar()))


@click.command(cls=options.Grouped, first=("output", "model", "predictions", "review_above", "overwrite"))
@options.source
@options.output("The folder for the results.")
@options.model
@options.predictions
@_ray
@options.settings(**_SCORING)
def score(**arguments: Any) -> None:
    """Write masks, entropy maps and a ranked list of doubtful results.

    INPUT is a folder or one file. Running the same command again resumes.
    """
    from uctk.score.folders import score_folder

    finish(score_folder(**arguments, progress=Bar()))


@click.command(cls=options.Grouped, first=("output", "model", "predictions", "masks", "group_pattern"))
@options.source
@options.output("The folder for the results.")
@options.model
@options.predictions
@options.masks
@_ray
@options.settings(**_SCORING, groups=GroupSettings)
def evaluate(**arguments: Any) -> None:
    """Score, then compare with the true masks."""
    from uctk.score.folders import evaluate_folder

    finish(evaluate_folder(**arguments, progress=Bar()))


COMMANDS = (demo, score, evaluate)

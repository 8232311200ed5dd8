"""The commands that compare finished results: groups and compare."""

from pathlib import Path
from typing import Any

import click

from uctk.cli import options
from uctk.cli.console import Bar, say, say_table
from uctk.settings import BreakdownSettings, GroupSettings

_MOST_LISTED = 20
_METRIC_NAMES = {
    "dice": "Dice",
    "dice_where_present": "Dice where present",
    "iou": "IoU",
    "hd95_px": "HD95, pixels",
    "hd95_mm": "HD95, mm",
    "missed_share": "share missed",
    "false_alarm_share": "share of false alarms",
    "accepted_share": "share ok",
    "bad_share_of_accepted": "bad share among ok",
    "ece_box": "ECE near the truth",
}


@click.command("groups", cls=options.Grouped, first=("by", "table", "group_pattern"))
@click.argument("out", type=options.PATH)
@options.settings(settings=BreakdownSettings, groups=GroupSettings)
def by_group(**arguments: Any) -> None:
    """Find the folders, scanners or months whose scores are worse.

    OUT is a finished `score` or `evaluate`. It needs no labels.
    """
    from uctk.tools.groups.outliers import FEWEST_CASES
    from uctk.tools.groups.run import FIGURE, TABLE, scores_by_group

    breakdown = scores_by_group(**arguments, progress=Bar())
    rows = breakdown.rows
    with_class = len({row["class"] for row in rows}) > 1

    def name(row: dict[str, Any]) -> str:
        return f"{row['group']} ({row['class']})" if with_class else str(row["group"])

    listed = [
        (
            name(row),
            row["inputs"],
            f"{row['review_share']:.0%}",
            f"{row['empty_share']:.0%}",
            row["segment_entropy"],
        )
        for row in rows[:_MOST_LISTED]
    ]
    say_table((", ".join(arguments["settings"].by), "inputs", "review", "empty", "median entropy"), listed)
    if len(rows) > _MOST_LISTED:
        say(f"  and {len(rows) - _MOST_LISTED} more")
    standing_out = [row for row in rows if row["stands_out"]]
    if len({row["group"] for row in rows}) < 2:
        say("All inputs are in one group, so there is nothing to compare. Choose another --by.")
    elif not standing_out:
        say("No group is worse than the rest by more than chance.")
    for row in standing_out:
        say(f"{name(row)} stands out: {row['stands_out']}.")
    if small := len({row["group"] for row in rows if row["patients"] < FEWEST_CASES}):
        say(f"{small} group(s) have under {FEWEST_CASES} patients, too few to tell.")
    say(f"Wrote {breakdown.output / TABLE} and {FIGURE}")


@click.command(cls=options.Grouped, first=("output", "group_pattern"))
@click.argument("a", metavar="OUT_A", type=options.PATH)
@click.argument("b", metavar="OUT_B", type=options.PATH)
@options.output("The folder for the comparison.")
@options.settings(groups=GroupSettings)
def compare(a: Path, b: Path, output: Path, groups: GroupSettings) -> None:
    """Compare two finished runs on the same images.

    If both are from `evaluate`, it says which is better. In any case it shows where they disagree.
    """
    from uctk.tools.compare.run import compare_runs

    comparison = compare_runs(a, b, output, groups=groups, progress=Bar())
    for line in comparison["summary"]:
        say(line)
    if "differences" in comparison:
        rows = [
            (
                _METRIC_NAMES[name],
                values["a"],
                values["b"],
                f"{values['difference']:+.3f}",
                "{:+.3f} to {:+.3f}".format(*values["interval"]) if values["interval"] else None,
            )
            for name, values in comparison["differences"].items()
        ]
        say_table(("", "A", "B", "B - A", "95% interval"), rows)
    say(f"Open {output.absolute() / 'report.html'}")


COMMANDS = (by_group, compare)

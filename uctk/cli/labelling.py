"""The commands for people's labels: convert, and the steps of annotate."""

import functools
import typing
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from uctk.cli import options
from uctk.cli.console import Bar, say, say_table
from uctk.core.errors import some
from uctk.settings import (
    ConvertSettings,
    GroupSettings,
    ImportSettings,
    InputSettings,
    ProposeSettings,
    RetrainSettings,
    RuntimeSettings,
)
from uctk.settings.annotation import ShapeKind
from uctk.settings.base import LabelFormat

if TYPE_CHECKING:
    from uctk.annotate.reports import ProjectStatus

_MARKS = {
    "model": "by a model and not reviewed",
    "certified": "certified",
    "accepted": "accepted",
    "corrected": "corrected",
    "human": "drawn by a person",
}
_FORMAT = click.Choice(typing.get_args(LabelFormat))
_to = click.option("--to", type=_FORMAT, required=True, help="The format to write.")
_from = click.option(
    "--from", "kind", type=_FORMAT, help="The format to read. Default: found from the files."
)
_project = click.argument("project", type=options.PATH)


@click.command(cls=options.Grouped, first=("output", "to", "take", "images", "shapes"))
@click.argument("source", metavar="ANNOTATIONS", type=options.PATH)
@options.output("A new folder, or a .json or .xml file for the formats that are one file.")
@_to
@_from
@options.settings(settings=ConvertSettings, inputs=InputSettings)
def convert(**arguments: Any) -> None:
    """Turn labels from one tool's format into another's.

    ANNOTATIONS is a file, a folder, a ZIP file, or a scored folder whose masks have been reviewed.
    """
    from uctk.annotate.converting import convert_labels

    labels = convert_labels(**arguments)
    shapes = sum(len(image.shapes) for image in labels.images)
    say(f"Wrote {shapes} shape(s) on {len(labels.images)} image(s) to {arguments['output']}")
    marks = Counter(image.mark for image in labels.images)
    if marks.keys() != {"human"}:
        say("  " + ", ".join(f"{count} {_MARKS[mark]}" for mark, count in marks.most_common()))


@click.group()
def annotate() -> None:
    """Build a labelled set in rounds: propose a batch, import its corrections, retrain."""


def _say_rows(rows: list[dict[str, Any]]) -> None:
    if rows:
        say_table([name.replace("_", " ") for name in rows[0]], [list(row.values()) for row in rows])


def _say_status(status: "ProjectStatus") -> None:
    certified = f"; {status.certified} certified" if status.certified else ""
    say(
        f"{status.reviewed} image(s) reviewed, {status.empty} of them empty{certified}; "
        f"{status.waiting} out for review."
    )
    say("  " + ", ".join(f"{name}: {count}" for name, count in status.shapes.items()))
    _say_rows(status.rounds)
    _say_rows(status.models)


@annotate.command(cls=options.Grouped, first=("classes", "test", "group_pattern", "groups"))
@_project
@click.argument("images", type=options.PATH)
@click.option("--classes", type=options.CommaSeparated(str), required=True, help="Such as 2,3,4A,4B,4C,5.")
@click.option("--test", type=options.PATH, help="Labels for some of the images, to measure every model on.")
@options.settings(inputs=InputSettings, groups=GroupSettings)
def start(**arguments: Any) -> None:
    """Make a project for the folder IMAGES."""
    from uctk.annotate.importing import start_project

    made = start_project(**arguments)
    say(f"Started {made.root} on {len(made.archive)} input(s). Next: uctk annotate propose")


@annotate.command(cls=options.Grouped, first=("size", "to", "model", "select", "shapes"))
@_project
@click.option(
    "--model", type=options.PATH, help="A model file. Default: the project's latest, if it has one."
)
@options.settings(settings=ProposeSettings, runtime=RuntimeSettings)
def propose(**arguments: Any) -> None:
    """Pick the next batch and write it, pre-annotated, for a labelling tool."""
    from uctk.annotate.proposing import propose_batch

    batch = propose_batch(**arguments, progress=Bar())
    shapes = sum(len(image.shapes) for image in batch.proposals)
    say(f"Wrote {len(batch.proposals)} image(s) with {shapes} proposal(s) to {batch.folder}")


@annotate.command("import")
@_project
@click.argument("source", metavar="[ANNOTATIONS]", type=options.PATH, required=False)
@_from
@options.settings(settings=ImportSettings)
def import_(**arguments: Any) -> None:
    """Take in the labels that people changed or accepted, in ANNOTATIONS or with `uctk review`."""
    from uctk.annotate.importing import import_labels
    from uctk.annotate.status import project_status

    done = import_labels(**arguments)
    say(f"Stored the labels of {len(done.stored)} image(s); {len(done.unchanged)} were there already.")
    if done.outdated:
        say(f"  Kept the later labels of {some(done.outdated)}. To go back to these, pass --revert.")
    if done.unreviewed:
        say(
            f"  Left out {len(done.unreviewed)} that nobody changed or accepted: {some(done.unreviewed)}. "
            "If a person has checked them, pass --accept."
        )
    _say_status(project_status(arguments["project"]))


def _remembered(command: options.Command) -> options.Command:
    @functools.wraps(command)
    def call(config: Path | None, **arguments: Any) -> Any:
        stored = arguments["project"] / "settings.toml"
        return command(config=config or (stored if stored.is_file() else None), **arguments)

    return call


@annotate.command(cls=options.Grouped, first=("epochs", "annotator", "init", "device", "config"))
@_project
@click.option("--config", type=options.PATH, help="A TOML file of settings. Default: those of the last time.")
@_remembered
@options.settings(settings=RetrainSettings)
def retrain(**arguments: Any) -> None:
    """Train on all reviewed labels, starting from the last model's best weights."""
    from uctk.annotate import retraining, status

    say(f"The model is in {retraining.retrain(**arguments, progress=Bar())}")
    _say_status(status.project_status(arguments["project"]))


@annotate.command()
@_project
def status(project: Path) -> None:
    """Show the labels so far, what the reviewers did in each round, and each model's results."""
    from uctk.annotate.status import project_status

    _say_status(project_status(project))


@annotate.command()
@_project
@options.output("A new folder.")
@_to
@click.option("--shapes", type=click.Choice(typing.get_args(ShapeKind)), help="Redraw the shapes.")
def export(**arguments: Any) -> None:
    """Write all reviewed labels, with their images."""
    from uctk.annotate.status import export_labels

    say(f"Wrote {export_labels(**arguments)} image(s) to {arguments['output']}")


@annotate.command()
@click.argument("first", type=options.PATH)
@click.argument("final", type=options.PATH)
@options.output("A new folder for the metrics and the confusion matrix.", default=None)
@click.option("--images", type=options.PATH, help="The folder of the images, if it is not found by itself.")
def compare(**arguments: Any) -> None:
    """Compare two sets of labels, such as a junior's (FIRST) and a senior's (FINAL)."""
    from uctk.annotate.compare import ACTIONS, compare_labels

    metrics = compare_labels(**arguments)
    _say_rows([{name: metrics[name] for name in ("images", *ACTIONS, "saved", "map50", "map50_95")}])
    names = [*metrics["classes"], "(nothing)"]
    say_table(
        ["first \\ final", *names],
        [[name, *row] for name, row in zip(names, metrics["confusion"], strict=True)],
    )


COMMANDS = (convert, annotate)

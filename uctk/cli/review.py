"""The commands in which people judge masks: review and audit."""

import gc
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from uctk.cli import options
from uctk.cli.console import say
from uctk.settings import AuditSettings, ServeSettings

if TYPE_CHECKING:
    from uctk.review.run import AuditSummary

_out = click.argument("out", type=options.PATH)


@contextmanager
def _never_collected() -> Iterator[None]:
    """The rows live as long as the server. Searching them for garbage would only slow it."""
    gc.disable()
    try:
        yield
        gc.freeze()
    finally:
        gc.enable()


@click.command()
@_out
@options.settings(settings=ServeSettings)
def review(out: Path, settings: ServeSettings) -> None:
    """Serve the review page, which saves each decision and correction into OUT.

    OUT is the folder of `uctk score` or `uctk evaluate`, or a labelling project.
    """
    from uctk.review.server import ReviewServer
    from uctk.review.sources import ProposedBatch, ScoredRun
    from uctk.score.layout import JOURNAL
    from uctk.score.results import Results

    batch = None
    if not (out / JOURNAL).is_file():
        from uctk.annotate.batches import open_batch

        batch = open_batch(out)
    with _never_collected():
        server = ReviewServer(ProposedBatch(*batch) if batch else ScoredRun(Results(out)), settings)
    with server:
        say(f"Open {server.address}")
        say("Each decision is saved as it is made. Stop with Ctrl-C.")
        server.run()
    if batch:
        say("The project's next `uctk annotate` command takes the decisions in.")
    else:
        say(f"For the accepted set: uctk convert {shlex.quote(str(out))} -o accepted --to masks")


def _say_audit(summary: "AuditSummary", out: Path, has_table: bool) -> None:
    certificate = summary.certificate
    if has_table:
        intake = summary.intake
        say(f"Took in {len(intake.taken)} new decision(s), and left out {len(intake.left_out)}.")
    say(certificate["statement"])
    if certificate["empty"] and certificate["empty"]["judged"]:
        say(certificate["empty"]["statement"])
    say("  " + ", ".join(f"{count} {status}" for status, count in summary.counts.items()))
    score = certificate["score"].replace("_", " ").replace("dice", "Dice")
    say(f"  {certificate['decisions']} of {certificate['budget']} decisions, ranked by {score}")
    if certificate["skipped"]:
        say(f"  {certificate['skipped']} skipped row(s) count as rejected until they are judged.")
    if certificate["lapsed"]:
        say(
            f"  It has lapsed for {len(certificate['lapsed'])} changed mask(s), which certificate.json names."
        )
    if outside := certificate["masks_outside_the_audit"]:
        say(f"  {outside} mask(s) are newer than the audit. --restart begins one that has them.")
    if forecast := certificate["forecast"]:
        say(
            f"  {forecast['more_decisions']} more decisions would add about {forecast['more_masks']:,} masks."
        )
    folder = shlex.quote(str(out))
    if not certificate["finished"]:
        say(f"Next, choose Audit in `uctk review {folder}`, or judge the rows of {out / 'audit.csv'}.")
    elif certificate["certified"]:
        say(f"The audit is over. For the accepted set: uctk convert {folder} -o accepted --to masks")
    else:
        is_spent = certificate["decisions"] >= certificate["budget"]
        remedy = "a larger --budget or a higher --risk" if is_spent else "a higher --risk"
        say(f"The audit is over. Try {remedy}, or adapt the model to this archive.")
        if summary.counts["ok"]:
            say(f"For the masks that you accepted: uctk convert {folder} -o accepted --to masks")


@click.command(cls=options.Grouped, first=("decisions", "risk", "budget"))
@_out
@click.option("--decisions", type=options.PATH, help="A table with path, frame, class and decision.")
@click.option("--model", type=options.PATH, help="With --save-model: the model that scored OUT.")
@click.option("--save-model", type=options.PATH, help="Write a copy of the model with the audit's threshold.")
@options.settings(settings=AuditSettings)
def audit(out: Path, **arguments: Any) -> None:
    """Certify the best masks of OUT from accept and reject decisions.

    Each call takes in the decisions given, and writes the rows to judge next to OUT/audit.csv and what
    is proved so far to OUT/certificate.json.
    """
    from uctk.review.run import audit_results

    _say_audit(audit_results(out, **arguments), out, has_table=arguments["decisions"] is not None)
    if arguments["save_model"]:
        say(f"Wrote {arguments['save_model']}. On another archive its threshold is not certified.")


COMMANDS = (review, audit)

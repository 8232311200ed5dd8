"""The command line: parse, call, print. Commands import what they need when they run."""

import errno
import sys
from typing import Any

import click

from uctk import __version__
from uctk.cli import calibration, exporting, labelling, machine, scoring, training
from uctk.cli.console import show_log
from uctk.core.errors import UctkError

CANNOT_RUN, INTERRUPTED = 2, 130


class Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        """The one place where errors become messages."""
        try:
            return super().invoke(ctx)
        except UctkError as error:
            message, code = f"Error: {error}", CANNOT_RUN
        except OSError as error:
            if error.errno == errno.EPIPE:
                raise
            where = f"{error.filename}: " if error.filename else ""
            advice = " Make room, then run the same command again." * (
                error.errno in (errno.ENOSPC, errno.EDQUOT)
            )
            message, code = f"Error: {where}{error.strerror or error}.{advice}", CANNOT_RUN
        except KeyboardInterrupt:
            message, code = "\nStopped. The same command takes up the work again.", INTERRUPTED
        click.echo(message, err=True)
        sys.exit(code)


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(__version__)
def main() -> None:
    """Segment ultrasound images, and say how far each mask can be trusted."""
    show_log()


for module in (scoring, exporting, training, calibration, labelling, machine):
    for command in module.COMMANDS:
        main.add_command(command)

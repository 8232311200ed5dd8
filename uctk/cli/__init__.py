"""The command line: parse, call, print. Commands import what they need when they run."""

import errno
import signal
import sys
import threading
from typing import Any, NoReturn

import click

from uctk import __version__
from uctk.cli import calibration, comparing, exporting, labelling, machine, review, scoring, training
from uctk.cli.console import printable, show_log
from uctk.core.errors import UctkError

CANNOT_RUN = 2
INTERRUPTED = 130


def _stop(message: str, code: int) -> NoReturn:
    click.echo(printable(message), err=True)
    sys.exit(code)


class Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        """The one place where errors become messages."""
        if threading.current_thread() is threading.main_thread():
            # A scheduler's request to stop cleans up as Ctrl-C does.
            before = signal.signal(signal.SIGTERM, signal.default_int_handler)
            ctx.call_on_close(lambda: signal.signal(signal.SIGTERM, before))
        try:
            return super().invoke(ctx)
        except UctkError as error:
            _stop(f"Error: {error}", CANNOT_RUN)
        except OSError as error:
            if error.errno == errno.EPIPE:
                raise
            where = f"{error.filename}: " if error.filename else ""
            is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
            advice = " Make room, then run the same command again." if is_full else ""
            _stop(f"Error: {where}{error.strerror or error}.{advice}", CANNOT_RUN)
        except KeyboardInterrupt:
            _stop("\nStopped. The same command takes up the work again.", INTERRUPTED)


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(__version__)
def main() -> None:
    """Segment ultrasound images, and say how far each mask can be trusted."""
    show_log()


for module in (scoring, review, comparing, exporting, training, calibration, labelling, machine):
    for command in module.COMMANDS:
        main.add_command(command)

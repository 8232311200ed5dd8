"""What the commands print."""

import logging
import os
import sys
import warnings
from collections.abc import Sequence
from typing import Any

import click


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm

        tqdm.write(printable(record.getMessage()), sys.stderr)


def show_log() -> None:
    """uctk's notes go to stderr. The libraries' own stay hidden: their errors reach us as exceptions."""
    log = logging.getLogger("uctk")
    log.handlers = [_Handler()]
    log.propagate = False
    log.setLevel(logging.INFO)
    logging.getLogger().addHandler(logging.NullHandler())
    os.environ.setdefault("OPENCV_LOG_LEVEL", "OFF")
    if not sys.warnoptions:
        warnings.simplefilter("ignore")


def printable(text: str) -> str:
    """A file's name cannot send commands to the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def say(text: str = "") -> None:
    click.echo(printable(text))


def _shown(value: object) -> str:
    if value is None:
        return "-"
    if isinstance(value, float):
        return f"{value:.3f}" if abs(value) < 2 else f"{value:.1f}"
    return str(value)


def say_table(headings: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    lines = [list(headings), *([_shown(value) for value in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for first, *rest in lines:
        say("  ".join(["", first.ljust(widths[0]), *map(str.rjust, rest, widths[1:])]))


class Bar:
    """A Progress that draws a bar for each step. In a log file it redraws every half minute."""

    def __init__(self) -> None:
        self._bar: Any = None

    def __call__(self, step: str, done: int, total: int) -> None:
        from tqdm import tqdm

        if self._bar is None:
            live = sys.stderr.isatty()
            self._bar = tqdm(
                desc=step,
                total=total,
                initial=done,
                leave=False,
                mininterval=0.1 if live else 30,
                delay=0 if live else 30,
                maxinterval=60,
            )
        self._bar.update(done - self._bar.n)
        if done >= total:
            self._bar.close()
            self._bar = None

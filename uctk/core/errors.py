"""The errors that users can act on. Anything else that is raised is a bug."""

import importlib
from types import ModuleType


class UctkError(Exception):
    """The job cannot start or go on. The message names the cause and the remedy."""


class InputError(UctkError):
    """One input cannot be used. A folder run records it as an `error` row and goes on."""


class NoMasksError(UctkError):
    """A folder that should be labelled is not."""


class NoImageError(InputError):
    """A sound file that holds no image to segment, such as a DICOM report."""


def require(module: str, extra: str, feature: str) -> ModuleType:
    """Import an optional dependency, or say which extra provides it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UctkError(
            f"{feature} needs {module} ({first_line(error)}). "
            f"Install it from a checkout of uctk with: pip install '.[{extra}]'"
        ) from error


def first_line(error: BaseException) -> str:
    """A library's message, cut to fit a one-line error."""
    lines = [line.strip() for line in str(error).strip().splitlines()] or [type(error).__name__]
    return " ".join(lines[: 2 if lines[0].endswith(":") else 1])[:300]


def some(names: list[str], most: int = 5) -> str:
    """A list of names for a message."""
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more

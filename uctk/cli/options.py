"""Makes options from the fields of settings, so that each name, default and help text exists once."""

import functools
import tomllib
import types
import typing
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import click
import msgspec
from click.core import ParameterSource

from uctk.core.errors import UctkError, some
from uctk.settings.base import Settings, hints

Command = Callable[..., Any]
PATH = click.Path(path_type=Path)
_OTHER = "Other options"

source = click.argument("source", metavar="INPUT", type=PATH)
model = click.option("--model", type=PATH, help="A model file. Default: the bundled breast-lesion model.")
masks = click.option("--masks", type=PATH, help="The folder of true masks, if it is not found by itself.")

predictions = click.option(
    "--predictions",
    metavar="DIR",
    type=PATH,
    multiple=True,
    help="Saved probabilities or masks, named as the inputs, in place of a model. Once for each pass.",
)


class Option(click.Option):
    """An option that is listed under a heading."""

    def __init__(self, *arguments: Any, heading: str, **more: Any) -> None:
        super().__init__(*arguments, **more)
        self.heading = heading


class Grouped(click.Command):
    """Lists the options named in `first`, which most people need, and then the rest by subject."""

    def __init__(self, *arguments: Any, first: Sequence[str] = (), **more: Any) -> None:
        super().__init__(*arguments, **more)
        self.first = first

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        options = {option.name: option for option in self.get_params(ctx) if isinstance(option, click.Option)}
        sections = {"Main options": [options.pop(name) for name in self.first]}
        for option in options.values():
            sections.setdefault(getattr(option, "heading", _OTHER), []).append(option)
        sections[_OTHER] = sections.pop(_OTHER)
        for heading, listed in sections.items():
            if records := [record for option in listed if (record := option.get_help_record(ctx))]:
                with formatter.section(heading):
                    formatter.write_dl(records)


def output(what: str, **more: Any) -> Callable[[Command], Command]:
    return click.option("-o", "--output", type=PATH, required="default" not in more, help=what, **more)


class CommaSeparated(click.ParamType):  # type: ignore[type-arg]
    name = "a,b,..."

    def __init__(self, each: Any) -> None:
        self._each = click.types.convert_type(each)

    def convert(
        self, value: Any, param: click.Parameter | None, ctx: click.Context | None
    ) -> tuple[Any, ...]:
        parts = [part.strip() for part in value.split(",")] if isinstance(value, str) else value
        return tuple(self._each.convert(part, param, ctx) for part in parts if part != "")


def _click_type(hint: Any) -> Any:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin in (Annotated, typing.Union, types.UnionType):
        return _click_type(arguments[0])
    if origin is Literal:
        return click.Choice(arguments)
    return CommaSeparated(_click_type(arguments[0])) if origin is tuple else hint


def _option(field: msgspec.structs.FieldInfo, hint: Any, heading: str) -> Callable[[Command], Command]:
    flag = field.name.replace("_", "-")
    kind = _click_type(hint)
    text = hint.__metadata__[-1]
    option = functools.partial(click.option, cls=Option, heading=heading)
    if kind is bool:
        return option(
            f"--{flag}/--no-{flag}" if field.default is not False else f"--{flag}",
            default=field.default,
            is_flag=True,
            help=text,
        )
    default = field.default
    if isinstance(default, tuple):
        default = ",".join(map(str, default)) or None
    if isinstance(kind, CommaSeparated) and isinstance(kind._each, click.Choice):
        text += f" Any of: {', '.join(kind._each.choices)}."
    return option(f"--{flag}", type=kind, default=default, show_default=True, help=text)


def _read_config(path: Path, known: dict[str, Any]) -> dict[str, Any]:
    try:
        typed = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (UnicodeDecodeError, tomllib.TOMLDecodeError) as error:
        raise UctkError(f"{path} is not TOML in UTF-8: {error}") from error
    values = {key.replace("-", "_"): value for key, value in typed.items()}
    if unknown := [key for key in values if key not in known]:
        raise UctkError(
            f"{path} has unknown settings: {some(unknown)}. Their names are those of the options."
        )
    if len(values) < len(typed):
        raise UctkError(f"{path} gives a setting twice, once with - and once with _.")
    for key, value in values.items():
        if isinstance(kind := _click_type(known[key]), CommaSeparated) and not isinstance(value, list):
            values[key] = kind.convert(str(value), None, None)
    return values


def settings(**kinds: type[Settings]) -> Callable[[Command], Command]:
    """Add the fields as options, and pass the command an object of each kind. Flags beat --config."""
    known = {name: hint for kind in kinds.values() for name, hint in hints(kind).items()}

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def call(config: Path | None = None, **arguments: Any) -> Any:
            values = _read_config(config, known) if config else {}
            for name in known:
                given = arguments.pop(name)
                if click.get_current_context().get_parameter_source(name) is not ParameterSource.DEFAULT:
                    values[name] = given
            built = {
                key: kind(**{n: v for n, v in values.items() if n in hints(kind)})
                for key, kind in kinds.items()
            }
            return command(**arguments, **built)

        for kind in reversed(kinds.values()):
            for field in reversed(msgspec.structs.fields(kind)):
                heading = kind.headings.get(field.name, kind.heading)
                call = _option(field, known[field.name], heading)(call)  # type: ignore[assignment]
        return call

    return decorate

"""How a command is declared, and the options that several commands share."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from datetime import datetime, timedelta
from typing import TYPE_CHECKING, Any, TypeAlias

import click

from lab.errors import LabError

if TYPE_CHECKING:
    from lab.api import Store

Handler: TypeAlias = Callable[..., Any]
Decorator: TypeAlias = Callable[[Handler], Handler]


class CommandGroup:
    """The commands under one heading of `lab --help` and of docs/commands.md."""

    def __init__(self, title: str) -> None:
        self.title = title
        self.commands: dict[str, click.Command] = {}

    def command(self, name: str | None = None, *, store: bool = True, **settings: Any) -> Decorator:
        """Declare a command. Its docstring is its help, and what it returns is the exit status.

        It also takes --store and --json, which it does not receive: `open_store` and `wants_json` read them.
        """

        def declare(handler: Handler) -> Handler:
            command = click.command(name, **settings)(handler)
            command.params += [STORE, JSON] if store else [JSON]
            self.commands[str(command.name)] = command
            return handler

        return declare


def _remember(context: click.Context, option: click.Parameter, value: object) -> None:
    context.meta[f"lab.{option.name}"] = value


STORE = click.Option(
    ["--store"],
    default="store",
    envvar="LAB_STORE",
    metavar="DIR|URL",
    show_default=False,
    help="A folder, or a postgresql:// URL. Default: $LAB_STORE, or ./store.",
    expose_value=False,
    callback=_remember,
)
JSON = click.Option(
    ["--json"], is_flag=True, help="Print one JSON object a line.", expose_value=False, callback=_remember
)


def open_store(*, create: bool = False) -> Store:
    from lab.api import Store

    return Store(click.get_current_context().meta["lab.store"], create=create)


def wants_json() -> bool:
    return bool(click.get_current_context().meta["lab.json"])


def pairs(words: Iterable[str]) -> dict[str, str]:
    """COLUMN=VALUE words as a mapping."""
    found = {}
    for word in words:
        name, equals, value = word.partition("=")
        if not equals:
            raise LabError(f"expected COLUMN=VALUE, found {word!r}")
        if name in found:
            raise LabError(f"{name} is given twice; give each column one value")
        found[name] = value
    return found


def as_pairs(_context: click.Context, _parameter: click.Parameter, words: Iterable[str]) -> dict[str, str]:
    return pairs(words)


def moment(text: str) -> int | datetime:
    try:
        return int(text) if text.isdecimal() else datetime.fromisoformat(text)
    except ValueError:
        raise click.BadParameter(
            f"expected a commit's number, or a time like 2026-01-31T09:00; found {text!r}"
        ) from None


def age(text: str) -> timedelta:
    if not (match := re.fullmatch(r"([0-9]{1,6})([mhd])", text)):
        raise click.BadParameter(f"expected minutes, hours or days, such as 90m, 36h or 3d, and found {text!r}")
    return timedelta(**{{"m": "minutes", "h": "hours", "d": "days"}[match[2]]: int(match[1])})


def together(*decorators: Decorator) -> Decorator:
    """Several options as one decorator."""

    def decorate(handler: Handler) -> Handler:
        for decorator in reversed(decorators):
            handler = decorator(handler)
        return handler

    return decorate


where_argument: Decorator = click.argument("where", metavar="[COLUMN=VALUE]...", nargs=-1, callback=as_pairs)
version_option: Decorator = click.option("--version", metavar="V", help="An output version. Default: the current one.")
publication_option: Decorator = click.option("--publication", metavar="N", type=int, help="Default: the latest.")
as_of_option: Decorator = click.option(
    "--as-of", metavar="COMMIT|TIME", type=moment, help="Read results as they were then."
)
output_option: Decorator = click.option(
    "--output", metavar="NAME", help="Which of a calculation's results, if it has several."
)
scheduler_option: Decorator = click.option(
    "--scheduler", metavar="ADDRESS", help="Share the work over this Dask cluster."
)
authority_options = together(
    click.option("--actor", required=True, help="Who decides."),
    click.option("--reason", required=True, help="Why. It is kept for good, so leave personal data out."),
)

"""What the command groups share: options, opening a store, and printing rows for people or programs."""

from __future__ import annotations

import argparse
import json
import os
import re
from collections.abc import Callable, Iterable, Mapping
from datetime import date, datetime, timedelta
from decimal import Decimal
from itertools import chain, islice
from typing import TYPE_CHECKING, Any, TypeAlias

from lab.errors import LabError

if TYPE_CHECKING:
    import polars as pl

    from lab.api import Store

Commands: TypeAlias = "argparse._SubParsersAction[argparse.ArgumentParser]"
Handler = Callable[[argparse.Namespace], int | None]
ROWS_MEASURED = 10_000  # for column widths, so that a long table starts to print at once


def command(commands: Commands, name: str, handler: Handler, *, store: bool = True) -> argparse.ArgumentParser:
    """Register a command. The handler's docstring is its help, and its return value the exit status."""
    parser = commands.add_parser(name, help=handler.__doc__, description=handler.__doc__)
    parser.set_defaults(handler=handler)
    parser.add_argument("--json", action="store_true", help="print one JSON object per line")
    if store:
        default = os.environ.get("LAB_STORE", "store")
        parser.add_argument(
            "--store", default=default, metavar="DIR", help="or a postgresql:// URL; default: $LAB_STORE, or ./store"
        )
    return parser


def add_authority(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--actor", required=True, help="who decides")
    parser.add_argument("--reason", required=True, help="why; it is kept for good, so leave personal data out")


def add_scheduler(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--scheduler", metavar="ADDRESS", help="fan out over this Dask cluster")


def open_store(arguments: argparse.Namespace, *, create: bool = False) -> Store:
    from lab.api import Store

    return Store(arguments.store, create=create)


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


def moment(text: str) -> int | datetime:
    return int(text) if text.isdigit() else datetime.fromisoformat(text)


def age(text: str) -> timedelta:
    if not (match := re.fullmatch(r"([0-9]{1,6})([mhd])", text)):
        raise argparse.ArgumentTypeError(f"expected minutes, hours or days, such as 90m, 36h or 3d, and found {text!r}")
    return timedelta(**{{"m": "minutes", "h": "hours", "d": "days"}[match[2]]: int(match[1])})


def beside_values(origin: pl.DataFrame, values: pl.Series) -> pl.DataFrame:
    """Lineage columns, then a column for each field of `values`. A field whose name is taken gains an underscore."""
    return origin.hstack(values.struct.unnest().rename(lambda name: f"{name}_" if name in origin.columns else name))


def plain(value: object) -> str:
    if isinstance(value, Decimal):
        return f"{value:f}"
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return value.isoformat() if isinstance(value, date) else str(value)


def print_json(row: Mapping[str, Any], *, flush: bool = True) -> None:
    print(json.dumps(row, default=plain), flush=flush)


def say(text: object) -> None:
    """Print for people. Control characters from a file are shown, so that they cannot steer the terminal."""
    print("".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in str(text)))


def report(result: object, arguments: argparse.Namespace) -> None:
    """Print a small result object."""
    print_json(vars(result)) if arguments.json else say(result)


def show(frame: pl.DataFrame, arguments: argparse.Namespace) -> None:
    """Print every row: as JSON lines under --json, otherwise as an aligned table."""
    if arguments.json:
        for row in frame.iter_rows(named=True):
            print_json(row, flush=False)
    elif frame.height:
        cells = (["" if v is None else plain(v).replace("\n", "\\n") for v in row] for row in frame.iter_rows())
        first = [frame.columns, *islice(cells, ROWS_MEASURED)]
        widths = [max(map(len, column)) for column in zip(*first, strict=True)]
        pads = [str.rjust if dtype.is_numeric() else str.ljust for dtype in frame.dtypes]
        for line in chain(first, cells):
            say("  ".join(pad(cell, width) for pad, cell, width in zip(pads, line, widths, strict=True)).rstrip())

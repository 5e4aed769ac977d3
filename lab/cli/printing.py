"""Printing for people, or under --json for programs."""

from __future__ import annotations

import json
import logging
from collections.abc import Iterable, Mapping
from datetime import date
from decimal import Decimal
from itertools import chain, islice
from typing import TYPE_CHECKING, Any

from lab.cli.options import wants_json

if TYPE_CHECKING:
    import polars as pl

    from lab import Outcome

ROWS_MEASURED = 10_000  # for column widths, so that a long table starts to print at once
COUNTS = ("records", "accepted", "duplicates", "invalid", "conflicts", "withheld", "replaced")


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
    said = str(text)
    print(said if said.isprintable() else "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in said))


def warn(*caveats: str) -> None:
    for caveat in caveats:
        logging.getLogger("lab").warning(caveat)


def tell(text: object, facts: Mapping[str, Any]) -> None:
    """Print the text, or under --json the facts."""
    if wants_json():
        print_json(facts)
    else:
        say(text)


def report(result: object) -> None:
    """Print a small result object."""
    tell(result, vars(result))


def show(frame: pl.DataFrame) -> None:
    """Print every row: as an aligned table, or under --json an object each."""
    show_pieces([frame])


def show_pieces(pieces: Iterable[pl.DataFrame]) -> bool:
    """The same for a table that comes in pieces. Returns whether it had any row."""
    filled = (frame for frame in pieces if frame.height)
    if (head := next(filled, None)) is None:
        return False
    rows = (row for frame in chain([head], filled) for row in frame.iter_rows())
    names = head.columns
    if wants_json():
        for row in rows:
            print_json(dict(zip(names, row, strict=True)), flush=False)
        return True
    cells = (["" if v is None else plain(v).replace("\n", "\\n") for v in row] for row in rows)
    first = [names, *islice(cells, ROWS_MEASURED)]
    widths = [max(map(len, column)) for column in zip(*first, strict=True)]
    pads = [str.rjust if dtype.is_numeric() else str.ljust for dtype in head.dtypes]
    for line in chain(first, cells):
        say("  ".join(pad(cell, width) for pad, cell, width in zip(pads, line, widths, strict=True)).rstrip())
    return True


def report_outcomes(outcomes: Iterable[Outcome]) -> int:
    """Print what became of each batch, as it comes. The exit status is 1 if any was refused."""
    refused = False
    for outcome in outcomes:
        refused |= outcome.refused
        counts = {name: getattr(outcome, name) for name in COUNTS if name == "records" or getattr(outcome, name)}
        words = ", ".join(f"{n:,} {name.removesuffix('s') if n == 1 else name}" for name, n in counts.items())
        headline = f"{outcome.file}: {outcome.status} (batch {outcome.batch}): {words}"
        tell("\n  ".join([headline, *outcome.reasons, *outcome.notes]), vars(outcome))
    return int(refused)

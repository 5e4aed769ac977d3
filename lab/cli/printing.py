"""Printing for people, or under --json for programs."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from lab.cli.options import wants_json
from lab.wording import counted, printable, to_json

if TYPE_CHECKING:
    import polars as pl

    from lab import Outcome

COUNTS = ("records", "accepted", "duplicates", "invalid", "conflicts", "withheld", "replaced")


def print_json(facts: Mapping[str, Any]) -> None:
    print(to_json(facts), flush=True)


def say(text: object) -> None:
    """Print for people. Under --json, print nothing."""
    if not wants_json():
        print("\n".join(map(printable, str(text).split("\n"))))


def tell(text: object, facts: Mapping[str, Any]) -> None:
    """Print the text, or under --json the facts."""
    if wants_json():
        print_json(facts)
    else:
        say(text)


def report(result: object) -> None:
    """Print a small result object."""
    tell(result, vars(result))


def show(table: pl.DataFrame | Iterator[pl.DataFrame]) -> bool:
    """Print a table, or its pieces: aligned, or under --json an object a row. Returns whether it had any row."""
    from lab.cli import lines

    even, any_shown = lines.evened(table if isinstance(table, Iterator) else [table]), False
    for some in map(lines.as_json, even) if wants_json() else lines.as_table(even):
        print(some.str.join("\n").item())
        any_shown = True
    return any_shown


def print_answer(facts: Mapping[str, Any], opening: str = "{") -> None:
    """Print one JSON object, in which a frame is a list of rows. It may be large, so it leaves a piece at a time."""
    import polars as pl

    from lab.cli import lines

    for place, (name, value) in enumerate(facts.items()):
        print(", " if place else opening, to_json(name), ": ", sep="", end="")
        if isinstance(value, pl.DataFrame):
            # Records and results may come from several feeds, so a frame holds their `values` as JSON text.
            already_json = "values" if name in ("records", "results") else None
            print("[", end="")
            for n, rows in enumerate(lines.evened([value])):
                print(", " if n else "", lines.as_json(rows, already_json).str.join(", ").item(), sep="", end="")
        print("]" if isinstance(value, pl.DataFrame) else to_json(value), end="")
    print("}")


def report_outcomes(outcomes: Iterable[Outcome]) -> int:
    """Print what became of each batch, as it comes. The exit status is 1 if any was refused."""
    refused = False
    for outcome in outcomes:
        refused |= outcome.refused
        counts = {name: getattr(outcome, name) for name in COUNTS if name == "records" or getattr(outcome, name)}
        words = ", ".join(counted(n, name.removesuffix("s"), name) for name, n in counts.items())
        headline = f"{outcome.file}: {outcome.status} (batch {outcome.batch}): {words}"
        tell("\n  ".join([headline, *outcome.reasons, *outcome.notes]), vars(outcome))
    return int(refused)

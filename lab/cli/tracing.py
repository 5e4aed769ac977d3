"""Commands that follow records forwards, and compare two sets of results."""

from __future__ import annotations

import json
from argparse import Namespace
from typing import TYPE_CHECKING, Any

from lab.cli._parts import Commands, beside_values, command, moment, open_store, pairs, print_json, say, show
from lab.errors import LabError

if TYPE_CHECKING:
    import polars as pl

    from lab.api import Choice

ROWS_SHOWN = 40


def register(commands: Commands) -> None:
    parser = command(commands, "trace", trace)
    parser.add_argument("subject", metavar="FEED|BATCH|FILE|SHA256")
    parser.add_argument("where", metavar="COLUMN=VALUE", nargs="*", help="such as a record's key")
    parser.add_argument("--record", metavar="N", type=int, action="append", help="counted from 1; may be repeated")
    parser.add_argument("--line", metavar="N", type=int, help="the line on which a record starts")
    parser.add_argument("--version", metavar="V", help="default: every output version")
    parser.add_argument("--as-of", metavar="COMMIT|TIME", type=moment)
    parser.add_argument("--summary", action="store_true", help="count the records' outcomes instead of listing them")

    parser = command(commands, "diff", diff)
    parser.add_argument("feed", metavar="FEED")
    parser.add_argument(
        "words", metavar="VERSION|COLUMN=VALUE", nargs="*", help="the old and new versions, and filters"
    )
    parser.add_argument("--publications", metavar=("OLD", "NEW"), nargs=2, type=int)
    parser.add_argument("--commits", metavar=("OLD", "NEW"), nargs=2, type=moment, help="commits or times")
    parser.add_argument("--summary", action="store_true", help="leave out the records")


def trace(arguments: Namespace) -> None:
    """Follow a record or a file to every result and export it reached, or say why it reached none."""
    options = {name: getattr(arguments, name) for name in ("record", "line", "version", "as_of", "summary")}
    answer = open_store(arguments).trace(arguments.subject, pairs(arguments.where), **options)
    if arguments.json:
        facts = as_objects(answer)
        for result in facts["results"]:
            result["values"] = json.loads(result["values"] or "null")
        print_json(facts)
        return
    if answer.records is None or answer.records.height > ROWS_SHOWN:
        section("Outcomes", answer.outcomes, arguments)
    if answer.records is not None:
        section("Records", answer.records.drop("original_batch", "original_record"), arguments)
    section("Reached", answer.results, arguments)
    for caveat in answer.caveats:
        say(caveat)


def diff(arguments: Namespace) -> None:
    """List the values that differ between two output versions, publications or commits, and the records responsible."""
    names = [word for word in arguments.words if "=" not in word]
    if len(names) > 2 or not (len(names) == 2 or arguments.publications or arguments.commits):
        raise LabError("name two output versions, or give --publications OLD NEW or --commits OLD NEW")
    sides: list[Choice] = [
        {
            "version": names[side] if names else None,
            "publication": arguments.publications[side] if arguments.publications else None,
            "as_of": arguments.commits[side] if arguments.commits else None,
        }
        for side in (0, -1)
    ]
    where = pairs(word for word in arguments.words if "=" in word)
    answer = open_store(arguments).diff(arguments.feed, sides[0], sides[1], where, summary=arguments.summary)
    if arguments.json:
        print_json(as_objects(answer))
        return
    say(f"old: {answer.old}\nnew: {answer.new}\n")
    if answer.totals is not None:
        section("Totals that differ", answer.totals, arguments)
    if answer.records is not None:
        origin = answer.records.select("side", "file", "record", "line")
        section("Records that differ", beside_values(origin, answer.records["values"]), arguments)
    if answer.affected is not None:
        section("Calculations and exports affected", answer.affected, arguments)
    for caveat in answer.caveats:
        say(caveat)


def as_objects(answer: object) -> dict[str, Any]:
    import polars as pl

    return {name: v.to_dicts() if isinstance(v, pl.DataFrame) else v for name, v in vars(answer).items()}


def section(title: str, frame: pl.DataFrame, arguments: Namespace) -> None:
    """The first rows, without the columns that are empty in all of them."""
    rows = frame.head(ROWS_SHOWN)
    say(f"{title}: {frame.height:,}" if frame.height else f"{title}: none")
    show(rows.select(column.name for column in rows if column.count()), arguments)
    say(f"... and {frame.height - ROWS_SHOWN:,} more; --json has them all\n" if frame.height > ROWS_SHOWN else "")

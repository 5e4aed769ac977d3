"""Commands that read results and history."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from datetime import date, datetime
from typing import TYPE_CHECKING

from lab.cli._parts import Commands, Handler, beside_values, command, moment, open_store, pairs, print_json, say, show
from lab.errors import LabError

if TYPE_CHECKING:
    from lab.api import Choice

LISTINGS = {
    "batches": ("FEED", "List a feed's deliveries."),
    "attempts": ("FEED", "List every attempt; one with no outcome is running, or was killed."),
    "measurements": ("FEED", "List each batch's counts, total, and shares of nulls and zeros."),
    "publications": ("FEED", "List a replacement feed's publications, with their three times."),
    "versions": ("FEED", "List a feed's output versions."),
    "problems": ("BATCH", "List every problem of every record of a batch."),
    "checks": ("BATCH", "List the rules behind a batch's latest decision."),
    "decisions": ("BATCH", "List what was decided about a batch, by whom and why."),
}
# What fits a terminal; --json has every column.
BRIEF = {
    "batches": ["batch", "status", "file", "attempts", "records", "accepted", "duplicates", "invalid", "conflicts"],
    "versions": ["output_version", "current", "complete", "receipts", "transformation"],
}


def add_choice(parser: ArgumentParser) -> None:
    parser.add_argument("--version", metavar="V", help="default: the current output version")
    parser.add_argument("--publication", metavar="N", type=int, help="default: the latest")
    parser.add_argument("--as-of", metavar="COMMIT|TIME", type=moment, help="results as they were published then")
    parser.add_argument("--effective-on", metavar="DATE", type=date.fromisoformat, help="the publication for that day")
    parser.add_argument("--received-by", metavar="TIME", type=datetime.fromisoformat, help="the last one in by then")


def choice(arguments: Namespace) -> Choice:
    return {
        "version": arguments.version,
        "publication": arguments.publication,
        "as_of": arguments.as_of,
        "effective_on": arguments.effective_on,
        "received_by": arguments.received_by,
    }


def listing(name: str, summary: str) -> Handler:
    def handler(arguments: Namespace) -> None:
        frame = getattr(open_store(arguments), name)(arguments.subject)
        show(frame if arguments.json else frame.select(BRIEF.get(name, frame.columns)), arguments)

    handler.__doc__ = summary
    return handler


def register(commands: Commands) -> None:
    for name, (subject, summary) in LISTINGS.items():
        command(commands, name, listing(name, summary)).add_argument("subject", metavar=subject)

    for name, handler in (("totals", totals), ("records", records), ("explain", explain)):
        parser = command(commands, name, handler)
        parser.add_argument("feed", metavar="FEED")
        if handler is not totals:
            parser.add_argument("where", metavar="COLUMN=VALUE", nargs="*", help="COLUMN= selects a missing value")
        add_choice(parser)
    parser.add_argument("--output", help="which result of a calculation, if it has several")
    parser.add_argument("--summary", action="store_true", help="leave out the records")
    parser.add_argument("--raw", action="store_true", help="add each record's supplied bytes")
    parser.add_argument("--prove", action="store_true", help="recompute the value from those records' bytes")

    parser = command(commands, "sql", sql)
    parser.add_argument("query", metavar="QUERY")
    parser.add_argument("--feed", help="needed only to leave out the feed's name before each view")
    parser.add_argument("--version", metavar="V", help="the output version in `records` and `totals`")
    parser.add_argument("--as-of", metavar="COMMIT|TIME", type=moment)


def totals(arguments: Namespace) -> None:
    """Print a feed's totals."""
    show(open_store(arguments).totals(arguments.feed, **choice(arguments)), arguments)


def records(arguments: Namespace) -> int:
    """Print accepted records."""
    frame = open_store(arguments).records(arguments.feed, pairs(arguments.where), **choice(arguments))
    show(frame, arguments)
    return int(bool(arguments.where) and frame.is_empty())


def explain(arguments: Namespace) -> int:
    """Name the records, bytes, rules and attempts behind a value of a feed or a calculation."""
    store = open_store(arguments)
    if arguments.feed not in store.feeds() and arguments.feed.partition("@")[0] in store.calculations()["name"]:
        from lab.cli import calculating

        return calculating.explain(store, arguments)
    if arguments.output:
        raise LabError(f"--output chooses among a calculation's results, and {arguments.feed} is no calculation")
    options = {"summary": arguments.summary, "raw": arguments.raw, "prove": arguments.prove}
    answer = store.explain(arguments.feed, pairs(arguments.where), **options, **choice(arguments))
    rows, answer.records = answer.records, None
    if arguments.json:
        facts = {name: value for name, value in vars(answer).items() if name != "records"}
        print_json(facts if rows is None else facts | {"records": rows.to_dicts()})
        return 0
    say(answer)
    if rows is not None:
        say("")
        show(beside_values(rows.drop("values", "artifact", "batch"), rows["values"]), arguments)
    return 0


def sql(arguments: Namespace) -> None:
    """Run a DuckDB query over records, receipts, lineage, batches, attempts and totals."""
    store = open_store(arguments)
    show(store.sql(arguments.query, feed=arguments.feed, version=arguments.version, as_of=arguments.as_of), arguments)

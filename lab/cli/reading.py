"""Commands that read results and history."""

from __future__ import annotations

import os
import shutil
import sys
from collections.abc import Mapping, Sequence
from datetime import date, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from lab.cli.options import (
    CommandGroup,
    as_of_option,
    moment,
    open_store,
    output_option,
    pairs,
    publication_option,
    together,
    version_option,
    wants_json,
    where_argument,
)
from lab.cli.printing import print_answer, say, show, tell
from lab.errors import LabError
from lab.wording import warn

if TYPE_CHECKING:
    import polars as pl

    from lab import Calculation, Store, View

ROWS_SHOWN = 40
EXPLAINING = ("summary", "raw", "prove", "pack")  # the names of `explain_options`

section = CommandGroup("Reading")

choice_options = together(
    version_option,
    as_of_option,
    publication_option,
    click.option("--effective-on", metavar="DATE", type=date.fromisoformat, help="The publication for that day."),
    click.option("--received-by", metavar="TIME", type=datetime.fromisoformat, help="The last publication in by then."),
)
summary_option = click.option("--summary", is_flag=True, help="Leave out the records.")
explain_options = together(
    summary_option,
    click.option("--raw", is_flag=True, help="Add each record's supplied bytes."),
    click.option("--prove", is_flag=True, help="Recompute the value from those bytes."),
    click.option("--pack", metavar="DIR", type=Path, help="Also write evidence of the value, with whole source files."),
)


@section.command()
@click.argument("feed")
@choice_options
def totals(feed: str, **choice: Any) -> None:
    """Print a feed's totals."""
    show(open_store().totals(feed, **choice))


@section.command()
@click.argument("feed")
@where_argument
@choice_options
def records(feed: str, where: dict[str, str], **choice: Any) -> int:
    """Print accepted records. COLUMN= selects a missing value."""
    any_shown = show(open_store().stream(feed, where, **choice))
    return int(bool(where) and not any_shown)


@section.command()
@click.argument("name", metavar="FEED|CALCULATION")
@where_argument
@explain_options
@output_option
@choice_options
def explain(name: str, where: dict[str, str], output: str | None, **options: Any) -> int:
    """Name the records, bytes, rules and attempts behind a value. COLUMN= selects a missing value."""
    store, asked = open_store(), {option: options.pop(option) for option in EXPLAINING}
    if is_calculation(store, name, output):
        made = store.calculation(name, as_of=options.pop("as_of"))
        if any(chosen is not None for chosen in options.values()):
            raise LabError("a calculation's inputs are pinned; name an earlier run as NAME@N, or use --as-of")
        return explain_calculation(made, where, output=output, **asked)
    if folder := asked.pop("pack"):
        write_pack(folder, store.view(name, **options), where, None)
    answer = store.explain(name, where, **asked, **options)
    report_explanation(answer, beside_values(answer.records, "file", "record", "line", "attempt", "^raw$"))
    return 0


def is_calculation(store: Store, name: str, output: str | None) -> bool:
    found = name not in store.feeds() and name.partition("@")[0] in store.calculations()["name"]
    if output and not found:
        raise LabError(f"--output chooses among a calculation's results, and {name} is no calculation")
    return found


def write_pack(folder: Path, subject: View | Calculation, where: dict[str, str], output: str | None) -> None:
    from lab.evidence.value.writing import write

    for said in write(folder, subject, where, output).unconfirmed:
        warn(f"The pack cannot bear this out: {said}")
    warn(f"{folder} holds whole source files. Open its index.html; `lab verify` checks it with no store.")


def explain_calculation(made: Calculation, where: dict[str, str], pack: Path | None, **options: Any) -> int:
    if pack:
        write_pack(pack, made, where, options.get("output"))
    answer = made.explain(where, **options)
    records = None if answer.records is None else answer.records.drop("feed", "output_version", "artifact", "attempt")
    report_explanation(answer, answer.rows, records)
    return int(bool(answer.purged))


def report_explanation(answer: Any, *beneath: pl.DataFrame | None) -> None:
    """--summary leaves out the field `records` itself."""
    if wants_json():
        print_answer({name: value for name, value in vars(answer).items() if name != "records" or value is not None})
        return
    say(answer.heading())
    for frame in (frame for frame in beneath if frame is not None):
        say("")
        show(frame)


# A query may open with a comment, which looks like an option.
@section.command(context_settings={"ignore_unknown_options": True})
@click.argument("query", metavar="QUERY|FILE.sql")
@where_argument
@click.option("--explain", is_flag=True, help="Name the records behind the rows that COLUMN=VALUE picks, or all rows.")
@explain_options
@click.option("--feed", metavar="FEED", help="Needed only to leave out the feed's name before each view.")
@click.option("--timezone", metavar="ZONE", help="Default: that of the feeds with timestamps.")
@version_option
@as_of_option
def sql(query: str, where: dict[str, str], explain: bool, **options: Any) -> int:
    """Run a DuckDB query over feeds and calculations, or a feed's receipts, lineage, batches, attempts and totals."""
    if query.lower().endswith(".sql") and (len(query.split()) == 1 or os.path.isfile(query)):  # noqa: PTH113
        try:
            query = Path(query).read_text(encoding="utf-8-sig")
        except (OSError, UnicodeDecodeError) as error:
            raise LabError(f"the file {query} cannot be read: {getattr(error, 'strerror', error)}") from None
    store, asked = open_store(), {option: options.pop(option) for option in EXPLAINING}
    if explain:
        return explain_calculation(store.query(query, **options), where, **asked)
    if where or any(asked.values()):
        raise LabError("COLUMN=VALUE and the options of `lab explain` go with --explain")
    show(store.sql(query, **options))
    return 0


@section.command()
@click.argument("subject", metavar="FEED|BATCH|FILE|SHA256")
@where_argument
@click.option("--record", metavar="N", type=int, multiple=True, help="Counted from 1; may be repeated.")
@click.option("--line", metavar="N", type=int, help="The line on which a record starts.")
@click.option("--version", metavar="V", help="Default: every output version.")
@as_of_option
@summary_option
def trace(subject: str, where: dict[str, str], record: Sequence[int], summary: bool, **options: Any) -> None:
    """Follow a record or a file to every result and export that it reached, or say why it reached none."""
    import polars as pl

    from lab.cli.lines import as_json

    shown: list[pl.DataFrame] = []
    count = 0

    def take(rows: pl.DataFrame) -> None:
        """A file's records may not fit in memory, so JSON is printed as they come, and a table keeps only its first."""
        nonlocal count
        if wants_json() and rows.height:
            print(", " if count else '{"records": [', as_json(rows).str.join(", ").item(), sep="", end="")
        elif count < ROWS_SHOWN:
            shown.append(rows.head(ROWS_SHOWN).drop("original_batch", "original_record"))
        count += rows.height

    answer = open_store().trace(subject, where, record=list(record) or None, summary=summary, each=take, **options)
    if not wants_json():
        show_first("Outcomes", answer.outcomes if summary or count > ROWS_SHOWN else None)
        show_first("Records", None if summary else pl.concat(shown), count)
        report_tables(answer, {"Reached": answer.results})
    elif count:
        print_answer({name: value for name, value in vars(answer).items() if name != "records"}, opening="], ")
    else:
        print_answer(vars(answer) | {"records": None if summary else []})


@section.command()
@click.argument("feed")
@click.argument("words", metavar="[OLD NEW] [COLUMN=VALUE]...", nargs=-1)
@click.option("--publications", metavar="OLD NEW", nargs=2, type=int, help="Compare two publications.")
@click.option("--commits", metavar="OLD NEW", nargs=2, type=moment, help="Compare two commits or times.")
@summary_option
@output_option
def diff(
    feed: str,
    words: Sequence[str],
    publications: Sequence[int] | None,
    commits: Sequence[int | datetime] | None,
    summary: bool,
    output: str | None,
) -> None:
    """List what differs between two versions, batches, publications or commits, and the records responsible.

    One held batch by itself is compared with the batch that it would supersede. For two runs of a calculation, give
    NAME@N NAME@M in place of the feed.
    """
    store, names = open_store(), [word for word in words if "=" not in word]
    where = pairs(word for word in words if "=" in word)
    if is_calculation(store, feed, output):
        if len(names) != 1 or publications or commits:
            name = feed.partition("@")[0]
            raise LabError(f"name two runs to compare, as in `lab diff {name}@1 {name}@2`")
        runs = store.diff_runs(feed, names[0], where, output=output, summary=summary)
        why = None if runs.records is None else runs.records.select("side", "input", "file", "record", "line", "values")
        say(f"old: {runs.old}\nnew: {runs.new}\n")
        report_tables(runs, {"Rows that differ": beside_values(runs.rows, "side"), "Records responsible": why})
        return
    if len(names) > 2 or not (names or publications or commits):
        raise LabError("name two output versions or batches, or give --publications OLD NEW or --commits OLD NEW")
    sides: list[Any] = [*names, None]
    if publications or commits:
        choices = {"version": names, "publication": publications, "as_of": commits}
        sides = [{name: given[place] for name, given in choices.items() if given} for place in (0, -1)]
    answer = store.diff(feed, sides[0], sides[1], where, summary=summary)
    say(f"old: {answer.old}\nnew: {answer.new}\n")
    tables = {
        "Totals that differ": answer.totals,
        "Records that differ": beside_values(answer.records, "side", "file", "record", "line"),
        "Calculations and exports affected": answer.affected,
    }
    report_tables(answer, tables)


@section.command()
@click.argument("batch")
def artifact(batch: str) -> None:
    """Write a batch's bytes, exactly as they were supplied, to standard output."""
    if wants_json():
        raise LabError("this writes a file's own bytes, so it cannot go with --json")
    path = open_store().artifact(batch)
    with path.open("rb") as file:
        shutil.copyfileobj(file, sys.stdout.buffer)


def listing(name: str, subject: str, summary: str, brief: str = "") -> None:
    """Declare a command that prints the Store's table of that name. A terminal gets only the `brief` columns."""

    @section.command(name, help=summary)
    @click.argument("subject", metavar=subject)
    def print_table(subject: str) -> None:
        frame = getattr(open_store(), name)(subject)
        show(frame.select(brief.split()) if brief and not wants_json() else frame)


listing(
    "batches",
    "FEED",
    "List a feed's deliveries.",
    brief="batch status file attempts records accepted duplicates invalid conflicts",
)
listing("attempts", "FEED", "List every attempt; one with no outcome is running, or was killed.")
listing("measurements", "FEED", "List each batch's counts, total, and shares of nulls and zeros.")
listing("publications", "FEED", "List a replacement feed's publications, with their three times.")
listing(
    "versions",
    "FEED",
    "List a feed's output versions.",
    brief="output_version current complete receipts transformation",
)
listing("problems", "BATCH", "List the problems of a batch's records.")
listing("checks", "BATCH", "List the rules behind a batch's latest decision.")
listing("decisions", "BATCH", "List what was decided about a batch, by whom and why.")


@section.command(store=False)
@click.option(
    "--store", envvar="LAB_STORE", metavar="DIR|URL", help="Default: $LAB_STORE, ./store, or a demonstration."
)
@click.option("--port", type=click.IntRange(0, 65535), metavar="N", help="Default: any that is free.")
@click.option("--no-browser", is_flag=True, help="Only print the address.")
def review(store: str | None, port: int | None, no_browser: bool) -> None:
    """Open the review console in a browser, on this machine only and behind a token."""
    from lab.evidence.console.server import serve

    def announce(url: str) -> None:
        tell(f"The console is at this address. Ctrl+C ends it.\n{url}", {"url": url})

    location = store or ("store" if Path("store").is_dir() else None)
    serve(location, port=port or 0, open_browser=not no_browser, announce=announce)


def beside_values(rows: pl.DataFrame | None, *lineage: str) -> pl.DataFrame | None:
    """Lineage columns, then a column for each field of `values`. A field whose name is taken gains an underscore."""
    if rows is None:
        return None
    origin, values = rows.select(lineage), rows["values"].struct.unnest()
    return origin.hstack(values.rename(lambda name: f"{name}_" if name in origin.columns else name))


def report_tables(answer: Any, tables: Mapping[str, pl.DataFrame | None]) -> None:
    """Print the start of some tables by title, and then the answer's caveats; or under --json the whole answer."""
    if wants_json():
        print_answer(vars(answer))
        return
    for title, frame in tables.items():
        show_first(title, frame)
    for caveat in answer.caveats:
        say(caveat)


def show_first(title: str, frame: pl.DataFrame | None, count: int | None = None) -> None:
    """The first rows, without the columns that are empty in all of them. `count` is of all, if these are not."""
    if frame is None:
        return
    rows, count = frame.head(ROWS_SHOWN), count or frame.height
    say(f"{title}: {count:,}" if count else f"{title}: none")
    show(rows.select(column.name for column in rows if column.count()))
    say(f"... and {count - ROWS_SHOWN:,} more; --json has them all\n" if count > ROWS_SHOWN else "")

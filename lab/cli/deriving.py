"""Commands for calculations, exports and expected arrivals."""

from __future__ import annotations

import shutil
import sys
from collections.abc import Callable, Sequence
from datetime import datetime, timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from lab.cli.options import (
    CommandGroup,
    Decorator,
    age,
    as_of_option,
    as_pairs,
    authority_options,
    open_store,
    output_option,
    publication_option,
    version_option,
    wants_json,
    where_argument,
)
from lab.cli.printing import say, show, tell
from lab.errors import LabError, NotFound
from lab.wording import counted, warn

if TYPE_CHECKING:
    from lab import Calculation, Export

section = CommandGroup("Calculations, exports and arrivals")

# How to read each option that says which results an argument of a calculation stands for.
PICKED: dict[str, Callable[[str], object]] = {
    "feed": str,
    "version": str,
    "publication": click.INT,
    "max_age": lambda word: word if word == "calendar" else age(word),
}


def by_argument(*names: str, value: str, help: str) -> Decorator:
    """An option that may be given once for each of a calculation's arguments."""
    return click.option(*names, metavar=f"ARGUMENT={value}", multiple=True, callback=as_pairs, help=help)


@section.command()
@click.argument("name")
@click.argument("file", type=Path)
@by_argument("--input", "feed", value="FEED", help="Default: the feed with the argument's name.")
@by_argument("--version", value="V", help="Default: the current output version.")
@by_argument("--publication", value="N", help="Default: the latest.")
@by_argument("--max-age", value="36h|calendar", help="Refuse if it is older, or its next delivery is overdue.")
@by_argument("--set", "parameters", value="TEXT", help="A parameter in place of a feed.")
@click.option("--timezone", metavar="ZONE", help="For a query. Default: that of the feeds with timestamps.")
@as_of_option
def calculate(name: str, file: Path, **options: Any) -> None:
    """Run a query or steps over whole feeds as of one commit, and store the result with its lineage.

    FILE is a .sql file with one DuckDB query, or Python that defines calculate(FEED, ...). An ARGUMENT is one of the
    function's, or a table or $parameter of the query.
    """
    inputs: dict[str, Any] = {}
    for field, read in PICKED.items():
        for argument, word in options.pop(field).items():
            inputs.setdefault(argument, {"feed": argument})[field] = read(word)
    report_run(open_store().calculate(name, file, inputs=inputs, **options))


@section.command()
@click.argument("names", metavar="[NAME]...", nargs=-1)
def refresh(names: Sequence[str]) -> None:
    """Run again, in order, the calculations that are behind: these and those that they read, or all."""
    made = open_store().refresh(*names)
    for run in made:
        report_run(run)
    if not made:
        say("No calculation is behind.")


def report_run(made: Calculation) -> None:
    rows = {output: frame.height for output, frame in made.outputs.items()}
    used = {
        key: {"feed": i.feed, "output_version": i.version, "publication": i.publication, "batches": i.batches}
        for key, i in made.inputs.items()
    }
    counts = ", ".join(f"{counted(count, 'row')} in {output}" for output, count in rows.items())
    tell(
        f"{made.id}, as of commit {made.pinned}: {counts}. `lab calculations {made.id}` prints them.",
        {"calculation": made.id, "pinned": made.pinned, "inputs": used, "rows": rows, "caveats": made.caveats},
    )


@section.command()
@click.argument("name", metavar="[NAME[@N]]", required=False)
@output_option
@click.option("--source", is_flag=True, help="Print its retained source.")
def calculations(name: str | None, output: str | None, source: bool) -> None:
    """List stored calculations, or print the result of one."""
    store = open_store()
    if name is None:
        if source or output:
            raise LabError("--source and --output need the name of a calculation")
        listed = store.calculations()
        show(listed if wants_json() else listed.drop("name", "source", "stored_at"))
    elif source:
        text = store.calculation(name).source
        tell(text.expandtabs(4).rstrip(), {"source": text})
    else:
        made = store.calculation(name)
        show(made.output(output))
        warn(*made.caveats)


def report_export(made: Export) -> int:
    control = {name: getattr(made.control, name) for name in ("file", "records", "total", "sha256", "sequence")}
    facts = {"export": made.id, "status": made.status, "reasons": made.reasons, "caveats": made.caveats}
    tell(made, facts | {"pinned": made.pinned} | control)
    if made.status == "held":
        say(f"Nothing was sent. See `lab release-export {made.id}` and `lab discard-export {made.id}`.")
    return int(made.status in ("held", "disputed"))


@section.command()
@click.argument("source", metavar="FEED|CALCULATION")
@where_argument
@click.option("--to", "folder", metavar="FOLDER", help="Send it there, unless it is held.")
@click.option("--totals", is_flag=True, help="A feed's totals in place of its records.")
@output_option
@click.option("--name", help="The series to number it in; give each recipient its own.")
@click.option("--format", type=click.Choice(["csv", "parquet"]), default="csv")
@click.option("--total", metavar="COLUMN", help="The column that the control file totals.")
@click.option("--volume", metavar="FEWEST MOST", nargs=2, type=int, help="Hold it outside these counts of records.")
@click.option("--not-all-null", metavar="COLUMN", multiple=True, help="Hold it if this column is empty.")
@version_option
@publication_option
@as_of_option
def export(source: str, where: dict[str, str], folder: str | None, **options: Any) -> int:
    """Capture records, totals or a calculation's result from one snapshot; check it and retain it."""
    made = open_store().export(source, where, **options)
    if folder and made.status != "held":
        try:
            made.send(folder)
        except (LabError, OSError):
            print(f"lab: {made.id} is retained; try again with `lab send {made.id} FOLDER`.", file=sys.stderr)
            raise
    return report_export(made)


@section.command()
@click.argument("name", metavar="[EXPORT]", required=False)
@click.option("--checks", is_flag=True, help="Print its checks.")
@click.option("--data", is_flag=True, help="Write exactly its data file to standard output.")
@click.option("--evidence", is_flag=True, help="Write the recipient's latest answer to standard output.")
def exports(name: str | None, checks: bool, data: bool, evidence: bool) -> None:
    """List exports, or show one's history, checks, bytes or evidence of receipt."""
    parts_asked = checks + data + evidence
    if parts_asked > 1 or (parts_asked and name is None):
        raise LabError("give one of --checks, --data and --evidence, with the name of an export")
    if name is None:
        listed = open_store().exports()
        show(listed if wants_json() else listed.drop("file", "sha256", "prepared_at"))
        return
    made = open_store().exported(name)
    if not (data or evidence):
        show(made.checks() if checks else made.history())
        warn(*made.caveats)
    elif wants_json():
        raise LabError("--data and --evidence write a file's own bytes, so they cannot go with --json")
    elif data:
        with made.path.open("rb") as file:
            shutil.copyfileobj(file, sys.stdout.buffer)
    elif answers := made.evidence:
        sys.stdout.buffer.write(answers[-1])
    else:
        raise NotFound(f"no answer to {made.id} has been recorded; see `lab acknowledge`")


@section.command()
@click.argument("export")
@authority_options
def release_export(export: str, actor: str, reason: str) -> int:
    """Allow a held export to be sent."""
    return report_export(open_store().exported(export).release(actor=actor, reason=reason))


@section.command()
@click.argument("export")
@authority_options
def discard_export(export: str, actor: str, reason: str) -> int:
    """Close an export that never left."""
    return report_export(open_store().exported(export).discard(actor=actor, reason=reason))


@section.command()
@click.argument("export")
@click.argument("folder")
def send(export: str, folder: str) -> int:
    """Place an export's retained bytes in a folder, control file last. Sending again is safe."""
    return report_export(open_store().exported(export).send(folder))


@section.command()
@click.argument("export")
@click.argument("file")
@click.option("--sha256", help="The hash that the recipient stated, if the answer is not JSON.")
@click.option("--records", type=int, help="Likewise, the count.")
@click.option("--total", help="Likewise, the total.")
def acknowledge(export: str, file: str, **stated: Any) -> int:
    """Retain a recipient's answer, and compare it with what was sent."""
    return report_export(open_store().exported(export).acknowledge(file, **stated))


@section.command()
@click.argument("feeds", metavar="[FEED|CONTRACT]...", nargs=-1)
@click.option("--max-age", type=age, metavar="36h", help="Also fail if the usable data is older.")
@click.option("--days", is_flag=True, help="List each expected day, and what came for it.")
@click.option("--at", type=datetime.fromisoformat, metavar="TIME", help="As things stood then. Default: now.")
def due(feeds: Sequence[str], max_age: timedelta | None, days: bool, at: datetime | None) -> int:
    """Compare each feed's calendar with what has been applied. Exits 1 if a feed is late or stale."""
    if days and max_age is not None:
        raise LabError("--days lists a calendar's days, and cannot go with --max-age")
    store = open_store()
    standing = store.due(*feeds, now=at, max_age=max_age)
    show(store.arrivals(*feeds, now=at) if days else standing)
    return int((standing["status"] != "ok").any())

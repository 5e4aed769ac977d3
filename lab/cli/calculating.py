"""Commands for stored calculations."""

from __future__ import annotations

import json
from argparse import ArgumentTypeError, Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from lab.cli._parts import Commands, age, command, moment, open_store, pairs, print_json, say, show
from lab.errors import LabError

if TYPE_CHECKING:
    from lab.api import Store
    from lab.pipeline.calculated import Calculation
    from lab.pipeline.calculations import Pick


def register(commands: Commands) -> None:
    parser = command(commands, "calculate", calculate)
    parser.add_argument("name", metavar="NAME")
    parser.add_argument("steps", metavar="FILE", type=Path, help="Python that defines calculate(FEED, ...)")
    for option, metavar, summary in (
        ("--input", "ARGUMENT=FEED", "default: the feed named as the argument is"),
        ("--version", "ARGUMENT=V", "default: the current output version"),
        ("--publication", "ARGUMENT=N", "default: the latest"),
        ("--max-age", "ARGUMENT=36h|calendar", "refuse if that input is older, or its next delivery is overdue"),
        ("--set", "ARGUMENT=TEXT", "a parameter in place of a feed"),
    ):
        parser.add_argument(option, metavar=metavar, action="append", default=[], help=summary)
    parser.add_argument("--as-of", metavar="COMMIT|TIME", type=moment, help="default: the latest commit")

    parser = command(commands, "calculations", calculations)
    parser.add_argument("name", metavar="NAME[@N]", nargs="?", help="print this one's result")
    parser.add_argument("--output", help="which result, if it has several")
    parser.add_argument("--source", action="store_true", help="print its retained source")


def calculate(arguments: Namespace) -> None:
    """Run steps over whole feeds as of one commit, and store the result with its lineage."""
    inputs: dict[str, Pick] = {name: {"feed": feed} for name, feed in pairs(arguments.input).items()}
    for name, version in pairs(arguments.version).items():
        inputs.setdefault(name, {"feed": name})["version"] = version
    for name, number in pairs(arguments.publication).items():
        if not number.isdecimal():
            raise LabError(f"a publication is a number, not {number!r}")
        inputs.setdefault(name, {"feed": name})["publication"] = int(number)
    for name, limit in pairs(arguments.max_age).items():
        try:
            inputs.setdefault(name, {"feed": name})["max_age"] = "calendar" if limit == "calendar" else age(limit)
        except ArgumentTypeError as error:
            raise LabError(f"--max-age {name}: {error}") from None
    made = open_store(arguments).calculate(
        arguments.name, arguments.steps, inputs=inputs, parameters=pairs(arguments.set), as_of=arguments.as_of
    )
    report(made, arguments)


def report(made: Calculation, arguments: Namespace) -> None:
    rows = {name: frame.height for name, frame in made.outputs.items()}
    if arguments.json:
        used = {
            name: {"feed": i.feed, "output_version": i.version, "publication": i.publication, "batches": i.batches}
            for name, i in made.inputs.items()
        }
        print_json(
            {"calculation": made.id, "pinned": made.pinned, "inputs": used, "rows": rows, "caveats": made.caveats}
        )
    else:
        counts = ", ".join(f"{count:,} rows in {name}" for name, count in rows.items())
        say(f"{made.id}, as of commit {made.pinned}: {counts}. `lab calculations {made.id}` prints them.")


def calculations(arguments: Namespace) -> None:
    """List stored calculations, or print the result of one."""
    store = open_store(arguments)
    if arguments.name is None:
        if arguments.source or arguments.output:
            raise LabError("--source and --output need the name of a calculation")
        listed = store.calculations()
        show(listed if arguments.json else listed.drop("name", "source", "stored_at"), arguments)
    elif not arguments.source:
        show(store.calculation(arguments.name).output(arguments.output), arguments)
    elif arguments.json:
        print_json({"source": store.calculation(arguments.name).source})
    else:
        say(store.calculation(arguments.name).source.expandtabs(4).rstrip())


def explain(store: Store, arguments: Namespace) -> int:
    """`lab explain`, where the name is a calculation's."""
    if any(getattr(arguments, name) is not None for name in ("version", "publication", "effective_on", "received_by")):
        raise LabError("a calculation's inputs are pinned; name an earlier run as NAME@N, or use --as-of")
    answer = store.calculation(arguments.feed, as_of=arguments.as_of).explain(
        pairs(arguments.where),
        output=arguments.output,
        summary=arguments.summary,
        raw=arguments.raw,
        prove=arguments.prove,
    )
    rows, records, answer.rows, answer.records = answer.rows, answer.records, None, None
    if arguments.json:
        facts = vars(answer) | {"rows": None if rows is None else rows.to_dicts()}
        if records is None:
            del facts["records"]
        else:
            facts["records"] = [row | {"values": json.loads(row["values"])} for row in records.iter_rows(named=True)]
        print_json(facts)
    else:
        say(answer)
        for frame in (rows, None if records is None else records.drop("feed", "output_version", "artifact", "attempt")):
            if frame is not None:
                say("")
                show(frame, arguments)
    return int(bool(answer.purged))

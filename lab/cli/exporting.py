"""Commands for what leaves the store."""

from __future__ import annotations

import sys
from argparse import Namespace
from typing import TYPE_CHECKING

from lab.cli._parts import Commands, add_authority, command, moment, open_store, pairs, print_json, say, show
from lab.errors import LabError, NotFound

if TYPE_CHECKING:
    from lab.pipeline.exported import Export


def register(commands: Commands) -> None:
    parser = command(commands, "export", export)
    parser.add_argument("source", metavar="FEED|CALCULATION")
    parser.add_argument("where", metavar="COLUMN=VALUE", nargs="*")
    parser.add_argument("--to", metavar="FOLDER", help="send it there, unless it is held")
    parser.add_argument("--totals", action="store_true", help="a feed's totals in place of its records")
    parser.add_argument("--output", help="which of a calculation's results, if it has several")
    parser.add_argument("--name", help="the series to number it in; give each recipient its own")
    parser.add_argument("--format", choices=("csv", "parquet"), default="csv")
    parser.add_argument("--total", metavar="COLUMN", help="the column that the control file totals")
    parser.add_argument("--volume", metavar=("FEWEST", "MOST"), nargs=2, type=int, help="hold it outside these counts")
    parser.add_argument(
        "--not-all-null", metavar="COLUMN", action="append", default=[], help="hold it if this is empty"
    )
    parser.add_argument("--version", help="default: the current output version")
    parser.add_argument("--publication", type=int, help="default: the latest")
    parser.add_argument("--as-of", metavar="COMMIT|TIME", type=moment, help="default: the latest commit")

    parser = command(commands, "exports", exports)
    parser.add_argument("export", metavar="EXPORT", nargs="?", help="print this one's history")
    part = parser.add_mutually_exclusive_group()
    for name, summary in (
        ("data", "write exactly its data file to standard output"),
        ("evidence", "write the recipient's latest answer to standard output"),
        ("checks", "print its checks"),
    ):
        part.add_argument(f"--{name}", dest="part", action="store_const", const=name, help=summary)

    for name, handler in (("release-export", release), ("discard-export", discard)):
        parser = command(commands, name, handler)
        parser.add_argument("export", metavar="EXPORT")
        add_authority(parser)

    parser = command(commands, "send", send)
    parser.add_argument("export", metavar="EXPORT")
    parser.add_argument("folder", metavar="FOLDER")

    parser = command(commands, "acknowledge", acknowledge)
    parser.add_argument("export", metavar="EXPORT")
    parser.add_argument("evidence", metavar="FILE", help="the recipient's answer; it is retained")
    parser.add_argument("--sha256", help="what the recipient stated, if the answer is not JSON")
    parser.add_argument("--records", type=int, help="likewise")
    parser.add_argument("--total", help="likewise")


def report(made: Export, arguments: Namespace) -> int:
    if arguments.json:
        control = {name: getattr(made.control, name) for name in ("file", "records", "total", "sha256", "sequence")}
        print_json({"export": made.id, "status": made.status, "reasons": made.reasons, "pinned": made.pinned} | control)
    else:
        say(made)
        if made.status == "held":
            say(f"Nothing was sent. See `lab release-export {made.id}` and `lab discard-export {made.id}`.")
    return int(made.status in ("held", "disputed"))


def export(arguments: Namespace) -> int:
    """Capture a feed's records or totals, or a calculation's result, from one snapshot; check it and retain it."""
    settings = ("totals", "output", "name", "format", "total", "volume", "not_all_null", "version", "publication")
    chosen = {name: getattr(arguments, name) for name in (*settings, "as_of")}
    made = open_store(arguments).export(arguments.source, pairs(arguments.where), **chosen)
    if arguments.to and made.status != "held":
        try:
            made.send(arguments.to)
        except (LabError, OSError):
            print(f"lab: {made.id} is retained; try again with `lab send {made.id} FOLDER`.", file=sys.stderr)
            raise
    return report(made, arguments)


def exports(arguments: Namespace) -> None:
    """List exports, or show one's history, checks, bytes or evidence of receipt."""
    store = open_store(arguments)
    if arguments.export is None:
        if arguments.part:
            raise LabError(f"--{arguments.part} needs the name of an export")
        listed = store.exports()
        show(listed if arguments.json else listed.drop("file", "sha256", "prepared_at"), arguments)
        return
    made = store.exported(arguments.export)
    if arguments.part in (None, "checks"):
        show(made.checks() if arguments.part else made.history(), arguments)
    elif arguments.json:
        raise LabError(f"--{arguments.part} writes a file's own bytes, so it cannot go with --json")
    elif found := [made.data] if arguments.part == "data" else made.evidence:
        sys.stdout.buffer.write(found[-1])
    else:
        raise NotFound(f"no answer to {made.id} has been recorded; see `lab acknowledge`")


def release(arguments: Namespace) -> int:
    """Allow a held export to be sent."""
    made = open_store(arguments).exported(arguments.export)
    return report(made.release(actor=arguments.actor, reason=arguments.reason), arguments)


def discard(arguments: Namespace) -> int:
    """Close an export that never left."""
    made = open_store(arguments).exported(arguments.export)
    return report(made.discard(actor=arguments.actor, reason=arguments.reason), arguments)


def send(arguments: Namespace) -> int:
    """Place an export's retained bytes in a folder, control file last. Sending again is safe."""
    return report(open_store(arguments).exported(arguments.export).send(arguments.folder), arguments)


def acknowledge(arguments: Namespace) -> int:
    """Retain a recipient's answer, and compare it with what was sent."""
    made = open_store(arguments).exported(arguments.export)
    stated = {name: getattr(arguments, name) for name in ("sha256", "records", "total")}
    return report(made.acknowledge(arguments.evidence, **stated), arguments)

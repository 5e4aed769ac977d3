"""Commands that look after a store: checking, recovery, orphans and retention."""

from argparse import Namespace
from datetime import datetime, timedelta

from lab.cli._parts import Commands, add_authority, command, open_store, print_json, report, say, show
from lab.errors import Damaged


def register(commands: Commands) -> None:
    command(commands, "check", check)
    command(commands, "orphans", orphans)
    parser = command(commands, "sweep", sweep)
    parser.add_argument("--older-than", type=float, default=3600, metavar="SECONDS", help="default: 3600")
    parser = command(commands, "purge", purge)
    parser.add_argument("feed", metavar="FEED")
    which = parser.add_mutually_exclusive_group(required=True)
    which.add_argument("--before", type=datetime.fromisoformat, metavar="TIME", help="batches received before then")
    which.add_argument("--batch", action="append", help="this batch; may be repeated")
    add_authority(parser)


def check(arguments: Namespace) -> int:
    """Hash every file and recompute every total."""
    try:
        damage = open_store(arguments).check()
    except Damaged as error:
        print_json({"damaged": "ledger", "owner": None, "problem": str(error)}) if arguments.json else say(error)
        return 1
    show(damage, arguments)
    if damage.is_empty() and not arguments.json:
        say("The ledger, every file and every total are sound.")
    return int(not damage.is_empty())


def orphans(arguments: Namespace) -> None:
    """List stored files that no commit names."""
    show(open_store(arguments).orphans(), arguments)


def sweep(arguments: Namespace) -> None:
    """Remove orphans."""
    removed = open_store(arguments).sweep(older_than=timedelta(seconds=arguments.older_than))
    print_json({"files_removed": removed}) if arguments.json else say(f"{removed:,} files removed.")


def purge(arguments: Namespace) -> None:
    """Delete old records from every file that holds them, keeping hashes, decisions and totals."""
    who = {"actor": arguments.actor, "reason": arguments.reason}
    report(
        open_store(arguments).purge(arguments.feed, before=arguments.before, batches=arguments.batch, **who), arguments
    )

"""Commands for queued work."""

import time
from argparse import Namespace
from datetime import timedelta

from lab.cli._parts import Commands, command, open_store, report
from lab.cli.ingesting import tell

POLL_S = 1


def register(commands: Commands) -> None:
    parser = command(commands, "worker", worker)
    parser.add_argument("--once", action="store_true", help="stop when no message is waiting")
    parser = command(commands, "recover", recover)
    parser.add_argument("--older-than", type=float, default=300, metavar="SECONDS", help="default: 300")


def worker(arguments: Namespace) -> int:
    """Send the notifications that are owed, and do the jobs that they name."""
    store = open_store(arguments)
    while True:
        store.dispatch()
        status = tell(store.work(), arguments)
        if arguments.once:
            return status
        time.sleep(POLL_S)


def recover(arguments: Namespace) -> None:
    """Notify again for work that was lost or interrupted."""
    report(open_store(arguments).recover(older_than=timedelta(seconds=arguments.older_than)), arguments)

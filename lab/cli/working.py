"""Commands for queued work."""

from __future__ import annotations

import os
import sys
import time
from argparse import Namespace
from datetime import timedelta
from typing import TYPE_CHECKING

from lab.cli._parts import Commands, command, open_store, report
from lab.cli.ingesting import tell
from lab.errors import LabError

if TYPE_CHECKING:
    from lab.api import Store
    from lab.store.queue import Queue

POLL_S = 1


def register(commands: Commands) -> None:
    working, recovering = command(commands, "worker", worker), command(commands, "recover", recover)
    working.add_argument("--once", action="store_true", help="stop when no message is waiting")
    recovering.add_argument("--older-than", type=float, default=300, metavar="SECONDS", help="default: 300")
    for parser in (working, recovering):
        where = "an amqp:// URL; default: $LAB_BROKER, or the queue in the ledger"
        parser.add_argument("--broker", default=os.environ.get("LAB_BROKER"), metavar="URL", help=where)


def opened(arguments: Namespace) -> tuple[Store, Queue]:
    store = open_store(arguments)
    return store, store.broker(arguments.broker) if arguments.broker else store.queue()


def worker(arguments: Namespace) -> int:
    """Send the notifications that are owed, and do the jobs that they name."""
    from lab.pipeline.dispatch import work

    store, queue = opened(arguments)

    def drain() -> int:
        store.dispatch(queue)
        return tell(work(store.context, queue), arguments)

    if arguments.once:
        return drain()
    while True:
        try:
            drain()
        except LabError as error:  # neither one bad job nor an outage may end a worker
            print(f"lab: {error}", file=sys.stderr)
        sys.stdout.flush()
        time.sleep(POLL_S)


def recover(arguments: Namespace) -> None:
    """Notify again for work that was lost or interrupted."""
    store, queue = opened(arguments)
    report(store.recover(queue, older_than=timedelta(seconds=arguments.older_than)), arguments)

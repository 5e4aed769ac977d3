"""Commands that look after a store: checking, queued work, retention and copies."""

import sys
import time
from collections.abc import Sequence
from datetime import datetime, timedelta
from typing import Any

import click

from lab.cli.delivering import deliveries, delivery_arguments
from lab.cli.options import CommandGroup, open_store
from lab.cli.printing import report, report_outcomes, say, show, tell
from lab.errors import Damaged, LabError
from lab.wording import counted

POLL_S = 1

section = CommandGroup("Looking after a store")

broker_option = click.option(
    "--broker", envvar="LAB_BROKER", metavar="URL", help="An amqp:// URL. Default: $LAB_BROKER, or the ledger's queue."
)


@section.command()
def check() -> int:
    """Hash every file and recompute every total."""
    try:
        damage = open_store().check()
    except Damaged as error:
        tell(error, {"damaged": "ledger", "owner": None, "problem": str(error)})
        return 1
    show(damage)
    if damage.is_empty():
        say("The ledger, every file and every total are sound.")
    return int(not damage.is_empty())


@section.command()
@delivery_arguments
def submit(**delivery: Any) -> None:
    """Retain files and record a job for each, for `lab worker` to do."""
    store, contract, found = deliveries(**delivery)
    for submission in store.submitting(contract, found):
        report(submission)


@section.command()
@click.option("--once", is_flag=True, help="Stop when no message is waiting.")
@broker_option
def worker(once: bool, broker: str | None) -> int:
    """Send the notifications that are owed, and do the jobs that they name."""
    store = open_store()
    queue = store.broker(broker) if broker else store.queue()

    def drain() -> int:
        store.dispatch(queue)
        return report_outcomes(store.working(queue))

    if once:
        return drain()
    while True:
        try:
            drain()
        except LabError as error:  # neither one bad job nor an outage may end a worker
            print(f"lab: {error}", file=sys.stderr)
        sys.stdout.flush()
        time.sleep(POLL_S)


@section.command()
@click.option("--older-than", type=float, default=300, metavar="SECONDS", help="Leave younger work to finish.")
@click.option("--ledger", is_flag=True, help="Only mend a restored ledger from the journal, or the journal from it.")
@broker_option
def recover(older_than: float, ledger: bool, broker: str | None) -> None:
    """Notify again for work that was lost or interrupted."""
    store = open_store()
    if ledger:
        count = store.recover_ledger()
        tell(f"{counted(count, 'commit')} recovered.", {"commits_recovered": count, "commit": store.commit})
        return
    report(store.recover(store.broker(broker) if broker else None, older_than=timedelta(seconds=older_than)))


@section.command()
def orphans() -> None:
    """List stored files that no commit names."""
    show(open_store().orphans())


@section.command()
@click.option("--older-than", type=float, default=3600, metavar="SECONDS", help="Leave younger files.")
def sweep(older_than: float) -> None:
    """Remove stored files that no commit names."""
    removed = open_store().sweep(older_than=timedelta(seconds=older_than))
    tell(f"{counted(removed, 'file')} removed.", {"files_removed": removed})


@section.command()
@click.argument("feed")
@click.option("--before", type=datetime.fromisoformat, metavar="TIME", help="Batches received before then.")
@click.option("--batch", "batches", metavar="BATCH", multiple=True, help="This batch; may be repeated.")
@click.option("--actor", default="", help="Who decides.")
@click.option("--reason", default="", help="Why. It is kept for good, so leave personal data out.")
@click.option("--dry-run", is_flag=True, help="Only list what would go, and the other batches that hold its records.")
def purge(feed: str, before: datetime | None, batches: Sequence[str], **decision: Any) -> None:
    """Delete old records from every file that holds them, keeping hashes, decisions and sums."""
    if bool(before) == bool(batches):
        raise LabError("give either --before or --batch")
    report(open_store().purge(feed, before=before, batches=batches or None, **decision))


@section.command()
@click.argument("destination")
def copy(destination: str) -> None:
    """Copy the store to a folder or a URL, commit for commit. Run it again to catch up."""
    report(open_store().copy(destination))

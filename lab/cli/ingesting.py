"""Commands that deliver files and decide about batches."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from lab.cli._memory import reuse_memory
from lab.cli._parts import Commands, add_authority, add_scheduler, command, open_store, print_json, report, say
from lab.errors import LabError

if TYPE_CHECKING:
    from lab.api import Store
    from lab.feeds.contract import Contract
    from lab.pipeline.arrival import Delivery
    from lab.pipeline.verdicts import Outcome

COUNTS = ("records", "accepted", "duplicates", "invalid", "conflicts", "withheld")


def register(commands: Commands) -> None:
    for name, handler in (("ingest", ingest), ("submit", submit)):
        parser = command(commands, name, handler)
        parser.add_argument("contract", metavar="CONTRACT", type=Path)
        parser.add_argument("files", metavar="FILE", nargs="+", type=Path, help="a file, or a folder of deliveries")
        parser.add_argument("--control", metavar="FILE", type=Path, help="the supplier's control file")
        parser.add_argument("--supersedes", metavar="BATCH", help="withdraw that batch in the same commit")
        if handler is ingest:
            parser.add_argument("--version", metavar="V", help="default: the current output version")
            add_scheduler(parser)

    for name, decision in (("release", release), ("retry", retry), ("discard", discard), ("withdraw", withdraw)):
        parser = command(commands, name, decision)
        parser.add_argument("batch", metavar="BATCH")
        add_authority(parser)
        if decision is release:
            parser.add_argument("--overlap", choices=("duplicate", "new"), help="for a feed with no key")

    parser = command(commands, "replay", replay)
    parser.add_argument("contract", metavar="CONTRACT", type=Path)
    parser.add_argument("--version", metavar="V", required=True)
    parser.add_argument("--reread", action="store_true", help="parse every artifact with this contract's settings")
    parser.add_argument("--batch", action="append", help="only this batch; may be repeated")
    parser.add_argument("--limit", type=int, metavar="N", help="only N more records")
    parser.add_argument("--promote", action="store_true", help="make the version current even if it is incomplete")
    add_scheduler(parser)


def tell(outcomes: Iterable[Outcome], arguments: Namespace) -> int:
    """Print each outcome as it comes. The exit status is 1 if any was refused."""
    refused = False
    for outcome in outcomes:
        refused |= outcome.refused
        if arguments.json:
            print_json(vars(outcome))
            continue
        counts = {name: getattr(outcome, name) for name in COUNTS if name == "records" or getattr(outcome, name)}
        words = ", ".join(f"{n:,} {name.removesuffix('s') if n == 1 else name}" for name, n in counts.items())
        say(f"{outcome.file}: {outcome.status} (batch {outcome.batch}): {words}")
        for line in (*outcome.reasons, *outcome.notes):
            say(f"  {line}")
    return int(refused)


def arrivals(arguments: Namespace) -> tuple[Store, Contract, list[Delivery]]:
    """Check the whole call before the store is created."""
    from lab.feeds.contract import Contract
    from lab.feeds.control import load_control
    from lab.pipeline.arrival import require_file

    contract = Contract.load(arguments.contract)
    control = load_control(arguments.control) if arguments.control else None
    files = [require_file(path) for path in arguments.files if not path.is_dir()]
    if (control or arguments.supersedes) and not len(files) == len(arguments.files) == 1:
        raise LabError("--control and --supersedes each go with exactly one file")
    store = open_store(arguments, create=True)
    found = store.deliveries(contract, arguments.files)
    return store, contract, [found[0]._replace(control=control)] if control else found


def ingest(arguments: Namespace) -> int:
    """Receive, validate and apply files."""
    from lab.store.hashing import foresee

    reuse_memory()
    foresee(arguments.files[0])
    store, contract, found = arrivals(arguments)
    if not arguments.supersedes:
        return tell(
            store.ingesting(contract, found, version=arguments.version, scheduler=arguments.scheduler), arguments
        )
    options = {"supersedes": arguments.supersedes, "version": arguments.version}
    return tell((store.ingest(contract, path, control=control, **options) for path, control in found), arguments)


def submit(arguments: Namespace) -> None:
    """Retain files and record a job for each, for `lab worker` to do."""
    store, contract, found = arrivals(arguments)
    for path, control in found:
        report(store.submit(contract, path, control=control, supersedes=arguments.supersedes), arguments)


def release(arguments: Namespace) -> int:
    """Apply a held batch."""
    who = {"actor": arguments.actor, "reason": arguments.reason}
    return tell([open_store(arguments).release(arguments.batch, overlap=arguments.overlap, **who)], arguments)


def retry(arguments: Namespace) -> int:
    """Judge a retained batch again."""
    return tell(
        [open_store(arguments).retry(arguments.batch, actor=arguments.actor, reason=arguments.reason)], arguments
    )


def discard(arguments: Namespace) -> None:
    """Close a batch that was not applied, keeping its evidence."""
    tell([open_store(arguments).discard(arguments.batch, actor=arguments.actor, reason=arguments.reason)], arguments)


def withdraw(arguments: Namespace) -> None:
    """Undo a batch's effect, keeping earlier results explainable."""
    tell([open_store(arguments).withdraw(arguments.batch, actor=arguments.actor, reason=arguments.reason)], arguments)


def replay(arguments: Namespace) -> int:
    """Fill an output version from the retained artifacts."""
    result = open_store(arguments).replay(
        arguments.contract,
        arguments.version,
        reread=arguments.reread,
        batches=arguments.batch,
        limit=arguments.limit,
        promote=arguments.promote,
        scheduler=arguments.scheduler,
    )
    report(result, arguments)
    return int(bool(result.reasons))

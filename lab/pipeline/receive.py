"""Receiving: a file is retained, and its batch is committed together with the intent to process it."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal, NamedTuple

from msgspec.structs import replace

from lab.errors import ContractError, LabError, Refused
from lab.feeds.contract import Contract
from lab.pipeline import attempts, telemetry, versions
from lab.pipeline.context import Context
from lab.pipeline.display import notices
from lab.pipeline.identity import dated_apart
from lab.store import entries as e
from lab.store.files import Unfinished
from lab.store.findings import Control
from lab.store.state import Batch, State


class Delivery(NamedTuple):
    path: Path
    control: Control | None = None
    supersedes: str | None = None
    in_folder: bool = False  # nobody named it, so it can be left for a later run


@contextmanager
def unless_unfinished(delivery: Delivery) -> Iterator[None]:
    """A file in a folder that turns out to be still growing stops no other."""
    try:
        yield
    except Unfinished as error:
        if not delivery.in_folder:
            raise
        notices.warning("%s", error)


def require_file(path: Path) -> Path:
    if not path.is_file():
        raise LabError(f"{path} is not a file that can be read. Nothing was changed.", path=str(path))
    return path


def file_name(path: Path) -> str:
    return path.name.encode(errors="replace").decode()


def batch_for(state: State, feed: str, artifact: str, control: Control | None) -> str:
    """The same bytes are the same batch, unless a control file gives them a new date or sequence."""
    control = control or Control()
    for batch in reversed(state.deliveries.get((feed, artifact), ())):
        if not dated_apart(control, batch.control):
            return batch.id
    return hashlib.sha256(f"{feed}\n{artifact}\n{control.business_date}\n{control.sequence}".encode()).hexdigest()[:16]


def identify(state: State, contract: Contract, artifact: str, control: Control | None) -> str:
    for other in state.feeds:
        if other != contract.name and other.lower() == contract.name.lower():  # SQL could not tell them apart
            raise ContractError(
                f"the store has a feed {other}, and {contract.name} differs only in case. Nothing was changed."
            )
    batch = batch_for(state, contract.name, artifact, control)
    earlier = state.deliveries.get((contract.name, artifact), ())
    may_recur = contract.mode == "events" and not contract.key and contract.policy.overlap == "new"
    if batch not in state.batches and earlier and all(each.purged for each in earlier) and not may_recur:
        return earlier[-1].id  # a new date does not bring purged bytes back
    return batch


def to_supersede(state: State, feed: str, batch: str, name: str | None) -> str | None:
    """The batch that a delivery asks to supersede, once that is known to be possible; None if it is done already."""
    if name is None:
        return None
    if name == batch:
        raise LabError(f"this file is batch {batch} itself, so it cannot supersede it. Nothing was changed.")
    old, new = state.batch(name), state.batches.get(batch)
    if old.feed.name != feed:
        raise Refused(f"batch {name} belongs to {old.feed.name}, not {feed}. Nothing was changed.")
    if not old.open and new and new.stands:
        return None
    if not old.open:
        how = f"was superseded by {old.superseded_by.id}" if old.superseded_by else f"is {old.status}"
        raise Refused(
            f"batch {name} {how}, so there is nothing to supersede. Nothing was applied. "
            "Ingest the file without --supersedes, or name the batch that now stands."
        )
    if new and new.purged:
        raise Refused(f"this file was purged, so it can supersede nothing. See `lab withdraw {name}`.")
    return name


def news_of(known: Batch, delivery: Delivery) -> list[e.AnyEntry]:
    """What a known batch's new delivery adds: another file name, or a control file that mends the last one."""
    entries: list[e.AnyEntry] = []
    name, control = file_name(delivery.path), delivery.control
    if known.feed.came_as.get(name, [None])[-1] is not known:
        entries.append(e.Redelivered(batch=known.id, file=name))
    if control and control != known.received.control and not (known.purged or known.admission):
        mended = replace(control, business_date=known.control.business_date, sequence=known.control.sequence)
        entries.append(replace(known.received, control=mended))
    return entries


def job(batch: str, version: str, contract: str) -> e.Queued:
    return e.Queued(work=f"{batch}:{version}", batch=batch, version=version, contract=contract)


@telemetry.stage("receive")
def receive(
    context: Context, contract: Contract, delivery: Delivery, version: str | None, then: Literal["start", "queue"]
) -> e.Started | e.Queued:
    """Retain a file. The same commit that names it starts an attempt at it, or queues a job for a worker."""
    feed = contract.name
    version = versions.target(context, context.state.feeds.get(feed), contract, version)
    with context.files.staged(delivery.path) as (scratch, artifact):
        size_bytes = scratch.stat().st_size
        batch = identify(context.state, contract, artifact, delivery.control)
        to_supersede(context.state, feed, batch, delivery.supersedes)  # refused before anything is kept
        if batch not in context.state.purged:
            context.files.keep(scratch, artifact)
    retained = context.retain(contract)

    def decide(state: State) -> list[e.AnyEntry]:
        batch = identify(state, contract, artifact, delivery.control)
        started = attempts.following(state, batch, version, "ingest", retained)
        intent = started if then == "start" else job(batch, version, retained)
        intent = replace(intent, supersedes=to_supersede(state, feed, batch, delivery.supersedes))
        if known := state.batches.get(batch):
            return [*news_of(known, delivery), intent]
        file, control = file_name(delivery.path), delivery.control
        new = e.Received(batch=batch, feed=feed, artifact=artifact, size_bytes=size_bytes, file=file, control=control)
        return [new, intent]

    commit = context.ledger.commit(decide)
    if artifact in context.state.condemned:
        context.storage.delete_condemned()  # a purge may have come between the check above and the copy
    assert commit and isinstance(commit.entries[-1], e.Started | e.Queued)
    return commit.entries[-1]

"""Receiving: a file is retained, and its batch is committed together with the intent to process it."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal, NamedTuple, Protocol

import polars as pl
from msgspec.structs import replace

from lab.errors import ContractError, LabError, Refused
from lab.feeds.contract import Contract
from lab.feeds.formats.opening import sheets_of
from lab.pipeline import telemetry
from lab.pipeline.context import Context
from lab.pipeline.intake import attempts
from lab.pipeline.settling import versions
from lab.pipeline.settling.identity import dated_apart
from lab.store import entries as e
from lab.store.files import Unfinished
from lab.store.findings import Control
from lab.store.state import Batch, State
from lab.wording import notices


class Remote(Protocol):
    """A delivered file that is not on this machine. Its text says where it is."""

    def fetch(self) -> Path:
        """A local copy, which lasts for as long as the path is referred to."""


class Retained(NamedTuple):
    artifact: str
    size_bytes: int


class Delivery(NamedTuple):
    path: Path
    control: Control | None = None
    supersedes: str | None = None
    in_folder: bool = False  # nobody named it, so it can be left for a later run
    sheet: str | None = None
    remote: Remote | None = None  # if so, `path` is only its name
    frame: pl.DataFrame | None = None  # likewise; it is retained as Parquet

    def local(self) -> Path:
        return self.remote.fetch() if self.remote else self.path

    @property
    def name(self) -> str:
        name = self.path.name.encode(errors="replace").decode()
        return name if self.sheet is None else f"{name}#{self.sheet}"


def by_sheet(delivery: Delivery, contract: Contract) -> list[Delivery]:
    """Each sheet of a workbook that the contract asks for is a delivery of its own."""
    if contract.file.sheet is None or delivery.sheet is not None or delivery.frame is not None:
        return [delivery]
    return [delivery._replace(sheet=sheet) for sheet in sheets_of(delivery.local(), contract)]


def as_one(delivery: Delivery, contract: Contract) -> Delivery:
    if len(each := by_sheet(delivery, contract)) > 1:
        raise LabError(
            f"{delivery.name} has {len(each)} sheets to read, and each is a batch. Nothing was changed. "
            "Use ingest_all, or name one with `sheet` under [file]."
        )
    return each[0]


@contextmanager
def unless_unfinished(delivery: Delivery) -> Iterator[None]:
    """A file in a folder that turns out to be still growing, or archived, stops no other."""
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


def batch_for(state: State, feed: str, artifact: str, delivery: Delivery) -> str:
    """The same bytes and sheet are the same batch, unless a control file gives them a new date or sequence."""
    control = delivery.control or Control()
    same = [batch for batch in state.deliveries.get((feed, artifact), ()) if not dated_apart(control, batch.control)]
    own = [batch for batch in same if batch.received.sheet == delivery.sheet]
    # A workbook that was rejected for want of a sheet becomes the batch of the first that is named.
    if found := own or [batch for batch in same if lacks_sheet(batch)]:
        return found[-1].id
    optional = filter(None, [delivery.sheet, control.first_date, control.last_date])
    parts = [feed, artifact, control.business_date, control.sequence, *optional]
    return hashlib.sha256("\n".join(map(str, parts)).encode()).hexdigest()[:16]


def lacks_sheet(batch: Batch) -> bool:
    was_read = any(reading.segments for reading in batch.readings)
    return batch.received.sheet is None and batch.status == "rejected" and not was_read


def identify(state: State, contract: Contract, artifact: str, delivery: Delivery) -> str:
    for other in state.feeds:
        if other != contract.name and other.lower() == contract.name.lower():  # SQL could not tell them apart
            raise ContractError(
                f"the store has a feed {other}, and {contract.name} differs only in case. Nothing was changed."
            )
    batch = batch_for(state, contract.name, artifact, delivery)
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
    name, control, received = delivery.name, delivery.control, known.received
    if known.feed.came_as.get(name, [None])[-1] is not known:
        entries.append(e.Redelivered(batch=known.id, file=name))
    if control and control != known.received.control and not (known.purged or known.admission):
        mended = replace(control, business_date=known.control.business_date, sequence=known.control.sequence)
        received = replace(received, control=mended)
    if delivery.sheet and lacks_sheet(known):
        received = replace(received, sheet=delivery.sheet, file=name)
    return entries if received == known.received else [*entries, received]


def job(batch: str, version: str, contract: str) -> e.Queued:
    return e.Queued(work=f"{batch}:{version}", batch=batch, version=version, contract=contract)


def retain(context: Context, contract: Contract, delivery: Delivery) -> Retained:
    """Keep a delivery's bytes, unless they were purged. Until a commit names them they are an orphan."""
    with context.files.staged(delivery.local() if delivery.frame is None else delivery.frame) as (scratch, artifact):
        size_bytes = scratch.stat().st_size
        batch = identify(context.state, contract, artifact, delivery)
        to_supersede(context.state, contract.name, batch, delivery.supersedes)  # refused before anything is kept
        if batch not in context.state.purged:
            context.files.keep(scratch, artifact)
    return Retained(artifact, size_bytes)


@telemetry.stage("receive")
def receive(
    context: Context,
    contract: Contract,
    delivery: Delivery,
    version: str | None,
    then: Literal["start", "queue"],
    kept: Retained | None = None,
) -> e.Started | e.Queued:
    """Retain a file, unless a worker has `kept` it. The commit that names it also starts an attempt or queues a job."""
    feed = contract.name
    version = versions.target(context, context.state.feeds.get(feed), contract, version)
    artifact, size_bytes = kept or retain(context, contract, delivery)
    retained = context.retain(contract)

    def decide(state: State) -> list[e.AnyEntry]:
        batch = identify(state, contract, artifact, delivery)
        started = attempts.following(state, batch, version, "ingest", retained)
        intent = started if then == "start" else job(batch, version, retained)
        intent = replace(intent, supersedes=to_supersede(state, feed, batch, delivery.supersedes))
        if known := state.batches.get(batch):
            return [*news_of(known, delivery), intent]
        new = e.Received(batch=batch, feed=feed, artifact=artifact, size_bytes=size_bytes, file=delivery.name)
        return [replace(new, control=delivery.control, sheet=delivery.sheet), intent]

    commit = context.ledger.commit(decide)
    if artifact in context.state.condemned:
        context.storage.delete_condemned()  # a purge may have come between the check above and the copy
    assert commit and isinstance(commit.entries[-1], e.Started | e.Queued)
    return commit.entries[-1]

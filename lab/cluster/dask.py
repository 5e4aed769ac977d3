"""Many batches over Dask, with the very results that one process would give.

Workers rehearse: they parse, validate, transform and total, and write what comes of it to the store. The caller then
decides each batch in order, and takes a rehearsed effect only if it leaves out exactly the records that the decision
does. Dask carries ledger entries, and never a record or a password.
"""

import secrets
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from itertools import islice
from typing import NamedTuple, TypeAlias

import polars as pl
from distributed import Client, Future, KilledWorker
from msgspec.structs import replace

from lab.cluster.locations import open_storage
from lab.errors import Damaged, LabError, StoreError
from lab.feeds.contract import Contract
from lab.pipeline import attempts, ingest, replay, skips, versions
from lab.pipeline.context import Context
from lab.pipeline.decide import Case
from lab.pipeline.display import notices
from lab.pipeline.receive import Delivery, receive
from lab.pipeline.results.outcome import Outcome
from lab.pipeline.settle import Settler
from lab.pipeline.validate import validate
from lab.store import entries as e
from lab.store import segments
from lab.store.ledger import Overtaken
from lab.store.patience import patiently

Scheduler: TypeAlias = Client | str
AHEAD = 2  # rehearsals in flight for each of the cluster's threads

_opened = threading.local()


class Rehearsal(NamedTuple):
    reading: e.Reading | None = None
    part: e.Part | None = None


class Rehearsed(versions.Interpreter):
    def __init__(self, contract: Contract, part: e.Part | None) -> None:
        super().__init__(contract)
        self._part = part

    def part(
        self, context: Context, reading: e.Reading, skipped: pl.DataFrame, counts: e.Counts, attempt: str
    ) -> e.Part:
        ready = self._part
        if ready and ready.reading == reading.id and ready.skipped == segments.write_any(context.files, [skipped]):
            return replace(ready, counts=counts, attempt=attempt)
        return super().part(context, reading, skipped, counts, attempt)


Rehearse: TypeAlias = Callable[[Context, e.Started], Rehearsal]


@dataclass
class Turn:
    """A started attempt whose rehearsal is under way. That writes files from commit `since` on."""

    started: e.Started
    since: int
    future: Future[Rehearsal]


def rehearse_delivery(context: Context, started: e.Started) -> Rehearsal:
    contract, batch = context.contract(started.contract), context.state.batches[started.batch]
    if batch.purged or batch.done:
        return Rehearsal()
    interpreter = versions.Interpreter(contract)
    reading = validate(context, batch, contract, interpreter.foresee)
    if contract.transform:  # a user's code sees no record before it is accepted
        return Rehearsal(reading)
    repeats = skips.load(context.files, reading.repeats)
    return Rehearsal(reading, interpreter.part(context, reading, repeats, e.Counts(), started.attempt))


def rehearse_replay(context: Context, started: e.Started) -> Rehearsal:
    contract, batch = context.contract(started.contract), context.state.batches[started.batch]
    if batch.admission is None or batch.purged:
        return Rehearsal()
    reading = Settler(context, batch.feed.fork(), started.version).reading(batch.admission, afresh=True)
    if batch.part is None:
        return Rehearsal(reading)
    # A new version nearly always leaves out the records that the current one does.
    skipped = skips.load(context.files, batch.part.skipped)
    return Rehearsal(reading, versions.Interpreter(contract).part(context, reading, skipped, e.Counts(), ""))


def on_worker(call: str, location: str, rehearse: Rehearse, started: e.Started, at: datetime) -> Rehearsal:
    if getattr(_opened, "call", None) != call:
        _opened.context, _opened.call = Context(patiently(partial(open_storage, location, create=False))), call
    context: Context = _opened.context
    attempt = context.ledger.refresh().attempts.get(started.attempt)
    if attempt is None or (attempt.started, attempt.started_at) != (started, at):
        raise StoreError(f"a Dask worker finds another store at {location}")
    try:
        with context.ledger.writing():
            return rehearse(context, started)
    except StoreError:
        raise
    except LabError:
        # Its message may quote a record, which Dask would log. The caller will meet the same error for itself.
        return Rehearsal()


@contextmanager
def connected(scheduler: Scheduler) -> Iterator[Client]:
    if isinstance(scheduler, Client):
        yield scheduler
        return
    with Client(scheduler, set_as_default=False) as client:
        yield client


@contextmanager
def turns(
    context: Context, scheduler: Scheduler, rehearse: Rehearse, beginnings: Iterable[Callable[[], e.Started]]
) -> Iterator[Iterator[Turn]]:
    """Each beginning commits the start of an attempt, a little ahead of its turn."""
    waiting: deque[Turn] = deque()
    task = partial(on_worker, secrets.token_hex(8), context.storage.location, rehearse)

    def begin(client: Client, beginning: Callable[[], e.Started]) -> Turn:
        since, started = context.state.head, beginning()
        at = context.state.attempts[started.attempt].started_at
        return Turn(started, since, client.submit(task, started, at, pure=False))

    def each(client: Client) -> Iterator[Turn]:
        if not client.nthreads():
            notices.warning("The Dask scheduler has no workers yet; waiting for one.")
        rest = iter(beginnings)
        while True:
            for beginning in islice(rest, max(0, AHEAD * max(1, sum(client.nthreads().values())) - len(waiting))):
                waiting.append(context.storage.persist(partial(begin, client, beginning)))
            if not waiting:
                return
            yield waiting.popleft()

    with connected(scheduler) as client:
        try:
            yield each(client)
        finally:
            abandoned = [turn.started for turn in waiting]
            client.cancel([turn.future for turn in waiting])
            with suppress(LabError, OSError):
                context.ledger.record(*(e.Ended(attempt=s.attempt, outcome="failed: Abandoned") for s in abandoned))


def awaited(turn: Turn) -> Rehearsal:
    try:
        return turn.future.result()
    except KilledWorker:
        raise LabError(
            "several Dask workers died on one batch, perhaps for lack of memory. It was not applied."
        ) from None


def deliver(context: Context, contract: Contract, delivery: Delivery, version: str | None) -> e.Started:
    started = receive(context, contract, delivery, version, "start")
    assert isinstance(started, e.Started)
    return started


def judge(context: Context, contract: Contract, turn: Turn, *, follows_current: bool) -> Outcome:
    with context.ledger.writing(turn.since), attempts.running(context, turn.started):
        reading, part = awaited(turn)
        return ingest.judge(Case(context, turn.started, contract, Rehearsed(contract, part), reading, follows_current))


def ingest_all(
    context: Context, scheduler: Scheduler, contract: Contract, deliveries: Sequence[Delivery], version: str | None
) -> Iterator[Outcome]:
    beginnings = (partial(deliver, context, contract, delivery, version) for delivery in deliveries)
    with turns(context, scheduler, rehearse_delivery, beginnings) as ready:
        for turn, delivery in zip(ready, deliveries, strict=True):
            try:
                outcome = judge(context, contract, turn, follows_current=version is None)
            except (Overtaken, Damaged):  # perhaps by a sweep or a new version; if not, this will say so again
                outcome = ingest.ingest(context, contract, delivery, version)
            outcome.file = delivery.name
            yield outcome


def fill(context: Context, scheduler: Scheduler, contract: Contract, version: str, *, reread: bool) -> int:
    """Bring batches into a version, and return the new receipts. Any that cannot be brought are left to `replay`."""
    replay.open_version(context, contract, version, reread=reread)
    feed = context.state.feeds[contract.name]
    # One that is partly filled has had its reading, and is quickly finished.
    due = [a for a in feed.missing(feed.versions[version]) if a.number not in feed.versions[version].filled]
    due = [a for a in due if a.batch not in context.state.purged]
    beginnings, gained = (partial(replay.begin, context, feed, version, admission) for admission in due), 0
    with turns(context, scheduler, rehearse_replay, beginnings) as ready:
        for turn, admission in zip(ready, due, strict=True):
            with (
                suppress(replay.Unfit, Overtaken, Damaged),
                context.ledger.writing(turn.since),
                attempts.running(context, turn.started),
            ):
                reading, part = awaited(turn)
                gained += replay.fill(context, turn.started, admission, reading, Rehearsed(contract, part))
    return gained

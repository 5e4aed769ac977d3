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
from functools import partial
from itertools import islice
from typing import NamedTuple, TypeAlias

import polars as pl
from distributed import Client, Future, KilledWorker
from msgspec.structs import replace

from lab.cluster.locations import open_storage
from lab.errors import Damaged, LabError, StoreError
from lab.feeds.contract import Contract
from lab.pipeline import attempts, ingest, outcomes, replay, versions
from lab.pipeline.arrival import Delivery
from lab.pipeline.context import Context, notices
from lab.pipeline.decide import standing
from lab.pipeline.settle import Settler
from lab.pipeline.validate import validate
from lab.pipeline.verdicts import Outcome
from lab.store import entries as e
from lab.store import segments
from lab.store.ledger import Overtaken
from lab.store.patience import patiently
from lab.store.state import State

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


Rehearse: TypeAlias = Callable[[Context, e.Started, int], Rehearsal]


@dataclass
class Turn:
    """A started attempt whose rehearsal is under way."""

    begun: e.Commit
    since: int
    future: Future[Rehearsal]


def rehearse_delivery(context: Context, started: e.Started, since: int) -> Rehearsal:
    contract, batch = context.contract(started.contract), context.state.batches[started.batch]
    if batch.purged or standing(context.state.feeds[contract.name], batch.id):
        return Rehearsal()
    interpreter = versions.Interpreter(contract)
    reading = validate(context, batch, contract, since, interpreter.foresee)
    if contract.transform:  # a user's code sees no record before it is accepted
        return Rehearsal(reading)
    repeats = outcomes.load(context.files, reading.repeats)
    return Rehearsal(reading, interpreter.part(context, reading, repeats, e.Counts(), started.attempt))


def rehearse_replay(context: Context, started: e.Started, since: int) -> Rehearsal:
    contract = context.contract(started.contract)
    feed = context.state.feeds[contract.name]
    admission = feed.admission_of(started.batch)
    if admission is None:
        return Rehearsal()
    reading = Settler(context, feed.fork(), started.version, since).reading(admission, afresh=True)
    current = feed.version().filled.get(admission.number)
    if not (reading and current):
        return Rehearsal(reading)
    # A new version nearly always leaves out the records that the current one does.
    skipped = outcomes.load(context.files, current.parts[0].skipped)
    return Rehearsal(reading, versions.Interpreter(contract).part(context, reading, skipped, e.Counts(), ""))


def on_worker(call: str, location: str, rehearse: Rehearse, begun: e.Commit, since: int) -> Rehearsal:
    if getattr(_opened, "call", None) != call:
        _opened.context, _opened.call = Context(patiently(partial(open_storage, location, create=False))), call
    context: Context = _opened.context
    if context.ledger.refresh().commits[begun.number - 1 : begun.number] != [begun]:
        raise StoreError(f"a Dask worker finds another store at {location}")
    try:
        return rehearse(context, next(entry for entry in begun.entries if isinstance(entry, e.Started)), since)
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
    context: Context, scheduler: Scheduler, rehearse: Rehearse, beginnings: Iterable[Callable[[int], e.Commit | None]]
) -> Iterator[Iterator[Turn]]:
    """Each beginning commits the start of an attempt, a little ahead of its turn."""
    waiting: deque[Turn] = deque()
    task = partial(on_worker, secrets.token_hex(8), context.storage.location, rehearse)

    def begin(client: Client, beginning: Callable[[int], e.Commit | None], since: int) -> Turn:
        begun = beginning(since)
        assert begun
        return Turn(begun, since, client.submit(task, begun, since, pure=False))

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
            abandoned = [entry for turn in waiting for entry in turn.begun.entries if isinstance(entry, e.Started)]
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


def deliver(context: Context, contract: Contract, delivery: Delivery, version: str | None, since: int) -> e.Commit:
    def intent(state: State, batch: str, name: str, retained: str) -> e.Started:
        return attempts.start(state, batch, name, "ingest", retained)

    return ingest.receive(context, contract, *delivery, None, version, intent, since)


def judge(context: Context, contract: Contract, turn: Turn, *, follows_current: bool) -> Outcome:
    def prepared() -> tuple[e.Reading | None, Rehearsed]:
        reading, part = awaited(turn)
        return reading, Rehearsed(contract, part)

    return ingest.process(context, turn.begun, contract, turn.since, follows_current=follows_current, prepared=prepared)


def ingest_all(
    context: Context, scheduler: Scheduler, contract: Contract, deliveries: Sequence[Delivery], version: str | None
) -> Iterator[Outcome]:
    beginnings = (partial(deliver, context, contract, delivery, version) for delivery in deliveries)
    with turns(context, scheduler, rehearse_delivery, beginnings) as ready:
        for turn, (path, control) in zip(ready, deliveries, strict=True):
            try:
                outcome = judge(context, contract, turn, follows_current=version is None)
            except (Overtaken, Damaged):  # perhaps by a sweep or a new version; if not, this will say so again
                outcome = ingest.ingest(context, contract, path, control, version=version)
            outcome.file = ingest.file_name(path)
            yield outcome


def fill(context: Context, scheduler: Scheduler, contract: Contract, version: str, *, reread: bool) -> int:
    """Bring batches into a version, and return the new receipts. Any that cannot be brought are left to `replay`."""
    context.ledger.refresh()
    replay.open_version(context, contract, version, reread=reread)
    feed = context.state.feeds[contract.name]
    retained = feed.versions[version].declared.contract
    # One that is partly filled has had its reading, and is quickly finished.
    due = [a for a in feed.missing(feed.versions[version]) if a.number not in feed.versions[version].filled]
    due = [a for a in due if a.batch not in context.state.purged]

    def begin(admission: e.Admitted, since: int) -> e.Commit | None:
        return context.ledger.commit(
            lambda s: [attempts.start(s, admission.batch, version, "replay", retained)], since=since
        )

    def decide(admission: e.Admitted, attempt: str, rehearsal: Rehearsal, since: int, _: State) -> list[e.AnyEntry]:
        settler = Settler(context, feed.fork(), version, since, Rehearsed(contract, rehearsal.part))
        if admission.number not in settler.feed.active or admission.number in settler.version.filled:
            return [e.Ended(attempt=attempt, outcome="duplicate")]
        filled = replay.bring(settler, admission, attempt, reading=rehearsal.reading)
        return [*filled, e.Ended(attempt=attempt, outcome="applied")]

    gained = 0
    with turns(context, scheduler, rehearse_replay, (partial(begin, admission) for admission in due)) as ready:
        for turn, admission in zip(ready, due, strict=True):
            with suppress(replay.Unfit, Overtaken, Damaged), attempts.running(context, turn.begun) as started:
                decision = partial(decide, admission, started.attempt, awaited(turn), turn.since)
                commit = context.ledger.commit(decision, since=turn.since, watch=lambda _: feed.changed)
                if commit and isinstance(own := commit.entries[0], e.Filled):
                    gained += own.parts[0].counts.accepted
    return gained

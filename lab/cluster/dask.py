"""Many batches over Dask, with the very results that one process would give.

Workers fetch, retain, read and compare the batches side by side. The caller commits the start of each attempt, and
later its decision, in the order given.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import NamedTuple

from distributed import Future

from lab.cluster import speculation
from lab.cluster.speculation import ReusingInterpreter, SpeculatedCase, Speculation
from lab.cluster.workers import Workers
from lab.errors import Damaged, LabError, Overtaken, StoreError
from lab.feeds.contract import Contract
from lab.pipeline import ingest
from lab.pipeline.context import Context
from lab.pipeline.intake import attempts
from lab.pipeline.intake.receive import Delivery, Retained, receive, retain, unless_unfinished
from lab.pipeline.results.outcome import Outcome
from lab.pipeline.settling import replay
from lab.scheduler import Scheduler, connected
from lab.store import entries as e


class FetchedDelivery(NamedTuple):
    """A delivery whose attempt has not started. A worker is retaining it, unless it is on the caller's machine."""

    place: int
    since: int  # its files are written from this commit on
    retained: Future[Retained | None] | None


class Turn(NamedTuple):
    """A started attempt that workers are reading and comparing."""

    place: int
    since: int
    started: e.Started
    read: Future[Speculation | None]
    compared: Future[Speculation | None]


@contextmanager
def turns(context: Context, workers: Workers) -> Iterator[deque[Turn]]:
    """Attempts in order. Those still waiting when the block ends are recorded as failed."""
    waiting: deque[Turn] = deque()
    try:
        yield waiting
    finally:
        attempts.fail(context, [turn.started for turn in waiting], "Abandoned")
        workers.cancel([future for turn in waiting for future in (turn.read, turn.compared)])


class Fanout:
    """One call's deliveries. Each is an arrival, then a turn, then an outcome."""

    def __init__(
        self,
        context: Context,
        workers: Workers,
        contract: Contract,
        deliveries: Sequence[Delivery],
        version: str | None,
    ) -> None:
        self.context, self.workers = context, workers
        self.contract, self.deliveries, self.version = contract, deliveries, version

    def outcomes(self) -> Iterator[Outcome]:
        arrivals, places = deque[FetchedDelivery](), deque(range(len(self.deliveries)))
        with turns(self.context, self.workers) as waiting:
            while places or arrivals or waiting:
                for _ in range(min(len(places), self.workers.room() - len(arrivals) - len(waiting)) if places else 0):
                    arrivals.append(self.fetch(places.popleft()))
                if arrivals and self._can_start(arrivals[0], waiting):
                    yield from self._admit(arrivals.popleft(), waiting)
                elif waiting:
                    yield from self.finish(waiting.popleft())

    def fetch(self, place: int) -> FetchedDelivery:
        delivery = self.deliveries[place]
        retained = self.workers.submit(place, retain, self.contract, delivery) if delivery.remote else None
        return FetchedDelivery(place, self.context.state.head, retained)

    def start(self, arrival: FetchedDelivery, earlier: Sequence[Turn]) -> Turn:
        place, since, retained = arrival
        kept = self.workers.result(retained) if retained else None
        with self.context.ledger.writing(since):
            started = receive(self.context, self.contract, self.deliveries[place], self.version, "start", kept)
        assert isinstance(started, e.Started)
        try:
            read = self.workers.submit(place, speculation.read, started)
            compared = self.workers.submit(place, speculation.compare, started, read, [turn.read for turn in earlier])
        except StoreError:
            attempts.fail(self.context, [started], "Abandoned")
            raise
        return Turn(place, since, started, read, compared)

    def finish(self, turn: Turn) -> Iterator[Outcome]:
        context, contract = self.context, self.contract
        try:
            with context.ledger.writing(turn.since), attempts.running(context, turn.started):
                done = self.workers.result(turn.compared) or Speculation()
                interpreter = ReusingInterpreter(context, contract, done)
                case = SpeculatedCase(context, turn.started, contract, interpreter, done.reading, self.version is None)
                outcome = ingest.judge(case)
        except (Overtaken, Damaged):  # perhaps by a sweep or a new version; if not, this will say so again
            yield from self._alone(turn.place)
        else:
            outcome.file = self.deliveries[turn.place].name
            yield outcome

    def _can_start(self, arrival: FetchedDelivery, waiting: deque[Turn]) -> bool:
        """Starting comes first, as it gives the workers more to do; but a finished turn does not wait for a fetch."""
        if arrival.retained is None or not waiting:
            return True
        if not (arrival.retained.done() or waiting[0].compared.done()):
            self.workers.wait_for_one([arrival.retained, waiting[0].compared])
        return bool(arrival.retained.done())

    def _admit(self, arrival: FetchedDelivery, waiting: deque[Turn]) -> Iterator[Outcome]:
        """Whatever keeps a delivery from starting, those before it are finished first, as in one process."""
        try:
            with unless_unfinished(self.deliveries[arrival.place]):
                waiting.append(self.start(arrival, waiting))
        except (LabError, OSError) as error:
            if isinstance(error, StoreError) and not isinstance(error, Damaged):
                raise
            while waiting:
                yield from self.finish(waiting.popleft())
            if not isinstance(error, Overtaken | Damaged):
                raise
            yield from self._alone(arrival.place)

    def _alone(self, place: int) -> Iterator[Outcome]:
        return ingest.ingest_all(self.context, self.contract, [self.deliveries[place]], self.version)


def ingest_all(
    context: Context, scheduler: Scheduler, contract: Contract, deliveries: Sequence[Delivery], version: str | None
) -> Iterator[Outcome]:
    with connected(scheduler) as client:
        yield from Fanout(context, Workers(context, client), contract, deliveries, version).outcomes()


def fill(context: Context, scheduler: Scheduler, contract: Contract, version: str, *, reread: bool) -> int:
    """Bring batches into a version, and return the new receipts. Any that cannot be brought are left to `replay`."""
    replay.open_version(context, contract, version, reread=reread)
    feed = context.state.feeds[contract.name]
    # One that is partly filled has had its reading, and is quickly finished.
    due = [a for a in feed.missing(feed.versions[version]) if a.number not in feed.versions[version].filled]
    due = [a for a in due if a.batch not in context.state.purged]
    places, gained = deque(range(len(due))), 0
    with connected(scheduler) as client, turns(context, workers := Workers(context, client)) as waiting:
        while places or waiting:
            for _ in range(min(len(places), workers.room() - len(waiting))):
                place, since = places.popleft(), context.state.head
                started = context.storage.persist(partial(replay.begin, context, feed, version, due[place]))
                future = workers.submit(place, speculation.replay, started)
                waiting.append(Turn(place, since, started, future, future))
            turn = waiting.popleft()
            with (
                suppress(replay.Unfit, Overtaken, Damaged),
                context.ledger.writing(turn.since),
                attempts.running(context, turn.started),
            ):
                done = workers.result(turn.compared) or Speculation()
                interpreter = ReusingInterpreter(context, contract, done)
                gained += replay.fill(context, turn.started, due[turn.place], done.reading, interpreter)
    return gained

"""Recoverable admission: artifact, then job and notification intent, then a message, then a worker.

Any step may be repeated. A worker acknowledges only after its commit, and a worker that outlived its lease is
stopped by the same constraint that stops any other loser of a race.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import timedelta
from functools import partial

from lab.errors import LabError
from lab.feeds.contract import Contract
from lab.pipeline import ingest, telemetry
from lab.pipeline.context import Context
from lab.pipeline.display import Shown
from lab.pipeline.intake import attempts
from lab.pipeline.intake.receive import Delivery, job, receive
from lab.pipeline.results import outcome
from lab.pipeline.results.outcome import Outcome
from lab.pipeline.upkeep import retention
from lab.store import entries as e
from lab.store.queue import Queue
from lab.store.state import State

OVERDUE = timedelta(minutes=5)


@dataclass(repr=False)
class Submission(Shown):
    batch: str
    work: str


@dataclass(repr=False)
class Recovery(Shown):
    notified: list[str]
    orphans: int


def submit(context: Context, contract: Contract, delivery: Delivery) -> Submission:
    """Once this returns, the delivery will be processed, whatever is lost afterwards."""
    queued = context.storage.persist(lambda: receive(context, contract, delivery, None, "queue"))
    assert isinstance(queued, e.Queued)
    return Submission(queued.batch, queued.work)


def notify(context: Context, queue: Queue, items: list[str]) -> list[str]:
    for work in items:
        queue.send(work)
    context.ledger.record(*(e.Dispatched(work=work) for work in items))
    return items


def unsent(context: Context) -> list[str]:
    return [work for work, job in context.ledger.refresh().jobs.items() if not (job.done or job.dispatched_at)]


def perform(context: Context, work: str) -> Outcome:
    if work not in context.state.jobs:
        raise LabError(f"the ledger has no job {work!r}")
    queued = context.state.jobs[work].queued
    if not context.state.jobs[work].done:
        case = ingest.reopen(context, queued, "work", work=work)
        with attempts.running(context, case.started):
            return ingest.judge(case)

    def repeat(state: State) -> list[e.AnyEntry]:
        started = attempts.following(state, queued.batch, queued.version, "notification", queued.contract)
        return [started, e.Ended(attempt=started.attempt, outcome="repeated notification")]

    context.ledger.commit(repeat)
    batch = context.state.batches[queued.batch]
    if batch.counts and batch.status in e.APPLIED:
        return outcome.repeated(batch, "duplicate", batch.counts.repeating(batch.counts.accepted), context.state.head)
    return outcome.standing(context, batch)


def work(context: Context, queue: Queue) -> Iterator[Outcome]:
    """Take messages until none is waiting. A job that fails is given back and stops no other; its error is last."""
    failures: dict[str, LabError] = {}
    while message := queue.receive():
        try:
            result = context.storage.persist(partial(perform, context, message.work))
        except LabError as error:
            queue.fail(message)
            failures[message.work] = error
        else:
            queue.acknowledge(message)
            failures.pop(message.work, None)
            yield result
    if failures:
        raise next(iter(failures.values()))


def recover(context: Context, queue: Queue, older_than: timedelta = OVERDUE) -> Recovery:
    """Notify again for unfinished jobs, and make jobs of the deliveries whose direct ingestion was interrupted."""
    cutoff = context.ledger.clock() - older_than

    def adopt(state: State) -> list[e.AnyEntry]:
        owed = {job.queued.batch for job in state.jobs.values() if not job.done}
        waiting = (b for b in state.batches.values() if b.status == "received" and not b.purged and b.id not in owed)
        last = (batch.attempts[-1] for batch in waiting if batch.attempts)
        stalled = (attempt.started for attempt in last if attempt.started_at <= cutoff)
        return [job(s.batch, s.version, s.contract) for s in stalled]

    context.ledger.commit(adopt)
    jobs = context.state.jobs
    owed = {job.queued.batch for job in jobs.values() if not job.done}
    overdue = (a for a in context.state.attempts.values() if not a.outcome and a.started_at <= cutoff)
    telemetry.abandoned(context, (attempt for attempt in overdue if attempt.started.batch not in owed))
    late = [work for work, job in jobs.items() if not job.done and (job.dispatched_at or cutoff) <= cutoff]
    return Recovery(notify(context, queue, late), retention.orphans(context).height)

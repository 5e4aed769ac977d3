"""The ledger's commits as OpenLineage run events. An attempt is a run, whose id any process can work out."""

import os
from collections.abc import Iterable, Iterator
from datetime import datetime
from functools import cache, partial

from openlineage.client import OpenLineageClient
from openlineage.client.event_v2 import InputDataset, Job, OutputDataset, Run, RunEvent, RunState
from openlineage.client.facet_v2 import RunFacet, error_message_run, tags_run
from openlineage.client.uuid import generate_static_uuid

from lab.pipeline.context import Context
from lab.pipeline.telemetry import datasets
from lab.pipeline.telemetry.datasets import PRODUCER
from lab.pipeline.telemetry.sender import GRACE_S, BackgroundSender
from lab.store import entries as e
from lab.store.state import Attempt, State

new_event = partial(RunEvent, producer=PRODUCER)


@cache
def connection(pid: int) -> tuple[OpenLineageClient, BackgroundSender]:
    """One for each process, as a fork has none of its parent's threads."""
    client = OpenLineageClient()
    return client, BackgroundSender("OpenLineage", partial(client.close, GRACE_S))


def emit(made: Iterable[RunEvent]) -> None:
    client, sender = connection(os.getpid())
    for event in made:
        sender.send(partial(client.emit, event))


def events(context: Context, commit: e.Commit) -> Iterator[RunEvent]:
    state = context.state
    for entry in commit.entries:
        match entry:
            case e.Started():
                yield of_attempt(context, state.attempts[entry.attempt], RunState.START, commit.at)
            case e.Decided() | e.Ended():
                yield from _ending(context, commit, entry)
            case e.Calculated():
                yield from _at_once(commit, entry.name, {"result": entry.id}, *datasets.calculated(context, entry))
            case e.Withdrawn() if entry is commit.entries[0] and not any(map(_ends, commit.entries)):
                changed = datasets.of_versions(context, entry.feed, state.feeds[entry.feed].versions, commit)
                yield from _at_once(commit, f"{entry.feed}.withdraw", {"batch": entry.batch}, [], changed)


def aborted(context: Context, attempts: Iterable[Attempt]) -> Iterator[RunEvent]:
    for attempt in attempts:
        if closed_by(context.state, attempt) is None:
            yield of_attempt(context, attempt, RunState.ABORT, context.ledger.clock())


def closed_by(state: State, attempt: Attempt) -> int | None:
    """The commit after which an attempt has nothing left to do: a later one did its work, or its batch was discarded.

    The mere start of another attempt proves nothing, as two may race and the older one may win.
    """
    mine, seen = attempt.started, False
    siblings = state.batches[mine.batch].attempts
    later = {a.started.attempt for a in siblings[siblings.index(attempt) + 1 :] if _takes_over(a.started, mine)}
    if not later and not state.batches[mine.batch].retired:
        return None
    for commit, entry in state.log(e.Entry):
        seen = seen or entry is mine
        if seen and isinstance(entry, e.Decided | e.Ended):
            outcome = entry.status if isinstance(entry, e.Decided) else entry.outcome
            discards = isinstance(entry, e.Decided) and (entry.batch, outcome) == (mine.batch, "discarded")
            if discards or (entry.attempt in later and not outcome.startswith("failed")):
                return commit.number
    return None


def _takes_over(later: e.Started, earlier: e.Started) -> bool:
    """A replay belongs to one version. Any other attempt follows the feed's current version, which may have changed."""
    return later.version == earlier.version or "replay" not in (later.operation, earlier.operation)


def _ends(entry: e.Entry) -> bool:
    return isinstance(entry, e.Decided | e.Ended)


def _ending(context: Context, commit: e.Commit, entry: e.Decided | e.Ended) -> Iterator[RunEvent]:
    state = context.state
    ended = state.attempts.get(entry.attempt or "")
    batch = entry.batch if isinstance(entry, e.Decided) else state.attempts[entry.attempt].started.batch
    for other in state.batches[batch].attempts:
        if other.outcome is None and closed_by(state, other) == commit.number:
            yield of_attempt(context, other, RunState.ABORT, commit.at)
    if ended is None:
        return
    changed = dict.fromkeys(filled.version for filled in commit.entries if isinstance(filled, e.Filled))
    if not changed and closed_by(state, ended) is not None:
        return  # it was slow, not dead, and has been closed already
    kind = RunState.FAIL if (ended.outcome or "").startswith("failed") else RunState.COMPLETE
    event = of_attempt(context, ended, kind, commit.at, entry if isinstance(entry, e.Decided) else None)
    event.outputs = datasets.of_versions(context, state.batches[batch].feed.name, changed, commit)
    yield event


def of_attempt(
    context: Context, attempt: Attempt, kind: RunState, at: datetime, decision: e.Decided | None = None
) -> RunEvent:
    started = attempt.started
    tags = {"batch": started.batch, "attempt": started.attempt, "output_version": started.version}
    tags["operation"] = started.operation
    if attempt.outcome and kind != RunState.START:
        tags["outcome"] = attempt.outcome
    run = _run(attempt.started_at, started.attempt, tags, failed=kind == RunState.FAIL)
    job = Job(datasets.namespace(), f"{context.state.batches[started.batch].feed.name}.{started.version}")
    inputs = [datasets.delivery(context, started, decision)]
    return new_event(eventType=kind, eventTime=at.isoformat(), run=run, job=job, inputs=inputs)


def _at_once(
    commit: e.Commit, name: str, tags: dict[str, str], inputs: list[InputDataset], outputs: list[OutputDataset]
) -> Iterator[RunEvent]:
    """Work that the ledger knows only once it is done."""
    run, job = _run(commit.at, f"{name} {commit.number}", tags), Job(datasets.namespace(), name)
    for kind, made in ((RunState.START, []), (RunState.COMPLETE, outputs)):
        yield new_event(eventType=kind, eventTime=commit.at.isoformat(), run=run, job=job, inputs=inputs, outputs=made)


def _run(started_at: datetime, name: str, tags: dict[str, str], *, failed: bool = False) -> Run:
    fields = [tags_run.TagsRunFacetFields(key, value, "LAB") for key, value in tags.items()]
    facets: dict[str, RunFacet] = {"tags": tags_run.TagsRunFacet(fields, producer=PRODUCER)}
    if failed:
        facets["errorMessage"] = error_message_run.ErrorMessageRunFacet(tags["outcome"], "python", producer=PRODUCER)
    return Run(str(generate_static_uuid(started_at, name.encode())), facets)

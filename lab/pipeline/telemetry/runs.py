"""The ledger's commits as OpenLineage run events. An attempt is a run, whose id any process can work out."""

import os
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from functools import cache, partial

from openlineage.client import OpenLineageClient
from openlineage.client.event_v2 import InputDataset, Job, OutputDataset, Run, RunEvent, RunState
from openlineage.client.facet_v2 import RunFacet, error_message_run, tags_run
from openlineage.client.uuid import generate_static_uuid

from lab.pipeline.context import Context
from lab.pipeline.telemetry import datasets
from lab.pipeline.telemetry.sender import GRACE_S, BackgroundSender
from lab.store import entries as e
from lab.store.state import Attempt, State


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
                feed = state.feeds[entry.feed]
                changed = [out for name in feed.versions for out in datasets.version(context, feed.name, name, commit)]
                yield from _at_once(commit, f"{feed.name}.withdraw", {"batch": entry.batch}, [], changed)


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
    for commit in state.commits:
        for entry in commit.entries:
            seen = seen or entry is mine
            if not (seen and isinstance(entry, e.Decided | e.Ended)):
                continue
            if isinstance(entry, e.Decided) and (entry.batch, entry.status) == (mine.batch, "discarded"):
                return commit.number
            if entry.attempt in later and not (isinstance(entry, e.Ended) and entry.outcome.startswith("failed")):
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
    started, feed = ended.started, state.batches[batch].received.feed
    changed = dict.fromkeys(filled.version for filled in commit.entries if isinstance(filled, e.Filled))
    if not changed and closed_by(state, ended) is not None:
        return  # it was slow, not dead, and has been closed already
    outputs = [output for name in changed for output in datasets.version(context, feed, name, commit)]
    kind = RunState.FAIL if (ended.outcome or "").startswith("failed") else RunState.COMPLETE
    judged = datasets.delivery(context, started, entry if isinstance(entry, e.Decided) else None)
    yield of_attempt(context, ended, kind, commit.at, judged, outputs)


def of_attempt(
    context: Context,
    attempt: Attempt,
    kind: RunState,
    at: datetime,
    judged: InputDataset | None = None,
    outputs: Sequence[OutputDataset] = (),
) -> RunEvent:
    started = attempt.started
    tags = {"batch": started.batch, "attempt": started.attempt, "output_version": started.version}
    tags["operation"] = started.operation
    if attempt.outcome and kind != RunState.START:
        tags["outcome"] = attempt.outcome
    job = f"{context.state.batches[started.batch].received.feed}.{started.version}"
    inputs = [judged or datasets.delivery(context, started, None)]
    return _event(kind, at, job, _run_id(attempt.started_at, started.attempt), tags, inputs, outputs)


def _at_once(
    commit: e.Commit, job: str, tags: dict[str, str], inputs: Sequence[InputDataset], outputs: Sequence[OutputDataset]
) -> Iterator[RunEvent]:
    """Work that the ledger knows only once it is done."""
    run = _run_id(commit.at, f"{job} {commit.number}")
    yield _event(RunState.START, commit.at, job, run, tags, inputs, [])
    yield _event(RunState.COMPLETE, commit.at, job, run, tags, inputs, outputs)


def _run_id(started_at: datetime, name: str) -> str:
    return str(generate_static_uuid(started_at, name.encode()))


def _event(
    kind: RunState,
    at: datetime,
    job: str,
    run: str,
    tags: dict[str, str],
    inputs: Sequence[InputDataset],
    outputs: Sequence[OutputDataset],
) -> RunEvent:
    fields = [tags_run.TagsRunFacetFields(key, value, "LAB") for key, value in tags.items()]
    facets: dict[str, RunFacet] = {"tags": tags_run.TagsRunFacet(fields, producer=datasets.PRODUCER)}
    if kind == RunState.FAIL:
        error = error_message_run.ErrorMessageRunFacet(tags["outcome"], "python", producer=datasets.PRODUCER)
        facets["errorMessage"] = error
    return RunEvent(
        eventType=kind,
        eventTime=at.isoformat(),
        run=Run(run, facets),
        job=Job(datasets.namespace(), job),
        inputs=list(inputs),
        outputs=list(outputs),
        producer=datasets.PRODUCER,
    )

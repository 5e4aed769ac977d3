"""Receive, validate, apply. The first two commit by themselves, so a refused batch keeps its evidence."""

import hashlib
from collections.abc import Callable
from pathlib import Path

from msgspec.structs import replace

from lab.errors import ContractError, LabError
from lab.feeds.contract import Contract
from lab.pipeline import attempts, telemetry, versions
from lab.pipeline.arrival import Delivery
from lab.pipeline.context import Context
from lab.pipeline.decide import Authority, Case, require_supersedable, standing
from lab.pipeline.validate import validate
from lab.pipeline.verdicts import Outcome, checks_of, outcome_of, standing_outcome
from lab.pipeline.withdraw import require_authority
from lab.store import entries as e
from lab.store.findings import Control
from lab.store.hashing import sha256_of
from lab.store.state import Feed, State

# Says what else to commit with a delivery, given the state, the batch, its version and its retained contract.
Intent = Callable[[State, str, str, str], e.Started | e.Queued]


def file_name(path: Path) -> str:
    return path.name.encode(errors="replace").decode()


def batch_for(state: State, feed: str, artifact: str, control: Control | None) -> str:
    """The same bytes are the same batch, unless a control file gives them a new date or sequence."""
    stated = (control.business_date, control.sequence) if control else (None, None)
    for batch in reversed(state.deliveries.get((feed, artifact), ())):
        theirs = batch.received.control or Control()
        if stated[0] in (None, theirs.business_date) and stated[1] in (None, theirs.sequence):
            return batch.id
    return hashlib.sha256(f"{feed}\n{artifact}\n{stated[0]}\n{stated[1]}".encode()).hexdigest()[:16]


def left_behind(state: State, feed: Feed, delivery: Delivery) -> bool:
    """Whether a file in a folder is only still there: unchanged, though its batch was closed or has been replaced."""
    batch = feed.last_under.get(file_name(delivery.path))
    if batch is None or batch.status in e.UNAPPLIED or standing(feed, batch.id):
        return False
    return batch_for(state, feed.name, sha256_of(delivery.path), delivery.control) == batch.id


def still_corrects(state: State, name: str) -> str | None:
    """What a waiting correction supersedes. Were that lost when its file came again, both batches would count."""
    batch = state.batches.get(name)
    if batch is None or batch.status not in ("received", "held"):
        return None
    asked = [attempt.started.supersedes for attempt in batch.attempts[-1:]]
    asked += [job.queued.supersedes for job in state.jobs.values() if job.queued.batch == name and not job.done]
    return next((old for old in asked if old and state.feeds[batch.received.feed].admission_of(old)), None)


def require_distinct(state: State, feed: str) -> None:
    """A slip of the shift key would start a second feed, which SQL could not tell from the first."""
    for other in state.feeds:
        if other != feed and other.lower() == feed.lower():
            raise ContractError(f"the store has a feed {other}, and {feed} differs only in case. Nothing was changed.")


@telemetry.stage("receive")
def receive(
    context: Context,
    contract: Contract,
    path: Path,
    control: Control | None,
    supersedes: str | None,
    version: str | None,
    intent: Intent,
    since: int,
) -> e.Commit:
    """Retain a file, then commit its batch together with the intent to process it."""
    name = versions.target(context, context.state.feeds.get(contract.name), contract, version)

    def identify(state: State) -> str:
        require_distinct(state, contract.name)
        earlier = state.deliveries.get((contract.name, artifact), ())
        batch = batch_for(state, contract.name, artifact, control)
        if batch not in state.batches and earlier and all(b.purged for b in earlier):
            batch = earlier[-1].id  # a new date does not bring purged bytes back
        if supersedes == batch:
            raise LabError(f"{path.name} is batch {batch} itself, so it cannot supersede it. Nothing was changed.")
        if supersedes:
            repeated = batch in state.batches and standing(state.feeds[contract.name], batch)
            if not (repeated and state.batch(supersedes).retired):
                require_supersedable(state, contract.name, supersedes)
        return batch

    with context.files.staged(path) as (scratch, artifact):
        size_bytes = scratch.stat().st_size
        if identify(context.state) not in context.state.purged:
            context.files.keep(scratch, artifact)
    retained = context.retain(contract)

    def decide(state: State) -> list[e.AnyEntry]:
        batch = identify(state)
        corrected = supersedes or still_corrects(state, batch)
        entries: list[e.AnyEntry] = [replace(intent(state, batch, name, retained), supersedes=corrected)]
        if (known := state.batches.get(batch)) is None:
            file = file_name(path)
            new = e.Received(batch=batch, feed=contract.name, artifact=artifact, size_bytes=size_bytes, file=file)
            entries.insert(0, replace(new, control=control))
        elif control not in (None, known.received.control) and not known.purged:
            old = known.received.control or Control()
            if control and not state.feeds[contract.name].admission_of(batch):
                restated = replace(control, business_date=old.business_date, sequence=old.sequence)
                entries.insert(0, replace(known.received, control=restated))
        if known and state.feeds[contract.name].last_under.get(file_name(path)) is not known:
            entries.insert(0, e.Redelivered(batch=batch, file=file_name(path)))
        return entries

    commit = context.ledger.commit(decide, since=since)
    if context.state.condemned.get(artifact, [0])[-1] > since:
        context.storage.delete_condemned()  # a purge came between the check above and the copy
    assert commit
    return commit


def process(
    context: Context,
    begun: e.Commit | None,
    contract: Contract,
    since: int,
    *,
    authority: Authority | None = None,
    follows_current: bool = False,
    prepared: Callable[[], tuple[e.Reading | None, versions.Interpreter]] | None = None,
) -> Outcome:
    """Carry a started attempt through to its decision. `prepared` gives work done elsewhere, or raises its failure."""
    with attempts.running(context, begun) as started:
        batch = context.state.batches[started.batch]
        reading, interpreter = prepared() if prepared else (None, versions.Interpreter(contract))
        if not (reading or batch.purged or standing(context.state.feeds[contract.name], batch.id)):
            reading = validate(context, batch, contract, since, interpreter.foresee)
        case = Case(context, started, contract, interpreter, reading, authority or Authority(), follows_current, since)
        with telemetry.stage("apply"):
            commit = context.ledger.commit(case.decide, since=since, watch=case.watch)
    assert commit
    return outcome_of(context, started, commit)


def ingest(
    context: Context,
    contract: Contract,
    path: Path,
    control: Control | None = None,
    supersedes: str | None = None,
    version: str | None = None,
) -> Outcome:
    def intent(state: State, batch: str, name: str, retained: str) -> e.Started:
        return attempts.start(state, batch, name, "ingest", retained, supersedes)

    def run(since: int) -> Outcome:
        begun = receive(context, contract, path, control, supersedes, version, intent, since)
        return process(context, begun, contract, since, follows_current=version is None)

    with telemetry.stage("ingest", feed=contract.name):
        outcome = context.storage.persist(run)
    outcome.file = file_name(path)
    return outcome


def resume(
    context: Context, earlier: e.Started | e.Queued, operation: str, authority: Authority | None, since: int
) -> Outcome:
    """A new attempt at a retained batch, in the current version and with the settings that it came with."""
    batch = context.state.batches[earlier.batch]
    feed, contract = context.state.feeds[batch.received.feed], context.contract(earlier.contract)
    version, retained = earlier.version, earlier.contract
    if feed.current:
        version = feed.current
        if feed.version().declared.fingerprint != versions.fingerprint(contract):
            contract = versions.with_settings(context.contract(feed.version().declared.contract), contract)
            retained = context.retain(contract)
    reading = None
    if operation == "release" and batch.decision and batch.decision.reading:
        reading = context.state.readings[batch.decision.reading]
        reading = reading if reading.contract == retained else None

    def begin(state: State) -> list[e.AnyEntry]:
        started = attempts.start(state, batch.id, version, operation, retained, earlier.supersedes)
        return [replace(started, work=earlier.work)]

    begun = context.ledger.commit(begin, since=since)

    def prepared() -> tuple[e.Reading | None, versions.Interpreter]:
        return reading, versions.Interpreter(contract)

    return process(context, begun, contract, since, authority=authority, follows_current=True, prepared=prepared)


def release(context: Context, name: str, actor: str, reason: str, overlap: e.Overlap | None) -> Outcome:
    require_authority(actor, reason)

    def run(since: int) -> Outcome:
        state = context.state
        batch = state.batch(name)
        decision = batch.decision
        if batch.status != "held" or batch.purged or not (decision and decision.attempt and decision.reading):
            return standing_outcome(context, batch, releasing=True)
        checks = checks_of(state, decision)
        authority = Authority(actor, reason, frozenset(c.rule for c in checks if c.action == "hold"), overlap)
        return resume(context, state.attempts[decision.attempt].started, "release", authority, since)

    return context.storage.persist(run)


def retry(context: Context, name: str, actor: str, reason: str) -> Outcome:
    require_authority(actor, reason)

    def run(since: int) -> Outcome:
        batch = context.state.batch(name)
        tried = [a.started for a in batch.attempts if a.started.operation != "replay"]
        queued = [job.queued for job in context.state.jobs.values() if job.queued.batch == name]
        return resume(context, tried[-1] if tried else queued[-1], "retry", Authority(actor, reason), since)

    return context.storage.persist(run)

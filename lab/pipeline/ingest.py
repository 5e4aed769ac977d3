"""Receive, validate, decide. The first two commit by themselves, so a refused batch keeps its evidence."""

from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import closing
from functools import partial
from itertools import groupby, islice

from lab import thresholds
from lab.errors import Refused
from lab.feeds.contract import Contract
from lab.pipeline import telemetry
from lab.pipeline.context import Context
from lab.pipeline.intake import attempts
from lab.pipeline.intake.receive import Delivery, receive, to_supersede, unless_unfinished
from lab.pipeline.intake.validate import committed, read_artifact, validate
from lab.pipeline.results import outcome
from lab.pipeline.results.outcome import Outcome
from lab.pipeline.settling import versions
from lab.pipeline.settling.decide import Case
from lab.pipeline.settling.withdraw import Authority, discarding
from lab.pipeline.upkeep import merge, retention
from lab.store import entries as e
from lab.store.state import WAITING, Batch, State
from lab.threads import in_threads
from lab.wording import counted

ReadAhead = tuple[versions.Interpreter, e.Reading]  # a reading that is not committed yet, and what has totalled it


def ingest(
    context: Context,
    contract: Contract,
    delivery: Delivery,
    version: str | None = None,
    begun: e.Started | None = None,
    ahead: ReadAhead | None = None,
) -> Outcome:
    """If an attempt at this delivery has `begun`, that is the first try."""
    unused = [begun] if begun else []

    def run() -> Outcome:
        started = unused.pop() if unused else receive(context, contract, delivery, version, "start")
        assert isinstance(started, e.Started)
        with attempts.running(context, started):
            interpreter = ahead[0] if ahead else versions.Interpreter(contract)
            case = Case(context, started, contract, interpreter, follows_current=version is None)
            case.reading = committed(context, ahead[1]) if ahead else None
            return judge(case)

    with telemetry.stage("ingest", feed=contract.name):
        result = context.storage.persist(run)
    result.file = delivery.name
    return result


def ingest_all(
    context: Context, contract: Contract, deliveries: Iterable[Delivery], version: str | None
) -> Iterator[Outcome]:
    """Small files go in groups. Whatever stops a group, its files then go one by one, as large files do."""
    for are_small, run in groupby(deliveries, is_small):
        waiting, begun = deque(run), deque[e.Started]()
        try:
            while waiting:
                if are_small and len(waiting) >= thresholds.GROUP_FROM_FILES:
                    yield from in_groups(context, contract, waiting, begun, version)
                for _ in range(min(len(waiting), thresholds.GROUP_FILES)):
                    with unless_unfinished(delivery := waiting.popleft()):
                        yield ingest(context, contract, delivery, version, begun.popleft() if begun else None)
        finally:
            attempts.fail(context, begun, "Abandoned")


def is_small(delivery: Delivery) -> bool:
    is_plain = not (delivery.remote or delivery.supersedes) and delivery.frame is None and delivery.path.is_file()
    return is_plain and delivery.path.stat().st_size <= thresholds.GROUP_FILE_BYTES


def in_groups(
    context: Context, contract: Contract, waiting: deque[Delivery], begun: deque[e.Started], version: str | None
) -> Iterator[Outcome]:
    """Take the `waiting` deliveries until a group fails. Those that it has received by then have `begun`.

    A group is received in one transaction, so that its attempts are seen if it is killed, and decided in another.
    """
    with context.provisionally() as (trial, storage):
        trial.ledger.on_commit = telemetry.noted
        while group := list(islice(waiting, thresholds.GROUP_FILES)):
            try:
                started = [receive(trial, contract, delivery, version, "start") for delivery in group]
            except Exception:
                return
            # A batch that comes twice must be decided before it is received again. One that was killed may kill again.
            earlier = (attempt for each in started for attempt in trial.state.batches[each.batch].attempts[-2:-1])
            if not (all(attempt.outcome for attempt in earlier) and storage.keep()):
                return
            begun.extend(each for each in started if isinstance(each, e.Started))
            try:
                with closing(in_threads(partial(read_ahead, trial, contract), begun, by=4)) as readings:
                    taken = zip(group, begun, readings, strict=True)
                    outcomes = [ingest(trial, contract, each, version, start, ahead) for each, start, ahead in taken]
            except Exception:
                return
            if not storage.keep():
                return
            begun.clear()
            for result in outcomes:
                waiting.popleft()
                yield result


def read_ahead(context: Context, contract: Contract, started: e.Started) -> ReadAhead | None:
    batch, interpreter = context.state.batches[started.batch], versions.Interpreter(contract)
    if batch.purged or batch.done:
        return None
    with telemetry.stage("validate", feed=contract.name, batch=batch.id, attempt=started.attempt):
        return interpreter, read_artifact(context, batch, contract, interpreter.total_early)


def judge(case: Case) -> Outcome:
    """Carry a started attempt through to its decision."""
    context, batch = case.context, case.batch
    if not (case.reading or batch.purged or batch.done):
        expects_repeats = case.contract.policy.overlap == "duplicate" and batch.feed.in_force
        case.reading = validate(
            context, batch, case.contract, None if expects_repeats else case.interpreter.total_early
        )
    with telemetry.stage("apply"):
        commit = context.ledger.commit(case.decide, watch=case.watch)
    assert commit
    last = commit.entries[-1]
    if isinstance(last, e.Decided):
        result = outcome.decided(context, last, commit.number)
    else:
        assert isinstance(last, e.Ended)
        result = outcome.repeated(batch, last.outcome, case.repeated, commit.number)
    if batch.admission and (batch.copy_of or result.status == "duplicate"):
        result.notes += not_brought_back(batch.copy_of or batch, case.contract)
    if retention.catch_up(context, [batch.copy_of, *batch.superseded]) and batch.purged:
        result.notes.append("That batch was purged, so this copy of it has been purged too.")
    merge.catch_up(context, batch.feed, case.started.version)
    return result


def not_brought_back(original: Batch, contract: Contract) -> Iterator[str]:
    """A file that comes again may mean that values have gone back. Nothing in it says so."""
    if original.part and (replaced := original.part.counts.replaced) and not contract.changes.order:
        column = ", or name a column as `order` under [changes]" * (contract.mode == "changes")
        yield (
            f"{counted(replaced, 'of its records was', 'of its records were')} retired by later ones, and this "
            "brings none back. If the values have really gone back, deliver the file with a control file that gives "
            f"a new sequence{column}."
        )


def reopen(context: Context, request: e.Started | e.Queued, operation: str, **more: str | None) -> Case:
    """A new attempt at a retained batch, in the current version and with the settings that it came with."""
    feed, contract = context.state.batches[request.batch].feed, context.contract(request.contract)
    if feed.current and feed.version().declared.fingerprint != versions.fingerprint(contract):
        contract = versions.with_settings(context.contract(feed.version().declared.contract), contract)
    interpreter, version = versions.Interpreter(contract), feed.current or request.version
    started = attempts.begin(context, request.batch, version, operation, context.retain(contract), **more)
    return Case(context, started, contract, interpreter)


def release(
    context: Context, name: str, authority: Authority, overlap: e.Overlap | None = None, supersedes: str | None = None
) -> Outcome:
    """To supersede another batch may also mend a rejected one. Nothing is waived for that."""

    def run() -> Outcome:
        batch = context.state.batch(name)
        authority.require_undecided(batch)
        if batch.purged or not (batch.status == "held" or (supersedes and batch.status == "rejected")):
            return outcome.unreleased(context, batch)
        assert batch.decision and batch.decision.attempt and batch.judged
        shown, held, request = batch.judged, batch.holds, context.state.attempts[batch.decision.attempt].started
        old = to_supersede(context.state, batch.feed.name, name, supersedes)
        case = reopen(context, request, "release", supersedes=old)
        case.authority, case.overlap = authority, overlap
        case.waived = held - {"overlap"}  # which needs a choice
        case.reading = shown if shown.contract == case.started.contract else None
        with attempts.running(context, case.started):
            return judge(case)

    return context.storage.persist(run)


def retry(context: Context, name: str, authority: Authority) -> Outcome:
    def run() -> Outcome:
        batch = context.state.batch(name)
        authority.require_undecided(batch)
        if not batch.open:
            raise Refused(f"{batch.label} is {batch.status}. To apply it after all, deliver it again and release it.")
        assert batch.request
        case = reopen(context, batch.request, "retry")
        case.authority = authority
        with attempts.running(context, case.started):
            return judge(case)

    return context.storage.persist(run)


def discard(context: Context, name: str, authority: Authority) -> Outcome:
    def decide(state: State) -> list[e.AnyEntry]:
        batch = state.batch(name)
        authority.require_undecided(batch)
        if batch.status in WAITING:
            return [discarding(state, batch, authority.actor, authority.reason)]
        if batch.status != "discarded":
            raise Refused(f"batch {name} is {batch.status}; only one that is not applied can be discarded.")
        return []

    context.ledger.commit(decide)
    return outcome.standing(context, context.state.batches[name])

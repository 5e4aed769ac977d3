"""Filling an output version from the retained artifacts. Other versions are never touched."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

from lab.errors import ContractError, LabError, Refused
from lab.feeds.contract import Contract
from lab.pipeline import attempts, policy, versions
from lab.pipeline.context import Context
from lab.pipeline.display import Shown
from lab.pipeline.progress import progress
from lab.pipeline.settle import Settler
from lab.store import entries as e
from lab.store.state import State


class Unfit(Refused):
    """An applied batch that cannot be brought into another version."""


@dataclass(repr=False)
class Replay(Shown):
    output_version: str
    accepted: int = 0
    complete: bool = False
    current: bool = False
    reasons: list[str] = field(default_factory=list)


def bring(
    settler: Settler, admission: e.Admitted, attempt: str, limit: int | None = None, reading: e.Reading | None = None
) -> list[e.Filled]:
    """Entries that give an applied batch its receipts in a version. Holds were answered when it was applied."""
    source = settler.context.state.batches[admission.batch]
    subject = f"{source.received.file} (batch {source.id}) is not in {settler.version.name}"
    reading = None if source.purged else reading or settler.reading(admission)
    if reading is None:
        raise Unfit(f"{subject}: its records were purged.")
    if refusals := [check.message for check in reading.checks if check.action == "reject"]:
        raise Unfit(f"{subject}: {' '.join(refusals)}")
    settled = settler.settle(admission, reading)
    counts = settled.counts
    allowed = max(admission.set_aside, policy.allowance(settler.contract, counts.records))
    # The same reading can gain conflicts only through a withdrawal, which has already been decided.
    current = settler.feed.version().filled.get(admission.number)
    if current:
        allowed = max(allowed, current.parts[0].counts.invalid + current.parts[0].counts.conflicts)
    if counts.invalid + counts.conflicts > allowed:
        raise Unfit(
            f"{subject}: read this way it has {counts.invalid:,} invalid and {counts.conflicts:,} conflicting records, "
            f"and {allowed:,} may be set aside."
        )
    read_as = settler.context.contract(reading.contract)
    unchosen = not (read_as.key or settled.copy_of or admission.overlap) and read_as.policy.overlap == "hold"
    if unchosen and current and counts.duplicates > current.parts[0].counts.duplicates:
        raise Unfit(
            f"{subject}: read this way {counts.duplicates:,} of its records equal earlier ones, and with no key they "
            "may be repeats or new. Set overlap under [policy], and replay into a new version."
        )
    return [settler.fill(admission, settled, attempt, limit), *settler.restate(admission.number, grown=True)]


def open_version(context: Context, contract: Contract, name: str, *, reread: bool) -> None:
    """Bind a name to a contract, or confirm that it is bound to this one."""

    def decide(state: State) -> list[e.AnyEntry]:
        feed = state.feed(contract.name)
        if feed.version().declared.mode != contract.mode:
            raise ContractError(f"{feed.name} cannot change its mode; deliver the files to a feed of another name")
        if name not in feed.versions:
            return [versions.declare(context, contract, name, reread=reread)]
        declared = feed.versions[name].declared
        versions.require_same(context, declared, contract)
        bound = context.contract(declared.contract)
        if reread and not (declared.reread and (bound.file, bound.columns) == (contract.file, contract.columns)):
            raise ContractError(f"{name} was read with other settings. Nothing was changed. Reread into a new version.")
        return []

    context.storage.persist(lambda since: context.ledger.commit(decide, since=since))


def fill(context: Context, feed: str, version: str, number: int, limit: int | None, since: int) -> int:
    """One attempt to bring one admission into a version. Returns the number of new receipts."""
    state = context.state
    admission = state.feeds[feed].admissions[number - 1]
    contract = state.feeds[feed].versions[version].declared.contract
    begun = context.ledger.commit(
        lambda s: [attempts.start(s, admission.batch, version, "replay", contract)], since=since
    )
    with attempts.running(context, begun) as started:
        reading = Settler(context, state.feeds[feed].fork(), version, since).reading(admission, afresh=True)
        gained = 0

        def decide(state: State) -> list[e.AnyEntry]:
            nonlocal gained
            settler, gained = Settler(context, state.feeds[feed].fork(), version, since), 0
            if number not in settler.feed.active or settler.version.has(admission):
                return [e.Ended(attempt=started.attempt, outcome="duplicate")]
            earlier = settler.version.filled.get(number)
            had = earlier.parts[0].counts.accepted if earlier else 0
            filled = bring(settler, admission, started.attempt, None if limit is None else had + limit, reading)
            gained = filled[0].parts[0].counts.accepted - had
            return [*filled, e.Ended(attempt=started.attempt, outcome="applied")]

        context.ledger.commit(decide, since=since, watch=lambda state: state.feeds[feed].changed)
    return gained


def conclude(context: Context, feed_name: str, result: Replay, *, promote: bool = False) -> Replay:
    """Make the version current if it is complete, in a commit that no delivery can slip in front of."""

    def decide(state: State) -> list[e.AnyEntry]:
        feed = state.feeds[feed_name]
        result.complete = not feed.missing(feed.versions[result.output_version])
        if feed.current != result.output_version and (result.complete or promote):
            return [e.Promoted(feed=feed_name, version=result.output_version)]
        return []

    context.ledger.commit(decide, since=0)
    result.current = context.state.feeds[feed_name].current == result.output_version
    return result


def replay(
    context: Context,
    contract: Contract,
    version: str,
    *,
    reread: bool = False,
    batches: Sequence[str] | None = None,
    limit: int | None = None,
    promote: bool = False,
) -> Replay:
    if limit is not None and limit < 1:
        raise LabError(f"a limit must be at least 1, not {limit}")
    feed = context.ledger.refresh().feed(contract.name)
    for name in batches or ():
        if not feed.admission_of(name):
            raise Refused(f"batch {name} is not applied to {feed.name}, so it cannot be replayed. Nothing was changed.")
    open_version(context, contract, version, reread=reread)
    result, tried = Replay(version), set[int]()

    def due() -> list[e.Admitted]:
        context.ledger.refresh()
        missing = feed.missing(feed.versions[version]) if result.accepted != limit else []
        return [a for a in missing if a.number not in tried and (batches is None or a.batch in batches)]

    with progress(version, " batches", len(due())) as advance:
        while True:
            if not (waiting := due()):
                conclude(context, feed.name, result, promote=promote)
                # A delivery may have come in just before that commit.
                if result.complete or not (waiting := due()):
                    return result
            tried.add(waiting[0].number)
            left = None if limit is None else limit - result.accepted
            try:
                result.accepted += context.storage.persist(
                    partial(fill, context, feed.name, version, waiting[0].number, left)
                )
            except Unfit as unfit:
                result.reasons.append(str(unfit))
            advance(1)

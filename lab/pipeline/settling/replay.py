"""Filling an output version from the retained artifacts. Other versions are never touched."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

from msgspec.structs import replace

from lab.errors import ContractError, LabError, Refused
from lab.feeds.contract import Contract
from lab.pipeline.context import Context
from lab.pipeline.display import Shown, progress
from lab.pipeline.intake import attempts
from lab.pipeline.settling import policy, versions
from lab.pipeline.settling.modes import settler_for
from lab.pipeline.settling.settle import Settler
from lab.pipeline.upkeep import merge
from lab.store import entries as e
from lab.store import segments
from lab.store.state import Feed, State


class Unfit(Refused):
    """An applied batch that cannot be brought into another version."""


@dataclass(repr=False)
class Replay(Shown):
    output_version: str
    accepted: int = 0
    complete: bool = False
    current: bool = False
    reasons: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def bring(
    settler: Settler, admission: e.Admitted, attempt: str, limit: int | None = None, reading: e.Reading | None = None
) -> list[e.Filled]:
    """Entries that give an applied batch its receipts in a version. Holds were answered when it was applied."""
    source = settler.context.state.batches[admission.batch]
    subject = f"{source.label} is not in {settler.version.name}"
    if source.purged:
        return [carry_totals(settler, admission, subject), *settler.retire(admission, None)]
    reading = reading or settler.reading(admission)
    if refusals := [check.message for check in reading.checks if check.action == "reject"]:
        raise Unfit(f"{subject}: {' '.join(refusals)}")
    settled = settler.settle(admission, reading)
    counts = settled.counts
    allowed = max(admission.set_aside, policy.allowance(settler.contract, counts.records))
    # What a correction has since set aside was decided then.
    if current := settler.feed.version().part(admission):
        allowed = max(allowed, current.counts.set_aside)
    if counts.set_aside > allowed:
        raise Unfit(
            f"{subject}: read this way it has {counts.invalid:,} invalid and {counts.conflicts:,} conflicting records, "
            f"and {allowed:,} may be set aside."
        )
    read_as = settler.context.contract(reading.contract)
    if doubts := settler.doubts(admission, settled):
        raise Unfit(
            f"{subject}: {' '.join(doubts)} It was not judged in this mode: withdraw it and replay again; then, if it "
            "is right, ingest it again and release it."
        )
    unchosen = not (read_as.key or admission.overlap) and read_as.policy.overlap == "hold"
    if (
        unchosen
        and current
        and counts.duplicates > current.counts.duplicates
        and not settler.original(admission, reading)
    ):
        raise Unfit(
            f"{subject}: read this way {counts.duplicates:,} of its records equal earlier ones, and with no key they "
            "may be repeats or new. Set overlap under [policy], and replay into a new version."
        )
    own = settler.fill(admission, settled, attempt, limit)
    return [own, *settler.retire(admission, settled), *settler.restate(admission.number)]


def carry_totals(settler: Settler, admission: e.Admitted, subject: str) -> e.Filled:
    """Purged records cannot be read again. Their totals come from the current version, if they mean the same."""
    context, current = settler.context, settler.feed.version()
    filled, shape = current.filled.get(admission.number), context.shape(settler.version.declared.shape)
    alike = versions.totals_carry_over(context.contract(current.declared.contract), settler.contract)
    if not (filled and alike and current.has(admission) and all(p.batch in context.state.purged for p in filled.parts)):
        raise Unfit(f"{subject}: its records were purged, and its totals in {current.name} would not mean the same.")
    parts, none = [], versions.totals_of(shape, settler.contract)
    for part in filled.parts:
        totals = None
        if part.totals and none is not None:
            totals = segments.write(context.files, segments.read(context.files, part.totals).cast(none.schema))
        parts.append(replace(part, totals=totals, outputs=None, ends=(), problems=None))
    return settler.place(admission, parts, incomplete=filled.incomplete)


def open_version(context: Context, contract: Contract, name: str, *, reread: bool) -> None:
    """Bind a name to a contract, or confirm that it is bound to this one."""

    def decide(state: State) -> list[e.AnyEntry]:
        feed = state.feed(contract.name)
        if feed.version().publishes != (contract.mode == "replace"):
            raise ContractError(
                f'{feed.name} cannot change its mode to or from "replace"; deliver the files to a feed of another name'
            )
        if name not in feed.versions:
            return [versions.declare(context, contract, name, reread=reread)]
        declared = feed.versions[name].declared
        versions.require_same(context, declared, contract)
        bound = context.contract(declared.contract)
        if reread and not (declared.reread and (bound.file, bound.columns) == (contract.file, contract.columns)):
            raise ContractError(f"{name} was read with other settings. Nothing was changed. Reread into a new version.")
        return []

    context.storage.persist(lambda: context.ledger.commit(decide))


def begin(context: Context, feed: Feed, version: str, admission: e.Admitted) -> e.Started:
    return attempts.begin(context, admission.batch, version, "replay", feed.versions[version].declared.contract)


def attempt(context: Context, feed: Feed, version: str, admission: e.Admitted, limit: int | None) -> int:
    started = begin(context, feed, version, admission)
    with attempts.running(context, started):
        reading = settler_for(context, feed.fork(), version).reading(admission, afresh=True)
        return fill(context, started, admission, reading, limit=limit)


def fill(
    context: Context,
    started: e.Started,
    admission: e.Admitted,
    reading: e.Reading | None,
    interpreter: versions.Interpreter | None = None,
    limit: int | None = None,
) -> int:
    """End an attempt by bringing one admission into its version. Returns the number of new receipts."""
    feed, gained = context.state.feeds[admission.feed], 0

    def decide(_: State) -> list[e.AnyEntry]:
        nonlocal gained
        settler, gained = settler_for(context, feed.fork(), started.version, interpreter), 0
        if admission.number not in feed.active or settler.version.has(admission):
            return [e.Ended(attempt=started.attempt, outcome="duplicate")]
        earlier = settler.version.part(admission)
        had = earlier.counts.accepted if earlier else 0
        filled = bring(settler, admission, started.attempt, None if limit is None else had + limit, reading)
        gained = filled[0].own.counts.accepted - had
        return [*filled, e.Ended(attempt=started.attempt, outcome="applied")]

    context.ledger.commit(decide, watch=lambda _: feed.changed)
    return gained


def lost_by_promotion(state: State, feed: Feed, version: str) -> list[str]:
    """The purged batches that count now and that a version lacks. No later replay could bring them back."""
    shown = filter(None, [feed.published()]) if feed.version().publishes else feed.active.values()
    lacking = (state.batches[a.batch] for a in shown if not feed.versions[version].has(a))
    return [
        batch.id
        for batch in lacking
        if batch.purged and batch.part and batch.part.counts.accepted + batch.part.counts.deletes
    ]


def conclude(context: Context, feed: Feed, result: Replay, *, promote: bool) -> None:
    """Make the version current if it is complete, in a commit that no delivery can slip in front of."""
    version = result.output_version

    def decide(state: State) -> list[e.AnyEntry]:
        result.complete = not feed.missing(feed.versions[version])
        if feed.current == version or not (result.complete or promote):
            return []
        if lost := lost_by_promotion(state, feed, version):
            raise Refused(
                f"{version} was not made current: it lacks purged batch {', '.join(lost)}, so that would drop out of "
                f"the totals for good. Keep the mode, the key, the totals and the transformation of {feed.current}, "
                "or, to give those records up, withdraw the batch first."
            )
        return [e.Promoted(feed=feed.name, version=version)]

    context.ledger.commit(decide)
    result.current = feed.current == version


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
        if not feed.in_force.get(name):
            raise Refused(f"batch {name} is not applied to {feed.name}, so it cannot be replayed. Nothing was changed.")
    open_version(context, contract, version, reread=reread)
    result, tried = Replay(version), set[int]()

    def due() -> list[e.Admitted]:
        context.ledger.refresh()
        missing = feed.missing(feed.versions[version]) if limit is None or result.accepted < limit else []
        return [a for a in missing if a.number not in tried and (batches is None or a.batch in batches)]

    with progress(version, " batches", len(due())) as advance:
        while True:
            if not (waiting := due()):
                conclude(context, feed, result, promote=promote)
                # A delivery may have come in just before that commit.
                if result.complete or not (waiting := due()):
                    merge.catch_up(context, feed, version)
                    return result
            tried.add(waiting[0].number)
            left = None if limit is None else max(0, limit - result.accepted)
            try:
                result.accepted += context.storage.persist(partial(attempt, context, feed, version, waiting[0], left))
                if (batch := context.state.batches[waiting[0].batch]).purged:
                    result.notes.append(f"{batch.label} was purged, so it keeps the totals that it had.")
            except Unfit as unfit:
                result.reasons.append(str(unfit))
            advance(1)

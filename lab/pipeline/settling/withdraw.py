"""Taking a batch back, or closing one that was not applied. Nothing is erased: earlier commits stay readable."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile

from msgspec.structs import replace

from lab.errors import LabError, Refused
from lab.pipeline.context import Context
from lab.pipeline.settling.identity import same_records
from lab.pipeline.settling.modes import settler_for
from lab.store import entries as e
from lab.store.state import WAITING, Batch, Feed, State
from lab.wording import counted


@dataclass(frozen=True)
class Authority:
    """Who made a decision, and why."""

    actor: str
    reason: str

    def __post_init__(self) -> None:
        if not (self.actor.strip() and self.reason.strip()):
            raise LabError("a decision needs both an actor and a reason. Nothing was changed.")

    def require_undecided(self, batch: Batch) -> None:
        """Refuse if someone else has applied or closed the batch. Repeating one's own call is safe."""
        last = batch.withdrawal or batch.decision
        if last and batch.status not in WAITING and (last.actor, last.reason) != (self.actor, self.reason):
            by = f" by {last.actor}" if last.actor else ""
            why = f": {last.reason}" if last.reason else ""
            raise Refused(f"{batch.label} is already {batch.status}{by}{why}. Nothing was changed.", batch=batch.id)


def in_force(context: Context, feed: Feed) -> list[Batch]:
    return [context.state.batches[name] for name in feed.in_force]


def is_copy(context: Context, batch: Batch, original: Batch) -> bool:
    """Whether a batch in force adds nothing to another, and has all its records.

    Most copies are known when they come. One that differs only in undeclared cells is found here, as are those of a
    store of format 1.
    """
    if batch.copy_of:
        return batch.copy_of is original
    ours, theirs, readings = batch.part, original.part, context.state.readings
    if batch is original or batch.superseded or not (ours and theirs) or ours.counts.effective:
        return False
    return same_records(context, readings[ours.reading], readings[theirs.reading])


def original_of(context: Context, batch: Batch) -> Batch:
    """The batch that this one is a copy of, or else itself."""
    earlier = takewhile(lambda other: other is not batch, in_force(context, batch.feed))
    return batch.copy_of or next((other for other in earlier if is_copy(context, batch, other)), batch)


def with_copies(context: Context, batch: Batch, reason: str) -> dict[Batch, str]:
    """A batch and its copies, each with the reason for which it goes."""
    others = in_force(context, batch.feed)
    later = set(others[others.index(batch) + 1 :])
    copies = [other for other in others if (other.copy_of or other in later) and is_copy(context, other, batch)]
    return {batch: reason} | dict.fromkeys(copies, f"{reason} (a copy of {batch.id})")


def withdrawals(
    context: Context, feed: Feed, going: Mapping[Batch, str], actor: str | None, incoming: e.Admitted | None = None
) -> list[e.AnyEntry]:
    """Entries that take batches out of every version, and settle again what that touches. `feed` follows them."""
    names = {batch.id for batch in going}
    gone = [admission for admission in feed.active.values() if admission.batch in names]
    first = min(0 if a.corrects else a.number for a in gone)  # earlier batches may have yielded to a correction
    entries: list[e.AnyEntry] = []
    for batch, reason in going.items():
        entries.append(e.Withdrawn(feed=feed.name, batch=batch.id, actor=actor, reason=reason))
        feed.apply(entries[-1])
    for version in feed.versions:
        entries += settler_for(context, feed, version, incoming=incoming).restate(first, gone)
    return entries


def heirs(state: State, entries: Sequence[e.AnyEntry]) -> dict[Batch, int]:
    """The batches that some withdrawals hand records to, with how many each gains. Ask before the commit."""
    found = {}
    for filled in (entry for entry in entries if isinstance(entry, e.Filled)):
        batch = state.batches[filled.own.batch]
        if filled.version == batch.feed.current and batch.part:
            found[batch] = filled.own.counts.accepted - batch.part.counts.accepted
    return {batch: gained for batch, gained in found.items() if gained > 0}


def consequences(state: State, entries: Sequence[e.AnyEntry], named: Sequence[Batch]) -> Iterator[str]:
    """What some withdrawals do beyond the batches that were named."""
    for entry in entries:
        if isinstance(entry, e.Withdrawn) and (other := state.batches[entry.batch]) not in named:
            yield f"{other.label} holds the same records, and is withdrawn too."
    for heir, gained in heirs(state, entries).items():
        if heir.feed.version().declared.mode != "events":
            yield f"{heir.label} has {counted(gained, 'more record that now counts', 'more records that now count')}."
            continue
        yield (
            f"{heir.received.file} also delivered {gained:,} of the withdrawn records, and keeps them in force. "
            f"If it is wrong too, run `lab withdraw {heir.id}`."
        )


def discarding(state: State, batch: Batch, actor: str | None, reason: str) -> e.Decided:
    last = batch.decision or e.Decided(feed=batch.feed.name, batch=batch.id, status="received", counts=e.Counts())
    problems = None if batch.purged else state.as_redacted(last.problems)
    return replace(last, status="discarded", attempt=None, problems=problems, actor=actor, reason=reason)


def withdraw(context: Context, name: str, authority: Authority) -> list[str]:
    """Withdraw a batch with its copies, and return what else the caller should know."""
    batch, notes = context.ledger.refresh().batch(name), list[str]()

    def decide(state: State) -> list[e.AnyEntry]:
        notes.clear()
        if batch.admission is None:
            if any(admission.batch == name for admission in batch.feed.admissions):  # even if it is back, and held
                return []
            raise Refused(f"batch {name} is {batch.status}, so it has no effect to withdraw. See `lab discard`.")
        going = with_copies(context, batch, authority.reason)
        entries = withdrawals(context, batch.feed.fork(), going, authority.actor)
        notes.extend(consequences(state, entries, [batch]))
        if (original := original_of(context, batch)) is not batch:
            notes.append(f"This was a copy of {original.label}, which still counts.")
        return entries

    context.storage.persist(lambda: context.ledger.commit(decide, watch=lambda _: batch.feed.changed))
    return notes

"""Taking a batch back, or setting a refused one aside. Nothing is erased: earlier commits stay readable."""

from msgspec.structs import replace

from lab.errors import LabError, Refused
from lab.pipeline.context import Context
from lab.pipeline.settle import Settler
from lab.store import entries as e
from lab.store.state import Feed, State


def require_authority(actor: str, reason: str) -> None:
    if not (actor.strip() and reason.strip()):
        raise LabError("a decision needs both an actor and a reason. Nothing was changed.")


def withdrawal(context: Context, feed: Feed, entry: e.Withdrawn, since: int) -> list[e.AnyEntry]:
    """Entries that make every version what it would be had the batch never been applied; `feed` follows them."""
    first = next(number for number, admission in feed.active.items() if admission.batch == entry.batch)
    feed.apply(entry)
    entries: list[e.AnyEntry] = [entry]
    for version in feed.versions:
        entries += Settler(context, feed, version, since).restate(first)
    return entries + promote_repeat(context, feed, since)


def promote_repeat(context: Context, feed: Feed, since: int) -> list[e.AnyEntry]:
    """A batch that only repeated a withdrawn publication would have been published in its place."""
    published = feed.published()
    later = (a for a in feed.active.values() if published is None or a.number > published.number)
    orphans = [a for a in later if a.repeats not in feed.active and a.repeats and a.batch not in context.state.purged]
    if not orphans:
        return []
    repeat = next(a for a in orphans if a.repeats == orphans[-1].repeats)
    admission = replace(repeat, number=len(feed.admissions) + 1, repeats=None, publication=feed.next_publication())
    feed.apply(admission)
    decision = context.state.batches[admission.batch].decision
    settler = Settler(context, feed, feed.version().name, since)
    reading = settler.reading(admission)
    assert reading and decision
    attempt = decision.attempt or ""
    return [admission, settler.fill(admission, settler.settle(admission, reading), attempt)]


def withdraw(context: Context, name: str, actor: str, reason: str) -> None:
    require_authority(actor, reason)
    feed_name = context.ledger.refresh().batch(name).received.feed

    def run(since: int) -> None:
        def decide(state: State) -> list[e.AnyEntry]:
            feed, batch = state.feeds[feed_name].fork(), state.batches[name]
            if feed.admission_of(name):
                entry = e.Withdrawn(feed=feed_name, batch=name, actor=actor, reason=reason)
                return withdrawal(context, feed, entry, since)
            if any(admission.batch == name for admission in feed.admissions):  # withdrawn, even if it is back and held
                return []
            raise Refused(f"batch {name} is {batch.status}, so it has no effect to withdraw. See `lab discard`.")

        context.ledger.commit(decide, since=since, watch=lambda state: state.feeds[feed_name].changed)

    context.storage.persist(run)


def discard(context: Context, name: str, actor: str, reason: str) -> None:
    require_authority(actor, reason)

    def decide(state: State) -> list[e.AnyEntry]:
        batch = state.batch(name)
        if batch.status == "discarded":
            return []
        if batch.status not in e.UNAPPLIED:
            raise Refused(f"batch {name} is {batch.status}; only one that is not applied can be discarded.")
        last = batch.decision or e.Decided(feed=batch.received.feed, batch=name, status="received", counts=e.Counts())
        problems = None if batch.purged else state.problems(last)
        return [replace(last, status="discarded", attempt=None, problems=problems, actor=actor, reason=reason)]

    context.ledger.commit(decide, since=context.ledger.refresh().head)

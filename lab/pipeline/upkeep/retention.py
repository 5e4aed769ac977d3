"""Deleting. The intent is committed first, and no later commit can name a file under a condemned name."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta

import polars as pl

from lab.errors import LabError, NotFound
from lab.pipeline.context import Context
from lab.pipeline.display import Shown
from lab.pipeline.settling import identity, keys, skips, versions
from lab.pipeline.settling.identity import Holding
from lab.pipeline.settling.withdraw import Authority
from lab.store import entries as e
from lab.store import segments
from lab.store.disk import Blob
from lab.store.ledger import aware, now
from lab.store.state import Batch, Feed, State
from lab.wording import counted

SWEEP_AFTER = timedelta(hours=1)  # younger files may be a running writer's, which would have to start again


@dataclass(repr=False)
class Purge(Shown):
    batches: list[str]
    derived: list[str]
    files_removed: int
    shared: list[str]  # artifacts that stay, because another batch still claims them
    also_in: list[str] = field(default_factory=list)  # in a dry run: batches that stay, and hold some of the records
    notes: list[str] = field(default_factory=list)


def unnamed(context: Context, older_than: timedelta) -> list[Blob]:
    blobs = list(context.files.blobs.listing())
    named = {context.files.name(file) for file in context.ledger.refresh().named()}
    cutoff = now() - older_than
    return sorted(blob for blob in blobs if blob.name not in named and (not older_than or blob.modified <= cutoff))


def orphans(context: Context) -> pl.DataFrame:
    schema = {"name": pl.String(), "size_bytes": pl.Int64(), "modified": pl.Datetime("us", "UTC")}
    return pl.DataFrame([tuple(blob) for blob in unnamed(context, timedelta(0))], schema=schema, orient="row")


def sweep(context: Context, older_than: timedelta = SWEEP_AFTER) -> int:
    """Remove files that no commit names. Returns how many."""
    names = [blob.name for blob in unnamed(context, older_than)]
    partial = [name for name in names if name.startswith("partial-")]

    def decide(state: State) -> list[e.AnyEntry]:
        named = state.named()
        hashes = {name.partition(".")[0]: name for name in names if len(name.partition(".")[0]) == 64}
        files = tuple(file for file, name in hashes.items() if context.files.name(file) == name and file not in named)
        # Condemning a partial file tells its writer, if it still lives, why the file went.
        return [e.Condemned(files=(*files, *partial))] if files or partial else []

    context.ledger.commit(decide)
    return context.storage.delete_condemned()


def digests_of(context: Context, reading: e.Reading) -> e.Digests:
    contract, files, hashes = context.contract(reading.contract), [], []
    for segment in reading.segments:
        digested = keys.digested(segments.read(context.files, segment.file), contract)
        files.append(segments.write(context.files, digested))
        hashes.append(keys.sealed(digested))
    index = context.keys.put_index(keys.index_of(hashes)) if hashes else None
    return e.Digests(segments=tuple(files), index=index)


def sharing(context: Context, reading: e.Reading, batches: Iterable[Batch]) -> pl.DataFrame:
    """The records of a reading that some batches have too, by key or, with none, by value."""
    contract, theirs = context.contract(reading.contract), (other for batch in batches for other in batch.readings)
    alike = (other for other in theirs if versions.shape(context.contract(other.contract)) == versions.shape(contract))
    history = [Holding(context, other, None) for other in alike]
    return skips.merged(identity.known(context, reading, contract, history)[0])


def redactions(context: Context, feed: Feed, going: list[Batch]) -> dict[str, dict[str, str]]:
    """A conflict quotes the accepted values, so the problems of batches that stay are written again without them."""
    state, admitted = context.state, {admission.batch for admission in feed.admissions}
    quoted = [batch for batch in going if batch.id in admitted]
    holders: list[e.Part | e.Decided] = [filled.own for _, filled in state.log(e.Filled) if filled.feed == feed.name]
    holders += [decision for _, decision in state.log(e.Decided) if decision.feed == feed.name]
    stored = {(each.reading, state.as_redacted(each.problems)) for each in holders}
    found: dict[str, dict[str, str]] = {}
    for name, file in sorted((name, file) for name, file in stored if name and file):
        reading = state.readings[name]
        if reading.batch in state.purged or state.batches[reading.batch] in going:
            continue
        rows = segments.read(context.files, file)
        if "conflict" in rows["rule"]:
            theirs = pl.col("record").is_in(sharing(context, reading, quoted)["_record"].implode())
            message = pl.when(theirs, rule="conflict").then(pl.lit(identity.UNQUOTED)).otherwise("message")
            if not (redacted := rows.with_columns(message=message)).equals(rows):
                found.setdefault(reading.batch, {})[file] = segments.write(context.files, redacted)
    return found


def merges_of(state: State, feed: Feed, batches: set[str]) -> Iterator[str]:
    """The merges that hold files of these batches. What else they hold is merged again later."""
    numbers = {admission.number for admission in feed.admissions if admission.batch in batches}
    return (m.id for m in state.merges.values() if m.feed == feed.name and numbers.intersection(m.admissions))


def expired(feed: Feed, before: datetime | None, names: Sequence[str] | None) -> list[Batch]:
    if (before is None) == (names is None):
        raise LabError("say what to purge: either everything received before a time, or some batches")
    if before is None:
        if strangers := set(names or ()) - {batch.id for batch in feed.batches}:
            raise NotFound(f"{feed.name} has no batch {', '.join(sorted(strangers))}. Nothing was purged.")
        return [batch for batch in feed.batches if batch.id in (names or ())]
    published = feed.published()
    filled = feed.version().filled.get(published.number) if published else None
    in_use = {part.batch for part in filled.parts} if filled else set()
    if feed.current and feed.version().declared.mode == "changes":  # a later change must take these out of their totals
        in_use = {batch.id for batch in feed.batches if batch.part and batch.part.counts.accepted}
    return [batch for batch in feed.batches if batch.received_at < aware(before) and batch.id not in in_use]


def copies(context: Context, feed: Feed, chosen: list[Batch]) -> Iterator[Batch]:
    """Batches that never had an effect of their own, and hold the same records as a chosen one that had."""
    parts = (filled.own for version in feed.versions.values() for filled in version.filled.values())
    effective = {part.batch for part in parts if part.counts.accepted}
    events = feed.current is not None and feed.version().declared.mode != "replace"
    originals = [batch for batch in chosen if batch.id in effective and events]

    def repeats(batch: Batch, original: Batch) -> bool:
        pairs = ((theirs, ours) for theirs in original.readings for ours in batch.readings)
        may_be_new = batch.waiting and (original.purged or identity.dated_apart(batch.control, original.control))
        return not may_be_new and any(identity.same_records(context, *pair) for pair in pairs)

    for batch in (batch for batch in feed.batches if batch.id not in effective and not batch.purged):
        if batch.copy_of in chosen or any(repeats(batch, original) for original in originals):
            yield batch


class Removal:
    """What a purge of some batches takes, in the state as last read. Batches that it took before may have remains."""

    def __init__(self, context: Context, feed: Feed, chosen: list[Batch]) -> None:
        self.context, self.feed, state = context, feed, context.state
        chosen = list(dict.fromkeys([*chosen, *copies(context, feed, chosen)]))
        self.batches = [batch for batch in chosen if not batch.purged]
        withdrawn = {admission.batch for admission in feed.admissions} - feed.in_force.keys()
        self.totals = [b.id for b in chosen if b.id in withdrawn and e.totals_owner(b.id) not in state.purged]
        going = {batch.id for batch in self.batches}

        def goes_too(result: e.Derived) -> bool:
            of_totals = isinstance(result, e.Exported) and result.kind == "totals"
            totalled = {batch for used in result.inputs.values() for batch in used.batches if of_totals}
            return bool(going.intersection(result.batches) or totalled.intersection(self.totals))

        self.derived = [d.id for d in state.derived.values() if d.id not in state.purged and goes_too(d)]

    def entries(self, authority: Authority, digests: dict[str, e.Digests]) -> list[e.AnyEntry]:
        """`digests` keeps that work from one try at the commit to the next."""
        context, feed = self.context, self.feed
        if not (self.batches or self.totals):
            return []
        # Unless each file replaces all, purged records must be known again: each while it counts, or else the file.
        events = [a.batch for a in feed.admissions if feed.version().declared.mode != "replace" and not a.repeats]
        readings = [reading for batch in self.batches if batch.id in events for reading in batch.readings]
        counting = [reading for reading in readings if reading.batch in feed.in_force]
        for reading in counting:
            digests[reading.id] = digests.get(reading.id) or digests_of(context, reading)
        purged = e.Purged(
            feed=feed.name,
            batches=tuple(batch.id for batch in self.batches),
            derived=tuple(self.derived),
            digests={reading.id: digests[reading.id] for reading in counting},
            contents={r.id: content for r in readings if (content := identity.declared_content(context, r))},
            totals=tuple(self.totals),
            merged=tuple(merges_of(context.state, feed, {*self.totals, *(batch.id for batch in self.batches)})),
            redacted=redactions(context, feed, self.batches),
            actor=authority.actor,
            reason=authority.reason,
        )
        kept = context.state.named(without=purged.owners()) | {file for _, file in purged.claims()}
        kept = kept.difference(*purged.redacted.values())
        return [purged, e.Condemned(files=tuple(sorted(context.state.named() - kept)))]

    def described(self, files_removed: int) -> Purge:
        names = [batch.id for batch in self.batches]
        shared = {batch.received.artifact for batch in self.batches} & self.context.state.named(without=names)
        result = Purge(names, self.derived, files_removed, sorted(shared))
        if totalled := sum(bool(batch.part and batch.part.totals) for batch in self.batches):
            result.notes.append(
                f"The totals of {counted(totalled, 'batch')} stay, with the values that they are grouped by. "
                "To remove those too, use `lab withdraw`."
            )
        return result


def dry_run(context: Context, name: str, before: datetime | None, batches: Sequence[str] | None) -> Purge:
    feed = context.ledger.refresh().feed(name)
    removal = Removal(context, feed, expired(feed, before, batches))
    result = removal.described(0)
    for other in feed.batches:
        if other.readings and not other.purged and other not in removal.batches:
            count = max(sharing(context, reading, removal.batches).height for reading in other.readings)
            result.also_in += [f"{other.label} holds {count:,} of these records"] if count else []
    return result


def purge(
    context: Context, name: str, before: datetime | None, batches: Sequence[str] | None, authority: Authority
) -> Purge:
    def run() -> Removal:
        digests: dict[str, e.Digests] = {}
        tries: list[Removal] = []

        def decide(state: State) -> list[e.AnyEntry]:
            tries.append(Removal(context, state.feed(name), expired(state.feed(name), before, batches)))
            return tries[-1].entries(authority, digests)

        context.ledger.commit(decide)
        return tries[-1]

    removal = context.storage.persist(run)
    # Interrupted attempts leave records in files that nothing names, so those must go as well.
    return removal.described(sweep(context, timedelta(0)))


def catch_up(context: Context, batches: Iterable[Batch | None]) -> bool:
    """Repeat the purge of any of these that has since been withdrawn or gained a copy. True if that took a batch."""
    took = False
    for batch in batches:
        if batch and batch.purged and e.totals_owner(batch.id) not in context.state.purged:
            authority = Authority(batch.purged.actor, batch.purged.reason)
            took |= bool(purge(context, batch.feed.name, None, [batch.id], authority).batches)
    return took

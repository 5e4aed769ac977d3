"""Deleting. The intent is committed first, and no later commit can name a file under a condemned name."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta

import polars as pl

from lab.errors import LabError, NotFound
from lab.pipeline import identity, keys
from lab.pipeline.context import Context
from lab.pipeline.display import Shown
from lab.pipeline.withdraw import require_authority
from lab.store import entries as e
from lab.store import segments
from lab.store.disk import Blob
from lab.store.ledger import aware, now
from lab.store.state import Batch, State

SWEEP_AFTER = timedelta(hours=1)  # younger files may be a running writer's, which would have to start again


@dataclass(repr=False)
class Purge(Shown):
    batches: list[str]
    derived: list[str]
    files_removed: int
    shared: list[str]  # artifacts that stay, because another batch still claims them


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

    context.ledger.commit(decide, since=0)
    return context.storage.delete_condemned()


def digests_of(context: Context, reading: e.Reading) -> e.Digests:
    contract, files, hashes = context.contract(reading.contract), [], []
    for segment in reading.segments:
        digested = keys.digested(segments.read(context.files, segment.file), contract)
        files.append(segments.write(context.files, digested))
        hashes.append(keys.sealed(digested))
    index = context.keys.put_index(keys.index_of(hashes)) if hashes else None
    return e.Digests(segments=tuple(files), index=index)


def redactions(context: Context, state: State, chosen: list[Batch]) -> dict[str, dict[str, str]]:
    """A conflict quotes the accepted values, so the problems of batches that stay are written again without them."""
    sources, message = [batch.received for batch in chosen], pl.col("message")
    gone = state.purged | {source.batch for source in sources}
    found: dict[str, dict[str, str]] = {}
    for _, decision in state.log(e.Decided):
        if decision.feed == sources[0].feed and decision.batch not in gone and (file := state.problems(decision)):
            rows = before = segments.read(context.files, file)
            for source in sources:
                quotes = pl.when(message.str.ends_with(identity.advice(source)))
                rows = rows.with_columns(message=quotes.then(pl.lit(identity.unquoted(source))).otherwise(message))
            if not rows.equals(before):
                found.setdefault(decision.batch, {})[file] = segments.write(context.files, rows)
    return found


def expired(state: State, name: str, before: datetime | None, batches: Sequence[str] | None) -> list[Batch]:
    feed = state.feed(name)
    if batches is not None:
        if strangers := set(batches) - {batch.id for batch in feed.batches}:
            raise NotFound(f"{name} has no batch {', '.join(sorted(strangers))}. Nothing was purged.")
        return [batch for batch in feed.batches if batch.id in batches and not batch.purged]
    assert before
    cutoff = aware(before)
    published = feed.published()
    filled = feed.version().filled.get(published.number) if published else None
    in_use = {part.batch for part in filled.parts} if filled else set()
    return [b for b in feed.batches if b.received_at < cutoff and not b.purged and b.id not in in_use]


def purge(
    context: Context, name: str, before: datetime | None, batches: Sequence[str] | None, actor: str, reason: str
) -> Purge:
    require_authority(actor, reason)
    if (before is None) == (batches is None):
        raise LabError("say what to purge: either everything received before a time, or some batches")

    def run(since: int) -> e.Commit | None:
        digests: dict[str, e.Digests] = {}

        def decide(state: State) -> list[e.AnyEntry]:
            chosen = expired(state, name, before, batches)
            if not chosen:
                return []
            ids, feed = {batch.id for batch in chosen}, state.feeds[name]
            # Only an event feed needs to know a purged record again, and only one that was applied.
            applied = [b for b in chosen if feed.admission_of(b.id) and feed.version().declared.mode == "events"]
            for reading in (reading for batch in applied for reading in batch.readings):
                digests[reading.id] = digests.get(reading.id) or digests_of(context, reading)
            derived = [d.id for d in state.derived.values() if ids & set(d.batches) and d.id not in state.purged]
            purged = e.Purged(
                feed=name,
                batches=tuple(batch.id for batch in chosen),
                derived=tuple(derived),
                digests=dict(digests),
                redacted=redactions(context, state, chosen),
                actor=actor,
                reason=reason,
            )
            kept = state.named(without=[*ids, *derived]) | {file for _, file in purged.claims()}
            kept = kept.difference(*purged.redacted.values())
            return [purged, e.Condemned(files=tuple(sorted(state.named() - kept)))]

        return context.ledger.commit(decide, since=since)

    commit = context.storage.persist(run)
    # Interrupted attempts leave records in files that nothing names, so those must go as well.
    removed = sweep(context, timedelta(0))
    entry = commit.entries[0] if commit else None
    if not isinstance(entry, e.Purged):
        return Purge([], [], removed, [])
    artifacts = {context.state.batches[batch].received.artifact for batch in entry.batches}
    return Purge(list(entry.batches), list(entry.derived), removed, sorted(artifacts & context.state.named()))

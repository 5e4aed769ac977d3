"""`lab check`: hash every named file, and work out every stored total again."""

from collections.abc import Iterator
from contextlib import suppress

import polars as pl

from lab.errors import Damaged, Overtaken
from lab.pipeline.context import Context
from lab.pipeline.display import progress
from lab.pipeline.results.view import View
from lab.pipeline.settling import skips, versions
from lab.pipeline.settling.identity import same_records
from lab.store.entries import Admitted, Filled, Part, Withdrawn
from lab.store.ledger import BEHIND, Ledger
from lab.store.state import Batch
from lab.wording import counted, notices


def check(context: Context) -> pl.DataFrame:
    """A row for each damaged thing; none if the store is sound."""
    try:
        # From its first commit, whatever this process has already read.
        if Ledger(context.ledger.database, context.ledger.journal).behind():
            raise Damaged(BEHIND, file="ledger")
        context.ledger.refresh()
        found = list(damaged_files(context)) or list(wrong_totals(context))
        for notice in () if found else counted_by_old_rules(context):
            notices.warning("%s", notice)
        lost = "is missing or damaged, and the ledger has that commit. `lab recover --ledger` mends it."
        found += [(f"journal/{number}", None, lost) for number, _, _ in context.ledger.journal_gaps()]
    except Damaged as damage:
        found = [(str(damage.facts.get("file")), None, str(damage))]
    return pl.DataFrame(found, schema=dict.fromkeys(("damaged", "owner", "problem"), pl.String), orient="row")


def damaged_files(context: Context) -> Iterator[tuple[str, str | None, str]]:
    state = context.state
    named = sorted(state.named())
    with progress("checking", " files", len(named)) as advance:
        for file in named:
            try:
                with suppress(Overtaken):  # purged meanwhile
                    context.files.path(file)
            except Damaged as damage:
                owner = next((owner for owner, files in state.claims.items() if owner and file in files), None)
                yield damage.facts["file"], owner, damage.facts["problem"]
            advance(1)


def wrong_totals(context: Context) -> Iterator[tuple[str, str | None, str]]:
    state = context.state
    for feed in state.feeds.values():
        for name, version in feed.versions.items():
            view = View.of(context, state, feed.name, name)
            none = versions.totals_of(view.shape(), view.contract)
            for part in (part for filled in version.filled.values() for part in filled.parts):
                if part.batch not in state.purged and (problem := disagreement(view, part, none)):
                    yield f"{feed.name} {name}", part.batch, problem


def disagreement(view: View, part: Part, none: pl.DataFrame | None) -> str | None:
    """`none` is the table of totals with no rows, if the version has totals."""
    receipts = sum(frame.select(pl.len()).collect().item() for frame in view.sources(part))
    if receipts != part.counts.accepted:
        return f"the ledger counts {counted(part.counts.accepted, 'receipt')}, and the segments hold {receipts:,}"
    if none is None:
        return None
    again = versions.combined([none, *(view.tally(frame.collect()) for frame in view.outputs(part))], view.contract)
    stored = versions.combined([none, *view.partial_totals(part)], view.contract)
    return None if again.equals(stored) else "its stored totals are not those of its records"


def counted_by_old_rules(context: Context) -> Iterator[str]:
    """In a store of format 1, a withdrawal handed its batch's place to a copy, and its keys to conflicts."""
    state = context.state
    earlier: dict[tuple[str, str, int], Part] = {}
    for commit in state.commits:
        gone = [state.batches[entry.batch] for entry in commit.entries if isinstance(entry, Withdrawn)]
        admitted = {entry.batch for entry in commit.entries if isinstance(entry, Admitted)}
        for filled in (entry for entry in commit.entries if isinstance(entry, Filled)):
            place, batch = (filled.feed, filled.version, filled.admission), state.batches[filled.own.batch]
            before, earlier[place] = earlier.get(place), filled.own
            counts = batch.stands and not batch.purged and filled.version == batch.feed.current
            took_over = before is not None or (batch.id in admitted and not batch.superseded)
            counts = counts and batch.feed.version().declared.mode in ("events", "replace")  # format 1 had no others
            if gone and counts and took_over and (notice := inherited(context, batch, before, filled.own, gone)):
                yield notice


def inherited(context: Context, batch: Batch, before: Part | None, after: Part, gone: list[Batch]) -> str | None:
    """What a batch gained from some withdrawals, and would not gain today."""
    if after.counts.accepted and not (batch.superseded or (before and before.counts.accepted)):
        ours = context.state.readings[after.reading]
        for old in (old for old in gone if old is not batch):
            if any(same_records(context, ours, theirs) for theirs in old.readings):
                return (
                    f"{batch.label} is a copy of {old.label}, which was withdrawn or superseded, and it still counts. "
                    f"To mend that: lab withdraw {batch.id} --actor NAME --reason 'a copy of {old.id}'"
                )
    conflicts = skips.with_outcome(skips.load(context.files, before.skipped if before else None), skips.CONFLICT)
    freed = conflicts.join(skips.load(context.files, after.skipped), on="_record", how="anti")["_record"]
    if freed.is_empty():
        return None
    return (
        f"{freed.len():,} records of {batch.label}, from record {freed.min()!s} on, were set aside as conflicts and "
        f"have counted since {gone[0].label} was withdrawn or superseded. To mend that, correct or remove them in a "
        f"copy of the file, and run: lab ingest CONTRACT FILE --supersedes {batch.id}"
    )

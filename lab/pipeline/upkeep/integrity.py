"""`lab check`: hash every named file, and work out every stored total again."""

from collections.abc import Iterator
from contextlib import suppress

import polars as pl

from lab.errors import Damaged, Overtaken
from lab.pipeline.context import Context
from lab.pipeline.display import progress
from lab.pipeline.results.view import View
from lab.pipeline.settling import versions
from lab.store.entries import Part
from lab.store.ledger import BEHIND, Ledger
from lab.wording import counted


def check(context: Context) -> pl.DataFrame:
    """A row for each damaged thing; none if the store is sound."""
    try:
        # From its first commit, whatever this process has already read.
        if Ledger(context.ledger.database, context.ledger.journal).behind():
            raise Damaged(BEHIND, file="ledger")
        context.ledger.refresh()
        found = list(damaged_files(context)) or list(wrong_totals(context))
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

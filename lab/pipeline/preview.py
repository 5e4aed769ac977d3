"""What each action on a waiting batch would lead to. Each is really taken, in a provisional store."""

from collections.abc import Callable
from dataclasses import dataclass
from decimal import Decimal
from functools import partial
from typing import Any

import polars as pl

from lab.errors import LabError
from lab.expressions import sum_present
from lab.pipeline import ingest
from lab.pipeline.context import Context
from lab.pipeline.display import Shown
from lab.pipeline.results.outcome import Outcome
from lab.pipeline.results.view import View
from lab.pipeline.settling.correct import suspected
from lab.pipeline.settling.withdraw import Authority
from lab.store.state import Batch

ACTIONS: dict[str, Callable[..., Outcome]] = {
    "release": ingest.release,
    "retry": ingest.retry,
    "discard": ingest.discard,
}


@dataclass(repr=False)
class Preview(Shown):
    """`action` is the method of `Store` to call, with `options`. The rest is what it would lead to."""

    label: str
    action: str
    options: dict[str, Any]
    status: str
    holds: list[str]  # the rules that would still hold the batch
    reasons: list[str]
    notes: list[str]
    records: int = 0
    total: Decimal | None = None
    totals: pl.DataFrame | None = None


def previews(context: Context, name: str) -> list[Preview]:
    batch = context.ledger.refresh().batch(name)
    if not batch.waiting:
        return []

    def tried(label: str, action: str, **options: str) -> Preview:
        return context.storage.persist(partial(preview, context, batch, label, action, options))

    earlier = {old: context.state.batches[old].received.file for old in suspected(context, batch)}
    replacing = [tried(f"Replace the earlier file, {earlier[old]}", "release", supersedes=old) for old in earlier]
    releases = [tried("Release", "release")] if batch.status == "held" else []
    if releases and "overlap" in releases[0].holds:
        choices = {"once": "duplicate", "again": "new"}
        releases = [tried(f"Release, counting equal records {how}", "release", overlap=choices[how]) for how in choices]
    return [*replacing, *releases, tried("Retry", "retry"), tried("Discard", "discard")]


def preview(context: Context, batch: Batch, label: str, action: str, options: dict[str, Any]) -> Preview:
    with context.provisionally() as (trial, _):
        try:
            outcome = ACTIONS[action](trial, batch.id, Authority("preview", label), **options)
            reasons, notes = outcome.reasons, outcome.notes
        except LabError as error:  # as the action itself would end; the others can still be taken
            reasons, notes = [str(error)], []
        after = trial.state.batches[batch.id]
        result = Preview(label, action, options, after.status, sorted(after.holds), reasons, notes)
        if after.feed.current:
            view = View.of(trial, trial.state, after.feed.name)
            result.records = sum(part.counts.accepted for part in view.parts)
            if view.contract.totals:
                result.totals = view.totals()
                result.total = result.totals.select(sum_present(pl.col("total"))).item()
        return result

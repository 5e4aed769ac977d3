"""The calculations that a store has: by name, as a list, and those that some records reached."""

from collections.abc import Iterator, Sequence

import polars as pl

from lab.errors import NotFound
from lab.pipeline.context import Context
from lab.pipeline.derived.calculation import Calculation
from lab.pipeline.derived.in_sql import opened
from lab.pipeline.derived.inputs import described
from lab.pipeline.derived.stored import Stored, runs
from lab.pipeline.display import COUNT, FLAG, TEXT, TIME, table
from lab.store.state import State


def find(context: Context, state: State, name: str) -> Calculation:
    if not (found := runs(state, name)):
        known = ", ".join(entry.id for entry in runs(state)) or "none"
        raise NotFound(f"no calculation is called {name}; this store has {known}", calculation=name)
    return opened(context, found[-1])


def listing(context: Context) -> pl.DataFrame:
    state = context.ledger.as_of(None)
    rows = [
        {
            "calculation": run.id,
            "name": run.name,
            "pinned": run.pinned,
            "inputs": "; ".join(described(run.entry)),
            "purged": run.id in state.purged,
            "behind": bool(run.behind),
            "stored_at": state.derived_in[run.id].at,
            "source": run.entry.retained["source"],
            "caveats": " ".join(run.caveats) or None,
        }
        for run in (Stored(context, entry) for entry in runs(state))
    ]
    run = {"calculation": TEXT, "name": TEXT, "pinned": COUNT, "inputs": TEXT}
    return table(rows, **run, purged=FLAG, behind=FLAG, stored_at=TIME, source=TEXT, caveats=TEXT)


def changed_by_new_rules(context: Context) -> Iterator[str]:
    """For `lab check`."""
    for run in (opened(context, entry) for entry in runs(context.state)):
        if run.changed:
            is_latest = runs(context.state, run.name)[-1].id == run.id
            advice = f"`lab refresh {run.name}` runs it again." if is_latest else "A later run replaces it."
            yield f"{run.changed} {advice}"


REACHED = pl.Schema(
    {"calculation": TEXT, "input": TEXT, "output_version": TEXT, "record": COUNT}
    | {"outcome": TEXT, "step": TEXT, "detail": TEXT, "row": COUNT, "values": TEXT}
)


def reached(context: Context, feed: str, batch: str, records: Sequence[int] | pl.Series | None = None) -> pl.DataFrame:
    """What some records of a batch, or all, came to in every stored calculation that read them.

    Outcome `emitted` names a result: its output (`step`), `row`, and `values` as JSON. A record that reached none has
    the outcome and step at which its trail stopped. A calculation that was purged has one row, with outcome `purged`.
    """
    found = [REACHED.to_frame()]
    for entry in runs(context.ledger.refresh()):
        calculation = opened(context, entry)
        for source, used in entry.inputs.items():
            if used.feed == feed and batch in used.batches:
                ends = pl.DataFrame({"outcome": ["purged"]})
                if not calculation.purged:
                    ends = calculation.reached(source, batch, records)
                named = {"calculation": entry.id, "input": source, "output_version": used.version}
                found.append(ends.with_columns(**{name: pl.lit(value) for name, value in named.items()}))
    return pl.concat(found, how="diagonal")

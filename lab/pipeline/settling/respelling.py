"""Events that a store holds as the first edition of the reading rules spelt them.

That edition kept `="007"` as written, for one. A file in which the editions may differ is therefore read in both
ways, and a record is a repeat if either reading of it is one.
"""

from collections.abc import Sequence

import polars as pl
from msgspec.structs import replace

from lab.feeds.contract import Contract
from lab.pipeline.context import Context
from lab.pipeline.intake.validate import validate
from lab.pipeline.settling import identity, skips
from lab.pipeline.settling.identity import Holding, columns_of
from lab.store.entries import Reading


def _in_first_edition(context: Context, reading: Reading) -> Reading:
    batch, contract = context.state.batches[reading.batch], replace(context.contract(reading.contract), edition=1)
    made = (each for each in batch.readings if context.contract(each.contract) == contract)
    return next(made, None) or validate(context, batch, contract)


def _may_differ(context: Context, ours: Reading, theirs: Reading) -> bool:
    is_retained = ours.batch not in context.state.purged
    return ours.measurements.respelled and is_retained and context.contract(theirs.contract).edition == 1


def resaves(context: Context, ours: Reading, theirs: Reading) -> bool:
    """Like `identity.resaves`, in either edition."""
    if identity.resaves(context, ours, theirs):
        return True
    return _may_differ(context, ours, theirs) and identity.resaves(context, _in_first_edition(context, ours), theirs)


def known(
    context: Context, reading: Reading, contract: Contract, history: Sequence[Holding]
) -> tuple[list[pl.DataFrame], list[pl.DataFrame]]:
    """Like `identity.known`, in either edition."""
    marks, problems = identity.known(context, reading, contract, history)
    if not (old := [holding for holding in history if _may_differ(context, reading, holding.reading)]):
        return marks, problems
    first = _in_first_edition(context, reading)
    if first.segments == reading.segments:
        return marks, problems

    old_marks, old_problems = identity.known(context, first, contract, old)
    numbers = _places(context, first).join(_places(context, reading), on=["_line", "_nth"], suffix="_now")

    def renumbered(rows: pl.DataFrame, column: str) -> pl.DataFrame:
        now = pl.col(column).replace_strict(numbers["_record"], numbers["_record_now"], default=None)
        return rows.with_columns(now.cast(pl.Int64)).drop_nulls(column)

    marks += [renumbered(rows, "_record") for rows in old_marks]
    problems += [renumbered(rows, "record") for rows in old_problems]
    settled = skips.merged([*(skips.with_outcome(rows, skips.DUPLICATE) for rows in marks), *marks])
    return [settled], [skips.about(rows, skips.with_outcome(settled, skips.CONFLICT)) for rows in problems]


def _places(context: Context, reading: Reading) -> pl.DataFrame:
    """Editions may number records differently, but not lines. An unpivoted line has several records."""
    return columns_of(context, reading, []).with_columns(_nth=pl.col("_record").rank("ordinal").over("_line"))

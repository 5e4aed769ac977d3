"""Events that a store holds as an earlier edition of the reading rules spelt them.

The first edition kept `="007"` as written, for one. A file in which the editions may differ is therefore read in each
way, and a record is a repeat if any reading of it is one.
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


def _in_edition(context: Context, reading: Reading, edition: int) -> Reading:
    batch, contract = context.state.batches[reading.batch], replace(context.contract(reading.contract), edition=edition)
    made = (each for each in batch.readings if context.contract(each.contract) == contract)
    return next(made, None) or validate(context, batch, contract)


def _earlier_edition(context: Context, ours: Reading, theirs: Reading) -> int | None:
    """Theirs, if our file may have other values in it."""
    if not ours.measurements.respelled or ours.batch in context.state.purged:
        return None
    edition = context.contract(theirs.contract).edition
    return edition if edition < context.contract(ours.contract).edition else None


def resaves(context: Context, ours: Reading, theirs: Reading) -> bool:
    """Like `identity.resaves`, in either's edition."""
    if identity.resaves(context, ours, theirs):
        return True
    edition = _earlier_edition(context, ours, theirs)
    return edition is not None and identity.resaves(context, _in_edition(context, ours, edition), theirs)


def known(
    context: Context, reading: Reading, contract: Contract, history: Sequence[Holding]
) -> tuple[list[pl.DataFrame], list[pl.DataFrame]]:
    """Like `identity.known`, in each edition that history has."""
    marks, problems = identity.known(context, reading, contract, history)
    editions = [_earlier_edition(context, reading, holding.reading) for holding in history]
    for edition in sorted({each for each in editions if each}):
        earlier = _in_edition(context, reading, edition)
        if earlier.segments == reading.segments:
            continue
        old = [holding for holding, theirs in zip(history, editions, strict=True) if theirs == edition]
        old_marks, old_problems = identity.known(context, earlier, contract, old)
        numbers = _places(context, earlier).join(_places(context, reading), on=["_line", "_nth"], suffix="_now")
        marks += [_renumbered(rows, "_record", numbers) for rows in old_marks]
        problems += [_renumbered(rows, "record", numbers) for rows in old_problems]
        marks = [skips.merged([*(skips.with_outcome(rows, skips.DUPLICATE) for rows in marks), *marks])]
        problems = [skips.about(rows, skips.with_outcome(marks[0], skips.CONFLICT)) for rows in problems]
    return marks, problems


def _renumbered(rows: pl.DataFrame, column: str, numbers: pl.DataFrame) -> pl.DataFrame:
    now = pl.col(column).replace_strict(numbers["_record"], numbers["_record_now"], default=None)
    return rows.with_columns(now.cast(pl.Int64)).drop_nulls(column)


def _places(context: Context, reading: Reading) -> pl.DataFrame:
    """Editions may number records differently, but not lines. An unpivoted line has several records."""
    return columns_of(context, reading, []).with_columns(_nth=pl.col("_record").rank("ordinal").over("_line"))

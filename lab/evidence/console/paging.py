"""Pages of records and problems, read without holding all of either."""

import polars as pl

from lab.pipeline.context import Context
from lab.pipeline.results.outcome import problems_of
from lab.pipeline.results.selection import Where
from lab.pipeline.results.view import View
from lab.store.state import Batch


def records(view: View, where: Where, offset: int, limit: int) -> pl.DataFrame:
    """A page of matching rows, with the file and the reading that each came from."""
    batches, batch = view.context.state.batches, pl.col("_batch").replace_strict
    files = {part.batch: batches[part.batch].received.file for part in view.parts}
    readings = {part.batch: part.reading for part in view.parts}
    rows = view.page(where, offset, limit).drop("_attempt")
    return rows.with_columns(
        _file=batch(files, return_dtype=pl.String), _reading=batch(readings, return_dtype=pl.String)
    )


class Rejects:
    """A batch's failed records, with all the problems of each. Those of the file as a whole come first."""

    def __init__(self, context: Context, batch: Batch) -> None:
        self._problems = problems_of(context, batch).with_columns(_record=pl.col("record").fill_null(0))
        counted = self._problems.group_by("column", "rule").len().sort("len", "column", "rule", descending=True)
        self.kinds = counted.collect(engine="streaming")

    def numbers(self, kind: tuple[str | None, str] | None) -> pl.Series:
        """The records with a problem of one kind (its column and rule), or of any."""
        rows = self._problems
        if kind:
            rows = rows.filter(pl.col("column").eq_missing(pl.lit(kind[0], pl.String)), pl.col("rule") == kind[1])
        return rows.select("_record").collect(engine="streaming").to_series().sort().unique(maintain_order=True)

    def page(self, numbers: pl.Series, offset: int, limit: int) -> pl.DataFrame:
        rows = self._problems.filter(pl.col("_record").is_in(numbers.slice(offset, limit).implode()))
        by_record = rows.collect(engine="streaming").sort("_record", maintain_order=True)
        return by_record.group_by("record", maintain_order=True).agg(
            pl.col("line").first(), "column", "rule", "value", "message"
        )

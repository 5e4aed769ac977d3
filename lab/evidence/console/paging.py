"""Pages of records and problems, read without holding all of either."""

import polars as pl

from lab.pipeline import versions
from lab.pipeline.context import Context
from lab.pipeline.results.selection import Where, equal, matching
from lab.pipeline.results.view import View
from lab.pipeline.verdicts import problems_of
from lab.store.state import Batch


def records(view: View, where: Where, offset: int, limit: int) -> pl.DataFrame:
    """Matching rows, a segment at a time. Stored totals say which batches can be passed over unread."""
    contract, shape = view.contract, view.shape()
    wanted = matching(where, shape.schema, contract)
    counted = contract.totals and set(where) <= set(versions.groups(contract))
    found = [shape.with_columns(_batch=pl.lit(""), _file=pl.lit(""), _reading=pl.lit(""))]
    for part in view.retained:
        if counted:
            shares = (
                frame.filter(equal(where, frame.schema, contract.timezone)) for frame in view.partial_totals(part)
            )
            if (count := sum(int(share["records"].sum()) for share in shares)) <= offset:
                offset -= count
                continue
        file = view.context.state.batches[part.batch].received.file
        origin = {"_batch": pl.lit(part.batch), "_file": pl.lit(file), "_reading": pl.lit(part.reading)}
        for frame in view.outputs(part):
            rows = frame.filter(wanted).select(*shape.columns, **origin).head(offset + limit).collect()
            found.append(rows.slice(offset, limit))
            offset, limit = max(0, offset - rows.height), limit - found[-1].height
            if not limit:
                return pl.concat(found)
    return pl.concat(found)


class Rejects:
    """A batch's failed records, with all the problems of each. Those of the file as a whole come first."""

    def __init__(self, context: Context, batch: Batch) -> None:
        self._problems = problems_of(context, batch, ordered=False).with_columns(_record=pl.col("record").fill_null(0))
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

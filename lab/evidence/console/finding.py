"""Finding rows, a page at a time. Every box has one rule: exact matches first, then the values that contain the text.

Case is ignored, and so is the width of letters and spaces.
"""

from collections.abc import Mapping

import polars as pl

from lab import View, zones


def ranks(schema: Mapping[str, pl.DataType], typed: Mapping[str, str], timezone: str) -> tuple[pl.Expr, pl.Expr]:
    """Filters for the rows that match exactly, and for the others that match."""

    def folded(words: pl.Expr) -> pl.Expr:
        return words.cast(pl.String).str.normalize("NFKC").str.to_lowercase()

    def pair(name: str, words: str) -> tuple[pl.Expr, pl.Expr]:
        if isinstance(dtype := schema[name], pl.Datetime) and dtype.time_zone:
            without_zone = words[: len("2026-01-31 23:59:59")]
            return zones.local(pl.col(name), timezone).dt.to_string("%Y-%m-%d %H:%M:%S"), pl.lit(without_zone)
        return folded(pl.col(name)), folded(pl.lit(words))

    pairs = [pair(name, words) for name, words in typed.items()]
    exact = pl.all_horizontal(True, *(value == sought for value, sought in pairs))
    return exact, ~exact & pl.all_horizontal(True, *(value.str.contains(part, literal=True) for value, part in pairs))


def matches(frame: pl.DataFrame, typed: Mapping[str, str], timezone: str = "UTC") -> pl.DataFrame:
    return pl.concat(frame.filter(rank) for rank in ranks(frame.schema, typed, timezone))


def matching_records(view: View, typed: Mapping[str, str], offset: int, limit: int) -> pl.DataFrame:
    """The same for a feed's records, which are read no further than the page needs."""
    return view.page({}, offset, limit, ranks(view.no_rows().schema, typed, view.contract.timezone))


class Rejects:
    """A batch's failed records, with all the problems of each. Those of the file as a whole come first."""

    def __init__(self, problems: pl.LazyFrame) -> None:
        self._problems = problems.with_columns(_record=pl.col("record").fill_null(0))
        counted = self._problems.group_by("column", "rule").len().sort("len", "column", "rule", descending=True)
        self.kinds = counted.collect(engine="streaming")

    def numbers(self, kind: tuple[str | None, str] | None) -> pl.Series:
        """The records with a problem of one kind (its column and rule), or of any."""
        rows = self._problems
        if kind:
            rows = rows.filter(pl.col("column").eq_missing(pl.lit(kind[0], pl.String)), pl.col("rule") == kind[1])
        return rows.select("_record").collect(engine="streaming").to_series().sort().unique(maintain_order=True)

    def page(self, numbers: pl.Series, offset: int, limit: int) -> pl.DataFrame:
        """A row for each record. `_problems` has each of its problems in full."""
        rows = self._problems.filter(pl.col("_record").is_in(numbers.slice(offset, limit).implode()))
        by_record = rows.collect(engine="streaming").sort("_record", maintain_order=True)
        return by_record.group_by("record", maintain_order=True).agg(
            pl.col("line").first(),
            problems=pl.concat_str("message", "value", separator=": ", ignore_nulls=True),
            _problems=pl.struct("column", "rule", "value", "message"),
        )

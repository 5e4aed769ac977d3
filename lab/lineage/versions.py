"""An output version's totals: sums and counts by period, which do not depend on how deliveries were split."""

import polars as pl

from lab import zones
from lab.errors import ContractError
from lab.expressions import scale_of
from lab.lineage.combining import grouped
from lab.lineage.steps import RESERVED


def total(
    frame: pl.DataFrame | pl.LazyFrame, *, by: list[str], period: tuple[str, str] | None, timezone: str, sum: str
) -> pl.DataFrame:
    """The `by` columns, `period`, the exact `total` of the values present, and `records`; in no particular order."""
    rows = frame.lazy()
    schema = rows.collect_schema()
    for name in (*by, sum, *(period[:1] if period else ())):
        if name not in schema:
            raise ContractError(f"totals need the column {name}, and there is only {', '.join(schema)}")
    if not (schema[sum].is_integer() or schema[sum].is_decimal()):
        raise ContractError(f"totals sum {sum}, which is {schema[sum]}; only integers and decimals add up exactly")
    keys = {name: pl.col(name) for name in by}
    day, amount = RESERVED + "day", RESERVED + "amount"
    if period:
        rows = rows.with_columns(local_day(period[0], schema[period[0]], timezone).alias(day))
        keys["period"] = _period_number(pl.col(day), period[1])
    rows = rows.with_columns(pl.col(sum).cast(pl.Decimal(38, scale_of(schema[sum]))).alias(amount))
    groups = grouped(rows, keys, {"total": pl.col(amount).sum(), "records": pl.len()}, "skip")
    try:
        totals = groups.with_columns(pl.col("records").cast(pl.Int64)).collect(engine="streaming")
    except pl.exceptions.ComputeError as error:
        if "overflow" not in str(error):
            raise
        raise ContractError(f"a total of {sum} needs more than 38 digits") from error
    if not period:
        return totals
    numbers = totals["period"].unique().sort()
    labels = numbers.to_frame().select(_label(pl.col("period"), period[1])).to_series()
    return totals.with_columns(labels.gather(numbers.search_sorted(totals["period"])).alias("period"))


def period_label(column: str, dtype: pl.DataType, every: str, timezone: str, *, by_polars: bool = False) -> pl.Expr:
    """Each row's period as `total` labels it, or as it did while it went `by_polars`' own rules for a zone."""
    if by_polars and isinstance(dtype, pl.Datetime):
        day = pl.col(column).dt.convert_time_zone(timezone).dt.date()
    else:
        day = local_day(column, dtype, timezone)
    return _label(_period_number(day, every), every).alias("period")


def local_day(column: str, dtype: pl.DataType, timezone: str) -> pl.Expr:
    if dtype == pl.Date:
        return pl.col(column)
    if not isinstance(dtype, pl.Datetime):
        raise ContractError(f"periods follow {column}, which is {dtype} and not a date or timestamp")
    return zones.local(pl.col(column), timezone).dt.date()


def _period_number(day: pl.Expr, every: str) -> pl.Expr:
    """The day, or a number for its longer period, which is cheaper to make than that period's first day."""
    if every in ("day", "year"):
        return day if every == "day" else day.dt.year()
    return day.dt.year() * 12 + (day.dt.month() if every == "month" else day.dt.quarter()) - 1


def _label(number: pl.Expr, every: str) -> pl.Expr:
    if every == "day":
        return number.dt.to_string("%Y-%m-%d")
    if every == "year":
        return number.cast(pl.String).str.zfill(4)
    year, part = (number // 12).cast(pl.String).str.zfill(4), (number % 12 + 1).cast(pl.String)
    return year + "-" + (part.str.zfill(2) if every == "month" else "Q" + part)

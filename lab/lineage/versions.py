"""An output version's totals: sums and counts by period, which do not depend on how deliveries were split."""

import polars as pl

from lab import thresholds, zones
from lab.errors import ContractError
from lab.expressions import scale_of, sum_present


def total(
    frame: pl.DataFrame, *, by: list[str], period: tuple[str, str] | None, timezone: str, sum: str
) -> pl.DataFrame:
    """The `by` columns, `period`, the exact `total` of the values present, and `records`; in no particular order."""
    schema = frame.schema
    for name in (*by, sum, *(period[:1] if period else ())):
        if name not in schema:
            raise ContractError(f"totals need the column {name}, and there is only {', '.join(schema)}")
    if not (schema[sum].is_integer() or schema[sum].is_decimal()):
        raise ContractError(f"totals sum {sum}, which is {schema[sum]}; only integers and decimals add up exactly")
    keys, names = list(map(pl.col, by)), [*by, "period"] if period else by
    if period:
        keys.append(_period_number(local_day(period[0], schema[period[0]], timezone), period[1]).alias("period"))
    rows = frame.lazy().select(*keys, total=pl.col(sum).cast(pl.Decimal(38, scale_of(schema[sum]))))
    sums = sum_present(pl.col("total")), pl.len().cast(pl.Int64).alias("records")
    groups = rows.group_by(names).agg(sums) if names else rows.select(sums).filter(pl.col("records") > 0)
    if period:
        groups = groups.with_columns(_label(pl.col("period").first(), period[1]).over("period").alias("period"))
    # The streaming engine raises where a decimal sum would wrap. The other starts sooner, and would let it.
    units = frame[sum].to_physical()
    is_small = frame.height < thresholds.MANY_ROWS and all(len(str(end)) < 30 for end in (units.min(), units.max()))
    try:
        return groups.collect(engine="in-memory" if is_small else "streaming")
    except pl.exceptions.ComputeError as error:
        if "overflow" not in str(error):
            raise
        raise ContractError(f"a total of {sum} needs more than 38 digits") from error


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

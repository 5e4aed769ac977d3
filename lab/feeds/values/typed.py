"""Columns that a Parquet file has typed already. Each value is the one that its text would be read as."""

from datetime import datetime

import polars as pl

from lab.feeds.terms import DIGITS, NUMERIC, TEMPORAL, Column
from lab.feeds.values.times import Zone

_FLOAT_DIGITS = 15  # no two decimals of so many digits share a float


def takes(column: Column, dtype: pl.DataType) -> bool:
    """Whether `quick` reads the usual values of this type, so that they need not be written out as text."""
    if column.null or column.sign or column.second_header or column.format:
        return False
    if column.type in NUMERIC:
        return dtype.is_integer() or dtype.is_decimal() or (dtype == pl.Float64 and (column.scale or 0) <= 6)
    if column.type in TEMPORAL:
        return dtype in (pl.Date, pl.Datetime)
    return column.type == "boolean" and dtype == pl.Boolean


def quick(cells: pl.Series, column: Column, zone: Zone) -> pl.Expr:
    """Null wherever a cast would lose something, which shows when the value is cast back."""
    cell, dtype, scale = pl.col(cells.name), cells.dtype, column.scale or 0

    def exactly(wanted: pl.DataType, within: pl.Expr | bool = True) -> pl.Expr:
        value = cell.cast(wanted, strict=False)
        return pl.when(within, value.cast(dtype, strict=False) == cell).then(value)

    if column.type == "float":  # A decimal's text gives the nearest float, which its cast need not.
        return pl.when(cell.is_finite()).then(cell) if dtype.is_float() else cell.cast(pl.String).cast(pl.Float64)
    if column.type in NUMERIC:
        is_short = cell.abs() < 10.0 ** (_FLOAT_DIGITS - scale) if dtype.is_float() else True
        if column.type == "integer":
            return exactly(pl.Int64(), is_short)
        return exactly(pl.Decimal(DIGITS, scale), is_short).cast(pl.Decimal(38, scale))
    if column.type == "boolean":
        return cell
    # The first and last years are left to the careful path, where an offset cannot carry them out of range.
    is_usual = cell.cast(pl.Datetime("us"), strict=False).is_between(datetime(1000, 1, 1), datetime(9999, 1, 1))
    if column.type == "date":
        return exactly(pl.Date(), is_usual)
    moments = exactly(pl.Datetime("us"), is_usual)
    return (Zone("UTC") if isinstance(dtype, pl.Datetime) and dtype.time_zone else zone).instants(moments)

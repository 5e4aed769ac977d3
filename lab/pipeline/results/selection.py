"""COLUMN=VALUE as a filter. Values are compared as the column's type, and never become code."""

import re
from collections.abc import Mapping
from datetime import UTC, date, datetime, time
from decimal import Context, Decimal
from typing import TypeAlias

import polars as pl

from lab.errors import LabError
from lab.feeds.contract import Contract
from lab.lineage.versions import period_label
from lab.store.entries import Part
from lab.zones import zone

Where: TypeAlias = Mapping[str, object]

PERIOD = pl.col("period")


def typed(text: str, dtype: pl.DataType, timezone: str) -> object:
    """None for a number that no value of this type can equal."""
    if dtype.is_integer():
        return int(text) if abs(int(text)) < 2**127 else None
    if dtype.is_float():
        return float(text)
    if isinstance(dtype, pl.Decimal):
        if not Decimal(text).is_finite():
            raise ValueError(text)
        scaled = Decimal(text).quantize(Decimal(1).scaleb(-dtype.scale), context=Context(prec=38, traps=[]))
        return scaled if scaled == Decimal(text) else None
    if dtype == pl.Date:
        return date.fromisoformat(text)
    if dtype == pl.Time:
        return time.fromisoformat(text)
    if dtype.is_nested():
        raise ValueError(text)
    if isinstance(dtype, pl.Datetime):
        moment = datetime.fromisoformat(text)
        if dtype.time_zone is None and moment.tzinfo is None:
            return moment
        return (moment if moment.tzinfo else moment.replace(tzinfo=zone(timezone))).astimezone(UTC)
    return {"true": True, "false": False}[text.lower()] if dtype == pl.Boolean else text


def equal(where: Where, schema: Mapping[str, pl.DataType], timezone: str = "UTC") -> pl.Expr:
    """An empty value, or None, selects the rows in which the column is missing."""
    tests = [pl.lit(True)]
    for name, value in where.items():
        if name not in schema:
            known = ", ".join(column for column in schema if not column.startswith("_"))
            raise LabError(f"there is no column {name}; there are {known}", column=name)
        if value is None or value == "":
            is_empty = pl.col(name) == "" if schema[name] == pl.String and value == "" else pl.lit(False)
            tests.append(pl.col(name).is_null() | is_empty)
            continue
        try:
            sought = typed(str(value), schema[name], timezone)
            tests.append(pl.lit(False) if sought is None else pl.col(name) == pl.lit(sought))
        except (ValueError, ArithmeticError, KeyError):
            raise LabError(f"{name} holds {schema[name]} values, and {value!r} is not one", column=name) from None
    return pl.all_horizontal(tests)


def among(records: pl.Series | None) -> pl.Expr:
    """Rows by their record's number. None stands for every record."""
    return pl.lit(True) if records is None else pl.col("_record").is_in(records.implode())


def period_span(where: Where, contract: Contract) -> tuple[str, str] | None:
    """The first and last of a feed's periods that `period=` selects: one, or all in a year, a quarter or a month."""
    period, asked = contract.totals.period if contract.totals else None, str(where.get("period") or "")
    if period is None or not asked:
        return None
    quarter = re.fullmatch(r"(\d{4})-[Qq]([1-4])", asked)
    if quarter and period.every in ("day", "month"):
        first, last = (f"{quarter[1]}-{3 * int(quarter[2]) - back:02}" for back in (2, 0))
    elif re.fullmatch(r"\d{4}(-\d\d)?", asked):
        first = last = asked
    else:
        return asked.upper(), asked.upper()
    return first, f"{last}-~"  # which sorts after every label that starts with `last`


def period_of(schema: pl.Schema, contract: Contract, part: Part | None = None) -> pl.Expr:
    """The period of each of a version's output rows, by the zone rules that a part totalled them with."""
    if not (period := contract.totals and contract.totals.period):
        return pl.lit(None)
    by_polars = part is not None and part.zone_rules is None
    return period_label(period.column, schema[period.column], period.every, contract.timezone, by_polars=by_polars)


def matching(where: Where, schema: pl.Schema, contract: Contract, part: Part | None = None) -> pl.Expr:
    """Like `equal`, for a version's outputs, where `period` stands for the period that a row is totalled in."""
    return in_totals(where, schema, contract, period_of(schema, contract, part) if "period" in where else PERIOD)


def in_totals(where: Where, schema: Mapping[str, pl.DataType], contract: Contract, period: pl.Expr = PERIOD) -> pl.Expr:
    """The same, for rows that have their `period` as a column."""
    if not (contract.totals and contract.totals.period and "period" in where):
        return equal(where, schema, contract.timezone)
    span, others = period_span(where, contract), {name: value for name, value in where.items() if name != "period"}
    in_period = period.is_between(pl.lit(span[0]), pl.lit(span[1])) if span else period.is_null()
    return equal(others, schema, contract.timezone) & in_period

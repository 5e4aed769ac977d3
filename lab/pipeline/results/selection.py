"""COLUMN=VALUE as a filter. Values are compared as the column's type, and never become code."""

from collections.abc import Mapping
from datetime import UTC, date, datetime
from decimal import Context, Decimal
from typing import TypeAlias
from zoneinfo import ZoneInfo

import polars as pl

from lab.errors import LabError
from lab.feeds.contract import Contract
from lab.lineage.versions import period_label

Where: TypeAlias = Mapping[str, object]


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
    if dtype == pl.Datetime:
        moment = datetime.fromisoformat(text)
        return (moment if moment.tzinfo else moment.replace(tzinfo=ZoneInfo(timezone))).astimezone(UTC)
    return {"true": True, "false": False}[text.lower()] if dtype == pl.Boolean else text


def equal(where: Where, schema: Mapping[str, pl.DataType], timezone: str = "UTC") -> pl.Expr:
    """An empty value, or None, selects the rows in which the column is missing."""
    tests = [pl.lit(True)]
    for name, value in where.items():
        if name not in schema or name.startswith("_"):
            known = ", ".join(column for column in schema if not column.startswith("_"))
            raise LabError(f"there is no column {name}; there are {known}", column=name)
        if value is None or value == "":
            tests.append(pl.col(name).is_null())
            continue
        try:
            sought = typed(str(value), schema[name], timezone)
            tests.append(pl.lit(False) if sought is None else pl.col(name) == pl.lit(sought))
        except (ValueError, ArithmeticError, KeyError):
            raise LabError(f"{name} holds {schema[name]} values, and {value!r} is not one", column=name) from None
    return pl.all_horizontal(tests)


def matching(where: Where, schema: pl.Schema, contract: Contract) -> pl.Expr:
    """Like `equal`, for a version's outputs, where `period` stands for the period of its totals."""
    period = contract.totals.period if contract.totals else None
    if period is None or "period" not in where:
        return equal(where, schema, contract.timezone)
    label = period_label(period.column, schema[period.column], period.every, contract.timezone)
    in_period = label == pl.lit(str(where["period"])) if where["period"] else label.is_null()
    return equal({name: v for name, v in where.items() if name != "period"}, schema, contract.timezone) & in_period

"""Cells to typed values."""

import polars as pl

from lab.feeds.terms import Terms

_TYPES: dict[str, pl.DataType] = {
    "text": pl.String(),
    "integer": pl.Int64(),
    "date": pl.Date(),
    "timestamp": pl.Datetime("us", "UTC"),
    "boolean": pl.Boolean(),
    "float": pl.Float64(),
}


def schema(contract: Terms) -> dict[str, pl.DataType]:
    """The type of each declared column, in the contract's order."""
    return {name: _TYPES.get(c.type) or pl.Decimal(38, c.scale or 0) for name, c in contract.columns.items()}

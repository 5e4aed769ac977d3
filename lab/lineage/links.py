"""Links: for one step, which input row became which output row, or why it became none.

A row is named by its position in its step's output, so links hold integers and fixed words, never a value from the
data. A step that keeps every row in place has no links at all. The builders here are lazy: a run only captures a mask
or two index columns, and the table is worked out when a question needs it.
"""

import polars as pl

# In order of precedence: an item whose copies end differently takes the first of their outcomes.
OUTCOMES = (
    "unresolved",
    "error",
    "dead_lettered",
    "dropped_by_backpressure",
    "emitted",
    "aggregated",
    "joined",
    "filtered_out",
    "consumed_without_emission",
)
OUTCOME = pl.Enum(OUTCOMES)

LINKS = pl.Schema(
    {
        "side": pl.UInt8(),  # which of the step's inputs
        "parent": pl.UInt32(),
        "row": pl.UInt32(),  # null if the parent became no row
        "outcome": OUTCOME,  # null if the item travels on
        "detail": pl.String(),
        "peers": pl.UInt32(),  # in a window: rows with the same number depend on each other
    }
)


def links(frame: pl.LazyFrame, **given: pl.Expr | int | str | None) -> pl.LazyFrame:
    """`frame` in the shape of LINKS, with the `given` columns added and the rest left empty."""
    columns = {name: pl.lit(0 if name == "side" else None) for name in LINKS}
    columns |= {name: pl.col(name) for name in frame.collect_schema()}
    columns |= {name: value if isinstance(value, pl.Expr) else pl.lit(value) for name, value in given.items()}
    return frame.select(columns[name].cast(dtype).alias(name) for name, dtype in LINKS.items())


def positions(count: int, name: str) -> pl.LazyFrame:
    return pl.LazyFrame().select(pl.int_range(count, dtype=pl.UInt32).alias(name))


def from_parents(parents: pl.Series, count: int, unused: str, **given: int | str) -> pl.LazyFrame:
    """`parents` names each output row's parent among `count`. Those never named end for the reason `unused`."""
    used = parents.alias("parent").to_frame().lazy().with_row_index("row").drop_nulls("parent")
    rest = positions(count, "parent").join(used, on="parent", how="anti")
    ended = given | {"outcome": "consumed_without_emission", "detail": unused}
    return pl.concat([links(used, **given), links(rest, **ended)])


def packed(table: pl.LazyFrame) -> pl.LazyFrame:
    """For storing: positions as differences from the one before, which mostly repeat and so compress to nothing."""
    position = pl.col("parent", "row").cast(pl.Int64)
    return table.with_columns(position - position.forward_fill().shift().fill_null(0))


def unpacked(table: pl.LazyFrame) -> pl.LazyFrame:
    return table.with_columns(pl.col("parent", "row").cum_sum().cast(pl.UInt32))

"""What every file format is reduced to: a layout, and blocks of rows whose cells are text."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import polars as pl

from lab.feeds.formats.layout import MAX_FIELD_BYTES, Layout, Unreadable

BLOCK_ROWS = 800_000
BLOCK_CELLS = 5_000_000


class Fault(NamedTuple):
    """A row that is invalid as a whole."""

    line: int
    rule: str
    value: str
    message: str


@dataclass
class Block:
    """`rows` has a column for each position, named "0", "1" and so on, and `_line`. An empty cell is null.

    `swallowed` has the same columns: lines from inside quoted cells that are as wide as a record.
    """

    rows: pl.DataFrame
    faults: list[Fault] = field(default_factory=list)
    swallowed: pl.DataFrame | None = None


@dataclass
class Table:
    """`separator` is None where the format is not delimited text."""

    layout: Layout
    blocks: Iterator[Block]
    separator: str | None = None


def cell_schema(width: int) -> dict[str, pl.DataType]:
    return {str(position): pl.String() for position in range(width)}


def from_rows(rows: Sequence[Sequence[str | None]], lines: Sequence[int], width: int) -> pl.DataFrame:
    """Rows of any length as a frame of this width."""
    fitted = [row if len(row) == width else [*row[:width], *[None] * (width - len(row))] for row in rows]
    frame = pl.DataFrame(fitted, schema=cell_schema(width), orient="row")
    return frame.with_columns(_line=pl.Series(lines, dtype=pl.Int64))


def trimmed(rows: pl.DataFrame) -> pl.DataFrame:
    cells = pl.exclude("_line")
    return rows.with_columns(cells.str.strip_chars()).with_columns(pl.when(cells != "").then(cells).name.keep())


def finished(
    rows: pl.DataFrame, faults: list[Fault], swallowed: pl.DataFrame | None = None, *, short: bool = False
) -> Block:
    """A block without the rows that have no content, and within the limit on a field, as `short` rows must be."""
    cells = [column for column in rows if column.name != "_line"]
    for column in () if short else cells:
        sizes = column.str.len_bytes()
        if (largest := sizes.arg_max()) is not None and sizes[largest] > MAX_FIELD_BYTES:
            line = rows["_line"][largest]
            raise Unreadable("limit", f"a field on line {line} is over the limit of {MAX_FIELD_BYTES >> 20} MiB", line)
    if all(column.has_nulls() for column in cells):
        faulty = pl.col("_line").is_in([fault.line for fault in faults])
        rows = rows.filter(pl.any_horizontal(pl.exclude("_line").is_not_null()) | faulty)
    return Block(rows, faults, swallowed)


def shape_fault(cells: Sequence[str | None], layout: Layout, line: int, text: str) -> Fault | None:
    if len(cells) < layout.least and any(cell and cell.strip() for cell in cells):
        return Fault(line, "fields", text, f"the row has {len(cells)} of the header's {layout.least} fields")
    if any(cell and cell.strip() for cell in cells[layout.width :]):
        return Fault(line, "fields", text, f"the row has content beyond the header's {layout.width} fields")
    return None

"""What every file format is reduced to: a layout, and blocks of rows whose cells are text."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import polars as pl

from lab.feeds.formats.layout import MAX_FIELD_BYTES, Layout, UnreadableFile
from lab.store.findings import Check

MAX_RANGES = 200


class Fault(NamedTuple):
    """A row that is invalid as a whole, perhaps through the cell of one declared `column`."""

    line: int
    rule: str
    value: str
    message: str
    column: str | None = None

    @property
    def is_short(self) -> bool:
        return self.message.startswith("the row has only")

    @property
    def is_long(self) -> bool:
        """Whether the row has content that its block has no column for."""
        return self.rule == "fields" and not self.is_short


@dataclass(frozen=True)
class Block:
    """`rows` has a column for each position, named "0", "1" and so on, and `_line`. An empty cell is null."""

    rows: pl.DataFrame
    faults: list[Fault] = field(default_factory=list)
    swallowed: pl.DataFrame | None = None  # as `rows`: lines from inside quoted cells that are as wide as a record
    written: pl.DataFrame | None = None  # `_line` and `text` of delimited lines, if the contract skips rows
    plain: bool = False  # known to hold no cell that has a second spelling
    unended: int | None = None  # the file's last line, if neither a line end nor a closing quote shows it complete

    def only(self, rows: pl.DataFrame) -> "Block":
        """The block with some of its rows."""
        lines = set(rows["_line"]) if self.faults else set()
        return replace(self, rows=rows, faults=[fault for fault in self.faults if fault.line in lines])


@dataclass
class Table:
    """`notes` are complete once the blocks end. If `respelled`, the first edition may have read other values."""

    layout: Layout
    blocks: Iterator[Block]
    notes: list[Check] = field(default_factory=list)
    respelled: bool = False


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
            raise UnreadableFile(
                "limit", f"a field on line {line} is over the limit of {MAX_FIELD_BYTES >> 20} MiB", line
            )
    if all(column.has_nulls() for column in cells):
        faulty = pl.col("_line").is_in([fault.line for fault in faults])
        rows = rows.filter(pl.any_horizontal(pl.exclude("_line").is_not_null()) | faulty)
    return Block(rows, faults, swallowed)


def shape_fault(cells: Sequence[str | None], layout: Layout, line: int, text: str) -> Fault | None:
    if len(cells) < layout.least and any(cell and cell.strip() for cell in cells):
        return Fault(line, "fields", text, f"the row has only {len(cells)} of the {layout.least} fields that it needs")
    if any(cell and cell.strip() for cell in cells[layout.width :]):
        return Fault(line, "fields", text, f"the row has content beyond the file's {layout.width} columns")
    return None


def listed(numbers: Iterable[int], noun: str = "line") -> str:
    """Such as `lines 3, 7-9`."""
    ranges: list[list[int]] = []
    for number in (numbers := sorted(set(numbers))):
        if ranges and ranges[-1][1] == number - 1:
            ranges[-1][1] = number
        else:
            ranges.append([number, number])
    shown = ", ".join(str(first) if first == last else f"{first}-{last}" for first, last in ranges[:MAX_RANGES])
    more = sum(last + 1 - first for first, last in ranges[MAX_RANGES:])
    return f"{noun}{'s' * (len(numbers) > 1)} {shown}" + (f" and {more:,} more" if more else "")

"""What every file format is reduced to: a layout, and blocks of rows whose cells are text.

JSON, Parquet and xlsx have types of their own. Each such cell is written out as text that can be read in one way only,
so that one set of rules judges every format.
"""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from datetime import datetime, time
from decimal import Decimal
from typing import Any, Literal, NamedTuple

import polars as pl

from lab import thresholds
from lab.feeds.formats.layout import MAX_FIELD_BYTES, Layout, UnreadableFile
from lab.feeds.terms import NUMERIC, Terms
from lab.store.findings import Check

MAX_RANGES = 200
LOOKS_GROUPED = r"^-?[1-9][0-9]{0,2}\.[0-9]{3}$"


class Fault(NamedTuple):
    """A row that is invalid as a whole, perhaps through the cell of one declared `column`."""

    line: int
    rule: str
    value: str
    message: str
    column: str | None = None
    width: Literal["short", "long"] | None = None  # if it has too few fields, or content beyond the last column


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
    """`notes` are complete once the blocks end. If `respelled`, an earlier release may have read other values."""

    layout: Layout
    blocks: Iterator[Block]
    notes: list[Check] = field(default_factory=list)
    respelled: bool = False


def cell_schema(width: int) -> dict[str, pl.DataType]:
    return {str(position): pl.String() for position in range(width)}


def from_rows(rows: Sequence[tuple[int, Sequence[str | None]]], width: int) -> pl.DataFrame:
    """Rows of any length, each with its line, as a frame of this width."""
    fitted = [row if len(row) == width else [*row[:width], *[None] * (width - len(row))] for _, row in rows]
    frame = pl.DataFrame(fitted, schema=cell_schema(width), orient="row")
    return frame.with_columns(_line=pl.Series([line for line, _ in rows], dtype=pl.Int64))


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
        advice = f"if the supplier leaves off empty last cells, set min_fields = {len(cells)} under [file]"
        message = f"the row has only {len(cells)} of the {layout.least} fields that it needs; {advice}"
        return Fault(line, "fields", text, message, width="short")
    if any(cell and cell.strip() for cell in cells[layout.width :]):
        message = f"the row has content beyond column {layout.width}; if it is a column, declare it by its position"
        return Fault(line, "fields", text, message, width="long")
    return None


class Row(NamedTuple):
    line: int
    values: Sequence[Any]
    faults: Sequence[Fault] = ()


def as_text(value: Any) -> str | None:
    match value:
        case str() | None:
            return value
        case bool():
            return str(value).lower()
        case float():
            return as_text(Decimal(f"{value:.15g}" if abs(value) < 1e10 else repr(value).removesuffix(".0")))
        case Decimal():
            return f"{value:f}" if abs(value.adjusted()) < 60 else str(value)
        case datetime():
            return value.date().isoformat() if value.time() == time() else value.isoformat()
        case list() | dict():
            return json.dumps(value, default=as_text, ensure_ascii=False, sort_keys=True)
    return str(value)


def as_json(row: dict[str, Any]) -> str:
    """For a row that has no bytes of its own."""
    return json.dumps(row, default=as_text, ensure_ascii=False)


def numeric_positions(contract: Terms, layout: Layout) -> set[int]:
    sources, unpivot = contract.sources(), contract.file.unpivot
    positions = {p for cells, p in layout.positions.items() if contract.columns[sources[cells].column].type in NUMERIC}
    positions |= set() if layout.balance is None else {layout.balance}
    return positions.union(layout.undeclared if unpivot and contract.columns[unpivot.values].type in NUMERIC else ())


def _as_number(value: Any, mark: str | None) -> str | None:
    """A true number under the contract's decimal mark. With none, 1.234 gains a zero so that it is not 1234."""
    text = as_text(value)
    if text is None or isinstance(value, str):
        return text
    return text.replace(".", mark) if mark else text + "0" * bool(re.match(LOOKS_GROUPED, text))


def row_blocks(rows: Iterable[Row], layout: Layout, contract: Terms) -> Iterator[Block]:
    numeric, mark, rows = numeric_positions(contract, layout), contract.file.decimal, iter(rows)
    while True:
        texts, size = [], 0
        faults: list[Fault] = []
        for line, values, found in rows:
            cells = [_as_number(v, mark) if n in numeric else as_text(v) for n, v in enumerate(values)]
            faults += found
            if any(cell and cell.strip() for cell in cells[layout.width :]):
                faults += filter(None, [shape_fault(cells, layout, line, ",".join(c or "" for c in cells))])
            texts.append((line, cells))
            size += sum(map(len, filter(None, cells)))
            if size > thresholds.BLOCK_BYTES or len(texts) * layout.width > thresholds.PYTHON_CELLS:
                break
        if not texts:
            return
        yield finished(trimmed(from_rows(texts, layout.width)), faults)


@contextmanager
def damage(kind: str) -> Iterator[None]:
    """These libraries raise whatever their parsers meet, and their messages may quote the file."""
    try:
        yield
    except (UnreadableFile, MemoryError):
        raise
    except (Exception, pl.exceptions.PanicException) as error:
        if isinstance(error, OSError) and error.errno not in (None, 22):
            raise
        raise UnreadableFile("format", f"the {kind} is damaged or cut short ({type(error).__name__})") from None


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

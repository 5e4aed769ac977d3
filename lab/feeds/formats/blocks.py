"""What every file format is reduced to: a layout, and blocks of rows whose cells are text.

JSON, Parquet and xlsx have types of their own. Each such cell is written out as text that can be read in one way only,
so that one set of rules judges every format. Only a Parquet column that needs no reading keeps its type.
"""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from datetime import datetime, time
from decimal import Decimal
from itertools import starmap
from typing import Any, Literal, NamedTuple, TypeVar

import polars as pl

from lab import thresholds
from lab.feeds.formats.layout import MAX_FIELD_BYTES, Layout, UnreadableFile
from lab.feeds.terms import NUMERIC, Terms
from lab.store.findings import Check

T = TypeVar("T")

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


def numbered(frame: pl.DataFrame, line: int) -> pl.DataFrame:
    """In one chunk, like its numbers: polars would otherwise join the chunks anew for every filter."""
    lines = pl.int_range(line, line + frame.height, dtype=pl.Int64, eager=True)
    return frame.rechunk().hstack([lines.alias("_line")])


def trimmed(rows: pl.DataFrame) -> pl.DataFrame:
    cells = pl.col(pl.String)
    return rows.with_columns(cells.str.strip_chars()).with_columns(pl.when(cells != "").then(cells).name.keep())


def finished(rows: pl.DataFrame, faults: Sequence[Fault] = (), *, bare: bool = False) -> Block:
    """A block of trimmed cells within the limit, as `bare` ones are known to be. Rows with no content are left out."""
    rows = rows if bare else trimmed(rows)
    for column in () if bare else rows.select(pl.col(pl.String)):
        sizes = column.str.len_bytes()
        if (largest := sizes.arg_max()) is not None and sizes[largest] > MAX_FIELD_BYTES:
            line = rows["_line"][largest]
            raise UnreadableFile(
                "limit", f"a field on line {line} is over the limit of {MAX_FIELD_BYTES >> 20} MiB", line
            )
    if all(column.has_nulls() for column in rows if column.name != "_line"):
        faulty = pl.col("_line").is_in([fault.line for fault in faults])
        rows = rows.filter(pl.any_horizontal(pl.exclude("_line").is_not_null()) | faulty)
    return Block(rows, list(faults))


def fullness(rows: int, width: int, size: float = 0) -> float:
    """The share of a block that so many rows take, if they have `size` bytes."""
    return max(rows / thresholds.BLOCK_ROWS, rows * width / thresholds.BLOCK_CELLS, size / thresholds.BLOCK_BYTES)


def gathered(parts: Iterable[T], share: Callable[[T], float]) -> Iterator[list[T]]:
    """As many parts at a time as fit a block, of which each takes its `share`."""
    some, filled = list[T](), 0.0
    for part in parts:
        if (filled := filled + (own := share(part))) > 1 and some:
            yield some
            some, filled = [], own
        some.append(part)
    if some:
        yield some


def full_blocks(small: Iterable[Block]) -> Iterator[Block]:
    for some in gathered(small, lambda block: fullness(*block.rows.shape, block.rows.estimated_size())):
        yield Block(pl.concat(block.rows for block in some), [fault for block in some for fault in block.faults])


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


def column_text(values: pl.Series) -> pl.Series:
    """`as_text` for a column of a Parquet file, whose instants are in UTC."""
    with damage("Parquet file"):
        if isinstance(dtype := values.dtype, pl.Datetime):
            return values.dt.to_string("%Y-%m-%dT%H:%M:%S%.f" + "Z" * bool(dtype.time_zone))
        texts = values.dt.to_string() if dtype.is_temporal() else values.cast(pl.String)
    if dtype.is_float():
        texts = texts.str.strip_suffix(".0")
        exponents = texts.str.contains("e", literal=True).arg_true()
        texts.scatter(exponents, pl.Series([as_text(Decimal(text)) for text in texts[exponents]], dtype=pl.String))
    return texts


def under_mark(numbers: pl.Series, mark: str | None) -> pl.Series:
    """True numbers under the contract's decimal mark. With none, 1.234 gains a zero so that it is not 1234."""
    if not numbers.str.contains(".", literal=True).any():
        return numbers
    return numbers.str.replace(".", mark, literal=True) if mark else numbers.str.replace(LOOKS_GROUPED, "${0}0")


def row_blocks(rows: Iterable[Row], layout: Layout, contract: Terms) -> Iterator[Block]:
    """Rows of Python's values, a cell at a time."""
    numeric, mark = numeric_positions(contract, layout), contract.file.decimal

    def spelled(position: int, value: Any) -> str | None:
        text = as_text(value)
        if text is None or isinstance(value, str) or position not in numeric:
            return text
        return text.replace(".", mark) if mark else text + "0" * bool(re.match(LOOKS_GROUPED, text))

    def share(row: Row) -> float:
        size = sum(map(len, filter(None, row.values)))
        return max(size / thresholds.BLOCK_BYTES, layout.width / thresholds.PYTHON_CELLS)

    texts = (Row(line, list(starmap(spelled, enumerate(values))), faults) for line, values, faults in rows)
    for some in gathered(texts, share):
        faults = [fault for row in some for fault in row.faults]
        for line, cells, _ in some:
            if any(cell and cell.strip() for cell in cells[layout.width :]):
                faults += filter(None, [shape_fault(cells, layout, line, ",".join(c or "" for c in cells))])
        yield finished(from_rows([row[:2] for row in some], layout.width), faults)


def mixed_blocks(usual: pl.DataFrame | None, others: Iterable[Row], layout: Layout, contract: Terms) -> Iterator[Block]:
    """In the order of their lines, the rows that a quick reader took and those that it left to a careful one."""
    usual = from_rows([], layout.width) if usual is None else finished(usual).rows
    for block in row_blocks(others, layout, contract):
        above = usual["_line"].search_sorted(max(block.rows["_line"].tail(1), default=0))
        yield Block(usual.head(above).merge_sorted(block.rows, "_line"), block.faults)
        usual = usual.slice(above)
    yield Block(usual)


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

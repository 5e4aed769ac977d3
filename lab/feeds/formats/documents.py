"""Formats whose cells have types of their own: JSON Lines, Parquet and xlsx.

Each cell is written out as text that has one reading, so that one set of rules judges every format.
"""

import json
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime, time
from decimal import Decimal
from itertools import islice
from pathlib import Path
from typing import Any

import polars as pl

from lab import thresholds
from lab.feeds.contract import Contract
from lab.feeds.formats import blocks
from lab.feeds.formats.blocks import Block, Fault, Table
from lab.feeds.formats.layout import MAX_TITLE_ROWS, HeaderSearch, Layout, Unreadable, check_width
from lab.feeds.formats.streams import open_lines
from lab.feeds.terms import NUMERIC, fold

Row = tuple[int, Sequence[Any] | Fault]
_SHEET_ROWS = 1 << 20
_PYTHON_CELLS = 1_000_000
_LOOKS_GROUPED = r"^-?[1-9][0-9]{0,2}\.[0-9]{3}$"


def as_text(value: Any) -> str | None:
    match value:
        case str() | None:
            return value
        case bool():
            return str(value).lower()
        case float():
            # A spreadsheet shows 15 digits, and hides the binary noise of its arithmetic below them.
            return as_text(Decimal(f"{value:.15g}" if abs(value) < 1e10 else repr(value).removesuffix(".0")))
        case Decimal():
            return f"{value:f}" if abs(value.adjusted()) < 60 else str(value)
        case datetime():
            return value.date().isoformat() if value.time() == time() else value.isoformat()
        case list() | dict():
            return json.dumps(value, default=as_text, ensure_ascii=False, sort_keys=True)
    return str(value)


def _numeric_positions(contract: Contract, layout: Layout) -> set[int]:
    positions = {position for name, position in layout.positions.items() if contract.columns[name].type in NUMERIC}
    unpivot = contract.file.unpivot
    return positions.union(layout.undeclared if unpivot and contract.columns[unpivot.values].type in NUMERIC else ())


def _as_number(value: Any, mark: str | None) -> str | None:
    """A true number under the contract's decimal mark. With none, 1.234 gains a zero so that it is not 1234."""
    text = as_text(value)
    if text is None or isinstance(value, str):
        return text
    return text.replace(".", mark) if mark else text + "0" * bool(re.match(_LOOKS_GROUPED, text))


def _blocks(rows: Iterator[Row], layout: Layout, contract: Contract) -> Iterator[Block]:
    numeric, mark = _numeric_positions(contract, layout), contract.file.decimal
    while True:
        texts, lines, faults, size = [], [], [], 0
        for line, row in rows:
            fault, values = (row, ()) if isinstance(row, Fault) else (None, row)
            cells = [_as_number(v, mark) if n in numeric else as_text(v) for n, v in enumerate(values)]
            if len(cells) > layout.width:
                fault = blocks.shape_fault(cells, layout, line, ",".join(cell or "" for cell in cells))
            faults += [fault] if fault else []
            texts.append(cells)
            lines.append(line)
            size += sum(map(len, filter(None, cells)))
            if size > thresholds.BLOCK_BYTES or len(lines) * layout.width > _PYTHON_CELLS:
                break
        if not lines:
            return
        yield blocks.finished(blocks.trimmed(blocks.from_rows(texts, lines, layout.width)), faults)


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        raise ValueError
    return found


def json_objects(path: Path, encoding: str) -> Iterator[tuple[int, dict[str, Any] | Fault]]:
    decode = json.JSONDecoder(parse_float=Decimal, parse_constant=str, object_pairs_hook=_unique_keys).decode
    line = 0
    with open_lines(path, encoding) as lines:
        while data := lines.take(1 << 20, line + 1):
            for text in map(bytes.decode, data.splitlines()):
                line += 1
                if not text.strip():
                    continue
                try:
                    value = decode(text)
                    if "\\u" in text:
                        (as_text(value) or "").encode()  # Half of a surrogate pair is not text.
                except (ValueError, ArithmeticError, RecursionError):
                    value = None
                if not isinstance(value, dict):
                    value = Fault(line, "json", text, "the line is not one JSON object with distinct keys")
                yield line, value


def json_keys(path: Path, encoding: str) -> dict[str, int]:
    """The position of each key that any object has. Keys that differ only as headers may share one."""
    keys: dict[str, int] = {}
    positions: dict[str, int] = {}
    for _, value in json_objects(path, encoding):
        if isinstance(value, dict) and not value.keys() <= keys.keys():
            keys |= {key: positions.setdefault(fold(key), len(positions)) for key in value}
            check_width(len(keys))
    return keys


def open_json_lines(path: Path, contract: Contract, search: HeaderSearch) -> Table:
    keys = json_keys(path, contract.file.encoding)
    header = list({position: key for key, position in keys.items()}.values())
    seen = set(map(fold, header))
    for name, headers in contract.headers().items():
        if not contract.columns[name].required and seen.isdisjoint(map(fold, headers)):
            header.append(headers[0])  # Writers of JSON commonly leave out what is null.
    if not (layout := search.match(header, 0)):
        raise search.failure()

    def rows() -> Iterator[Row]:
        for line, value in json_objects(path, contract.file.encoding):
            if isinstance(value, Fault):
                yield line, value
            elif len(cells := {keys[key]: item for key, item in value.items()}) < len(value):
                yield line, Fault(line, "json", as_text(value) or "", "two of the object's keys name one column")
            else:
                yield line, [cells.get(position) for position in range(len(header))]

    return Table(layout, _blocks(rows(), layout, contract))


@contextmanager
def _damage(kind: str) -> Iterator[None]:
    """These libraries raise whatever their parsers meet, and their messages may quote the file."""
    try:
        yield
    except (Unreadable, MemoryError):
        raise
    except (Exception, pl.exceptions.PanicException) as error:
        if isinstance(error, OSError) and error.errno not in (None, 22):
            raise
        raise Unreadable("format", f"the {kind} is damaged or cut short ({type(error).__name__})") from None


def parquet_slice(path: Path, start: int, length: int) -> pl.DataFrame:
    with _damage("Parquet file"):
        return pl.scan_parquet(path, glob=False, hive_partitioning=False).slice(start, length).collect()


def _column_text(values: pl.Series, numeric: bool, mark: str | None) -> pl.Series:
    dtype = values.dtype
    if dtype.is_nested():
        return pl.Series([as_text(value) for value in values.to_list()], dtype=pl.String)
    if dtype == pl.Binary:
        try:
            return values.cast(pl.String)
        except pl.exceptions.PolarsError:
            return values.bin.encode("hex")
    if isinstance(dtype, pl.Datetime):
        moments = values.dt.convert_time_zone("UTC") if dtype.time_zone else values
        return moments.dt.to_string("%Y-%m-%dT%H:%M:%S%.f" + "Z" * bool(dtype.time_zone))
    texts = values.dt.to_string() if dtype.is_temporal() else values.cast(pl.String)
    if dtype.is_float():
        texts = texts.str.strip_suffix(".0")
        exponents = texts.str.contains("e", literal=True).arg_true()
        texts.scatter(exponents, pl.Series([as_text(Decimal(text)) for text in texts[exponents]], dtype=pl.String))
    if numeric and (dtype.is_float() or dtype.is_decimal()):
        return texts.str.replace(".", mark, literal=True) if mark else texts.str.replace(_LOOKS_GROUPED, "${0}0")
    return texts


def parquet_blocks(path: Path, width: int, numeric: set[int], mark: str | None) -> Iterator[Block]:
    start, length = 0, min(500_000, blocks.BLOCK_ROWS, blocks.BLOCK_CELLS // width)
    while (frame := parquet_slice(path, start, length)).height:
        with _damage("Parquet file"):
            rows = pl.DataFrame({str(n): _column_text(cells, n in numeric, mark) for n, cells in enumerate(frame)})
        lines = pl.int_range(start + 1, start + frame.height + 1, dtype=pl.Int64, eager=True)
        yield blocks.finished(blocks.trimmed(rows.with_columns(_line=lines)), [])
        start += frame.height


def open_parquet(path: Path, contract: Contract, search: HeaderSearch) -> Table:
    if not (layout := search.match(parquet_slice(path, 0, 0).columns, 0)):
        raise search.failure()
    return Table(
        layout, parquet_blocks(path, layout.width, _numeric_positions(contract, layout), contract.file.decimal)
    )


@contextmanager
def worksheets(path: Path) -> Iterator[dict[str, Iterator[tuple[int, Sequence[Any]]]]]:
    """The numbered rows of each sheet. A formula gives the result that was saved with it."""
    import openpyxl

    def rows(sheet: Any) -> Iterator[tuple[int, Sequence[Any]]]:
        sheet.reset_dimensions()  # Some writers state a wrong size, and rows beyond it would be lost.
        numbered = enumerate(sheet.iter_rows(values_only=True), 1)
        while True:
            with _damage("workbook"), warnings.catch_warnings(action="ignore"):
                some = list(islice(numbered, 200))
            if not some:
                return
            if some[-1][0] > _SHEET_ROWS:
                raise Unreadable("limit", f"a sheet has more than the {_SHEET_ROWS:,} rows that xlsx allows")
            yield from some

    with path.open("rb") as file:
        with _damage("workbook"), warnings.catch_warnings(action="ignore"):
            book = openpyxl.load_workbook(file, read_only=True, data_only=True, keep_links=False)
        yield {sheet.title: rows(sheet) for sheet in book.worksheets}


def header_cells(values: Iterable[Any]) -> list[str]:
    cells = [as_text(value) or "" for value in values]
    while cells and not cells[-1].strip():
        cells.pop()
    return cells


def find_sheet(
    sheets: dict[str, Iterator[tuple[int, Sequence[Any]]]], contract: Contract, search: HeaderSearch
) -> tuple[Layout, Iterator[tuple[int, Sequence[Any]]]]:
    """The one sheet that has the header, and its rows below that."""
    wanted = contract.file.sheet
    if wanted is not None and wanted not in sheets:
        raise Unreadable("sheet", f'the workbook has no sheet "{wanted}"; set `sheet` under [file] to one that it has')
    found = []
    for rows in sheets.values() if wanted is None else [sheets[wanted]]:
        layouts = (search.match(header_cells(values), line) for line, values in islice(rows, MAX_TITLE_ROWS + 1))
        if layout := next(filter(None, layouts), None):
            found.append((layout, rows))
    if len(found) > 1:
        raise Unreadable("sheet", f"{len(found)} sheets have the header; name one with `sheet` under [file]")
    if not found:
        raise search.failure()
    return found[0]


@contextmanager
def open_workbook(path: Path, contract: Contract, search: HeaderSearch) -> Iterator[Table]:
    with worksheets(path) as sheets:
        layout, rows = find_sheet(sheets, contract, search)
        yield Table(layout, _blocks(rows, layout, contract))

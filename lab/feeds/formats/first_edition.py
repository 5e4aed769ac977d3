"""Parquet files and workbooks as the first edition read them.

Nothing new is read this way. Stores hold records that were, and those must be found again in their artifacts.
"""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count, islice, takewhile
from pathlib import Path
from typing import Any

import openpyxl
import polars as pl

from lab.feeds.formats.blocks import Block, Table
from lab.feeds.formats.documents import Row, as_text, damage, numeric_positions, row_blocks
from lab.feeds.formats.layout import MAX_TITLE_ROWS, HeaderSearch, HeadRow, Layout, UnreadableFile, extent
from lab.feeds.formats.parquet import column_text, text_blocks
from lab.feeds.formats.workbook import row_object
from lab.feeds.terms import Terms


def _slice(path: Path, start: int, length: int) -> pl.DataFrame:
    with damage("Parquet file"):
        return pl.scan_parquet(path, glob=False, hive_partitioning=False).slice(start, length).collect()


def _spelled(values: pl.Series) -> pl.Series:
    if values.dtype.is_nested():
        return pl.Series([as_text(value) for value in values.to_list()], dtype=pl.String)
    if values.dtype != pl.Binary:
        return values
    try:
        return values.cast(pl.String)
    except pl.exceptions.PolarsError:
        return values.bin.encode("hex")


@contextmanager
def open_parquet(path: Path, contract: Terms) -> Iterator[Table]:
    search = HeaderSearch(contract)
    if not (layout := search.match(_slice(path, 0, 0).columns, 0)):
        raise search.failure()
    numeric, width = numeric_positions(contract, layout), layout.width

    def text(position: int, values: pl.Series) -> pl.Series:
        is_number = values.dtype.is_float() or values.dtype.is_decimal()
        with damage("Parquet file"):
            return column_text(_spelled(values), is_number and position in numeric, contract.file.decimal)

    def blocks() -> Iterator[Block]:
        length = min(500_000, 5_000_000 // width)  # The spelling of bytes depended on their neighbours in this many.
        for start in count(0, length):
            if (frame := _slice(path, start, length)).is_empty():
                return
            yield from text_blocks([text(*column) for column in enumerate(frame)], start + 1, width)

    yield Table(layout, blocks())


def _rows(sheet: Any) -> Iterator[Row]:
    sheet.reset_dimensions()  # Some writers state a wrong size, and rows beyond it would be lost.
    numbered = enumerate(sheet.iter_rows(values_only=True), 1)
    while True:
        with damage("workbook"), warnings.catch_warnings(action="ignore"):
            some = [Row(*row) for row in islice(numbered, 200)]
        if not some:
            return
        yield from some


def _head_row(row: Row) -> HeadRow:
    cells = [as_text(value) or "" for value in row.values]
    return HeadRow(row.line, row.line, cells[: extent(cells)])


@contextmanager
def sheet_rows(path: Path, contract: Terms) -> Iterator[tuple[Layout, Iterator[Row]]]:
    """The one sheet that has the header, hidden or not, and its rows below that."""
    with path.open("rb") as file:
        with damage("workbook"), warnings.catch_warnings(action="ignore"):
            book = openpyxl.load_workbook(file, read_only=True, data_only=True, keep_links=False)
        search, found = HeaderSearch(contract), []
        for rows in (_rows(sheet) for sheet in book.worksheets if contract.file.sheet in (None, sheet.title)):
            if layout := search.find(map(_head_row, islice(rows, MAX_TITLE_ROWS + 1))):
                found.append((layout, rows))
        if len(found) != 1:
            raise UnreadableFile("sheet", f"{len(found)} sheets have the header") if found else search.failure()
        yield found[0]


@contextmanager
def open_workbook(path: Path, contract: Terms) -> Iterator[Table]:
    with sheet_rows(path, contract) as (layout, rows):
        yield Table(layout, row_blocks(rows, layout, contract))


def raw_rows(path: Path, contract: Terms, wanted: list[int]) -> Iterator[tuple[int, bytes]]:
    chosen = set(wanted)
    with sheet_rows(path, contract) as (layout, rows):
        for line, values, _ in takewhile(lambda row: wanted and row.line <= wanted[-1], rows):
            if line in chosen:
                yield line, row_object(layout.header, list(values))

"""All that earlier editions of the reading rules did otherwise, and the one place that asks for a contract's edition.

Nothing new is read in those ways. Stores hold records that were, and those must be found again in their artifacts.
"""

import dataclasses
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from itertools import count, islice, takewhile
from pathlib import Path
from typing import Any, NamedTuple

import polars as pl
from msgspec.structs import replace

from lab.feeds.formats import objects, opening
from lab.feeds.formats.blocks import Row, Table, as_text, damage, row_blocks
from lab.feeds.formats.delimited import open_delimited
from lab.feeds.formats.layout import MAX_TITLE_ROWS, HeaderSearch, HeadRow, Layout, UnreadableFile, extent, joined
from lab.feeds.formats.streams import open_lines
from lab.feeds.terms import NUMERIC, Terms
from lab.feeds.values import numerals, times
from lab.feeds.values.cells import ValueReader


class Edition(NamedTuple):
    """The parts of a reader that have changed between releases. The defaults are today's."""

    open_table: Callable[[Path, Terms], AbstractContextManager[Table]] = opening.open_table
    value_reader: type[ValueReader] = ValueReader
    exact_rules: bool = True


def edition_of(contract: Terms) -> Edition:
    if contract.edition == 1:
        return Edition(_first_open_table, FirstValueReader, exact_rules=False)
    return Edition() if contract.edition >= contract.latest_edition else Edition(open_table=_open_with_1900_serials)


def sheet_rows(path: Path, contract: Terms) -> AbstractContextManager[tuple[Layout, Iterator[Row]]]:
    """The layout of the sheet that is read, and its rows as they were saved."""
    from lab.feeds.formats import workbook

    return (_first_sheet_rows if contract.edition == 1 else workbook.sheet_rows)(path, contract)


def _open_with_1900_serials(path: Path, contract: Terms) -> AbstractContextManager[Table]:
    """The second edition counted serial dates from 1900 in every workbook, as if it did not know their columns."""
    columns = {name: replace(column, format=None) for name, column in contract.columns.items()}
    return opening.open_table(path, replace(contract, columns=columns))


class PolarsZone(times.Zone):
    """Goes by polars' own rules for a zone, which lag behind IANA's."""

    def instants(self, local: pl.Expr) -> pl.Expr:
        return local.dt.replace_time_zone(self.name, ambiguous="null", non_existent="null").dt.convert_time_zone("UTC")


class FirstValueReader(ValueReader):
    zone_rules = PolarsZone

    def _under(self, texts: pl.Series, style: str) -> pl.Series:
        return numerals.by_grammar(texts, style) if self.column.type in NUMERIC else super()._under(texts, style)


@contextmanager
def _first_open_table(path: Path, contract: Terms) -> Iterator[Table]:
    """Cells stay as they were written, and a header that comes again is a record."""
    with ExitStack() as stack:
        if (kind := opening.format_of(path, contract)) == "parquet":
            table = _parquet_table(path, _all_required(contract))
        elif kind == "xlsx":
            layout, rows = stack.enter_context(_first_sheet_rows(path, contract))
            table = Table(layout, row_blocks(rows, layout, contract))
        elif kind == "json":
            table = objects.open_json(path, contract)
        else:
            text = stack.enter_context(open_lines(path, contract.file.encoding))
            table = open_delimited(text, _all_required(contract), keep_byte_order_marks=True)
        header = joined(table.layout.heading) or table.layout.header
        blocks = (dataclasses.replace(block, plain=True) for block in table.blocks)
        yield Table(dataclasses.replace(table.layout, header=header, heading=[]), blocks)


def _all_required(contract: Terms) -> Terms:
    """A header had to hold the optional columns too."""
    return replace(contract, columns={name: replace(each, required=True) for name, each in contract.columns.items()})


def _slice(path: Path, start: int, length: int) -> pl.DataFrame:
    with damage("Parquet file"):
        return pl.scan_parquet(path, glob=False, hive_partitioning=False).slice(start, length).collect()


def _spelled(values: pl.Series) -> pl.Series:
    if values.dtype.is_nested():
        return pl.Series([as_text(value) for value in values.to_list()], dtype=pl.String)
    if isinstance(values.dtype, pl.Datetime) and values.dtype.time_zone:
        return values.dt.convert_time_zone("UTC")
    try:
        return values.cast(pl.String) if values.dtype == pl.Binary else values
    except pl.exceptions.PolarsError:
        return values.bin.encode("hex")


def _parquet_table(path: Path, contract: Terms) -> Table:
    from lab.feeds.formats.parquet import column_blocks

    layout = HeaderSearch(contract).require(_slice(path, 0, 0).columns)
    length = min(500_000, 5_000_000 // layout.width)  # The spelling of bytes depended on their neighbours in this many.
    frames = takewhile(len, (_slice(path, start, length) for start in count(0, length)))
    return Table(layout, column_blocks((map(_spelled, frame) for frame in frames), layout, contract))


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
def _first_sheet_rows(path: Path, contract: Terms) -> Iterator[tuple[Layout, Iterator[Row]]]:
    """The one sheet that has the header, hidden or not, and its rows below that."""
    import openpyxl

    with path.open("rb") as file:
        with damage("workbook"), warnings.catch_warnings(action="ignore"):
            book = openpyxl.load_workbook(file, read_only=True, data_only=True, keep_links=False)
        search, found = HeaderSearch(_all_required(contract)), []
        for rows in (_rows(sheet) for sheet in book.worksheets if contract.file.sheet in (None, sheet.title)):
            if layout := search.find(map(_head_row, islice(rows, MAX_TITLE_ROWS + 1))):
                found.append((layout, rows))
        if len(found) != 1:
            raise UnreadableFile("sheet", f"{len(found)} sheets have the header") if found else search.failure()
        yield found[0]

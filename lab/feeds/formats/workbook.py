"""Which sheet of a workbook is read, and its rows under a contract."""

import zipfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from decimal import Decimal
from itertools import takewhile
from pathlib import Path
from typing import Any

import polars as pl

from lab.feeds.formats import blocks
from lab.feeds.formats.blocks import Block, Fault, Row, Table, as_text, damage, listed, numeric_positions
from lab.feeds.formats.layout import MAX_TITLE_ROWS, HeaderSearch, HeadRow, Layout, UnreadableFile, extent
from lab.feeds.formats.sheet_columns import SheetColumns
from lab.feeds.formats.sheets import Flawed, Masked, Sheet, SheetRow, Workbook
from lab.feeds.terms import EVERY_SHEET, Terms
from lab.store.findings import Check
from lab.wording import counted


@contextmanager
def opened(path: Path) -> Iterator[Workbook]:
    with damage("workbook"):
        archive = zipfile.ZipFile(path)
    with archive:
        yield Workbook(archive)


def _shown(value: Any) -> Any:
    return value.text if isinstance(value, Flawed | Masked) else value


def head_rows(book: Workbook, sheet: Sheet, *, spanning: bool) -> Iterator[HeadRow]:
    """With `spanning`, a cell that is merged across columns heads each of them."""
    spans = book.merged(sheet) if spanning else []
    for line, values, _ in takewhile(lambda row: row.line <= MAX_TITLE_ROWS + 1, book.rows(sheet)):
        cells = [as_text(_shown(value)) or "" for value in values]
        for left, top, right, _ in spans:
            if top == line and left <= len(cells):
                cells[left - 1 : right] = [cells[left - 1]] * (right + 1 - left)
        yield HeadRow(line, line, cells[: extent(cells)])


def _layouts(book: Workbook, contract: Terms, sheets: list[Sheet], search: HeaderSearch) -> dict[Sheet, Layout]:
    found = {sheet: search.find(head_rows(book, sheet, spanning=contract.file.header_rows > 1)) for sheet in sheets}
    return {sheet: layout for sheet, layout in found.items() if layout}


def wanted_sheets(path: Path, contract: Terms) -> list[str]:
    """The sheet that a contract names, or each visible one with its header. One that nearly has it is to be refused."""
    with opened(path) as book:
        if contract.file.sheet != EVERY_SHEET:
            return [sheet.name for sheet in book.sheets if sheet.name == contract.file.sheet]
        searches = {sheet: HeaderSearch(contract) for sheet in book.sheets if not sheet.hidden}
        return [s.name for s, search in searches.items() if _layouts(book, contract, [s], search) or search.came_close]


def _chosen(book: Workbook, contract: Terms) -> tuple[Sheet, Layout]:
    """The sheet that the contract names, or else the one visible sheet that has the header."""
    wanted, search = contract.file.sheet, HeaderSearch(contract)
    if wanted in (None, EVERY_SHEET):
        sheets = [sheet for sheet in book.sheets if not sheet.hidden]
    elif not (sheets := [sheet for sheet in book.sheets if sheet.name == wanted]):
        raise UnreadableFile(
            "sheet", f'the workbook has no sheet "{wanted}"; set `sheet` under [file] to one that it has'
        )
    found = _layouts(book, contract, sheets, search)
    if len(found) > 1:
        advice = f'name one with `sheet` under [file], or set sheet = "{EVERY_SHEET}" to make a batch of each'
        raise UnreadableFile("sheet", f"{len(found)} sheets have the header; {advice}")
    if not found:
        raise search.failure()
    return next(iter(found.items()))


class _Body:
    """The rows below a sheet's header."""

    def __init__(self, book: Workbook, sheet: Sheet, layout: Layout, contract: Terms) -> None:
        self._book, self._sheet, self._layout, self._contract = book, sheet, layout, contract
        sources, unpivot = contract.sources(), contract.file.unpivot
        self._columns = dict.fromkeys(layout.undeclared, unpivot.values) if unpivot else {}
        self._columns |= {position: sources[cells].column for cells, position in layout.positions.items()}
        self._numeric = numeric_positions(contract, layout)
        self._serial = [at for at, name in self._columns.items() if contract.columns[name].format == "spreadsheet"]
        self._merged = [merge for merge in book.merged(sheet) if merge[1] > layout.end]
        self._spans: list[tuple[int, int, int, Any]] = []  # the merged ranges that have begun, with their values
        self._hidden: list[int] = []
        self.notes: list[Check] = []

    def blocks(self) -> Iterator[Block]:
        layout, line = self._layout, pl.col("_line")
        excluded = (line <= layout.end) | bool(self._serial and self._book.serial_shift)
        if self._merged:
            excluded |= line.is_between(
                min(merge[1] for merge in self._merged), max(merge[3] for merge in self._merged)
            )
        columns = SheetColumns(self._book, layout.width, self._numeric, self._contract.file.decimal, excluded)
        for usual, others in columns.parts(self._sheet):
            yield from blocks.mixed_blocks(usual, self._rows(others), layout, self._contract)
        if self._hidden:
            message = f"the sheet hides {listed(self._hidden)}; hidden rows are read like any other"
            self.notes.append(Check("hidden_rows", "note", message, str(len(self._hidden))))

    def _rows(self, rows: Iterable[SheetRow]) -> Iterator[Row]:
        for line, values, is_hidden in self._unmerged(rows):
            if is_hidden and values:
                self._hidden.append(line)
            faults: list[Fault] = []
            for position, value in enumerate(values):
                if isinstance(value, Masked):
                    is_plain = position not in self._numeric or value.text.isdigit()
                    values[position] = value.text if is_plain else value.number
                elif isinstance(value, Flawed):
                    values[position] = self._flawed(value, line, position, faults)
                elif position in self._serial and isinstance(value, Decimal):
                    values[position] = value + self._book.serial_shift
            yield Row(line, values, faults)

    def _flawed(self, cell: Flawed, line: int, position: int, faults: list[Fault]) -> str | None:
        if (name := self._columns.get(position)) is None:
            return None if cell.text.startswith(("=", "#")) else cell.text
        column = self._contract.columns[name]
        is_rough_number = column.type == "float" and cell.text[-1].isdigit() and cell.text[0] != "="
        if cell.text not in column.null and not is_rough_number:
            faults.append(Fault(line, "type", cell.text, f"{name} {cell.why}", name))
        return cell.text

    def _unmerged(self, rows: Iterable[SheetRow]) -> Iterator[SheetRow]:
        """Each row of a merged range gets its value, but an amount that is summed counts once."""
        once = {position for position, name in self._columns.items() if name == self._contract.summed()}
        texts = {position for position, name in self._columns.items() if self._contract.columns[name].type == "text"}
        starting: dict[int, list[tuple[int, int, int]]] = {}
        for left, top, right, bottom in self._merged:
            starting.setdefault(top, []).append((left - 1, right, bottom))
        for row in rows:
            if row.line <= self._layout.end:
                continue
            values = row.values
            spans = self._spans = [span for span in self._spans if span[2] >= row.line]
            spans += [(*span, values[span[0]]) for span in starting.get(row.line, ()) if span[0] < len(values)]
            own = {position for position, value in enumerate(values) if value is not None} if spans else set()
            for left, right, _, value in spans:
                if own - {left}:  # A note that is merged across the table stays one cell, and an empty row empty.
                    for position in ({left} - once) | texts.intersection(range(left, right)):
                        values += [None] * (position + 1 - len(values))
                        values[position] = value
            yield row


@contextmanager
def open_workbook(path: Path, contract: Terms) -> Iterator[Table]:
    with opened(path) as book:
        sheet, layout = _chosen(book, contract)
        body = _Body(book, sheet, layout, contract)
        others = sum(not each.hidden for each in book.sheets) - 1
        if others and contract.file.sheet is None:
            message = f"the artifact also has {counted(others, 'sheet')} without the header"
            body.notes.append(Check("other_sheets", "note", message, str(others)))
        yield Table(layout, blocks.full_blocks(body.blocks()), body.notes, respelled=True)


@contextmanager
def sheet_rows(path: Path, contract: Terms) -> Iterator[tuple[Layout, Iterator[Row]]]:
    """The sheet that is read, and its rows as they were saved."""
    with opened(path) as book:
        sheet, layout = _chosen(book, contract)
        yield layout, (Row(row.line, list(map(_as_saved, row.values))) for row in book.rows(sheet))


def _as_saved(value: Any) -> Any:
    if isinstance(value, Decimal):
        return int(value) if value == value.to_integral_value() else float(value)
    return _shown(value)

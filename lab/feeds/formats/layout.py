"""Where a contract's columns are in a file, and the limits on a file's shape."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice, zip_longest
from typing import NamedTuple

import polars as pl

from lab.feeds.terms import MAX_COLUMNS, Terms, fold
from lab.store.findings import Check

MAX_TITLE_ROWS = 1000
MAX_FIELD_BYTES = 4 << 20
MAX_ROW_BYTES = 16 << 20
FORMULA_TEXT = r'\A="(.*)"\z'  # how exports keep a spreadsheet from taking 007 for a number
_ROWS_COMPARED = 50


class UnreadableFile(Exception):
    """Reading cannot go on. The message enters the ledger, so it holds no cell; `header` is kept apart from it."""

    def __init__(
        self, rule: str, message: str, line: int | None = None, expected: str | None = None, header: Sequence[str] = ()
    ) -> None:
        super().__init__(message)
        self.check = Check(rule, "reject", message, expected=expected)
        self.line, self.header = line, header


class HeadRow(NamedTuple):
    """A row near the top of a file, from `line` to `end`. Delimited text gives one for each `separator`."""

    line: int
    end: int
    cells: list[str]
    separator: str | None = None
    written: str | None = None


@dataclass(frozen=True)
class Layout:
    """`positions` has each of the contract's sources that the file has. A row needs `least` fields.

    `heading` are the rows that `header` was made of, and `title` those above them.
    """

    header: list[str]
    positions: dict[str, int]
    least: int = 0
    heading: list[HeadRow] = field(default_factory=list)
    title: list[HeadRow] = field(default_factory=list)
    separator: str | None = None
    balance: int | None = None  # the position of the running balance, which stays undeclared

    @property
    def width(self) -> int:
        return len(self.header)

    @property
    def line(self) -> int:
        """Where the header starts, or 0 if no row holds it."""
        return self.heading[0].line if self.heading else 0

    @property
    def end(self) -> int:
        return self.heading[-1].end if self.heading else 0

    @property
    def undeclared(self) -> list[int]:
        return sorted(set(range(self.width)) - set(self.positions.values()))

    def is_unread(self, position: int, contract: Terms) -> bool:
        """Whether this is an undeclared column whose spelling decides nothing."""
        is_undeclared = bool(self.header[position]) and position not in self.positions.values()
        return is_undeclared and not (compares_undeclared(contract) or reads_rows(contract))


def compares_undeclared(contract: Terms) -> bool:
    """Whether undeclared cells help to tell one batch from another, as they do unless keys alone decide."""
    return contract.mode == "replace" or not contract.key


def reads_rows(contract: Terms) -> bool:
    """Whether a setting looks at the text of rows, and not only at the values of declared columns."""
    return bool(contract.file.skip_rows or contract.file.trailer or contract.file.balance or contract.file.unpivot)


def to_skip(patterns: Sequence[str], cells: pl.Expr, written: pl.Expr, separator: str) -> pl.Expr:
    """Whether `skip_rows` names a row: as it was written, or as its joined cells, which have no quotes or padding."""
    texts = (written, cells.str.strip_chars_end(separator))
    return pl.any_horizontal(False, *(text.str.contains(pattern) for pattern in patterns for text in texts))


def joined(rows: Sequence[HeadRow]) -> list[str]:
    """The header that these rows make."""
    columns = zip_longest(*(row.cells for row in rows), fillvalue="")
    return [" ".join(filter(None, map(str.strip, cells))) for cells in columns]


def unwrapped(cell: str) -> str:
    return cell[2:-1] if cell[:2] == '="' and cell[-1] == '"' else cell


def extent(cells: Sequence[str]) -> int:
    """The number of cells up to the last with content."""
    return max((number for number, cell in enumerate(cells, 1) if cell.strip()), default=0)


class HeaderSearch:
    """Finds a contract's columns among the first rows of a file, and remembers the nearest miss."""

    def __init__(self, contract: Terms) -> None:
        self._contract, self._sources = contract, contract.sources()
        self._named = {cells: {fold(unwrapped(n)) for n in s.names} for cells, s in self._sources.items() if s.names}
        self._placed = {cells: s.position for cells, s in self._sources.items() if s.position is not None}
        self._nearest: tuple[tuple[int, int], list[str], list[str], int] | None = None

    def find(self, rows: Iterable[HeadRow]) -> Layout | None:
        """The first header with every column; failing that, the fullest that lacks only optional ones."""
        rows = (row for row in rows if extent(row.cells))
        if not self._named:
            return self._by_position(rows)
        size, best = self._contract.file.header_rows, None
        seen: dict[str | None, list[HeadRow]] = {}
        for row in rows:
            if best and row.line > best.line + _ROWS_COMPARED:
                break
            above = seen.setdefault(row.separator, [])
            heading = [*above[max(len(above) + 1 - size, 0) :], row]
            layout = self.match(joined(heading), heading[0].line) if len(heading) == size else None
            if layout and (best is None or len(layout.positions) > len(best.positions)):
                title = above[: len(above) + 1 - size]
                best = replace(layout, heading=heading, title=title, separator=row.separator)
                if len(best.positions) == len(self._sources):
                    break
            if not above or row.line > above[-1].end:
                above.append(row)
        return best

    def match(self, cells: Sequence[str], line: int) -> Layout | None:
        header = [unwrapped(cell.strip()) for cell in cells]
        places: dict[str, list[int]] = {}
        for position, cell in enumerate(header):
            places.setdefault(fold(cell), []).append(position)
        found = {cells: [p for name in names for p in places.get(name, ())] for cells, names in self._named.items()}
        positions = {cells: each[0] for cells, each in found.items() if each}
        missing = self._missing(positions | self._placed)
        if missing or (self._named and not positions):
            nearness = (len(positions), sum(map(bool, header)))
            if self._nearest is None or nearness > self._nearest[0]:
                self._nearest = nearness, missing or list(self._named), header, line
            return None
        check_width(len(header))
        if doubled := [cells for cells, each in found.items() if len(each) > 1]:
            message = (
                f"the header has {self._spell(doubled)} more than once; choose one by position, as header = 2 does"
            )
            raise UnreadableFile("header", message, line or None, header=header)
        positions |= self._placed
        header += [""] * (max(positions.values()) + 1 - len(header))
        least = self._contract.file.min_fields or extent(header)
        return Layout(header, positions, least, balance=self._balance_in(header))

    def _balance_in(self, header: list[str]) -> int | None:
        sought = self._contract.file.balance.header if self._contract.file.balance else []
        if isinstance(sought, int):
            return sought - 1 if sought <= len(header) else None
        names = set(map(fold, [sought] if isinstance(sought, str) else sought))
        return next((position for position, cell in enumerate(header) if fold(cell) in names), None)

    def require(self, header: Sequence[str]) -> Layout:
        """For a format that names its columns outside its rows."""
        if not (layout := self.match(header, 0)):
            raise self.failure()
        return layout

    @property
    def came_close(self) -> bool:
        """Whether some row had most of the columns."""
        return self._nearest is not None and 2 * self._nearest[0][0] > len(self._named)

    def failure(self) -> UnreadableFile:
        if self._nearest is None:
            columns = self._spell(self._missing({}) or self._sources)
            return UnreadableFile("header", f"no row was found that holds {columns}", expected=columns)
        (found, _), lacking, header, line = self._nearest
        missing = self._spell(lacking)
        advice = "if a column was renamed, add the new name to its `header`"
        if found:
            where = f" (line {line})" if line else ""
            message = f"the header{where} lacks {missing}; {advice}, and if it comes and goes, set required = false"
        else:
            message = f"no header was found that holds {missing}; {advice}, and if there is none, set header_rows = 0"
        return UnreadableFile("header", message, line or None, missing, header)

    def _missing(self, positions: dict[str, int]) -> list[str]:
        """What a file cannot do without: a required column, and the rest of any column that it has a part of."""
        present = {self._sources[cells].column for cells in positions}
        needed = present | {name for name, column in self._contract.columns.items() if column.required}
        return [cells for cells, source in self._sources.items() if source.column in needed and cells not in positions]

    def _by_position(self, rows: Iterator[HeadRow]) -> Layout | None:
        """With no name to go by, the separator and the width are those that most of the first rows agree on."""
        first = without_skipped(self._contract, list(islice(rows, 4 * _ROWS_COMPARED)))
        size, needed = self._contract.file.header_rows, max((self._placed[c] + 1 for c in self._missing({})), default=1)
        shapes = Counter((row.separator, len(row.cells)) for row in first if len(row.cells) >= needed)
        if not shapes:
            return None
        separator, width = max(shapes, key=lambda shape: (shape[1] > 1, shapes[shape], shape[0] != ",", -shape[1]))
        if separator is None:  # A sheet's cells cannot slip, and its rows end where their content does.
            width = max(width for _, width in shapes)
        own = [row for row in first if row.separator == separator]
        start = next(number for number, row in enumerate(own) if len(row.cells) >= needed) if size else 0
        header = joined(own[start : start + size])
        layout = self.match(header + [""] * (width - len(header)), 0)
        assert layout
        least = self._contract.file.min_fields or max(layout.least, min(width, max(self._placed.values()) + 1))
        return replace(layout, least=least, heading=own[start : start + size], title=own[:start], separator=separator)

    def _spell(self, sought: Iterable[str]) -> str:
        sources = (self._sources[cells] for cells in sought)
        return ", ".join(
            " or ".join(f'"{name}"' for name in names) or f"column {(position or 0) + 1}"
            for _, names, position in sources
        )


def without_skipped(contract: Terms, rows: Sequence[HeadRow]) -> list[HeadRow]:
    """The rows on lines that `skip_rows` does not name."""
    lines: set[int] = set()
    for separator in {row.separator or "," for row in rows} if contract.file.skip_rows else ():
        own = (row for row in rows if (row.separator or ",") == separator)
        texts = [(row.line, separator.join(map(str.strip, row.cells)), row.written) for row in own]
        frame = pl.DataFrame(texts, {"line": pl.Int64, "cells": pl.String, "written": pl.String}, orient="row")
        is_named = to_skip(contract.file.skip_rows, pl.col("cells"), pl.coalesce("written", "cells"), separator)
        lines.update(frame.filter(is_named)["line"])
    return [row for row in rows if row.line not in lines]


def check_width(columns: int) -> None:
    if columns > MAX_COLUMNS:
        raise UnreadableFile("limit", f"the file has {columns:,} columns; the limit is {MAX_COLUMNS:,}")

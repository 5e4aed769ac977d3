"""Which rows are the header, if any are, for a file that has no contract yet."""

import re
from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice, pairwise
from pathlib import Path
from statistics import median

from lab.feeds.formats import objects
from lab.feeds.formats.delimited import Head
from lab.feeds.formats.layout import HeadRow, UnreadableFile, extent, joined, unwrapped
from lab.feeds.formats.opening import format_of
from lab.feeds.formats.streams import open_lines
from lab.feeds.terms import EVERY_SHEET, File, Terms, fold

_HEAD_ROWS = 200
_MONTH = r"[^\W\d_]{3,10}\.?"
_DATE = re.compile(
    rf"(?:{_MONTH},? )?(?:\d{{1,4}}[-/.年] ?\d\d?[-/.月] ?\d{{1,4}}"
    rf"|\d\d?\w{{0,2}}[-/. ]*(?:de )?{_MONTH}[-/., ]*(?:de )?\d\d"
    rf"|{_MONTH}[-/ ]\d\d?\w{{0,2}}[-/, ]+\d{{2,4}}\b|(?:19|20)\d\d[01]\d[0-3]\d$)"
)
_NUMBER = re.compile(r"[^\w]*(?:[A-Z]{1,3}\W+)?\d[\d.,'\s]*(?:[eE][+-]?\d+)?(?:[A-Z]{2,3}|[DC]r?|zł|kr|Kč|Ft|円)?\W*")
_YEARS = re.compile(r"(?:19|20)\d\d(?: (?:19|20)\d\d)+")


@dataclass(frozen=True)
class FileShape:
    """`header` has an entry for each column, which is empty where the column has no name."""

    header: list[str]
    header_rows: int = 1
    line: int = 0
    sheet: str | None = None
    other_sheets: int = 0

    @cached_property
    def places(self) -> list[str | int]:
        """How a contract finds each column: by its header, or by position if that is empty or not its own."""
        counts = Counter(map(fold, self.header))
        return [text if text and counts[fold(text)] == 1 else n for n, text in enumerate(self.header, 1)]


def guess_shape(path: Path, file: File) -> FileShape:
    kind = format_of(path, Terms(name="draft", columns={}, file=file))
    if kind == "parquet":
        from lab.feeds.formats.parquet import header_of

        return FileShape(header_of(path))
    if kind == "json":
        return FileShape(objects.ObjectKeys(path, file.encoding).header)
    if kind == "xlsx":
        return _workbook_shape(path, file.sheet)
    splits: dict[str | None, list[HeadRow]] = {}
    with open_lines(path, file.encoding) as text:
        if b"\0" in text.start and file.encoding == "utf-8":
            raise UnreadableFile("encoding", "it holds NUL bytes, as text in utf-16 does")
        for row in islice(Head(text).rows(), 4 * _HEAD_ROWS):
            rows = splits.setdefault(row.separator, [])
            is_new = not rows or row.line > rows[-1].end
            if is_new and extent(row.cells) and not re.fullmatch(r'"?sep=."?\s*', row.written or ""):
                rows.append(row._replace(cells=[unwrapped(cell.strip()) for cell in row.cells]))
    lines = splits.get("|", [])
    if 2 * sum(bool(re.match(r'\s*\{\s*".*\}\s*\Z', row.written or "")) for row in lines) >= len(lines) > 0:
        raise UnreadableFile("format", "it has JSON lines below a first line that is no JSON object; remove that line")
    return _shape(max(splits.values(), key=_agreement, default=[]))


def _workbook_shape(path: Path, wanted: str | None) -> FileShape:
    """The fullest sheet decides. If others share its header, each is to be a batch."""
    from lab.feeds.formats.workbook import head_rows, opened

    with opened(path) as book:
        sheets = [sheet for sheet in book.sheets if sheet.name == wanted or not (wanted or sheet.hidden)]
        if not sheets:
            names = ", ".join(each.name for each in book.sheets)
            raise UnreadableFile("sheet", f"it has no sheet {wanted}, only {names}")
        heads = {sheet: [*islice(head_rows(book, sheet, spanning=False), _HEAD_ROWS)] for sheet in sheets}
        shapes = {sheet: _shape([row for row in rows if row.cells]) for sheet, rows in heads.items()}
        fullest = max(sheets, key=lambda sheet: sum(len(row.cells) for row in heads[sheet]))
        shape = shapes[fullest]
        alike = sum({"", *map(fold, other.header)} >= set(map(fold, shape.header)) for other in shapes.values())
        if shape.header_rows > 1:  # The reader lets a merged cell head each of its columns.
            rows = (row for row in head_rows(book, fullest, spanning=True) if row.line >= shape.line and row.cells)
            shape = replace(shape, header=joined([*islice(rows, shape.header_rows)]))
    if shape.header_rows and not wanted:  # Its name is left open, since the next workbook's may differ.
        return replace(shape, sheet=EVERY_SHEET if alike > 1 else None, other_sheets=len(sheets) - alike)
    return replace(shape, sheet=fullest.name if len(book.sheets) > 1 else None, other_sheets=len(sheets) - 1)


def _agreement(rows: list[HeadRow]) -> tuple[bool, int, bool]:
    """How well a separator explains the rows: how many it makes equally wide, and how many cells it leaves whole."""
    widths = Counter(len(row.cells) for row in rows)
    width, count = max(widths.items(), key=lambda item: (item[0] > 1, item[1], item[0]), default=(0, 0))
    whole = sum(bool(cell) and not re.search(r"[;\t|]", cell) for row in rows for cell in row.cells)
    divides = width > 1 and (count * 4 > len(rows) or widths[1] * 2 < len(rows))
    return divides, whole * count, bool(rows) and rows[0].separator != ","


def _values(row: HeadRow) -> frozenset[tuple[int, str]]:
    """The position and kind of each cell that looks like a date or a number. Years alone are the names of columns."""
    kinds = ["date" if _DATE.match(cell) else "number" if _NUMBER.fullmatch(cell) else "" for cell in row.cells]
    values = [(position, kind) for position, kind in enumerate(kinds) if kind]
    return frozenset(() if _YEARS.fullmatch(" ".join(row.cells[position] for position, _ in values)) else values)


def _filled(row: HeadRow) -> int:
    return sum(map(bool, row.cells))


def _shape(rows: list[HeadRow]) -> FileShape:
    """The header is the fullest row of words above the records, which are the rows with the usual kinds of value."""
    # A summary above the table may have more rows than the table, but fewer cells and dates.
    weights: Counter[frozenset[tuple[int, str]]] = Counter()
    for above, row in pairwise([*rows[:1], *rows]):
        may_be_first = not _values(above) and len(above.cells) == len(row.cells)
        weights[_values(row)] += (1 + may_be_first) * _filled(row) * sum(1 + 2 * (k == "date") for _, k in _values(row))
    usual = max(filter(None, reversed(weights)), key=weights.__getitem__, default=frozenset())
    telling = {value for value in usual if value[1] == "date"} or usual
    if not (records := [row for row in rows if _values(row) & telling]):
        usually_filled = median(map(_filled, rows)) if rows else 0
        return next((FileShape(row.cells) for row in rows if 2 * _filled(row) > usually_filled), FileShape([]))
    record = records[len(records) // 2]
    headers, amid_records = [], False  # A record may have words alone, as "Chad,Not available" does.
    for above, row in pairwise([rows[0], *rows[: rows.index(record)]]):
        amid_records = row.line == above.end + 1 and (amid_records or _values(above) == usual)
        has_words = {at for at, _ in usual}.isdisjoint(at for at, _ in _values(row))
        is_dated_title = len(row.cells) != len(record.cells) and "date" in dict(_values(row)).values()
        if (
            has_words
            and not (amid_records or is_dated_title)
            and 2 * _filled(row) + (not row.cells[0]) > _filled(record)
        ):
            headers.append(row)
    if not headers:
        return FileShape([""] * max(len(row.cells) for row in ([record] if record.separator else records)), 0)
    # Of two tables, the later is the one that most records are in. Of adjacent rows, the first is the header.
    first = max(headers, key=lambda row: (_filled(row), sum(other.line < row.line for other in filter(_values, rows))))
    below = rows[rows.index(first) + 1]
    heads_numbers = any(kind == "number" and "".join(below.cells[at:][:1]) for at, kind in usual)
    heading = [first, below] if heads_numbers and not _values(below) and not all(below.cells) else [first]
    return FileShape(joined(heading), len(heading), first.line)

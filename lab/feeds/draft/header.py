"""Which rows are the header, if any are, for a file that has no contract yet."""

import re
from collections import Counter
from dataclasses import dataclass, field, replace
from itertools import islice, pairwise
from pathlib import Path

from lab.feeds.formats import objects
from lab.feeds.formats.delimited import Head
from lab.feeds.formats.layout import HeadRow, UnreadableFile, check_width, extent, joined, unwrapped
from lab.feeds.formats.opening import format_of
from lab.feeds.formats.streams import open_lines
from lab.feeds.terms import EVERY_SHEET, File, Terms, fold

_HEAD_ROWS = 200
_MONTH = r"[^\W\d_]{3,10}\.?"
_DATE = re.compile(
    rf"(?:{_MONTH},? )?(?:\d{{1,4}}[-/.年] ?\d\d?[-/.月] ?\d{{1,4}}"
    rf"|\d\d?\w{{0,2}}[-/. ]*(?:de )?{_MONTH}[-/., ]*(?:de )?\d\d"
    rf"|{_MONTH}[-/ ]\d\d?\w{{0,2}}[-/, ]+\d\d|(?:19|20)\d\d[01]\d[0-3]\d$)"
)
_NUMBER = re.compile(r"[^\w]*(?:[A-Z]{1,3}\W+)?\d[\d.,'\s]*(?:[eE][+-]?\d+)?(?:[A-Z]{2,3}|[DC]r?|zł|kr|Kč|Ft|円)?\W*")
_YEAR = re.compile(r"(?:19|20)\d\d")


@dataclass(frozen=True)
class FileShape:
    """`header` has an entry for each column, which is empty where the column has no name."""

    header: list[str]
    header_rows: int = 1
    title: list[HeadRow] = field(default_factory=list)
    sheet: str | None = None
    other_sheets: int = 0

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
        return FileShape(objects.keys_of(path, file.encoding)[0])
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
        shapes: dict[str, FileShape] = {}
        sizes: dict[str, int] = {}
        for sheet in sheets:
            for spanning in (False, True):
                rows = [row for row in islice(head_rows(book, sheet, spanning=spanning), _HEAD_ROWS) if row.cells]
                shape = _shape(rows, None if not spanning else shapes[sheet.name])
                shapes[sheet.name], sizes[sheet.name] = shape, sum(len(row.cells) for row in rows)
                if shape.header_rows < 2:
                    break
    fullest = max(sizes, key=sizes.__getitem__)
    shape = shapes[fullest]
    alike = [
        name for name in shapes if set(map(fold, shapes[name].header)) >= set(map(fold, shape.header)) and sizes[name]
    ]
    if shape.header_rows and not wanted:  # Its name is left open, since the next workbook's may differ.
        return replace(shape, sheet=EVERY_SHEET if len(alike) > 1 else None, other_sheets=len(sheets) - len(alike))
    return replace(shape, sheet=fullest if len(book.sheets) > 1 else None, other_sheets=len(sheets) - 1)


def _agreement(rows: list[HeadRow]) -> tuple[bool, int, bool]:
    """How well a separator explains the rows: how many it makes equally wide, and how many cells it leaves whole."""
    widths = Counter(len(row.cells) for row in rows)
    width, count = max(widths.items(), key=lambda item: (item[0] > 1, item[1], item[0]), default=(0, 0))
    whole = sum(bool(cell) and not re.search(r"[;\t|]", cell) for row in rows for cell in row.cells)
    divides = width > 1 and (count * 4 > len(rows) or widths[1] * 2 < len(rows))
    return divides, whole * count, bool(rows) and rows[0].separator != ","


def _values(row: HeadRow) -> frozenset[tuple[int, str]]:
    """The position and kind of each cell that looks like a date or a number."""
    kinds = ("date" if _DATE.match(cell) else "number" if _NUMBER.fullmatch(cell) else "" for cell in row.cells)
    return frozenset((position, kind) for position, kind in enumerate(kinds) if kind)


def _weight(values: frozenset[tuple[int, str]]) -> int:
    return sum(3 if kind == "date" else 1 for _, kind in values)


def _shape(rows: list[HeadRow], known: FileShape | None = None) -> FileShape:
    """With `known`, the header's rows are settled, and only their cells are taken anew."""
    if known:
        return replace(known, header=joined(rows[len(known.title) :][: known.header_rows]))
    if not rows:
        return FileShape([])
    full = _full_rows(rows)
    kinds = Counter(filter(None, map(_values, full)))
    for above, row in pairwise(full):
        if _values(row) and not _values(above) and len(above.cells) == len(row.cells):  # It may be the first record.
            kinds[_values(row)] += 1
    # A summary above the table may have more rows than the table, but fewer values.
    usual = max(kinds, key=lambda values: kinds[values] * _weight(values), default=frozenset())
    # Dates tell records from other rows best. Without any, numbers do.
    telling = {value for value in usual if value[1] == "date"} or usual
    records = [row for row in rows if _values(row) & telling and not _has_years_alone(row, rows)]
    typed = {position for position, _ in usual}
    wordy = [row for row in rows if _has_years_alone(row, rows) or not typed & {at for at, _ in _values(row)}]
    widths = Counter(len(row.cells) for row in records)
    wordy = [row for row in wordy if len(row.cells) in widths or "date" not in dict(_values(row)).values()]
    leading = [row for row in full if not records or row.line < records[len(records) // 2].line]
    headers = [row for row in leading if row in wordy and _heads(row, records)]
    if not headers and records:
        width = max(widths, key=widths.__getitem__) if rows[0].separator else max(widths)
        check_width(width)
        return FileShape([""] * width, header_rows=0)
    valued = [row.line for row in rows if _values(row)]
    # Of two tables, the later is the one that most records are in. Of adjacent rows, the first is the header.
    amid_records: set[int] = set()  # A record may have words alone, as "Chad,Not available" does.
    for above, row in pairwise(rows):
        is_record = usual and _values(above) == usual and len(above.cells) >= len(row.cells)
        if row.line == above.end + 1 and (is_record or above.line in amid_records):
            amid_records.add(row.line)
    fullest = max(
        headers if records else (headers or rows)[:1],
        key=lambda row: (row.line not in amid_records, sum(map(bool, row.cells)), sum(n < row.line for n in valued)),
    )
    first, last = _header_span(rows, rows.index(fullest), wordy, usual)
    header = joined(rows[first : last + 1])
    check_width(len(header))
    return FileShape(header + [""] * _unheaded(header, records), last + 1 - first, rows[:first])


def _has_years_alone(row: HeadRow, rows: list[HeadRow]) -> bool:
    """Whether a row's numbers are years that head columns of other numbers."""
    positions = [position for position, _ in _values(row)]
    if not positions or not all(_YEAR.fullmatch(row.cells[position]) for position in positions):
        return False
    below = [other.cells[positions[0]] for other in rows if other.line > row.line and len(other.cells) > positions[0]]
    return len(positions) > 1 and bool(below) and not any(map(_YEAR.fullmatch, below))


def _heads(row: HeadRow, records: list[HeadRow]) -> bool:
    """Whether a row of words can head the records: it names about as many columns as they fill."""
    below = [record for record in records if record.line > row.line]
    return not records or (
        bool(below) and 2 * sum(map(bool, row.cells)) > sum(map(bool, below[0].cells)) - (not row.cells[0])
    )


def _header_span(
    rows: list[HeadRow], at: int, wordy: list[HeadRow], usual: frozenset[tuple[int, str]]
) -> tuple[int, int]:
    """The first and last row of a header: as few as give each column of values a name of its own."""
    numbers, last = {position for position, kind in usual if kind == "number"}, at

    def continues(row: HeadRow) -> bool:
        named = {position for position, cell in enumerate(row.cells) if cell}
        return row in wordy and bool(named & numbers) and not _values(row)

    while last + 1 < len(rows) and last < at + 2 and continues(rows[last + 1]) and not all(rows[last + 1].cells):
        last += 1
    for first in range(last, max(last - 3, -1), -1):
        if first < at and not (continues(rows[first]) and rows[first].end + 1 == rows[first + 1].line):
            break
        header = joined(rows[first : last + 1])
        names = [fold(header[position]) if position < len(header) else "" for position, _ in usual]
        if all(names) and len(set(names)) == len(names) and sum(map(bool, header)) >= sum(map(bool, rows[at].cells)):
            return first, last
    return at, last


def _unheaded(header: list[str], records: list[HeadRow]) -> int:
    """How many columns of words lie beyond the header. Digits there are more likely the rest of a divided number."""
    beyond = [row.cells[len(header) : extent(row.cells)] for row in records]
    cells = [cell for cells in beyond for cell in cells]
    is_column = all(beyond) or all(len(cell) <= 2 for cell in cells)
    return max(map(len, beyond), default=0) if is_column and not any(cell[:1].isdigit() for cell in cells) else 0


def _full_rows(rows: list[HeadRow]) -> list[HeadRow]:
    """Those about as wide and as full as the rows of data are; a title is less so."""
    measures = (
        _near_usual([len(row.cells) for row in rows], 0.7),
        _near_usual([extent(row.cells) for row in rows], 0.7),
        _near_usual([sum(map(bool, row.cells)) for row in rows], 0.5),
    )
    return [row for row, *near in zip(rows, *measures, strict=True) if all(near)]


def _near_usual(sizes: list[int], share: float) -> list[bool]:
    """The usual size is the upper quartile, or that of the last rows if the title outnumbers them; never one row's."""
    ordered = sorted(sizes)
    rank = min(len(sizes) * 3 // 4, len(sizes) - 2) if len(sizes) > 2 else -1
    usual = max(ordered[rank], sorted(sizes[-4:])[-2:][0])
    return [size >= usual * share for size in sizes]

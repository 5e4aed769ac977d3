"""Which row is the header, for a file that has no contract yet."""

import re
from itertools import compress, islice
from pathlib import Path

from msgspec.structs import replace

from lab.feeds.formats import documents
from lab.feeds.formats.delimited import head_rows
from lab.feeds.formats.layout import Unreadable, check_width
from lab.feeds.formats.opening import is_json_lines
from lab.feeds.formats.streams import container, open_lines
from lab.feeds.terms import File

_HEAD_ROWS = 60


def guess_header(path: Path, file: File) -> tuple[list[str], File]:
    kind = container(path)
    if kind == "parquet":
        return documents.parquet_slice(path, 0, 0).columns, file
    if kind == "xlsx":
        with documents.worksheets(path) as sheets:
            heads = {
                title: [documents.header_cells(values) for _, values in islice(rows, _HEAD_ROWS)]
                for title, rows in sheets.items()
                if file.sheet in (None, title)
            }
        if not heads:
            raise Unreadable("sheet", f"it has no sheet {file.sheet}, only {', '.join(sheets)}")
        fullest = max(heads, key=lambda title: sum(map(len, heads[title])))
        return _likeliest(heads[fullest]), replace(file, sheet=fullest if len(sheets) > 1 else None)
    with open_lines(path, file.encoding) as text:
        if is_json_lines(text):
            return list({place: key for key, place in documents.json_keys(path, file.encoding).items()}.values()), file
        splits: dict[str, list[list[str]]] = {}
        last: dict[str, int] = {}
        for line, separator, cells, taken in islice(head_rows(text), 4 * _HEAD_ROWS):
            if line > last.get(separator, 0) and not re.fullmatch(rb'"?sep=."?\s*', taken[-1]):
                splits.setdefault(separator, []).append(cells)
                last[separator] = len(taken)

    return _likeliest(max(splits.values(), key=_agreement, default=[])), file


def _agreement(rows: list[list[str]]) -> tuple[bool, int, int]:
    """How well one separator explains the rows: whether it divides the header, and how many rows are as wide."""
    filled = [[cell.strip() for cell in cells] for cells in rows if "".join(cells).strip()]
    header = _likeliest(filled)
    below = filled[filled.index(header) :] if header else []
    return len(header) > 1, sum(len(cells) == len(header) for cells in below), len(header)


def _likeliest(rows: list[list[str]]) -> list[str]:
    """The first row that is about as wide and as full as the rows of data are; a title is less so."""
    rows = [[cell.strip() for cell in cells] for cells in rows if "".join(cells).strip()]
    if not rows:
        return []
    widths = [len(cells) for cells in rows]
    reaches = [max(n for n, cell in enumerate(cells, 1) if cell) for cells in rows]
    counts = [sum(map(bool, cells)) for cells in rows]
    likely = zip(_near_usual(widths, 0.7), _near_usual(reaches, 0.7), _near_usual(counts, 0.5), strict=True)
    header = next(compress(rows, map(all, likely)), rows[0])
    check_width(len(header))
    return header


def _near_usual(sizes: list[int], share: float) -> list[bool]:
    """The usual size is the upper quartile, but never one row's alone."""
    rank = min(len(sizes) * 3 // 4, len(sizes) - 2) if len(sizes) > 2 else -1
    return [size >= sorted(sizes)[rank] * share for size in sizes]

"""Which row is the header, for a file that has no contract yet."""

import re
from itertools import islice
from pathlib import Path

from msgspec.structs import replace

from lab.feeds import documents
from lab.feeds.contract import File
from lab.feeds.delimited import head_rows
from lab.feeds.formats import is_json_lines
from lab.feeds.layout import Unreadable, check_width
from lab.feeds.streams import container, open_lines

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

    def agreement(rows: list[list[str]]) -> tuple[bool, int, int]:
        header = _likeliest(rows)
        filled = [cells for cells in rows if "".join(cells).strip()]
        below = filled[[[cell.strip() for cell in cells] for cells in filled].index(header) :] if header else []
        return (
            len(header) > 1 and 2 * len(below) > len(filled) - 8,
            sum(len(c) == len(header) for c in below),
            len(header),
        )

    return _likeliest(max(splits.values(), key=agreement, default=[])), file


def _likeliest(rows: list[list[str]]) -> list[str]:
    """The first row that fills about as many cells as the rows of data do; a title fills fewer."""
    filled = [sum(bool(cell.strip()) for cell in cells) for cells in rows]
    counts = sorted(count for count in filled if count)
    if not counts:
        return []
    usual = counts[len(counts) * 3 // 4]
    if len(counts) > 2 and usual == counts[-1] > counts[-2]:  # One long row proves nothing.
        usual = counts[-2]
    header = next(cells for cells, count in zip(rows, filled, strict=True) if count > usual * 0.7)
    check_width(len(header))
    return [cell.strip() for cell in header]

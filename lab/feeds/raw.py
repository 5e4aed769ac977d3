"""The supplied bytes of single records."""

import codecs
import json
from collections.abc import Iterator, Sequence
from itertools import islice, takewhile, tee, zip_longest
from pathlib import Path
from typing import Any

from lab.errors import LabError
from lab.feeds.contract import Contract
from lab.feeds.formats import documents
from lab.feeds.formats.layout import HeaderSearch, Unreadable
from lab.feeds.formats.opening import open_table
from lab.feeds.formats.quoting import Misquoted, Unclosed, split_row
from lab.feeds.formats.streams import Lines, container, open_lines


def raw_records(path: str | Path, contract: Contract, lines: Sequence[int]) -> dict[int, bytes]:
    """The records that start on these lines, decompressed, in the file's encoding and without the last line end.

    A row of a Parquet file or workbook has no bytes of its own, and is given as a JSON object. A line that the
    file does not have is left out.
    """
    path, wanted = Path(path), sorted({line for line in lines if line > 0})
    try:
        kind = container(path)
        if kind == "parquet":
            return dict(_parquet_rows(path, wanted))
        if kind == "xlsx":
            return dict(_workbook_rows(path, contract, wanted))
        with open_table(path, contract) as table, open_lines(path, contract.file.encoding) as text:
            return dict(_text_rows(text, table.separator, _codec(contract.file.encoding, text.start), wanted))
    except Unreadable as error:
        raise LabError(f"the records of {path.name} cannot be found: {error}") from None


def _as_json(row: dict[str, Any]) -> bytes:
    return json.dumps(row, default=documents.as_text, ensure_ascii=False).encode()


def _parquet_rows(path: Path, wanted: list[int]) -> Iterator[tuple[int, bytes]]:
    first, rows = 1, documents.parquet_slice(path, 0, 0)
    for line in wanted:
        if line >= first + rows.height:
            first, rows = line, documents.parquet_slice(path, line - 1, 10_000)
        if rows.height:
            yield line, _as_json(rows.row(line - first, named=True))


def _workbook_rows(path: Path, contract: Contract, wanted: list[int]) -> Iterator[tuple[int, bytes]]:
    chosen = set(wanted)
    with documents.worksheets(path) as sheets:
        layout, rows = documents.find_sheet(sheets, contract, HeaderSearch(contract))
        for line, values in takewhile(lambda row: wanted and row[0] <= wanted[-1], rows):
            if line in chosen:
                cells: dict[str, Any] = {}
                for number, (name, value) in enumerate(zip_longest(layout.header, values), 1):
                    if name or value is not None:
                        cells[name if name and name not in cells else f"column {number}"] = value
                yield line, _as_json(cells)


def _codec(encoding: str, start: bytes) -> str:
    """The codec that writes text back as the file has it, with no byte order mark of its own."""
    name = codecs.lookup(encoding).name
    if name in ("utf-16", "utf-32"):
        return name + ("-le" if start.startswith(codecs.BOM_LE) else "-be")
    return name.removesuffix("-sig")


def _text_rows(text: Lines, separator: str | None, codec: str, wanted: list[int]) -> Iterator[tuple[int, bytes]]:
    def every_line() -> Iterator[bytes]:
        count = 0
        while some := text.take(1 << 20, count + 1).splitlines(keepends=True):
            count += len(some)
            yield from some

    source, passed = every_line(), 0
    for line in wanted:
        if line <= passed or (first := next(islice(source, line - passed - 1, None), None)) is None:
            continue
        row = [first.decode()]
        if separator:
            more, again = tee(map(bytes.decode, source))
            try:
                row += islice(again, split_row(row[0], more, separator)[1] - 1)
            except (Unclosed, Misquoted):
                yield line, row[0].rstrip("\r\n").encode(codec)
                return
        passed = line + len(row) - 1
        yield line, "".join(row).rstrip("\r\n").encode(codec)

"""The supplied bytes of single records."""

import codecs
from collections.abc import Iterator, Sequence
from itertools import islice, takewhile, tee, zip_longest
from pathlib import Path
from typing import Any

from lab.errors import LabError
from lab.feeds.editions import edition_of
from lab.feeds.formats import objects
from lab.feeds.formats.blocks import as_json
from lab.feeds.formats.layout import UnreadableFile
from lab.feeds.formats.opening import format_of
from lab.feeds.formats.quoting import Misquoted, Unclosed, split_row
from lab.feeds.formats.streams import Lines, container, open_lines
from lab.feeds.terms import Terms


def raw_records(path: str | Path, contract: Terms, lines: Sequence[int]) -> dict[int, bytes]:
    """The records that start on these lines, decompressed, in the file's encoding and without the last line end.

    A row of a Parquet file or workbook has no bytes of its own, and is given as a JSON object. A line that the
    file does not have is left out.
    """
    path = Path(path)
    try:
        return dict(_records(path, contract, sorted({line for line in lines if line > 0})))
    except UnreadableFile as error:
        raise LabError(f"the records of {path.name} cannot be found: {error}") from None


def raw_text(path: str | Path, contract: Terms, raw: bytes) -> str:
    """One of a file's `raw_records` as text."""
    if container(Path(path)) in ("parquet", "xlsx"):
        return raw.decode()
    return raw.decode(_codec(Path(path), contract.file.encoding), "backslashreplace")


def _records(path: Path, contract: Terms, wanted: list[int]) -> Iterator[tuple[int, bytes]]:
    kind, encoding = format_of(path, contract), contract.file.encoding
    edition, chosen = edition_of(contract), set(wanted)
    if kind == "parquet":
        from lab.feeds.formats import parquet

        yield from parquet.raw_rows(path, wanted)
    elif kind == "xlsx":
        with edition.sheet_rows(path, contract) as (layout, rows):
            reached = takewhile(lambda row: wanted and row.line <= wanted[-1], rows)
            yield from ((line, _row_object(layout.header, values)) for line, values, _ in reached if line in chosen)
    elif kind == "json":
        codec = _codec(path, encoding)
        found = takewhile(lambda item: wanted and item[0] <= wanted[-1], objects.texts(path, encoding))
        yield from ((line, written.encode(codec)) for line, written in found if line in chosen)
    else:
        with edition.open_table(path, contract) as table, open_lines(path, encoding) as text:
            yield from _text_rows(text, table.layout.separator or ",", _codec(path, encoding), wanted)


def _row_object(header: list[str], values: Sequence[Any]) -> bytes:
    cells: dict[str, Any] = {}
    for number, (name, value) in enumerate(zip_longest(header, values), 1):
        if name or value is not None:
            cells[name if name and name not in cells else f"column {number}"] = value
    return as_json(cells)


def _codec(path: Path, encoding: str) -> str:
    """The codec that writes text back as the file has it, with no byte order mark of its own."""
    name = codecs.lookup(encoding).name
    if name in ("utf-16", "utf-32"):
        with open_lines(path, encoding) as text:
            return name + ("-le" if text.start.startswith(codecs.BOM_LE) else "-be")
    return name.removesuffix("-sig")


def _text_rows(text: Lines, separator: str, codec: str, wanted: list[int]) -> Iterator[tuple[int, bytes]]:
    source, passed = iter(text), 0
    for line in wanted:
        if line <= passed or (first := next(islice(source, line - passed - 1, None), None)) is None:
            continue
        row = [first.decode()]
        more, again = tee(map(bytes.decode, source))
        try:
            row += islice(again, split_row(row[0].removeprefix("\ufeff"), more, separator)[1] - 1)
        except (Unclosed, Misquoted):
            yield line, row[0].rstrip("\r\n").encode(codec)
            return
        passed = line + len(row) - 1
        yield line, "".join(row).rstrip("\r\n").encode(codec)

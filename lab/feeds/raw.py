"""The supplied bytes of single records."""

import codecs
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice, takewhile, tee, zip_longest
from pathlib import Path
from typing import Any

import polars as pl

from lab.errors import LabError
from lab.feeds.editions import edition_of, sheet_rows
from lab.feeds.formats import objects
from lab.feeds.formats.blocks import as_json
from lab.feeds.formats.layout import UnreadableFile
from lab.feeds.formats.opening import format_of
from lab.feeds.formats.quoting import Misquoted, Unclosed, split_row
from lab.feeds.formats.streams import Lines, container, open_lines
from lab.feeds.terms import Terms


def raw_texts(path: str | Path, contract: Terms, lines: Iterable[int]) -> dict[int, str]:
    """The records that start on these lines, without the last line end. A line that the file lacks is left out.

    A row of a Parquet file or workbook has no text of its own, and is given as a JSON object.
    """
    wanted = {line for line in lines if line > 0}
    try:
        return dict(_records(Path(path), contract, wanted)) if wanted else {}
    except UnreadableFile as error:
        raise LabError(f"the records of {Path(path).name} cannot be found: {error}") from None


def raw_records(path: str | Path, contract: Terms, lines: Iterable[int]) -> dict[int, bytes]:
    """The `raw_texts` in the file's own encoding."""
    texts, codec = raw_texts(path, contract, lines), _codec(Path(path), contract.file.encoding)
    return {line: text.encode(codec) for line, text in texts.items()}


def _records(path: Path, contract: Terms, wanted: set[int]) -> Iterator[tuple[int, str]]:
    kind, edition, last = format_of(path, contract), edition_of(contract), max(wanted)
    if kind == "parquet":
        from lab.feeds.formats import parquet

        yield from parquet.raw_rows(path, sorted(wanted))
    elif kind == "xlsx":
        with sheet_rows(path, contract) as (layout, rows):
            reached = takewhile(lambda row: row.line <= last, rows)
            yield from ((line, _row_object(layout.header, values)) for line, values, _ in reached if line in wanted)
    elif kind == "json":
        for piece in objects.pieces(path, contract.file.encoding):
            yield from piece.filter(pl.col("_line").is_in(wanted)).select("_line", "text").rows()
            if (piece["_line"] >= last).any():
                return
    else:
        with edition.open_table(path, contract) as table, open_lines(path, contract.file.encoding) as text:
            yield from _text_rows(text, table.layout.separator or ",", sorted(wanted))


def _row_object(header: list[str], values: Sequence[Any]) -> str:
    cells: dict[str, Any] = {}
    for number, (name, value) in enumerate(zip_longest(header, values), 1):
        if name or value is not None:
            cells[name if name and name not in cells else f"column {number}"] = value
    return as_json(cells)


def _codec(path: Path, encoding: str) -> str:
    """The codec that writes text back as the file has it, with no byte order mark of its own."""
    name = "utf-8" if container(path) in ("parquet", "xlsx") else codecs.lookup(encoding).name
    if name in ("utf-16", "utf-32"):
        with open_lines(path, encoding) as text:
            return name + ("-le" if text.start.startswith(codecs.BOM_LE) else "-be")
    return name.removesuffix("-sig")


def _text_rows(text: Lines, separator: str, wanted: list[int]) -> Iterator[tuple[int, str]]:
    source, passed = iter(text), 0
    for line in wanted:
        if line <= passed or (first := next(islice(source, line - passed - 1, None), None)) is None:
            continue
        row = [first.decode()]
        more, again = tee(map(bytes.decode, source))
        try:
            row += islice(again, split_row(row[0].removeprefix("\ufeff"), more, separator)[1] - 1)
        except (Unclosed, Misquoted):
            yield line, row[0].rstrip("\r\n")
            return
        passed = line + len(row) - 1
        yield line, "".join(row).rstrip("\r\n")

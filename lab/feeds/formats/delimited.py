"""Delimited text, a block at a time.

polars splits every row that it is known to split rightly. It pads short rows, overlooks a lone CR and trips on a
stray quote, so each block is proved clean first, and only the rows that fail the proof are split in Python.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from io import BytesIO
from itertools import islice

import numpy as np
import polars as pl

from lab import thresholds
from lab.feeds.formats import blocks
from lab.feeds.formats.blocks import Block, Fault, Table
from lab.feeds.formats.layout import (
    MAX_FIELD_BYTES,
    MAX_ROW_BYTES,
    MAX_TITLE_ROWS,
    HeaderSearch,
    HeadRow,
    Layout,
    UnreadableFile,
)
from lab.feeds.formats.quoting import SEPARATORS, Misquoted, Unclosed, rows_inside, split_row
from lab.feeds.formats.streams import WINDOW_BYTES, Lines, with_line_feeds
from lab.feeds.terms import Terms

_JOINED = re.compile(rb"\xef\xbb\xbf(?<=[\r\n]...)")  # a byte order mark at the start of a line
_HEADER_LINES = 200


class Head:
    """The first lines of a text, which are read ahead and then given back."""

    def __init__(self, text: Lines) -> None:
        self._text = text
        self._taken: list[bytes] = []
        self._size = 0

    def rows(self) -> Iterator[HeadRow]:
        """Each way to split each of the first rows."""
        for index in range(MAX_TITLE_ROWS + 1):
            if (first := next(self._lines(index), None)) is None:
                return
            for separator in SEPARATORS:
                with suppress(Unclosed, Misquoted):
                    cells, count = split_row(first, self._lines(index + 1), separator)
                    yield HeadRow(index + 1, index + count, cells, separator, first.rstrip("\r\n"))

    def give_back(self, after_line: int) -> None:
        self._text.put_back(b"".join(self._taken[after_line:]))

    def _lines(self, start: int) -> Iterator[str]:
        for index in range(start, start + _HEADER_LINES):
            if index == len(self._taken) and self._size <= MAX_ROW_BYTES:
                more = self._text.take(1 << 12, index + 1)
                self._taken += more.splitlines(keepends=True)
                self._size += len(more)
            if index == len(self._taken):
                return
            yield self._taken[index].decode()


def open_delimited(text: Lines, contract: Terms, *, keep_byte_order_marks: bool = False) -> Table:
    head, search = Head(text), HeaderSearch(contract)
    if layout := search.find(head.rows()):
        head.give_back(layout.end)
        table = Table(layout, iter(()))
        table.blocks = _blocks(text, table, contract, keep_byte_order_marks)
        return table
    if not text.start:
        raise UnreadableFile("header", "the file is empty: it has no header and no records")
    if b"\0" in text.start:
        raise UnreadableFile(
            "encoding", 'the file holds NUL bytes; if it is text, try encoding = "utf-16-le" under [file]'
        )
    raise search.failure()


def _blocks(text: Lines, table: Table, contract: Terms, keep_marks: bool) -> Iterator[Block]:
    splitter, line = _Splitter(table.layout), table.layout.end + 1
    size, growing = thresholds.BLOCK_BYTES, False
    # The line of names keeps polars from taking the first row for a byte order mark or a compression header.
    while (data := text.take(size, line, splitter.names)) != splitter.names:
        plain = with_line_feeds(data)
        count, bare = splitter.survey(plain)
        excess = blocks.fullness(count, table.layout.width)
        if excess > 1 and count > 1 and not growing:
            text.put_back(data[len(splitter.names) :])
            size = max(int(len(data) / excess * 0.8), 1)
            continue
        simple = bare or _has_one_spelling(data)
        if not simple and not keep_marks and _JOINED.search(data):
            data, plain, table.respelled = _JOINED.sub(b"", data), _JOINED.sub(b"", plain), True
        block, used = splitter.split(data, plain, line, count, bare=bare)
        block = replace(
            block,
            plain=simple,
            written=splitter.lines(plain, line) if contract.file.skip_rows else None,
            unended=None if data.endswith((b"\n", b"\r", b'"')) else line + count - 1,
        )
        growing = not used
        if used < count:
            rest = b"".join(data.splitlines(keepends=True)[1 + used :])
            if text.exhausted or len(rest) > MAX_ROW_BYTES:
                if used:
                    yield block
                why = (
                    "; the file may be cut short" if text.exhausted else f" within {MAX_ROW_BYTES >> 20} MiB, the limit"
                )
                raise UnreadableFile("quote", f"a quote opens on line {line + used} and never closes{why}", line + used)
            text.put_back(rest)
            size *= 1 + growing
        line += used
        del data, plain
        if used:
            yield block


def _has_one_spelling(data: bytes) -> bool:
    """No `="007"`, and nothing from U+0300 on, where accents that combine and the byte order mark lie."""
    return not (b"=" in data and b'="' in data) and int(np.frombuffer(data, np.uint8).max()) < 0xCC


class _Splitter:
    def __init__(self, layout: Layout) -> None:
        self.layout, self.separator = layout, layout.separator or ","
        self.schema = blocks.cell_schema(layout.width)
        self.names = f"{self.separator.join(self.schema)}\n".encode()
        self._may_quote_all = True

    def survey(self, plain: bytes) -> tuple[int, bool]:
        """The number of lines below the names, and whether they are bare: ASCII, with no quote and nothing to trim."""
        lines = suspects = 0
        codes = np.frombuffer(plain, np.int8)  # signed, so that all but ASCII is below zero
        for window in np.array_split(codes, len(codes) // WINDOW_BYTES + 1):
            lines += int(np.count_nonzero(window == ord("\n")))
            suspects += int(np.count_nonzero(window <= ord('"')))
            if self.separator == "\t":
                suspects -= int(np.count_nonzero(window == ord("\t")))
        return lines - 1, suspects == lines

    def split(self, data: bytes, plain: bytes, line: int, count: int, *, bare: bool) -> tuple[Block, int]:
        """The block's rows, and how many lines they take: all, unless the last row goes on in the next block."""
        if not bare and b'"' in data:
            if (rows := self._all_quoted(plain, line, count)) is not None:
                return blocks.finished(rows), count
            return self._split_quoted(data, plain, line)
        rows, faults = self._read(plain, line, quoted=False), []
        # Padding shows as a null in the last column. With none, a row cut to width shows as bytes unaccounted for.
        sizes = rows.select(pl.sum_horizontal(pl.exclude("_line").str.len_bytes()) + self.layout.width - 1).to_series()
        if rows[str(self.layout.width - 1)].has_nulls() or sizes.sum() + rows.height != len(plain) - len(self.names):
            odd = self.lines(plain, line).filter(pl.col("text").str.len_bytes() != sizes)
            for text, number in odd.filter(self._is_irregular()).iter_rows():
                if fault := blocks.shape_fault(text.split(self.separator), self.layout, number, text):
                    faults.append(fault)
        return blocks.finished(rows, faults, bare=bare and (sizes <= MAX_FIELD_BYTES).all()), rows.height

    def _all_quoted(self, plain: bytes, line: int, count: int) -> pl.DataFrame | None:
        """The rows, if each is one line with every cell in quotes. Writing them out again is the quickest proof."""
        if self._may_quote_all and plain.startswith(self.names + b'"'):
            with suppress(pl.exceptions.PolarsError):
                rows, again = self._read(plain, line, quoted=True), BytesIO()
                again.write(self.names)
                rows.drop("_line").write_csv(
                    again,
                    include_header=False,
                    separator=self.separator,
                    line_terminator="\r\n" if plain.endswith(b"\r\n") else "\n",
                    quote_style="always",
                )
                if rows.height == count and again.getvalue() == plain:
                    return rows
        self._may_quote_all = False
        return None

    def _split_quoted(self, data: bytes, plain: bytes, line: int) -> tuple[Block, int]:
        lines = self.lines(plain, line)
        odd = lines.filter(self._is_irregular())
        if odd.is_empty():
            return blocks.finished(self._read(plain, line, quoted=True)), lines.height
        careful = _CarefulRows(self, data, line)
        stop = careful.read(odd) or line + lines.height
        lines = lines.filter((pl.col("_line") < stop) & ~pl.col("_line").is_in(careful.used) & (pl.col("text") != ""))
        rows = blocks.from_rows(careful.rows, self.layout.width)
        if lines.height:
            regular = self.names + lines["text"].str.join("\n").cast(pl.Binary).item()
            rows = self._read(regular, line, quoted=True).with_columns(lines["_line"]).merge_sorted(rows, "_line")
        swallowed = blocks.from_rows(careful.swallowed, self.layout.width)
        return replace(blocks.finished(rows, careful.faults), swallowed=blocks.trimmed(swallowed)), stop - line

    def _is_irregular(self) -> pl.Expr:
        """A regular line is empty, or a whole row of the right width with quotes only around whole cells."""
        gap = f"[{self.separator}]"
        cell = rf'(?:"(?:[^"]|"")*"|[^"{self.separator}]*)'
        counts = f"{min(max(self.layout.least, 1), self.layout.width) - 1},{self.layout.width - 1}"
        return ~pl.col("text").str.contains(rf"\A(?:{cell}(?:{gap}{cell}){{{counts}}}(?:{gap} *)*)?\z")

    def lines(self, plain: bytes, line: int) -> pl.DataFrame:
        return blocks.numbered(pl.read_lines(plain, name="text").slice(1), line)

    def _read(self, plain: bytes, line: int, *, quoted: bool) -> pl.DataFrame:
        quote = '"' if quoted else None
        rows = pl.read_csv(
            plain, schema=self.schema, separator=self.separator, quote_char=quote, truncate_ragged_lines=True
        )
        return blocks.numbered(rows, line)


class _CarefulRows:
    """The rows of one block that start on an irregular line."""

    def __init__(self, splitter: _Splitter, data: bytes, line: int) -> None:
        self._layout, self._separator, self._data, self._line = splitter.layout, splitter.separator, data, line
        self._lines: list[bytes] = []
        self.rows: list[tuple[int, list[str]]] = []
        self.used: list[int] = []
        self.faults: list[Fault] = []
        self.swallowed: list[tuple[int, list[str]]] = []  # each with the line of the row that holds it

    def read(self, odd: pl.DataFrame) -> int | None:
        """Returns the line of a row that the block does not finish."""
        for text, number in odd.iter_rows():
            if self.used and number <= self.used[-1]:
                continue
            try:
                cells, count = self._split(text, number)
            except Unclosed:
                return int(number)
            except Misquoted:
                message = f"a quote opens on line {number} and never closes: the next quote is inside a later cell"
                raise UnreadableFile("quote", message, number) from None
            self.rows.append((number, cells))
            self.used.extend(range(number, number + count))
            if fault := blocks.shape_fault(cells, self._layout, number, text):
                self.faults.append(fault)
        return None

    def _split(self, text: str, number: int) -> tuple[list[str], int]:
        with suppress(Unclosed):
            return split_row(text, iter(()), self._separator)
        self._lines = self._lines or self._data.splitlines(keepends=True)[1:]  # as supplied: a cell keeps its CR
        lines = self._from(number)
        cells, count = split_row(next(lines), lines, self._separator)
        for row in rows_inside(cells, list(islice(self._from(number), count)), self._separator, self._layout.least):
            self.swallowed.append((number, row))
        return cells, count

    def _from(self, number: int) -> Iterator[str]:
        return (self._lines[index].decode() for index in range(number - self._line, len(self._lines)))

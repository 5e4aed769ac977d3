"""Rows that are no records: those that the contract skips, the header again, the trailer and closing lines."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from decimal import Decimal

import polars as pl

from lab.feeds.control import compare_count, compare_total
from lab.feeds.formats.blocks import Block, listed
from lab.feeds.formats.layout import MAX_TITLE_ROWS, HeaderSearch, Layout, UnreadableFile, extent, to_skip
from lab.feeds.formats.quoting import SEPARATORS
from lab.feeds.parsing import Parser
from lab.feeds.terms import NUMERIC, TEMPORAL, Terms, Trailer, fold
from lab.feeds.values import numerals
from lab.feeds.words import SAYS_TOTAL
from lab.store.findings import Check, Measurements
from lab.wording import counted

_COUNT = re.compile(r"([0-9]{1,18}|[1-9][0-9]{0,2}(?:[,.'\s][0-9]{3}){1,5})(?:[.,]0{1,2})?")
_WHY = {
    "skip_rows": "named by skip_rows",
    "header_again": "the header again",
    "footer": "closing text",
    "trailer_row": "the trailer",
}


def passed_over(checks: Iterable[Check]) -> int:
    """How many rows below a file's header were no records, by the checks that were made on it."""
    return sum(int(check.found or 0) for check in checks if check.rule in _WHY and check.expected is None)


def unskipped(block: Block, contract: Terms, layout: Layout) -> tuple[Block, pl.Series]:
    """The block without the rows that `skip_rows` names, and their lines."""
    if not contract.file.skip_rows:
        return block, block.rows["_line"].clear()
    separator = layout.separator or ","
    texts = block.rows.select("_line", cells=pl.concat_str(pl.exclude("_line").fill_null(""), separator=separator))
    if block.written is None:
        texts = texts.with_columns(text="cells")
    else:
        texts = texts.with_columns(block.written["text"].gather(texts["_line"] - block.written["_line"][0]))
    named = texts.select(to_skip(contract.file.skip_rows, pl.col("cells"), pl.col("text"), separator)).to_series()
    return (block.only(block.rows.filter(~named)) if named.any() else block), texts["_line"].filter(named)


class NonRecords:
    """Takes such rows out of a file's blocks, and keeps their lines."""

    def __init__(self, contract: Terms, layout: Layout, parser: Parser) -> None:
        self._contract, self._layout, self._parser = contract, layout, parser
        self._trailer_row: pl.DataFrame | None = None
        self._before: pl.DataFrame | None = None  # the row above the block that is held back
        self.lines: dict[str, list[int]] = {rule: [] for rule in _WHY}

    def records(self, blocks: Iterator[Block]) -> Iterator[Block]:
        """Only the end of the file shows which rows close it, so a block that may end in such rows is held back."""
        held: Block | None = None
        for block in blocks:
            block, skipped = unskipped(block, self._contract, self._layout)
            self.lines["skip_rows"] += skipped.to_list()
            block = self._without_headers(block)
            if block.rows.is_empty():
                continue
            if held:
                before, block = self._carried_over(held, block)
                yield from [before] if before.rows.height else []
            held = block if self._may_close(block) else None
            if not held:
                self._before = block.rows.tail(1)
                yield block
        if held:
            yield self._without_closing(held)

    def checks(self, measurements: Measurements) -> Iterator[Check]:
        """`measurements` total the trailer's column."""
        for rule, lines in self.lines.items():
            if lines:
                message = f"{counted(len(lines), 'row')} passed over as {_WHY[rule]}: {listed(lines)}"
                yield Check(rule, "pass" if rule == "trailer_row" else "note", message, str(len(lines)))
        if self._contract.file.trailer:
            yield from self._compare(self._contract.file.trailer, measurements)

    def _without_headers(self, block: Block) -> Block:
        layout, contract = self._layout, self._contract
        if not layout.heading:
            return block
        sources = contract.sources()
        kinds = {
            str(layout.positions[name]): c.type for name, c in contract.columns.items() if name in layout.positions
        }
        names = {cell.strip() for row in layout.heading for cell in row.cells if cell.strip()}
        typed = [position for position, kind in kinds.items() if kind in NUMERIC + TEMPORAL]
        if not typed and layout.width == 1:
            return block  # A lone text can equal its header.
        # Numbers and most dates sort before letters, which rules out nearly every row at little cost.
        rows = block.rows
        for position in () if any(name < "A" for name in names) else typed:
            may_be_word = (rows[position] >= "A") | (rows[position] < "$") | rows[position].is_null()
            if not may_be_word.any():
                return block
            rows = rows.filter(may_be_word)
        words = [name.lower() for name in names.union(*(source.names for source in sources.values()))]
        rows = rows.filter(pl.any_horizontal(pl.col(list(kinds)).str.to_lowercase().is_in(words)))
        beyond = {fault.line for fault in block.faults if fault.width == "long"} if rows.height else set()
        lines = [line for *cells, line in rows.iter_rows() if self._is_header([c or "" for c in cells], line, beyond)]
        self.lines["header_again"] += lines
        return block.only(block.rows.filter(~pl.col("_line").is_in(lines))) if lines else block

    def _is_header(self, cells: list[str], line: int, beyond: set[int]) -> bool:
        layout = self._layout
        found = [fold(cell) for cell in cells[: extent(cells)]]
        heading = [[fold(cell) for cell in row.cells[: extent(row.cells)]] for row in layout.heading]
        if found in heading and line not in beyond:
            return True
        is_named = any(source.names for source in self._contract.sources().values())
        other = HeaderSearch(self._contract).match(cells, line) if is_named else None
        if other and other.positions == layout.positions and not self._contract.file.unpivot and line not in beyond:
            return True
        if (other and len(other.positions) > 1) or sorted(found) in map(sorted, heading):
            message = (
                f"line {line} is a second header, with other columns or in another order; deliver each table alone"
            )
            raise UnreadableFile("header", message, line, header=cells)
        return False

    def _may_close(self, block: Block) -> bool:
        return bool(self._contract.file.trailer) or self._lone_texts(block, 1) > 0

    def _carried_over(self, held: Block, block: Block) -> tuple[Block, Block]:
        """Moves the rows that may still turn out to close the file from one block to the next."""
        start = max(held.rows.height - self._lone_texts(held, MAX_TITLE_ROWS) - 1, 0)
        before, last = held.only(held.rows.head(start)), held.only(held.rows.slice(start))
        if start:
            self._before = before.rows.tail(1)
        swallowed = [each.swallowed for each in (held, block) if each.swallowed is not None]
        return replace(before, swallowed=None), replace(
            block,
            rows=pl.concat([last.rows, block.rows]),
            faults=last.faults + block.faults,
            swallowed=pl.concat(swallowed) if swallowed else None,
            plain=held.plain and block.plain,
        )

    def _lone_texts(self, block: Block, most: int) -> int:
        """How many of a block's last rows hold one text, and are no record, whole or with its cells run together."""
        if not (self._layout.heading or self._layout.separator):
            return 0
        beyond, lines = {fault.line for fault in block.faults if fault.width == "long"}, []
        for *cells, line in reversed(block.rows.tail(most).rows()):
            text, *others = [cell for cell in cells if cell] or [""]
            has_digits = re.search(r"\d", text)
            fields = max(map(text.count, SEPARATORS)) + 1
            is_record = has_digits and (fields >= self._layout.least > 1 or not re.search(r"[^\W\d_]", text))
            if others or is_record or line in beyond:
                break
            lines.append(line)
        if not lines:
            return 0
        valid = self._parser.try_rows(block.only(block.rows.tail(len(lines)))).records["_line"]
        return sum(line > max(valid, default=0) for line in lines)

    def _without_closing(self, block: Block) -> Block:
        count = self._lone_texts(block, MAX_TITLE_ROWS)
        body, texts = block.rows.head(block.rows.height - count), block.rows["_line"].tail(count).to_list()
        if body.height and self._is_trailer(body.tail(1)):
            self._trailer_row, body = body.tail(1), body.head(-1)
            self.lines["trailer_row"], self.lines["footer"] = self._trailer_row["_line"].to_list(), texts
            return block.only(body)
        # Closing text starts after an empty row. Without one, it may be a record that was cut short.
        above = body if body.height else self._before
        ends = [
            self._layout.end if above is None else _last_lines(above.tail(1))[0],
            *_last_lines(block.rows.tail(count)),
        ]
        first = next((line for line, end in zip(texts, ends, strict=False) if line > end + 1), None)
        self.lines["footer"] = [line for line in texts if first and line >= first]
        return block.only(block.rows.filter(pl.col("_line") < first)) if first else block

    def _is_trailer(self, row: pl.DataFrame) -> bool:
        """It states its numbers, and another required column is empty, or holds a label where a value belongs."""
        if not (trailer := self._contract.file.trailer):
            return False
        cells = {name: row[0, position] for name, position in self._layout.positions.items()}
        if trailer.count and not _COUNT.fullmatch(cells.get(trailer.count) or ""):
            return False
        if trailer.total and not self._stated(trailer.total, row, None):
            return False
        return any(
            cells[name] in (None, *column.null) or (column.type != "text" and re.search(SAYS_TOTAL, cells[name] or ""))
            for name, column in self._contract.columns.items()
            if column.required and not column.second_header and name not in (trailer.total, trailer.count)
        )

    def _stated(self, name: str, row: pl.DataFrame, mark: str | None) -> list[Decimal]:
        """The total in a row, under this decimal mark or else under either."""
        column = self._contract.columns[name]
        if column.second_header or column.sign:
            chunk = self._parser.try_rows(Block(row))
            return [Decimal(value) for value in [*chunk.records[name], *chunk.invalid[name]] if value is not None]
        if name not in self._layout.positions:
            return []
        cells = row[str(self._layout.positions[name])]
        texts = (numerals.canonical(cells, each)[0] for each in mark or numerals.MARKS)
        return [Decimal(text) for text in texts if text is not None and len(text) < 60]

    def _compare(self, trailer: Trailer, measurements: Measurements) -> Iterator[Check]:
        if (row := self._trailer_row) is None:
            message = "the trailer is missing: the last row states no count or total, so the file may be cut short"
            yield (
                Check("trailer", "hold", message, "missing")
                if trailer.required
                else Check("trailer", "pass", "", "missing")
            )
            return
        source = f"the trailer on line {row['_line'][0]}"
        if trailer.count and (count := _COUNT.fullmatch(row[str(self._layout.positions[trailer.count])][0])):
            yield compare_count("trailer_count", source, int(re.sub(r"\D", "", count[1])), measurements)
        if trailer.total:
            mark = self._parser.readers[trailer.total].style
            totals = self._stated(trailer.total, row, mark)
            checks = [compare_total("trailer_total", source, total, measurements) for total in totals]
            misread = Check("trailer_total", "hold", f'{source} states no total under decimal = "{mark}"')
            yield min(checks, key=lambda check: check.action != "pass", default=misread)


def _last_lines(rows: pl.DataFrame) -> pl.Series:
    breaks = pl.sum_horizontal(pl.exclude("_line").str.count_matches(r"\r\n?|\n"))
    return rows.select(pl.col("_line") + breaks).to_series()

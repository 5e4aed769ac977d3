"""Closing rows: the trailer that a contract declares, and the total row that it does not."""

import re
from collections.abc import Iterator, Mapping
from decimal import Decimal

import polars as pl

from lab.feeds.checks import EXACTLY
from lab.feeds.contract import Contract
from lab.feeds.control import compare_count, compare_total
from lab.feeds.formats.blocks import Block
from lab.feeds.formats.layout import Layout
from lab.feeds.parsing import Chunk
from lab.feeds.terms import Trailer
from lab.feeds.values import numerals
from lab.store.findings import Check, Measurements

_COUNT = re.compile(r"([0-9]{1,18}|[1-9][0-9]{0,2}(?:[,.'\s][0-9]{3}){1,5})(?:[.,]0{1,2})?")
SAYS_TOTAL = re.compile(r"(?i)(?<![a-z])(?:sub|grand)?totals?(?![a-z])")


class DeclaredTrailer:
    def __init__(self, contract: Contract, trailer: Trailer, layout: Layout) -> None:
        self._contract, self._trailer, self._layout = contract, trailer, layout
        self._cells: dict[str, str | None] = {}
        self._line = 0

    def remove_from(self, blocks: Iterator[Block]) -> Iterator[Block]:
        """Runs one block behind, since only the end of the file shows which row is the last."""
        last = None
        for block in blocks:
            if block.rows.height:
                if last:
                    yield last
                last = block
        if last:
            yield self._without_trailer(last)

    def _without_trailer(self, block: Block) -> Block:
        row = block.rows.row(-1, named=True)
        cells = {name: row[str(position)] for name, position in self._layout.positions.items()}
        total, count = self._trailer.total, self._trailer.count
        numbers = (not total or _readings(cells[total], None)) and (not count or _COUNT.fullmatch(cells[count] or ""))
        others = {name: c for name, c in self._contract.columns.items() if c.required and name not in (total, count)}
        if not numbers or all(cells[name] not in (None, *column.null) for name, column in others.items()):
            return block
        self._cells, self._line = cells, row["_line"]
        return Block(block.rows.head(-1), [f for f in block.faults if f.line != self._line], block.swallowed)

    def checks(self, measurements: Measurements, mark: str | None) -> Iterator[Check]:
        """`measurements` total the trailer's column, and `mark` is that column's decimal mark if it has one."""
        if not self._line:
            message = "the trailer is missing: the last row states no count or total, so the file may be cut short"
            required = self._trailer.required
            yield Check("trailer", "hold" if required else "pass", message if required else "", "missing")
            return
        source = f"the trailer on line {self._line}"
        if self._trailer.count and (count := _COUNT.fullmatch(self._cells[self._trailer.count] or "")):
            yield compare_count("trailer_count", source, int(re.sub(r"\D", "", count[1])), measurements)
        if self._trailer.total:
            cell = self._cells[self._trailer.total]
            checks = [compare_total("trailer_total", source, total, measurements) for total in _readings(cell, mark)]
            misread = Check("trailer_total", "hold", f'{source} states no total under decimal = "{mark}"')
            yield min(checks, key=lambda check: check.action != "pass", default=misread)


def _readings(cell: str | None, mark: str | None) -> list[Decimal]:
    texts = (numerals.canonical(pl.Series([cell], dtype=pl.String), each)[0] for each in mark or numerals.MARKS)
    return [Decimal(text) for text in texts if text is not None and len(text) < 60]


class TotalRow:
    """Watches for a last record that says "total" and equals the sum of the others."""

    def __init__(self) -> None:
        self._last: tuple[Block, Chunk] | None = None

    def see(self, block: Block, chunk: Chunk) -> None:
        if block.rows.height:
            last = Chunk(chunk.records.tail(1), chunk.invalid.tail(1), chunk.problems.clear())
            self._last = Block(block.rows.tail(1)), last

    def check(self, sums: Mapping[str, Decimal]) -> Check:
        """`sums` are over the valid records, which the last may or may not be one of."""
        if self._last:
            block, chunk = self._last
            *cells, line = block.rows.row(0)
            valid = line in chunk.records["_line"]
            record = chunk.records if valid else chunk.invalid
            if record.height and record["_record"][0] > 1 and any(SAYS_TOTAL.search(cell or "") for cell in cells):
                for name, total in sums.items():
                    if record[name][0] is not None and EXACTLY.multiply(record[name][0], 1 + valid) == total:
                        message = (
                            f'the last record (line {line}) says "total", and its {name} is the sum of the rest; '
                            f'if it is a closing row, declare trailer = {{ total = "{name}" }} under [file]'
                        )
                        return Check("total_row", "hold", message, f"line {line}", "none")
        return Check("total_row", "pass", found="none", expected="none")

"""An artifact to typed records, problems, measurements and checks, in one pass and in bounded memory."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import polars as pl

from lab.feeds.checks import Collection, Tally, watched_columns
from lab.feeds.contract import Contract
from lab.feeds.formats.blocks import Block, Table
from lab.feeds.formats.layout import Layout, Unreadable
from lab.feeds.formats.opening import open_table
from lab.feeds.parsing import PROBLEMS, Chunk, Parser
from lab.feeds.rules import own_rules
from lab.feeds.terms import EXACT
from lab.feeds.trailers import DeclaredTrailer, TotalRow
from lab.feeds.values import schema
from lab.store.findings import Check, Measurements

__all__ = ["PROBLEMS", "Chunk", "Reader"]


class Reader:
    """Iterate for the chunks; `measurements` and `checks` are complete once that ends. Bad data never raises.

    A chunk may have no records, and a file with no records may give no chunk. A structural error ends the reading
    with a rejection, and the measurements then cover what was read before it.
    """

    def __init__(self, path: str | Path, contract: Contract) -> None:
        self.path, self.contract = Path(path), contract
        self.measurements = Measurements()
        self.checks: list[Check] = []

    def __iter__(self) -> Iterator[Chunk]:
        contract = self.contract
        types, summed = schema(contract), contract.summed()
        stated = [summed, contract.file.trailer.total if contract.file.trailer else None]
        exact = [name for name, column in contract.columns.items() if column.type in EXACT and name not in contract.key]
        tally = Tally(types, [name for name in stated if name] or exact)
        self.checks = []
        empty = pl.DataFrame(schema={"_record": pl.Int64, "_line": pl.Int64} | types)
        try:
            with open_table(self.path, contract) as table:
                if table.layout.undeclared and not contract.file.unpivot:
                    empty = empty.with_columns(_rest=pl.lit(None, pl.String))
                yield from self._read(table, tally)
        except Unreadable as error:
            self.checks.append(error.check)
            problem = (None, error.line, None, error.check.rule, None, error.check.message)
            yield Chunk(empty, empty, pl.DataFrame([problem], PROBLEMS, orient="row"))
        self.measurements = tally.measurements(summed)

    def _read(self, table: Table, tally: Tally) -> Iterator[Chunk]:
        contract, declared = self.contract, self.contract.file.trailer
        by_record, by_collection = own_rules(contract)
        parser = Parser(contract, table, by_record, self._blocks_again)
        collection, total_row = Collection(contract, by_collection), TotalRow()
        trailer = DeclaredTrailer(contract, declared, table.layout) if declared else None
        swallowing: list[int] = []
        self.checks += _layout_notes(table.layout, contract)
        for block in trailer.remove_from(table.blocks) if trailer else table.blocks:
            chunk = parser.parse(block, tally.valid + tally.invalid + 1)
            tally.add(chunk.records, chunk.invalid.height)
            collection.add(chunk.records)
            total_row.see(block, chunk)
            if block.swallowed is not None and block.swallowed.height:
                swallowing += parser.valid_lines(block.swallowed).unique(maintain_order=True).to_list()
            del block
            yield chunk
        self.checks += [Check("structure", "pass"), *parser.findings.values(), _quoted_records(swallowing)]
        if trailer and declared:
            mark = parser.readers[declared.total].reading if declared.total else None
            self.checks += trailer.checks(tally.measurements(declared.total), mark)
        self.checks.append(total_row.check(tally.sums))
        self.checks += tally.checks(watched_columns(contract), contract.policy.not_all_null, contract.policy.records)
        self.checks += collection.checks()

    def _blocks_again(self) -> Iterator[Block]:
        with suppress(Unreadable), open_table(self.path, self.contract) as table:  # The first pass will report it.
            yield from table.blocks


def _layout_notes(layout: Layout, contract: Contract) -> Iterator[Check]:
    if layout.line > 1:
        message = f"the header is on line {layout.line}; what is above it was taken for a title"
        yield Check("title", "note", message, str(layout.line - 1))
    names = [layout.header[position][:60] for position in layout.undeclared if layout.header[position]]
    if names and not contract.file.unpivot:
        shown = ", ".join(names[:20]) + (f" and {len(names) - 20} more" if len(names) > 20 else "")
        yield Check("undeclared", "note", f"undeclared columns are left in the artifact: {shown}", str(len(names)))


def _quoted_records(lines: list[int]) -> Check:
    if not lines:
        return Check("quoted_record", "pass", found="0", expected="0")
    message = (
        f"a quoted cell in the record on line {lines[0]} holds a line that is itself a valid record; "
        "a stray quote may have swallowed records"
    )
    return Check("quoted_record", "hold", message, str(len(lines)), "0")

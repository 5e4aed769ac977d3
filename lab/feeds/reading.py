"""An artifact to typed records, problems, measurements and checks, in one pass and in bounded memory."""

import json
from collections.abc import Iterator
from contextlib import suppress
from hashlib import sha256
from pathlib import Path

import polars as pl
from msgspec.structs import replace

from lab.feeds.checks import Collection, ColumnTally, watched_columns
from lab.feeds.contract import Contract
from lab.feeds.editions import edition_of
from lab.feeds.formats.blocks import Block, Table, listed
from lab.feeds.formats.layout import Layout, UnreadableFile, compares_undeclared, extent
from lab.feeds.non_records import NonRecords, unskipped
from lab.feeds.parsing import Chunk, Parser
from lab.feeds.plausibility import PlausibilityChecks
from lab.feeds.rules import MAX_VALUE_CHARS, PROBLEMS, is_delete, own_rules
from lab.feeds.values import schema
from lab.store.findings import Check, Measurements
from lab.threads import ahead

__all__ = ["PROBLEMS", "Chunk", "Reader"]


class Reader:
    """Iterate for the chunks; `measurements` and `checks` are complete once that ends. Bad data never raises.

    A chunk may have no records, and a file with no records may give no chunk. A structural error ends the pass
    with a rejection, and the measurements then cover what was read before it.
    """

    def __init__(self, path: Path, contract: Contract) -> None:
        self.path, self.contract, self._edition = path, contract, edition_of(contract)
        self.measurements = Measurements()
        self.checks: list[Check] = []
        self.passed_over: set[int] = set()  # the lines of rows below the header that are no records

    def __iter__(self) -> Iterator[Chunk]:
        contract, trailer = self.contract, self.contract.file.trailer
        tally = ColumnTally(schema(contract), [name for name in (contract.summed(), trailer and trailer.total) if name])
        self.checks = []
        empty = pl.DataFrame(schema={"_record": pl.Int64, "_line": pl.Int64} | schema(contract))
        try:
            with self._edition.open_table(self.path, contract) as table:
                if table.layout.undeclared and compares_undeclared(contract) and not contract.file.unpivot:
                    empty = empty.with_columns(_rest=pl.lit(None, pl.String))
                yield from self._read(table, tally)
        except UnreadableFile as error:
            self.checks.append(error.check)
            self.measurements = tally.measurements(contract.summed())
            yield Chunk(empty, empty, _problem(error))

    def _read(self, table: Table, tally: ColumnTally) -> Iterator[Chunk]:
        contract, layout, trailer = self.contract, table.layout, self.contract.file.trailer
        by_record, by_collection = own_rules(contract, exactly=self._edition.exact_rules)
        parser = Parser(contract, layout, by_record, self._blocks_again)
        non_records = NonRecords(contract, layout, parser)
        plausibility = PlausibilityChecks(contract, layout, parser, self._blocks_again)
        collection = Collection(contract, by_collection)
        self.checks += _layout_notes(layout, contract)
        with ahead(table.blocks, self.path) as blocks:  # the next block is split into cells while this one is typed
            for block in non_records.records(blocks):
                chunk = parser.parse(block, tally.valid + tally.invalid + 1)
                tally.add(chunk.records, chunk.invalid.height)
                tally.deletes += chunk.records.filter(is_delete(contract)).height
                collection.add(chunk.records)
                plausibility.see(block, chunk)
                del block
                yield chunk
        self.checks += [Check("structure", "pass"), *table.notes, *parser.checks(), *plausibility.checks()]
        self.checks += non_records.checks(tally.measurements(trailer.total if trailer else None))
        self.checks += tally.checks(watched_columns(contract), contract.policy.not_all_null, contract.policy.records)
        self.checks += collection.checks()
        self.passed_over = set().union(*non_records.lines.values())
        measured = replace(tally.measurements(contract.summed()), opening=plausibility.opening())
        self.measurements = _described(measured, contract, table, parser)

    def _blocks_again(self) -> Iterator[Block]:
        """What makes the file unreadable is left for the first pass to report."""
        with suppress(UnreadableFile), self._edition.open_table(self.path, self.contract) as table:
            yield from (unskipped(block, self.contract, table.layout)[0] for block in table.blocks)


def _described(measured: Measurements, contract: Contract, table: Table, parser: Parser) -> Measurements:
    """Adds how the file was read, which later deliveries are compared with."""
    absent = contract.sources().keys() - table.layout.positions.keys()
    columns = {
        name: replace(column, absent=name in absent, inferred=parser.readers[name].inferred)
        for name, column in measured.columns.items()
    }
    zoned = contract.timezone != "UTC" and any(column.type == "timestamp" for column in contract.columns.values())
    respelled = table.respelled or parser.respelled or zoned
    title = [cell.strip() for row in table.layout.title for cell in row.cells if cell.strip()]
    digest = sha256(json.dumps(title).encode()).hexdigest()[:16] if title else None
    return replace(
        measured, columns=columns, respelled=respelled, currency=parser.currency(contract.summed()), title=digest
    )


def _problem(error: UnreadableFile) -> pl.DataFrame:
    """The header that was found may be a record, so it is shown here and not in the check."""
    value, message = None, error.check.message
    if cells := error.header[: extent(error.header)]:
        value = ", ".join(f'"{cell}"' for cell in cells)[:MAX_VALUE_CHARS]
        message = f"{f'line {error.line}' if error.line else 'its header'} has {value}"
    return pl.DataFrame([(None, error.line, None, error.check.rule, value, message)], PROBLEMS, orient="row")


def _layout_notes(layout: Layout, contract: Contract) -> Iterator[Check]:
    if layout.line > 1:
        message = f"the header is on line {layout.line}; what is above it was taken for a title"
        yield Check("title", "note", message, str(layout.line - 1))
    # By position: what was taken for a header may be a record, and no cell enters the ledger.
    named = [position + 1 for position in layout.undeclared if layout.header[position] and position != layout.balance]
    if named and not contract.file.unpivot:
        message = f"undeclared columns are left in the artifact: {listed(named, 'column')}"
        yield Check("undeclared", "note", message, str(len(named)))

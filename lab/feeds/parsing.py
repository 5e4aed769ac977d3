"""A block's rows to numbered, typed records and their problems."""

import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from copy import copy
from dataclasses import dataclass
from functools import partial
from hashlib import sha256

import polars as pl

from lab.feeds.contract import Contract
from lab.feeds.formats.blocks import Block, Fault, Table
from lab.feeds.formats.layout import Unreadable
from lab.feeds.rules import Rule, column_rules
from lab.feeds.terms import NUMERIC, TEMPORAL, fold
from lab.feeds.values import schema
from lab.feeds.values.cells import ValueReader
from lab.feeds.values.numerals import CURRENCY
from lab.store.findings import Check

PROBLEMS = pl.Schema(
    {"record": pl.Int64, "line": pl.Int64} | dict.fromkeys(("column", "rule", "value", "message"), pl.String)
)
MAX_VALUE_CHARS = 1000


@dataclass(frozen=True)
class Chunk:
    """Consecutive records of one file. `invalid` has the columns of `records`, with null where a cell did not parse.

    A problem with no record is one of the file as a whole.
    """

    records: pl.DataFrame
    invalid: pl.DataFrame
    problems: pl.DataFrame


class Parser:
    """Holds what one file's blocks share: the reading of each column, and the findings that reject the file."""

    def __init__(
        self, contract: Contract, table: Table, rules: list[Rule], reopen: Callable[[], Iterable[Block]]
    ) -> None:
        self._contract, self._layout, self._reopen = contract, table.layout, reopen
        self._rules = [*column_rules(contract), *rules]
        self._types = schema(contract)
        self._currencies: dict[str, dict[str, int]] = {}
        self.findings: dict[tuple[str, str], Check] = {}
        mark = contract.file.decimal or ("." if table.separator == "," else None)
        self.readers = {
            name: ValueReader(
                column,
                contract.timezone,
                contract.file.date_order if column.type in TEMPORAL else mark,
                partial(self._whole_column, name),
            )
            for name, column in contract.columns.items()
        }
        named = [name for position in self._layout.undeclared if (name := fold(self._layout.header[position]))]
        if contract.file.unpivot and len(set(named)) < len(named):
            message = f"the header has a value of {contract.file.unpivot.names} more than once"
            raise Unreadable("header", message, self._layout.line or None)

    def parse(self, block: Block, first_record: int) -> Chunk:
        cells = self._cells(block)
        numbers = pl.int_range(first_record, first_record + cells.height, dtype=pl.Int64, eager=True)
        cells = cells.hstack([numbers.alias("_record")])
        sound, problems = cells, []
        if block.faults:
            faults = pl.DataFrame(block.faults, schema=["_line", "rule", "value", "message"], orient="row")
            problems.append(_problems(cells.select("_record", "_line").join(faults, on="_line"), None))
            # Cells of a misshapen row may have slipped into other columns, so they have no vote and no problems.
            misshapen = cells["_line"].is_in(faults["_line"].implode())
            sound = cells.filter(~misshapen)
        records = self._typed(sound, problems)
        if not problems:
            return Chunk(records, records.clear(), PROBLEMS.to_frame())
        found = pl.concat(problems).sort("line", "record", maintain_order=True, nulls_last=True)
        is_invalid = records["_record"].is_in(found["record"].drop_nulls().implode())
        invalid = records.filter(is_invalid)
        if block.faults:
            invalid = pl.concat([invalid, self._aside()._typed(cells.filter(misshapen), [])]).sort("_record")
        return Chunk(records.filter(~is_invalid), invalid, found)

    def valid_lines(self, rows: pl.DataFrame) -> pl.Series:
        """Which of these rows would be valid records. They leave no mark on the reading of the file."""
        return self._aside().parse(Block(rows), 1).records["_line"]

    def _aside(self) -> "Parser":
        aside = copy(self)
        aside.findings, aside._currencies = {}, {}
        aside.readers = {name: reader.aside() for name, reader in self.readers.items()}
        return aside

    def _whole_column(self, name: str) -> Iterator[pl.Series]:
        for block in self._reopen():
            yield self._cells(block).filter(~_on_lines(block.faults))[name]

    def _cells(self, block: Block) -> pl.DataFrame:
        """The declared columns under their own names, one row a record, with the contract's null markers applied."""
        layout, contract = self._layout, self._contract
        declared = [pl.col(str(position)).alias(name) for name, position in layout.positions.items()]
        if contract.file.unpivot:
            cells = self._unpivoted(block, declared, contract.file.unpivot.names, contract.file.unpivot.values)
        else:
            cells = block.rows.select("_line", *declared, *([self._rest()] if layout.undeclared else []))
        marked = [_unless_marked(name, column.null) for name, column in contract.columns.items() if column.null]
        return cells.with_columns(marked) if marked else cells

    def _rest(self) -> pl.Expr:
        """The undeclared cells that have content, in the order of their headers, each behind its header and length."""
        seen: Counter[str] = Counter()
        parts = {}
        for position in self._layout.undeclared:
            name, cell = fold(self._layout.header[position]), pl.col(str(position))
            seen[name] += 1
            # Every row repeats the label, so a long header gives way to its digest.
            label = json.dumps(name if len(name) < 32 else sha256(name.encode()).hexdigest()[:32]) + "'" * (
                seen[name] - 1
            )
            parts[label] = pl.concat_str(pl.lit(label), cell.str.len_bytes(), pl.lit(":"), cell)
        return pl.concat_str([parts[label] for label in sorted(parts)], ignore_nulls=True).alias("_rest")

    def _unpivoted(self, block: Block, declared: list[pl.Expr], names: str, values: str) -> pl.DataFrame:
        others = self._layout.undeclared
        rows = block.rows.select("_line", *declared)
        cells = (
            block.rows.select(map(str, others)) if others else pl.DataFrame(pl.repeat(None, rows.height, eager=True))
        )
        width = cells.width
        # Row by row, so that records are in file order.
        row, position = pl.col("_cell") // width, pl.col("_cell") % width
        headers = pl.Series([self._layout.header[other] or None for other in others] or [None], dtype=pl.String)
        long = pl.select(_cell=pl.int_range(rows.height * width, dtype=pl.Int64)).with_columns(
            pl.lit(pl.concat(cells).cast(pl.String)).gather(position * rows.height + row).alias(values),
            pl.lit(headers).gather(position).alias(names),
            *(pl.lit(column).gather(row).alias(column.name) for column in rows),
        )
        present = _unless_marked(values, self._contract.columns[values].null).is_not_null()
        # A misshapen row must count as a record even if it has no value at all.
        lost = _on_lines(block.faults) & (position == 0) & ~present.any().over("_line") if block.faults else False
        return long.filter(present | lost).drop("_cell")

    def _typed(self, cells: pl.DataFrame, problems: list[pl.DataFrame]) -> pl.DataFrame:
        quick = [reader.quick(cells[name]).alias(name) for name, reader in self.readers.items()]
        records = cells.select("_record", "_line", *quick, *(["_rest"] if "_rest" in cells else []))
        for name, column in self._contract.columns.items():
            if records[name].null_count() > cells[name].null_count():
                left = (records[name].is_null() & cells[name].is_not_null()).arg_true()
                found = self._careful(cells.select("_record", "_line", value=name)[left], name, problems)
                if found.count():
                    records = records.with_columns(records[name].scatter(left, found))
            if column.required and cells[name].has_nulls():
                missing = cells.filter(pl.col(name).is_null()).select("_record", "_line", value=name)
                problems.append(_problems(missing, name, "required", f"{name} is missing"))
        for rule in self._rules:
            breaches = self._breaches(rule, cells, records)
            if len(breaches):
                about = rule.columns[0] if len(rule.columns) == 1 else None
                shown = [pl.col(name).fill_null("") for name in rule.columns] or [pl.lit("")]
                found_cells = cells[breaches].select("_record", "_line", value=pl.concat_str(shown, separator=", "))
                problems.append(_problems(found_cells, about, rule.name, f"{about or 'the record'} {rule.message}"))
        return records

    def _careful(self, cells: pl.DataFrame, name: str, problems: list[pl.DataFrame]) -> pl.Series:
        reader = self.readers[name]
        read = reader.careful(cells["value"])
        failed = cells.with_columns(read["rule"], message=f"{name} " + read["message"]).drop_nulls("rule")
        if failed.height:
            problems.append(_problems(failed, name))
            for line, message in failed.filter(rule=reader.setting).select("_line", "message").head(1).iter_rows():
                check = Check(reader.setting, "reject", f"line {line}: {message}")
                self.findings.setdefault((reader.setting, name), check)
        if reader.column.type in NUMERIC:
            self._note_currencies(cells.filter(read["value"].is_not_null()), name, problems)
        return read["value"].cast(self._types[name])

    def _note_currencies(self, cells: pl.DataFrame, name: str, problems: list[pl.DataFrame]) -> None:
        seen = self._currencies.setdefault(name, {})
        symbols = cells.with_columns(symbol=pl.col("value").str.extract(CURRENCY, 0)).drop_nulls("symbol")
        for _, line, value, symbol in symbols.unique("symbol", keep="first", maintain_order=True).iter_rows():
            if seen and symbol not in seen:
                lines = f"lines {min(seen.values())} and {line}"
                message = f"{name} has different currency symbols on {lines}; its amounts cannot be added together"
                self.findings.setdefault(("currency", name), Check("currency", "reject", message))
                problems.append(pl.DataFrame([(None, line, name, "currency", value, message)], PROBLEMS, orient="row"))
            seen.setdefault(symbol, line)

    def _breaches(self, rule: Rule, cells: pl.DataFrame, records: pl.DataFrame) -> pl.Series:
        try:
            broken = ~records.with_columns(_holds=rule.holds)["_holds"]
        except pl.exceptions.PolarsError as error:
            self.findings.setdefault(("rules", rule.name), rule.failure(error))
            return pl.Series(dtype=pl.UInt32)
        for name in rule.columns:
            if records[name].null_count() > cells[name].null_count():  # Such a cell has its problem already.
                broken &= records[name].is_not_null() | cells[name].is_null()
        return broken.arg_true()


def _on_lines(faults: list[Fault]) -> pl.Expr:
    return pl.col("_line").is_in([fault.line for fault in faults])


def _unless_marked(name: str, markers: list[str]) -> pl.Expr:
    return pl.when(~pl.col(name).is_in(markers)).then(pl.col(name)).alias(name) if markers else pl.col(name)


def _problems(found: pl.DataFrame, column: str | None, rule: str = "", message: str = "") -> pl.DataFrame:
    """`found` has `_record`, `_line` and `value`, and also `rule` and `message` unless they are given."""
    return found.select(
        record="_record",
        line="_line",
        column=pl.lit(column, pl.String),
        rule=pl.lit(rule) if rule else "rule",
        value=pl.col("value").str.head(MAX_VALUE_CHARS),
        message=pl.lit(message) if message else "message",
    )

"""A block's rows to numbered, typed records and their problems."""

import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from copy import copy
from dataclasses import dataclass
from functools import partial
from hashlib import sha256

import polars as pl

from lab.feeds.editions import edition_of
from lab.feeds.formats.blocks import Block, Fault, column_text, under_mark
from lab.feeds.formats.layout import FORMULA_TEXT, Layout, UnreadableFile, compares_undeclared
from lab.feeds.rules import Problems, Rule, column_rules, is_delete
from lab.feeds.terms import NUMERIC, Terms, fold, second
from lab.feeds.values import amounts, numerals, schema
from lab.store.findings import Check


@dataclass(frozen=True)
class Chunk:
    """Consecutive records of one file. `invalid` has the columns of `records`, with null where a cell did not parse.

    A problem with no record is one of the file as a whole.
    """

    records: pl.DataFrame
    invalid: pl.DataFrame
    problems: pl.DataFrame


class Parser:
    """Holds what one file's blocks share: the reader of each column, and the findings about the file as a whole."""

    def __init__(
        self, contract: Terms, layout: Layout, rules: list[Rule], again: Callable[[], Iterable[Block]]
    ) -> None:
        self._contract, self._layout, self._again = contract, layout, again
        self._rules = [*column_rules(contract), *rules]
        self._types = schema(contract)
        self._has_rest = bool(layout.undeclared) and compares_undeclared(contract)
        # The cells that each column's reader reads: its own, and those of its other side.
        self._sides = {
            name: [name, *([second(name)] if c.minus or c.plus else [])] for name, c in contract.columns.items()
        }
        self._currencies: dict[str, dict[str, int]] = {}
        self._findings: dict[tuple[str, str], Check] = {}
        self._points = amounts.Points(contract, layout.separator)
        self._excess: Counter[str] = Counter()  # of negative numbers over positive ones, in each `minus` column
        self.problems = Problems()
        self.respelled = False
        reader = edition_of(contract).value_reader
        self.readers = {
            name: reader(column, contract, layout.separator, partial(self._whole_column, name))
            for name, column in contract.columns.items()
        }
        named = [name for position in layout.undeclared if (name := fold(layout.header[position]))]
        if contract.file.unpivot and len(set(named)) < len(named):
            message = f"the header has a value of {contract.file.unpivot.names} more than once"
            raise UnreadableFile("header", message, layout.line or None, header=layout.header)

    def parse(self, block: Block, first_record: int) -> Chunk:
        cells = self._cells(block)
        numbers = pl.int_range(first_record, first_record + cells.height, dtype=pl.Int64, eager=True)
        cells = sound = cells.hstack([numbers.alias("_record")])
        if block.faults:
            faults = pl.DataFrame(
                block.faults, dict.fromkeys(Fault._fields, pl.String) | {"line": pl.Int64}, orient="row"
            )
            self.problems.add(cells.select("_record", "_line").join(faults, left_on="_line", right_on="line"))
            # Cells of a misshapen row may have slipped into other columns, so they have no vote and no problems.
            misshapen = cells["_line"].is_in(faults["line"].implode())
            sound = cells.filter(~misshapen)
        records = self._typed(sound)
        found, failed = self.problems.take()
        if failed.is_empty():
            return Chunk(records, records.clear(), found)
        is_invalid = records["_record"].is_in(failed.implode())
        invalid = records.filter(is_invalid)
        if block.faults:
            invalid = pl.concat([invalid, self._aside()._typed(cells.filter(misshapen))]).sort("_record")
        return Chunk(records.filter(~is_invalid), invalid, found)

    def try_rows(self, block: Block) -> Chunk:
        """What these rows would be as records. They leave no mark on how the file is read."""
        return self._aside().parse(block, 1)

    def checks(self) -> Iterator[Check]:
        yield from self._findings.values()
        yield from self._points.checks()
        for name in +self._excess:
            message = f"the `minus` column of {name} is mostly negative; if the file signs its debits, write `plus`"
            yield Check("minus", "hold", message, "mostly negative", "mostly positive")
        yield from self.problems.checks()

    def currency(self, name: str | None) -> str | None:
        """A digest of the first currency sign or code that this column had. The sign itself is part of a cell."""
        signs = self._currencies.get(name or "", ())
        return next((sha256(sign.encode()).hexdigest()[:8] for sign in signs), None)

    def _aside(self) -> "Parser":
        aside = copy(self)
        aside._findings, aside._currencies, aside.problems = {}, {}, Problems()
        aside._points, aside._excess = copy(self._points), Counter()
        aside.readers = {name: reader.aside() for name, reader in self.readers.items()}
        return aside

    def _whole_column(self, name: str) -> Iterator[pl.Series]:
        for block in self._again():
            cells = self._cells(block).filter(~_on_lines(block.faults))
            yield pl.concat(self._text(cells[side]) for side in self._sides[name])

    def _cells(self, block: Block) -> pl.DataFrame:
        """The contract's sources under their own names, one row a record, with null markers and sign marks applied."""
        layout, contract = self._layout, self._contract
        declared = [
            (pl.col(str(layout.positions[name])) if name in layout.positions else pl.lit(None, pl.String)).alias(name)
            for name in contract.sources()
        ]
        if contract.file.unpivot:
            cells = self._unpivoted(block, declared, contract.file.unpivot.names, contract.file.unpivot.values)
        else:
            cells = block.rows.select("_line", *declared, *([self._rest()] if self._has_rest else []))
        if not block.plain:
            texts = cells.drop("_rest", strict=False).select(pl.col(pl.String))
            cells = cells.with_columns(self._one_spelling(each) for each in texts)
        for name, column in contract.columns.items():
            if column.null:
                cells = cells.with_columns(_unless_marked(side, column.null) for side in self._sides[name])
            if column.sign and column.sign.header is None:
                cells = cells.with_columns(amounts.without_marks(name, column.sign))
        return cells

    def _one_spelling(self, cells: pl.Series) -> pl.Series:
        """`="007"` is 007, and a letter with an accent is one character wherever Unicode has one for it."""
        odd = (cells.str.starts_with('="') | (cells.str.len_bytes() != cells.str.len_chars())).arg_true()
        odd = odd.filter(cells[odd].str.contains(r'\A="|[^\x00-\u02ff]'))
        if odd.is_empty():
            return cells
        spelled = cells[odd].str.replace(FORMULA_TEXT, "${1}").str.strip_chars().str.normalize("NFC")
        if spelled.equals(cells[odd]):
            return cells
        self.respelled = True
        return cells.clone().scatter(odd, spelled.set(spelled == "", None))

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

    def _typed(self, cells: pl.DataFrame) -> pl.DataFrame:
        self._points.see(cells, self._sides)
        quick = [
            self.readers[name].quick(cells[side]).alias(side) for name in self._sides for side in self._sides[name]
        ]
        records = cells.select("_record", "_line", *quick, *(["_rest"] if "_rest" in cells else []))
        delete = self._contract.changes.delete  # Its column goes first, since it says which others may be empty.
        for name in dict.fromkeys([*([delete.column] if delete else []), *self._sides]):
            column = self._contract.columns[name]
            for side in self._sides[name]:
                if records[side].null_count() > cells[side].null_count():
                    left = (records[side].is_null() & cells[side].is_not_null()).arg_true()
                    found = self._careful(self._quoted(cells[left], side), name)
                    if found.count():
                        records = records.with_columns(records[side].scatter(left, found))
            if column.sign or column.second_header:
                cells, records = self._completed(name, cells, records)
            if column.required and cells[name].has_nulls():
                self._note_missing(name, cells, records)
        for rule in self._rules:
            breaches = self._breaches(rule, cells, records)
            if len(breaches):
                about = rule.columns[0] if len(rule.columns) == 1 else None
                self.problems.add(
                    self._quoted(cells[breaches], *rule.columns),
                    about,
                    rule.name,
                    f"{about or 'the record'} {rule.message}",
                )
        return records

    def _text(self, cells: pl.Series) -> pl.Series:
        """Cells that kept their file's own type, as the text that they would have been."""
        return (
            under_mark(column_text(cells), self._contract.file.decimal)
            if cells.dtype.is_numeric()
            else column_text(cells)
        )

    def _quoted(self, cells: pl.DataFrame, *names: str) -> pl.DataFrame:
        """Each record's position, and the text of these cells as its `value`."""
        texts = [pl.lit(self._text(cells[name])).fill_null("") for name in names] or [pl.lit("")]
        return cells.select("_record", "_line", value=pl.concat_str(texts, separator=", "))

    def _note_missing(self, name: str, cells: pl.DataFrame, records: pl.DataFrame) -> None:
        contract, is_missing = self._contract, cells[name].is_null()
        is_essential = name in (*contract.key, contract.changes.order, contract.window and contract.window.column)
        if not is_essential:
            is_missing &= ~records.select(is_delete(contract)).to_series()
        advice = "" if is_essential else "; if it may be blank, set required = false"
        missing = cells.filter(is_missing).select("_record", "_line", value=pl.lit(None, pl.String))
        self.problems.add(missing, name, "required", f"{name} is missing{advice}")

    def _completed(self, name: str, cells: pl.DataFrame, records: pl.DataFrame) -> tuple[pl.DataFrame, pl.DataFrame]:
        """Makes one amount of a number and its sign mark, or of its two sides."""
        column, other = self._contract.columns[name], second(name)
        if column.sign:
            found = amounts.signed(records[name], cells[other], column.sign)
            shown = pl.concat_str(name, other, separator=" ", ignore_nulls=True)
        else:
            self._excess[name] -= int(records[other].sign().sum()) if column.minus else 0
            found = amounts.netted(records[name], records[other], column)
            unread = [records[side].is_null() & cells[side].is_not_null() for side in (name, other)]
            found = found.with_columns(pl.when(~(unread[0] | unread[1])).then("value"))
            cells, records, shown = cells.with_columns(pl.coalesce(name, other)), records.drop(other), pl.col(name)
        failed = cells.select("_record", "_line", value=shown, message=f"{name} " + found["message"]).drop_nulls(
            "message"
        )
        self.problems.add(failed, name, "sign" if column.sign else "range")
        return cells, records.with_columns(found["value"].alias(name))

    def _careful(self, cells: pl.DataFrame, name: str) -> pl.Series:
        reader = self.readers[name]
        read = reader.careful(cells["value"])
        if read["rule"].count():
            failed = cells.with_columns(read["rule"], read["message"]).drop_nulls("rule")
            self.problems.add(failed.with_columns(message=f"{name} " + pl.col("message")), name)
            for line, message in failed.filter(rule=reader.setting).select("_line", "message").head(1).iter_rows():
                check = Check(reader.setting, "reject", f"line {line}: {name} {message}")
                self._findings.setdefault((reader.setting, name), check)
        if reader.column.type in NUMERIC:
            numbers = cells.filter(read["value"].is_not_null())
            self._note_currencies(numbers, name)
            if reader.column.type == "integer":
                self._points.see_column(name, cells["value"])
        return read["value"].cast(self._types[name])

    def _note_currencies(self, cells: pl.DataFrame, name: str) -> None:
        seen = self._currencies.setdefault(name, {})
        symbols = cells.with_columns(symbol=numerals.currencies(cells["value"])).drop_nulls("symbol")
        for _, line, value, symbol in symbols.unique("symbol", keep="first", maintain_order=True).iter_rows():
            if seen and symbol not in seen:
                lines = f"lines {min(seen.values())} and {line}"
                message = f"{name} has different currencies on {lines}; its amounts cannot be added together"
                self._findings.setdefault(("currency", name), Check("currency", "reject", message))
                whole = pl.select(_record=pl.lit(None, pl.Int64), _line=pl.lit(line, pl.Int64), value=pl.lit(value))
                self.problems.add(whole, name, "currency", message)
            seen.setdefault(symbol, line)

    def _breaches(self, rule: Rule, cells: pl.DataFrame, records: pl.DataFrame) -> pl.Series:
        try:
            broken = ~records.with_columns(_holds=rule.holds)["_holds"]
        except pl.exceptions.PolarsError as error:
            self._findings.setdefault(("rules", rule.name), rule.failure(error))
            return pl.Series(dtype=pl.UInt32)
        for name in rule.columns:
            if records[name].null_count() > cells[name].null_count():  # Such a cell has its problem already.
                broken &= records[name].is_not_null() | cells[name].is_null()
        return broken.arg_true()


def _on_lines(faults: list[Fault]) -> pl.Expr:
    return pl.col("_line").is_in([fault.line for fault in faults])


def _unless_marked(name: str, markers: list[str]) -> pl.Expr:
    return pl.when(~pl.col(name).is_in(markers)).then(pl.col(name)).alias(name) if markers else pl.col(name)

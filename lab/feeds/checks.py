"""Measurements of a whole collection, and the checks on it that need no history."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from decimal import MAX_PREC, Context, Decimal

import polars as pl

from lab.feeds.contract import Contract
from lab.feeds.rules import Rule, typed_values
from lab.feeds.terms import spelled
from lab.feeds.values import schema
from lab.store.findings import Check, ColumnMeasure, Measurements, verdict
from lab.wording import counted

EXACTLY = Context(prec=MAX_PREC)


class ColumnTally:
    """Counts and exact sums over valid records, gathered a chunk at a time."""

    def __init__(self, types: Mapping[str, pl.DataType], summed: Sequence[str]) -> None:
        self.types = types
        self.valid = self.invalid = self.deletes = 0
        self.nulls: Counter[str] = Counter()
        self.zeros: Counter[str] = Counter()
        self.sums = dict.fromkeys(summed, Decimal(0))

    def add(self, records: pl.DataFrame, invalid: int = 0) -> None:
        self.valid += records.height
        self.invalid += invalid
        for name, dtype in self.types.items():
            self.nulls[name] += records[name].null_count()
            if dtype.is_numeric():
                self.zeros[name] += int((records[name] == 0).sum())
        for name, total in self.sums.items():
            values = records[name].cast(pl.Int128) if self.types[name].is_integer() else records[name]
            self.sums[name] = EXACTLY.add(total, Decimal(values.sum()))

    def measurements(self, total: str | None) -> Measurements:
        """A column with no value at all has no total, which is not a total of zero."""
        summed = f"{self.sums[total]:f}" if total and self.nulls[total] < self.valid else None
        columns = {
            name: ColumnMeasure(self.nulls[name], self.zeros[name] if dtype.is_numeric() else None)
            for name, dtype in self.types.items()
        }
        return Measurements(self.valid + self.invalid, self.invalid, summed, columns)

    def checks(self, watched: Sequence[str], not_all_null: Sequence[str], volume: Sequence[int] | None) -> list[Check]:
        """`watched` are the columns that carry the collection's point: together they must not be all zero or null."""
        count = self.valid + self.invalid
        checks = [verdict("empty", count > 0, "there are no records", count, "at least 1")]
        if volume:
            usual = f"{volume[0]} to {volume[1]}"
            message = f"the volume is unusual: {counted(count, 'record')}, where policy.records expects {usual}"
            checks.append(verdict("volume", volume[0] <= count <= volume[1], message, count, usual))
        if self.valid - self.deletes < 2:  # A delete needs no values.
            return checks
        empty = [name for name in self.types if self.nulls[name] == self.valid]
        if numeric := [name for name in watched if self.types[name].is_numeric() and name not in empty]:
            others = sum(self.valid - self.nulls[name] - self.zeros[name] for name in numeric)
            message = f"{', '.join(numeric)} is zero in all {self.valid:,} records that have it"
            checks.append(verdict("all_zero", others > 0, message, f"{others} not zero", "at least 1 not zero"))
        held = [name for name in empty if name in not_all_null or (name in watched and set(watched) <= set(empty))]
        if empty:
            names = ", ".join(held or empty)
            message = f"{names} is missing (null) in every record"
            checks.append(Check("all_null", "hold" if held else "note", message, names, "a value"))
        else:
            checks.append(Check("all_null", "pass", found="none", expected="a value"))
        return checks


def watched_columns(contract: Contract) -> list[str]:
    """The summed column. A replacement that sums nothing, such as a table of rates, is judged by its values."""
    if summed := contract.summed():
        return [summed]
    if contract.mode != "replace":
        return []
    values = {name: column.type for name, column in contract.columns.items() if name not in contract.key}
    return [name for name, kind in values.items() if kind in ("decimal", "float")] or list(values)


class Collection:
    """The checks that look at values across chunks. Only the columns that a rule names are kept."""

    def __init__(self, contract: Contract, rules: list[Rule]) -> None:
        types = schema(contract)
        self._rules = rules
        self._columns = list({name: None for rule in rules for name in rule.columns})
        self._kept = [pl.DataFrame(schema={"_line": pl.Int64} | {name: types[name] for name in self._columns})]
        self._absent = {
            name: typed_values(contract, name, keys) for name, keys in contract.policy.required_keys.items()
        }

    def add(self, records: pl.DataFrame) -> None:
        if self._rules:
            self._kept.append(records.select("_line", *self._columns))
        for name, keys in self._absent.items():
            if len(keys):
                self._absent[name] = keys.filter(~keys.is_in(records[name].unique().implode()))

    def checks(self) -> Iterator[Check]:
        for name, keys in self._absent.items():
            shown = ", ".join(str(spelled(key)) for key in keys.head(20)) + (", ..." if len(keys) > 20 else "")
            message = f"no valid record has {name} {shown}, which policy.required_keys asks for"
            yield verdict("required_keys", keys.is_empty(), message, f"{len(keys)} absent", f"0 absent in {name}")
        records = pl.concat(self._kept)
        for rule in self._rules:
            try:
                broken = ~records.select(rule.holds).to_series()
            except pl.exceptions.PolarsError as error:
                yield rule.failure(error)
                continue
            message = f"the collection {rule.message}"
            if broken.any() and len(broken) == records.height > 1:
                message += f" in {counted(int(broken.sum()), 'record')}, from line {records['_line'].filter(broken)[0]}"
            yield verdict(rule.name, not broken.any(), message, str(not broken.any()).lower(), "true")

"""A draft as TOML, and what it makes of its files. A line that needs a person's decision is marked CHECK."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec
import polars as pl

from lab.feeds.contract import Contract
from lab.feeds.draft.samples import Sample
from lab.feeds.formats.blocks import listed
from lab.feeds.reading import PROBLEMS, Reader
from lab.feeds.terms import Section
from lab.wording import counted

_SHOWN = 3
_FEW = 12  # values in a column, or rows that are passed over, for all of them to be shown


def printable(text: str) -> str:
    return "".join(c if c.isprintable() else f"\\U{ord(c):08x}" for c in text)


def toml(value: Any) -> str:
    if isinstance(value, Section):
        said = msgspec.to_builtins(value)
        value = {key: said[key] for key in ("type", "scale", "header") if key in said} | said
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{key} = {toml(item)}" for key, item in value.items()) + " }"
    if isinstance(value, str) and "\\" in value and "'" not in value and value.isprintable():
        return f"'{value}'"
    return printable(json.dumps(value, ensure_ascii=False))


def setting(key: str, value: Any, *doubts: str, active: bool = True) -> str:
    line = f"{'' if active else '# '}{key} = {toml(value)}"
    return f"{line}  # CHECK: {printable('; '.join(doubts))}" if doubts else line


class DraftResult:
    """What a contract makes of one of the files that it was drafted from, read whole."""

    def __init__(self, sample: Sample, contract: Contract) -> None:
        self.sample, self._totals = sample, contract.totals
        self.reader = Reader(sample.path, contract.for_sheet(sample.file.sheet))
        examples = pl.col("record").is_not_null() & (pl.int_range(pl.len()).over("column", "rule") < 100)
        problems = [PROBLEMS.to_frame()]
        self._records: list[tuple[object, ...]] = []
        # The sum for each group of `by`, under None, and split again by each other column for as long as it has few.
        kinds = () if contract.file.balance else ("text", "integer", "boolean")
        splits = [name for name, column in contract.columns.items() if column.type in kinds]
        self._sums: dict[str | None, list[pl.DataFrame]] = {name: [] for name in [None, *splits]}
        for chunk in self.reader:
            problems.append(chunk.problems.filter(examples))
            self._records += chunk.records.select("_line", *contract.columns).head(_SHOWN - len(self._records)).rows()
            self._add(chunk.records)
        self.problems = pl.concat(problems)

    def _add(self, records: pl.DataFrame) -> None:
        totals = self._totals
        for name, sums in list(self._sums.items()):
            if not totals or name in (totals.sum, *totals.by):
                del self._sums[name]
                continue
            keys, amount = [*totals.by, *filter(None, [name])], pl.col(totals.sum)
            amount = amount.cast(pl.Int128) if records.schema[totals.sum].is_integer() else amount
            rows = pl.concat([*sums, records.select(*keys, amount)])
            sums[:] = [rows.group_by(keys).agg(amount.sum()).sort(keys) if keys else rows.sum()]
            if name and sums[0].height > _FEW:
                del self._sums[name]

    def obstacles(self) -> Iterator[str]:
        """What would keep the file from being applied, or may be counted wrongly. Each message names its own mend."""
        name = self.sample.name
        for check in self.reader.checks:
            if check.action in ("hold", "reject") or check.rule in ("opening_row", "title"):
                yield f"{name}: {check.message}"
        if count := self.reader.measurements.invalid:
            yield f"{name}: {count:,} invalid under this draft. If a row is no record, name it in skip_rows."
            kinds = self.problems.unique(["column", "rule"], keep="first", maintain_order=True).head(_SHOWN)
            for line, value, message in kinds.select("line", "value", "message").iter_rows():
                yield f"  line {line}{f' ({value[:60]})' if value else ''}: {message}"

    def summary(self) -> Iterator[str]:
        measured, passed = self.reader.measurements, sorted(self.reader.passed_over)
        count, by = measured.records - measured.invalid, self._totals.by if self._totals else []
        total = f", with a total of {measured.total}" if self._totals and not by and measured.total else ""
        yield f"{self.sample.name} gives {counted(count, 'record')}{total}" + (":" if count else ".")
        yield from (f"  line {line}: {_row(values)}" for line, *values in self._records)
        yield from ["  ..."] * (count > _SHOWN)
        for name, sums in self._sums.items():
            if sums and (sums[0][name].n_unique() > 1 if name else by):
                yield f"Its total by {' and '.join(sums[0].columns[:-1])}:"
                yield from (f"  {_row(values)}" for values in sums[0].head(_FEW).iter_rows())
                yield from ["  ..."] * (sums[0].height > _FEW)
        if passed:
            yield f"It passes over {listed(passed)}:"
            shown = self.sample.rows.filter(pl.col("_line").is_in(passed)).head(_FEW)
            yield from (f"  line {line}: {_row(cells)}" for line, *cells in shown.iter_rows())


def _row(values: Iterable[object]) -> str:
    text = " | ".join("" if value is None else str(value) for value in values).rstrip(" |")
    return text if len(text) <= 100 else text[:97] + "..."

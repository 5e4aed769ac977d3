"""What a draft makes of the files that it was drafted from."""

from collections.abc import Iterator, Sequence

import polars as pl

from lab.feeds.contract import Contract
from lab.feeds.draft.samples import Sample
from lab.feeds.formats.blocks import listed
from lab.feeds.reading import PROBLEMS, Reader

_SHOWN = 3
_SHOWN_PASSED = 10


class DraftResult:
    def __init__(self, sample: Sample, contract: Contract) -> None:
        self.sample = sample
        self.reader = Reader(sample.path, contract.for_sheet(sample.file.sheet))
        examples = pl.col("record").is_not_null() & (pl.int_range(pl.len()).over("column", "rule") < 100)
        problems = [PROBLEMS.to_frame()]
        self._records: list[tuple[object, ...]] = []
        for chunk in self.reader:
            problems.append(chunk.problems.filter(examples))
            self._records += chunk.records.select("_line", *contract.columns).head(_SHOWN - len(self._records)).rows()
        self.problems = pl.concat(problems)

    def obstacles(self) -> Iterator[str]:
        """What would keep the file from being applied."""
        name = self.sample.name
        yield from (f"{name}: {check.message}" for check in self.reader.checks if check.action in ("hold", "reject"))
        if count := self.reader.measurements.invalid:
            line, value, message = self.problems.select("line", "value", "message").row(0)
            found = f" ({value[:60]})" if value else ""
            yield f"{name}: {count:,} invalid under this draft, the first on line {line}{found}: {message}."
            yield f"Mend the column, name such rows in skip_rows, or set max_invalid = {count} under [policy]."

    def summary(self) -> Iterator[str]:
        measured, passed = self.reader.measurements, sorted(self.reader.passed_over)
        count = measured.records - measured.invalid
        total = f", with a total of {measured.total}" if measured.total else ""
        yield f"{self.sample.name} gives {count:,} record{'s' * (count != 1)}{total}" + (":" if count else ".")
        for line, *values in self._records:
            yield f"  line {line}: {_row(values)}"
        if count > _SHOWN:
            yield "  ..."
        if passed:
            yield f"It passes over {listed(passed)}:"
            shown = self.sample.rows.filter(pl.col("_line").is_in(passed)).head(_SHOWN_PASSED)
            yield from (f"  line {line}: {_row(cells)}" for line, *cells in shown.iter_rows())


def _row(values: Sequence[object]) -> str:
    text = " | ".join("" if value is None else str(value) for value in values).rstrip(" |")
    return text if len(text) <= 100 else text[:97] + "..."

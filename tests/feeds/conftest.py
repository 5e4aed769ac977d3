from dataclasses import dataclass
from itertools import count
from pathlib import Path

import polars as pl
import pytest

from lab.feeds.contract import Contract
from lab.feeds.reading import PROBLEMS, Reader
from lab.feeds.values import schema

COLUMNS = """
id = { type = "text" }
account = { type = "text" }
amount = { type = "decimal", scale = 2 }
at = { type = "date" }
"""


@dataclass
class Read:
    path: Path
    reader: Reader
    chunks: int
    records: pl.DataFrame
    invalid: pl.DataFrame
    problems: pl.DataFrame

    @property
    def refusals(self):
        return {check.rule: check.action for check in self.reader.checks if check.action in ("hold", "reject")}

    def check(self, rule):
        return next(check for check in self.reader.checks if check.rule == rule)

    def texts(self, column):
        return [None if value is None else str(value) for value in self.records[column]]


@pytest.fixture(scope="session")
def read(tmp_path_factory):
    """Reads content under a contract made of these parts, from a path that says nothing of its format."""
    folder, numbers = tmp_path_factory.mktemp("artifacts"), count()

    def read(content, columns=COLUMNS, *, top="", file="", rest=None, all_problems=True):
        rest = ('[totals]\nsum = "amount"' if columns == COLUMNS else "") if rest is None else rest
        contract = Contract.parse(f'name = "feed"\n{top}\n[file]\n{file}\n[columns]\n{columns}\n{rest}')
        path = folder / f"[{next(numbers)}]*"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        reader = Reader(path, contract)
        chunks = list(reader)
        empty = pl.DataFrame(schema={"_record": pl.Int64, "_line": pl.Int64} | schema(contract))
        records = pl.concat([chunk.records for chunk in chunks] or [empty])
        invalid = pl.concat([chunk.invalid for chunk in chunks] or [empty])
        problems = pl.concat([PROBLEMS.to_frame(), *(chunk.problems for chunk in chunks)])
        assert records.drop("_rest", strict=False).schema == empty.schema
        assert invalid.schema == records.schema
        assert sorted([*records["_record"], *invalid["_record"]]) == list(range(1, reader.measurements.records + 1))
        assert set(problems["record"].drop_nulls()) == set(invalid["_record"]) or not all_problems
        return Read(path, reader, len(chunks), records, invalid, problems)

    return read

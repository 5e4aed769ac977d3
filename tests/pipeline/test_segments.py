from datetime import UTC, date, datetime
from decimal import Decimal

import polars as pl
import pyarrow as pa
import pytest

from lab import Contract, thresholds
from lab.feeds.values import schema
from lab.pipeline.intake.validate import detached

TYPES = ("text", "integer", "date", "timestamp", "boolean", "float")
COLUMNS = "".join(f'"a.{kind}" = {{ type = "{kind}", required = false }}\n' for kind in TYPES)
CONTRACT = Contract.parse(
    f'name = "all"\n[columns]\n{COLUMNS}exact = {{ type = "decimal", scale = 2, required = false }}'
)
ROWS = [
    (
        "é",
        2**63 - 1,
        date(1, 1, 1),
        datetime(9998, 1, 1, tzinfo=UTC),
        True,
        0.1,
        Decimal("-99999999999999999999999999.99"),
    ),
    ("x" * 50, -(2**63) + 1, date(9999, 1, 1), datetime(1001, 1, 1, tzinfo=UTC), False, -1e300, Decimal("0.01")),
    ("only", None, None, None, None, None, None),
    (None, 0, None, None, None, None, None),
]


@pytest.mark.parametrize("large_rows", [1, 100])
def test_either_encoding_gives_every_type_back_to_polars_and_duckdb(store, monkeypatch, large_rows):
    monkeypatch.setattr(thresholds, "LARGE_BLOCK_ROWS", large_rows)
    frame = pl.DataFrame(ROWS, schema(CONTRACT), orient="row")
    assert store.ingest(CONTRACT, frame).accepted == len(ROWS)
    assert store.records("all").rows() == ROWS
    assert store.sql("SELECT * EXCLUDE (_batch, _line) FROM records ORDER BY _record").rows() == [
        (*row, number) for number, row in enumerate(ROWS, 1)
    ]


def test_large_segments_with_and_without_gaps_are_read_together(desk, monkeypatch):
    monkeypatch.setattr(thresholds, "LARGE_BLOCK_ROWS", 1)
    desk.declare(account=", required = false", policy="max_invalid = 1")
    desk.send("1,A,1", "2,A,x", "", "3,B,2")
    desk.send("4,,4")
    expected = [("1", "A", 1, 2), ("3", "B", 3, 5), ("4", None, 1, 2)]
    assert desk.store.sql("SELECT id, account, _record, _line FROM records ORDER BY id").rows() == expected
    assert desk.store.records("pay")["account"].to_list() == ["A", "B", None]
    assert desk.store.receipts("pay")["line"].to_list() == [2, 5, 2]


def test_rows_that_are_kept_from_a_block_do_not_keep_the_block():
    block = pl.select(text=pl.int_range(100_000).cast(pl.String).str.zfill(40))
    picked = block.gather_every(100)
    kept = detached(picked)
    assert kept.equals(picked)
    assert pa.table(kept).get_total_buffer_size() < 100 * kept.height < pa.table(picked).get_total_buffer_size()

from datetime import UTC, datetime

import polars as pl
import pytest

from lab import thresholds
from lab.lineage import versions

TIMES = [
    (2025, 12, 31, 23, 59, 59, 999999),
    (2026, 1, 1),
    (2026, 1, 1),
    (2026, 3, 31, 12),
    (2026, 4, 1),
    (9998, 12, 31),
]


@pytest.mark.parametrize("by", [[], ["account"]])
@pytest.mark.parametrize("every", ["day", "month", "quarter", "year"])
@pytest.mark.parametrize("dtype", [pl.Date, pl.Datetime("us", "UTC")])
def test_rows_in_order_of_time_total_as_any_others_do(monkeypatch, by, every, dtype):
    times = pl.Series([datetime(*parts, tzinfo=UTC) for parts in TIMES]).cast(dtype)
    rows = pl.DataFrame({"account": list("ABAABA"), "at": times, "n": [1, 2, 4, 8, 16, 32]})
    how = {"by": by, "period": ("at", every), "timezone": "UTC", "sum": "n"}
    expected = versions.total(rows, **how).sort(pl.all())
    monkeypatch.setattr(thresholds, "MANY_ROWS", 1)
    assert len(versions._by_period(rows, "at", every, "UTC")) == expected["period"].n_unique()
    assert versions.total(rows, **how).sort(pl.all()).equals(expected)
    assert versions.total(rows.reverse(), **how).sort(pl.all()).equals(expected)

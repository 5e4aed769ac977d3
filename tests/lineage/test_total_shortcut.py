from datetime import date

import polars as pl
import pytest

from lab.lineage import versions


@pytest.mark.parametrize("by", [[], ["account"]])
@pytest.mark.parametrize("middle", [date(2026, 1, 31), date(2026, 2, 1), None])
def test_rows_of_one_period_total_as_any_others_do(monkeypatch, by, middle):
    rows = pl.DataFrame({"account": list("ABA"), "day": [date(2026, 1, 9), middle, date(2026, 1, 1)], "n": [1, 2, 4]})
    how = {"by": by, "period": ("day", "month"), "timezone": "UTC", "sum": "n"}
    expected = versions.total(rows, **how).sort(pl.all())
    monkeypatch.setattr(versions, "MANY_ROWS", 1)
    assert versions.total(rows, **how).sort(pl.all()).equals(expected)
    assert expected["total"].sum() == 7

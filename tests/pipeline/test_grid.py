from datetime import UTC, datetime
from decimal import Decimal

import polars as pl
import pytest

from lab import Contract, thresholds
from lab.pipeline.settling import versions
from lab.pipeline.settling.grid import Grid

TIMES = [(2025, 12, 31, 23, 59, 59), (2026, 1, 1), (1969, 12, 31, 23), (2026, 3, 31, 22), (2026, 4, 1), (9998, 12, 31)]
AMOUNTS = [Decimal(text) for text in ("0.01", "-2.50", "4", "-4", "16", "32.99")]


def contract(by='["account"]', every="month", zone="UTC"):
    return Contract.parse(f"""
        name = "feed"
        timezone = "{zone}"
        totals = {{ by = {by}, period = {{ column = "at", every = "{every}" }}, sum = "amount" }}
        [columns]
        account = {{ type = "text" }}
        unit = {{ type = "text" }}
        amount = {{ type = "decimal", scale = 2 }}
        at = {{ type = "timestamp" }}
    """)


@pytest.fixture
def rows(monkeypatch):
    monkeypatch.setattr(thresholds, "MANY_ROWS", 1)
    times = [datetime(*parts, tzinfo=UTC) for parts in TIMES]
    frame = pl.DataFrame({"account": list("ABAACA"), "unit": list("xxxyxy"), "at": times, "amount": AMOUNTS})
    return frame.cast({"amount": pl.Decimal(38, 2)})


@pytest.mark.parametrize("by", ["[]", '["account"]', '["unit", "account"]'])
@pytest.mark.parametrize(("every", "zone"), [("day", "UTC"), ("month", "Europe/Paris"), ("year", "America/Vancouver")])
def test_a_grid_gives_the_totals_that_polars_does(rows, by, every, zone):
    terms = contract(by, every, zone)
    grid, blocks = Grid(terms), (rows.head(2), rows, rows.reverse())
    assert all(grid.add(block) for block in blocks)
    found, expected = grid.frames(), [versions.totals_of(pl.concat(blocks), terms)]
    assert found[0].schema == expected[0].schema
    assert versions.combined(found, terms).equals(versions.combined(expected, terms))


@pytest.mark.parametrize(
    "odd", [{"account": None}, {"amount": None}, {"at": None}, {"amount": 2**62 // 100}, {"amount": 10**30}]
)
def test_what_a_grid_cannot_hold_is_still_totalled_exactly(rows, odd):
    terms = contract()
    block = rows.with_columns(**{name: pl.lit(value).cast(rows.schema[name]) for name, value in odd.items()})
    running = versions.Running(terms)
    for each in (rows, block, rows):
        running.add(each)
    assert not Grid(terms).add(block)
    assert running.totals().equals(
        versions.combined([versions.totals_of(pl.concat([rows, block, rows]), terms)], terms)
    )


def test_many_blocks_that_each_fit_cannot_wrap_a_sum_together(rows):
    running, block = versions.Running(contract()), rows.head(1).with_columns(pl.col("amount") * 2**62)
    for _ in range(5):
        running.add(block)
    assert running.totals()["total"].item() == Decimal(5 * 2**62) / 100

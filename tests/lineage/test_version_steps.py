from datetime import UTC, date, datetime
from decimal import Decimal

import polars as pl
import pytest

from lab.errors import ContractError
from lab.lineage.transformation import load_transform
from lab.lineage.versions import period_label, total

RECORDS = pl.DataFrame(
    {"_record": [1, 2, 3], "_line": [2, 4, 5], "tags": ["a b", "", "c"], "amount": [10, -5, 7]},
)


def transform(body):
    return load_transform(f"def transform(records):\n    return {body}\n")


def test_outputs_keep_their_position_and_lost_records_say_where_they_ended():
    steps = transform('records.map("double", amount=pl.col("amount") * 2).filter("positive", pl.col("amount") > 0)')
    outputs, ends = steps.run(RECORDS)
    assert outputs.rows() == [(1, 2, "a b", 20), (3, 5, "c", 14)]
    assert ends.rows() == [(2, "positive", "filtered_out", None)]


def test_a_record_may_give_several_outputs_or_none():
    steps = transform('records.map("words", tags=pl.col("tags").str.extract_all(r"\\w")).explode("each", "tags")')
    outputs, ends = steps.run(RECORDS)
    assert outputs.select("_record", "tags").rows() == [(1, "a"), (1, "b"), (3, "c")]
    assert ends.rows() == [(2, "each", "consumed_without_emission", "an empty list")]


def test_branches_that_meet_again_come_out_in_record_order_however_they_were_split():
    steps = load_transform("""
def transform(records):
    by = records.route("sign", debit=pl.col("amount") < 0, otherwise="credit")
    return by["debit"].map("flip", amount=-pl.col("amount")).concat("both", by["credit"])
""")
    whole = steps.run(RECORDS)[0]
    assert whole.select("_record", "amount").rows() == [(1, 10), (2, 5), (3, 7)]
    assert pl.concat(steps.run(RECORDS.slice(n, 1))[0] for n in range(4)).equals(whole)


def test_column_dependencies_pass_through_every_step():
    steps = transform(
        'records.map("a", size=pl.col("tags").str.len_chars()).select("b", x=pl.col("size") + pl.col("amount"))'
    )
    assert steps.columns(RECORDS.schema) == {"x": ["amount", "tags"]}


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ('records.map("m", x=pl.col("amount").mean())', "step m: .* other rows"),
        ('records.map("m", x=pl.col("amount").shift())', "other rows"),
        ('records.map("m", x=pl.col("amount").cum_sum())', "other rows"),
        ('records.map("m", x=pl.col("amount").sum().over("tags"))', "other rows"),
        ('records.map("m", x=pl.col("tags").str.to_date())', "other rows"),
        ('records.map("m", x=pl.col("tags").implode().list.eval(pl.element()))', "other rows"),
        ('records.filter("m", pl.col("tags").is_first_distinct())', "other rows"),
        ('records.map("m", x=pl.col("amount").map_batches(abs, is_elementwise=True))', "apply step"),
        ('records.map("m", x=pl.all())', "name each column"),
        ('records.aggregate("m", n=pl.len())', r"m \(aggregate\)"),
        ('records.join("m", records, "tags")', r"m \(join\)"),
        ('records.queue("m", capacity=1)', r"m \(queue\)"),
        ('records.window("m", n=pl.len())', r"m \(window\)"),
        ('records.sink("m", print)', "deliver it nowhere"),
        ("3", "expected a Stream, found int"),
        ("missing", "line 2: NameError"),
        ("(", "SyntaxError"),
    ],
)
def test_a_transformation_that_is_broken_or_not_row_wise_is_refused(body, cause):
    with pytest.raises(ContractError, match=cause):
        transform(body)


@pytest.mark.parametrize(
    "step", ['map("bad", x=pl.col("tags").cast(pl.Int64))', 'map("bad", x="_line")', 'filter("bad", "amount")']
)
def test_a_failure_names_its_step_although_steps_are_fused(step):
    steps = transform(f'records.map("before", y=1).{step}.map("after", z=2)')
    with pytest.raises(ContractError, match="step bad failed"):
        steps.run(RECORDS)


def test_a_missing_rate_cannot_slip_out_of_a_version_s_totals():
    steps = transform('records.convert("eur", "amount", per="rate", into="eur", scale=2, rounding="half_even")')
    assert steps.run(RECORDS.with_columns(rate=3))[0]["eur"][0] == Decimal("3.33")
    with pytest.raises(ContractError, match="eur failed: an amount has no rate in 1 record,"):
        steps.run(RECORDS.with_columns(rate=pl.Series([3, None, 3])))


@pytest.mark.parametrize(
    ("every", "zone", "label"),
    [
        ("day", "UTC", "2025-12-31"),
        ("month", "UTC", "2025-12"),
        ("quarter", "UTC", "2025-Q4"),
        ("year", "UTC", "2025"),
        ("day", "Europe/Berlin", "2026-01-01"),
        ("month", "Europe/Berlin", "2026-01"),
        ("quarter", "Europe/Berlin", "2026-Q1"),
        ("year", "Europe/Berlin", "2026"),
    ],
)
def test_periods_follow_the_time_zone(every, zone, label):
    frame = pl.DataFrame({"at": [datetime(2025, 12, 31, 23, 30, tzinfo=UTC), None], "n": [1, 2]})
    totals = total(frame, by=[], period=("at", every), timezone=zone, sum="n")
    assert totals.sort("total").rows() == [(label, 1, 1), (None, 2, 1)]
    assert frame.select(period_label("at", frame["at"].dtype, every, zone))["period"].to_list() == [label, None]


def test_totals_do_not_wrap_and_nothing_is_not_zero():
    frame = pl.DataFrame({"k": ["a"] * 4 + [None, "b", "b"], "n": [2**62] * 4 + [None, None, 3]})
    totals = total(frame, by=["k"], period=None, timezone="UTC", sum="n")
    assert totals.sort("k").rows() == [(None, None, 1), ("a", 2**64, 4), ("b", 3, 2)]
    assert totals.dtypes == [pl.String, pl.Decimal(38, 0), pl.Int64]


@pytest.mark.parametrize("by", [[], ["k"]])
@pytest.mark.parametrize("count", [2, 4])
def test_a_total_past_38_digits_is_refused(by, count):
    frame = pl.DataFrame({"k": [1] * count, "n": [Decimal("9" * 38)] * count})
    with pytest.raises(ContractError, match="38 digits"):
        total(frame, by=by, period=None, timezone="UTC", sum="n")


@pytest.mark.parametrize("period", [None, ("on", "day"), ("on", "month")])
def test_no_records_make_no_totals(period):
    frame = pl.DataFrame({"on": [date(2026, 1, 1)], "n": [1]})
    empty, full = (total(rows, by=[], period=period, timezone="UTC", sum="n") for rows in (frame.clear(), frame))
    assert empty.equals(full.clear()) and empty.schema == full.schema


def test_floats_are_not_totalled():
    with pytest.raises(ContractError, match="Float64"):
        total(pl.DataFrame({"n": [0.1]}), by=[], period=None, timezone="UTC", sum="n")

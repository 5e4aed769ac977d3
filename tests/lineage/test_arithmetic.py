import decimal
from decimal import Decimal

import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lab.lineage import StepFailed, source

N, D = pl.col("n"), pl.col("d")
ROUNDINGS = ["half_even", "half_up", "half_down", "down", "up", "floor", "ceiling"]


def mapped(expression, **columns):
    return source("in", pl.DataFrame(columns)).map("m", x=expression).run().result["x"]


@pytest.mark.parametrize(
    "wraps", [N * 4, 4 * N, N + N, -N - N - N, -(-N - N), (-N - N).abs(), pl.sum_horizontal("n", "n"), N * N * N > 0]
)
def test_integer_arithmetic_fails_instead_of_wrapping(wraps):
    with pytest.raises(StepFailed, match=r"step m failed: (conversion from `decimal.*` to `i64`|overflow)"):
        mapped(wraps, n=[2**62])


def test_ordinary_arithmetic_keeps_its_type_and_value():
    frame = pl.DataFrame({"n": [3, None, -7], "f": [0.5, 1.0, None], "l": [[1, 2], [], None]})
    for value in (N * 2 + 1, N / 2, N // 2, N * pl.col("f"), pl.col("l").list.eval(pl.element() * 2), pl.col("l") * 2):
        expected = frame.select(x=value)["x"]
        found = mapped(value, **frame.to_dict())
        assert found.equals(expected, check_dtypes=True)


def test_a_condition_still_counts_as_one_or_zero():
    assert mapped((N > 0) * N + pl.sum_horizontal(N > 0, N > 1), n=[2, -1]).to_list() == [4, 0]


def test_a_decimal_product_keeps_every_digit():
    assert mapped(D * D * Decimal("0.333"), d=[Decimal("1.25")]).to_list() == [Decimal("0.5203125")]


def test_decimal_division_must_declare_its_rounding():
    with pytest.raises(StepFailed, match="convert step"):
        mapped(D / 3, d=[Decimal("1.00")])


def test_an_integer_sum_fails_instead_of_wrapping():
    with pytest.raises(StepFailed, match="step sum failed"):
        source("in", pl.DataFrame({"n": [2**62] * 4})).aggregate("sum", n=N.sum()).run()


def test_a_missing_rate_stays_missing_in_every_sum_over_it():
    frame = pl.DataFrame({"k": ["a", "a", "b", "c"], "n": [10, 10, 10, 10], "rate": [4, None, 8, None]})
    valued = source("in", frame).convert("value", "n", per="rate", into="d", scale=2, rounding="half_even")
    assert valued.aggregate("sum", "k", d=D.sum()).run().result["d"].to_list() == [None, Decimal("1.25"), None]
    assert valued.aggregate("all", d=D.sum(), mean=D.mean()).run().result.rows() == [(None, None)]
    assert valued.window("running", d=D.cum_sum()).run().result["d"].to_list() == [Decimal("2.50"), None, None, None]
    assert valued.map("row", d=pl.sum_horizontal("d", "n")).run().result["d"].null_count() == 2
    skipped = valued.aggregate("sum", "k", missing="skip", d=D.sum())
    assert skipped.run().result["d"].to_list() == [Decimal("2.50"), Decimal("1.25"), None]


@pytest.mark.parametrize(("rate", "cause"), [(0, "zero"), (1.5, "Float64")])
def test_a_zero_or_float_rate_is_refused(rate, cause):
    stream = source("in", pl.DataFrame({"n": [1], "rate": [rate]}))
    with pytest.raises(StepFailed, match=cause):
        stream.convert("c", "n", per="rate", into="x", scale=2, rounding="up").run()


def decimals(places):
    return st.one_of(st.integers(-40, 40), st.integers(-(10**12), 10**12)).map(lambda n: Decimal(n).scaleb(-places))


@settings(max_examples=60, deadline=None)
@given(
    rows=st.lists(st.tuples(decimals(2), decimals(1), decimals(4).filter(bool)), min_size=1, max_size=20),
    scale=st.integers(0, 6),
    rounding=st.sampled_from(ROUNDINGS),
)
def test_conversion_agrees_with_python_s_decimal(rows, scale, rounding):
    ties = [(Decimal(n).scaleb(-2), Decimal("1.0"), Decimal(2 * 10**scale).scaleb(0)) for n in (100, 300, -100, -300)]
    rows = [*rows, *ties]
    schema = {"a": pl.Decimal(38, 2), "t": pl.Decimal(38, 1), "p": pl.Decimal(38, 4)}
    stream = source("in", pl.DataFrame(rows, schema, orient="row"))
    found = stream.convert("c", "a", times="t", per="p", into="x", scale=scale, rounding=rounding).run().result["x"]
    with decimal.localcontext(prec=100):
        expected = [(a * t / p).quantize(Decimal(1).scaleb(-scale), f"ROUND_{rounding.upper()}") for a, t, p in rows]
    assert found.to_list() == expected
    assert found.dtype == pl.Decimal(38, scale)

import decimal
import sys
from decimal import Decimal

import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lab import ContractError
from lab.lineage import StepFailed, source

N, D, L = pl.col("n"), pl.col("d"), pl.col("l")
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
    for value in (N * 2 + 1, N / 2, N // 2, N * pl.col("f"), pl.col("l").list.eval(pl.element() * 2), N % 2, N**2):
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


def windowed(expression, **columns):
    return source("in", pl.DataFrame(columns)).window("m", x=expression).run().result["x"].to_list()


@pytest.mark.parametrize(
    "wraps",
    [
        N**2,
        N.dot(N),
        N.diff(),
        N.abs().rolling_sum(2),
        L.list.sum(),
        L.list.eval(pl.element() * 4),
        (N - N.abs()) // -1,
    ],
    ids=str,
)
def test_powers_differences_and_sums_of_every_kind_fail_instead_of_wrapping(wraps):
    with pytest.raises(StepFailed, match=r"conversion from|overflow"):
        windowed(wraps, n=[-(2**62), 2**62], l=[[2**62] * 2] * 2)


def test_powers_differences_and_sums_of_every_kind_are_exact():
    big, cent = Decimal("3100000000.01"), Decimal("0.01")
    given = {"d": [big, cent], "n": [3_100_000_000, 1], "l": [[1, 2], [3, None]]}
    assert windowed(D**2, **given) == [big * big, cent * cent]
    assert windowed(D.diff(), **given) == [None, cent - big]
    assert windowed(D.rolling_sum(2), **given) == [None, big + cent]
    assert windowed(D.dot(D), **given) == [big * big + cent * cent] * 2
    assert windowed(L.list.sum(), **given) == [3, None]
    assert windowed(N * N > 2**63, **given) == [True, False]


def test_a_literal_beside_a_decimal_means_its_digits():
    assert mapped(D * 0.75, d=[Decimal("1.34")]).to_list() == [Decimal("1.005")]
    assert mapped(D * 3 == 0.3, d=[Decimal("0.10")]).to_list() == [True]


@pytest.mark.parametrize(
    "unlisted",
    [
        *(
            N.product(),
            D.product(),
            N.cum_prod(),
            N**N,
            N.hash(),
            N.interpolate(),
            N.cast(pl.Int8, wrap_numerical=True),
        ),
        *(L * 2, L.list.diff(), L.list.eval(pl.element().product()), N.cumulative_eval(pl.element().sum())),
        *(pl.struct(N) * 2, pl.struct(N).struct.with_fields(pl.field("n") * 2), N.rolling_sum(2, min_samples=1)),
    ],
    ids=str,
)
def test_an_operation_that_is_not_listed_is_refused(unlisted):
    with pytest.raises(StepFailed, match="not among the listed operations"):
        windowed(unlisted, n=[2], d=[Decimal("1.50")], l=[[1]])


def test_everyday_operations_are_listed():
    text, day = N.cast(pl.String), pl.date(2026, N, 1)
    given = {"n": [2, 1], "d": [Decimal("1.50")] * 2, "l": [[1], [2, 3]]}
    for value in (
        *(N.rank(), N.shift(fill_value=0), N.is_in([1]), N.clip(0, 1), N.replace_strict({1: "a", 2: "b"}), N.std()),
        *(N.sort_by(D).first(), N.filter(N > 1).max().over(D), pl.len(), N.n_unique(), N.forward_fill(), D.round(1)),
        *(text.str.zfill(3), pl.format("{}", N), day.dt.weekday(), day + pl.duration(days=N), N.mode().min()),
        *(L.list.len(), L.list.first(), L.list.unique().list.sort(), L.list.reverse(), L.list.contains(1), N.median()),
        *(pl.struct(N).struct.field("n"), pl.coalesce(N, 0), pl.when(N > 1).then(D), N.cast(pl.Float64).product()),
        *(pl.row_index(), N.is_duplicated().any(), N.fill_null(0).alias("Len"), L.list.mean(), N.quantile(0.5)),
    ):
        assert windowed(value, **given) == pl.DataFrame(given).with_columns(x=value)["x"].to_list()


@pytest.mark.parametrize("value", [Decimal("1.005"), "1.005", 1.005])
def test_a_cast_never_rounds(value):
    with pytest.raises(StepFailed, match="the cast would round"):
        mapped(D.cast(pl.Decimal(38, 2)), d=[value])
    assert mapped(D.cast(pl.Decimal(38, 3)), d=[value]).to_list() == [Decimal("1.005")]


def test_rounding_can_be_asked_for():
    assert mapped(D.round(2).cast(pl.Decimal(38, 2)), d=[Decimal("1.016")]).to_list() == [Decimal("1.02")]


def test_a_decimal_sum_past_38_digits_fails_wherever_it_is():
    rows = source("in", pl.DataFrame({"d": [Decimal(9 * 10**37)] * 4}))
    for steps in (
        rows.aggregate("m", x=D.sum()),
        rows.aggregate("m", x=D.sum(), y=D.median()),
        rows.window("m", x=D.sum()),
        rows.window("m", x=D.cum_sum()),
    ):
        with pytest.raises(StepFailed, match="overflow"):
            steps.run()


@pytest.mark.parametrize("python", [N.map_batches(abs), N.map_elements(abs), pl.fold(0, lambda a, b: a + b, [N])])
def test_python_in_an_expression_is_refused_by_name_with_nothing_to_pickle_it(python, monkeypatch):
    monkeypatch.setitem(sys.modules, "cloudpickle", None)
    with pytest.raises(ContractError, match="calls Python; use an apply step"):
        mapped(python, n=[1])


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

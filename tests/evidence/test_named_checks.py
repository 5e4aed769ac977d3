from decimal import Decimal
from pkgutil import resolve_name

import polars as pl
import pytest

from lab import LabError
from lab.evidence import fingerprint
from lab.evidence.checks import CHECKS, judge
from lab.evidence.model import Claim


def judged(check, *tables, where=None, bar=False, **settings):
    claim = Claim("", "unknown", "", check=check, where=where or {}, settings=settings, bar=bar)
    return judge(claim, [pl.DataFrame(table) for table in tables])[:2]


def test_every_registered_check_exists():
    assert all(callable(resolve_name(home)) for home in CHECKS.values())


@pytest.mark.parametrize("check", CHECKS)
def test_nothing_observed_is_unknown(check):
    assert judged(check, {}, {}) == ("unknown", "nothing was observed")


def test_equal_ignores_the_order_of_rows_and_columns():
    assert judged("equal", {"a": [1, None], "b": ["x", "y"]}, {"b": ["y", "x"], "a": [None, 1]})[0] == "pass"


def test_equal_counts_repeats():
    assert judged("equal", {"a": [1, 1, 2]}, {"a": [1, 2, 2]}) == ("fail", "1 unexpected and 1 missing of 3 rows")


def test_equal_fails_when_only_one_side_is_empty():
    assert judged("equal", {}, {"a": [1]}) == ("fail", "0 unexpected and 1 missing of 1 row")


@pytest.mark.parametrize("other", [[1.0], ["1"], [Decimal("1.004")]])
def test_equal_refuses_types_that_would_be_cast(other):
    with pytest.raises(LabError, match="same columns and types"):
        judged("equal", {"a": [Decimal("1.00")]}, {"a": other})


def test_a_column_name_stays_a_name():
    name = 'a" FROM found; --'
    assert judged("equal", {name: [1]}, {name: [2]})[0] == "fail"


def test_a_fingerprint_sees_one_changed_cell_and_no_change_of_order():
    rows = pl.DataFrame({"a": range(1000), "b": 0.1})
    assert judged("equal", fingerprint(rows), fingerprint(rows.reverse())) == (
        "pass",
        "1,000 rows compared, none different",
    )
    rows_changed = rows.clone()
    rows_changed[500, "b"] = 0.1 + 2**-56
    assert judged("equal", fingerprint(rows), fingerprint(rows_changed))[0] == "fail"


@pytest.mark.parametrize(
    ("values", "rows", "verdict"),
    [([True], 1, "pass"), ([True], 2, "fail"), ([True, None], None, "unknown"), ([False, None], None, "fail")],
)
def test_all_true(values, rows, verdict):
    assert judged("all_true", {"ok": values}, column="ok", rows=rows)[0] == verdict


def test_where_narrows_and_matching_nothing_is_unknown():
    table = {"subject": ["lab", "naive"], "ok": [True, False]}
    verdicts = [judged("all_true", table, column="ok", where={"subject": name})[0] for name in ("lab", "naive", "typo")]
    assert verdicts == ["pass", "fail", "unknown"]


def test_a_ratio_is_the_median_over_pairs_and_a_bar_is_missed_not_failed():
    pairs = {"ours": [1.0, 4.0, 30.0], "theirs": [1.0, 8.0, 2.0]}
    how = {"subject": "ours", "baseline": "theirs", "bar": True}
    assert judged("median_ratio", pairs, at_most=1, **how)[0] == "pass"
    verdict, figure = judged("median_ratio", pairs, at_most=0.9, **how)
    assert (verdict, figure[:4]) == ("missed", "1.00")


def test_a_run_without_a_measurement_is_not_dropped():
    assert judged("median", {"s": [1.0, None]}, column="s", at_most=2) == ("unknown", "1 of 2 runs have no measurement")


@pytest.mark.parametrize(
    ("ratios", "verdict", "figure"),
    [
        ([1.22, 1.06, 1.83, 1.1, 1.3], "unknown", "1.22\xd7 (median of 5 pairs, 90% interval 1.06 to 1.83)"),
        ([1.2, 1.06, 1.25, 1.1, 1.0], "pass", "1.10\xd7 (median of 5 pairs, 90% interval 1.00 to 1.25)"),
        ([1.3, 1.26, 1.4, 1.5, 1.3], "missed", "1.30\xd7 (median of 5 pairs, 90% interval 1.26 to 1.50)"),
        ([0.5, *[1.1] * 6, 9.0], "pass", "1.10\xd7 (median of 8 pairs, 90% interval 1.10 to 1.10)"),
        ([0.5, *[1.1] * 5, 9.0], "unknown", "1.10\xd7 (median of 7 pairs, 90% interval 0.500 to 9.00)"),
        ([1.0] * 4, "unknown", "1.00\xd7 (median of 4 pairs, too few for an interval)"),
        ([1.0] * 5 + [None], "unknown", "1 of 6 pairs have no measurement"),
    ],
)
def test_a_ratio_is_unknown_where_its_interval_spans_the_bar(ratios, verdict, figure):
    pairs = {"ours": ratios, "theirs": [1.0] * len(ratios)}
    found = judged("paired_ratio", pairs, subject="ours", baseline="theirs", at_most=1.25, bar=True)
    assert (found[0], found[1].partition(";")[0]) == (verdict, figure)

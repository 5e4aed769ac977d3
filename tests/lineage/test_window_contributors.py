import polars as pl
import pytest

from lab.lineage import source

V = pl.col("v")
# Items 0 to 5 are one partition, last first; item 6 is another.
ROWS = pl.DataFrame({"k": [1] * 6 + [2], "at": [5, 4, 3, 2, 1, 0, 3], "v": [1, 2, 4, 8, 16, 32, 64]})


@pytest.mark.parametrize(
    ("value", "items"),
    [
        (V * 2, [2]),
        (V - V.shift(), [2, 3]),
        (V.shift(3, fill_value=0), [2, 5]),
        (V.diff(-2), [0, 2]),
        (V.cum_sum(), [2, 3, 4, 5]),
        (V.cum_max(reverse=True), [0, 1, 2]),
        (V.rolling_sum(2).shift(2), [2, 4, 5]),
        (V.rolling_max(4, center=True), [1, 2, 3, 4]),
        (pl.when(V.shift() > 0).then(V.shift(-1)), [1, 2, 3]),
        (V.shift(fill_value=V.max()), [0, 1, 2, 3, 4, 5]),
        (V.shift() + pl.len(), [0, 1, 2, 3, 4, 5]),
        (V.shift().over(V > 3), [0, 1, 2, 3, 4, 5]),
        (V.forward_fill(), [0, 1, 2, 3, 4, 5]),
        (V.rank(), [0, 1, 2, 3, 4, 5]),
    ],
)
def test_a_window_names_the_rows_that_it_read_and_no_other_row_changes_its_value(value, items):
    def windowed(rows):
        return source("in", rows).window("w", "k", order_by="at", x=value).run()

    run = windowed(ROWS)
    assert run.contributors("result", 2)["item"].to_list() == items
    assert run.reached("in").filter(row=2)["item"].to_list() == items
    assert all(run.prove("result", row) for row in range(ROWS.height))
    others_changed = ROWS.with_columns(v=pl.when(pl.int_range(7).is_in(items)).then(V).otherwise(V + 1000))
    assert windowed(others_changed).result["x"][2] == run.result["x"][2]


def test_a_rank_that_only_chose_rows_is_in_no_value():
    ranked = source("in", ROWS).window("w", "k", place=V.rank(descending=True)).filter("second", pl.col("place") == 2)
    dropped = ranked.select("values", "v").run()
    assert dropped.contributors("result", 0)["item"].to_list() == [4]
    assert dropped.reached("in").filter(outcome="emitted")["item"].to_list() == [4]
    assert dropped.prove("result", 0) and dropped.contributors("second", 0).height == 6
    for kept in (
        ranked,
        ranked.apply("add", lambda row: {"n": row["place"]}, returns={"n": pl.Float64}).select("s", "n"),
    ):
        assert kept.run().contributors("result", 0).height == 6

import polars as pl
import pytest

from lab.errors import LabError
from lab.trials.timing import lineage_cost


def test_every_way_is_timed_beside_the_plain_query_on_the_same_rows():
    timings = lineage_cost.measure(2000, repeats=2, records_up_to=500)
    assert timings.filter(way=lineage_cost.CAPTURE)["round"].to_list() == [1, 2]
    ratios = lineage_cost.costs(timings)
    assert set(ratios["way"]) == set(lineage_cost.WAYS) and not ratios["ratio"].has_nulls()


def test_a_way_that_gives_another_result_gets_no_timing(monkeypatch):
    monkeypatch.setattr(lineage_cost, "_with_lineage", lambda *_: pl.DataFrame())
    with pytest.raises(LabError, match="another result"):
        lineage_cost.measure(100)

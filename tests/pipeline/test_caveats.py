"""A result that is no longer true, or never was whole, says so wherever it is shown."""

import pytest

from lab import NotFound, Refused
from lab.store.findings import Control

SUM = "def calculate(pay):\n    return pay.aggregate('sum', total=pl.col('amount').sum())"


def test_an_export_of_a_calculation_is_held_while_its_withdrawn_input_is_back_and_held(desk, store, who):
    first = desk.send("1,A,100")
    desk.send("2,A,5")
    store.calculate("sum", python=SUM)
    store.withdraw(first.batch, **who)
    assert desk.send("1,A,100").status == "held"
    export = store.export("sum")
    assert export.status == "held" and first.batch in export.reasons[0]


def test_a_correction_marks_earlier_results_and_sending_needs_a_release(desk, store, who, tmp_path):
    wrong = desk.send("1,A,100")
    made, export = store.calculate("sum", python=SUM), store.export("pay", totals=True)
    before, right = store.commit, desk.send("1,A,10", supersedes=wrong.batch)
    shown = (made.caveats, made.explain({}).caveats, export.caveats, store.exports()["caveats"])
    assert all(f"superseded by file-2.csv (batch {right.batch})" in caveats[0] for caveats in shown)
    with pytest.raises(Refused, match="is held"):
        export.send(tmp_path / "out")
    assert export.release(**who).send(tmp_path / "out").status == "transmitted"
    affected = store.diff("pay", {"as_of": before}, {}).affected
    assert set(affected["name"]) == {made.id, export.id}


@pytest.mark.parametrize(("row", "control"), [("2,A,oops", None), ("2,A,1", Control(records=2))])
def test_a_refused_batch_is_named_until_it_is_resolved_and_the_export_keeps_that(desk, store, who, row, control):
    desk.send("1,A,100")
    refused = desk.send(row, control=control).batch
    assert refused in store.explain("pay", {"account": "A"}).caveats[0]
    export = store.export("pay", totals=True)
    store.discard(refused, **who)
    assert store.explain("pay", {"account": "A"}).caveats == []
    assert export.status == "prepared" and refused in store.exported(export.id).caveats[0]


def test_a_year_or_a_quarter_selects_its_months(desk, store):
    desk.send("1,A,1,2019-09-30", "2,A,2,2019-10-01", "3,A,4,2019-12-31", "4,A,8,2020-01-01")
    assert [store.explain("pay", {"period": p}, prove=True).total for p in ("2019", "2019-Q4", "2019-10")] == [7, 6, 2]
    with pytest.raises(NotFound):
        store.explain("pay", {"period": "2018"})

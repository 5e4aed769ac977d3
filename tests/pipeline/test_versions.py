import pytest

from lab import Contract, ContractError, Store

DOUBLE = """[transform]
source = '''
def transform(records):
    return records.filter("not B", pl.col("account") != "B").map("double", amount=pl.col("amount") * 2)
'''"""


def test_a_replay_has_its_own_receipts_and_leaves_the_old_version_alone(desk, location):
    desk.send("1,A,5", "2,B,1")
    before = desk.store.explain("pay", {"account": "A"})
    result = desk.store.replay(desk.declare(more=DOUBLE), "v2")
    assert (result.accepted, result.complete, result.current) == (2, True, True)
    assert desk.store.replay(desk.contract, "v2").accepted == 0
    assert (desk.totals(), desk.totals(version="v1")) == ({"A": 10}, {"A": 5, "B": 1})
    assert desk.store.explain("pay", {"account": "A"}, version="v1").records.equals(before.records)
    assert Store(location).explain("pay", {"account": "A"}, prove=True).proved


def test_other_code_under_a_used_name_is_refused(desk):
    desk.send("1,A,5")
    desk.store.replay(desk.declare(more=DOUBLE), "v2")
    with pytest.raises(ContractError, match="transformation"):
        desk.store.replay(desk.declare(more=DOUBLE.replace("* 2", "* 3")), "v2")


def test_a_partial_replay_says_so_and_can_be_finished(desk, caplog):
    desk.send("1,A,1", "2,A,2", "3,A,4")
    desk.send("3,A,4", "4,A,8")
    partial = desk.store.replay(desk.declare(more=DOUBLE), "v2", limit=2)
    assert (partial.accepted, partial.complete, partial.current) == (2, False, False)
    assert desk.totals(version="v2") == {"A": 6}
    assert "v2 of pay is partial" in caplog.text
    assert desk.store.replay(desk.contract, "v2").accepted == 2
    assert desk.totals() == {"A": 30}


def test_lineage_is_the_same_in_whatever_order_a_version_is_filled(desk):
    desk.send("1,A,1", "2,A,2")
    second = desk.send("2,A,2", "3,A,4")
    assert desk.store.replay(desk.declare(every="year"), "v2", batches=[second.batch]).accepted == 1
    desk.store.replay(desk.contract, "v2")
    assert desk.origins(version="v2") == desk.origins(version="v1")


def test_a_changed_payload_conflicts_in_a_version_that_has_no_receipt_for_it(desk):
    desk.send("1,A,1")
    desk.send("2,A,2")
    desk.store.replay(desk.declare(more=DOUBLE), "v2", limit=1)
    assert desk.send("2,A,3", version="v2").conflicts == 1
    assert desk.send("2,A,2", version="v2").accepted == 1


def test_an_outdated_version_says_so(desk):
    desk.send("1,A,1")
    desk.store.replay(desk.declare(every="year"), "v2")
    desk.send("2,A,2")
    assert "outdated" in desk.store.explain("pay", {}, version="v1").caveats[0]
    assert desk.store.versions("pay").select("complete", "receipts").rows() == [(False, 1), (True, 2)]


def test_a_reread_is_no_conflict_and_is_not_undone_by_the_next_replay(desk):
    desk.declare(more='[file]\ndate_order = "dmy"')
    desk.send("1,A,5,02/01/2026")
    desk.store.replay(desk.declare(more='[file]\ndate_order = "mdy"'), "v2", reread=True)
    assert desk.send("1,A,5,02/01/2026", "2,A,1,02/20/2026").duplicates == 1
    desk.store.replay(desk.declare(more=DOUBLE), "v3")
    assert desk.store.totals("pay").select("period", "total").rows() == [("2026-02", 12)]
    assert desk.store.totals("pay", version="v1")["period"].to_list() == ["2026-01"]


def test_a_new_column_is_read_from_the_artifacts_with_the_settings_they_came_with(desk):
    desk.declare(more='[file]\ndate_order = "dmy"')
    desk.store.ingest(desk.contract, desk.save("1,A,5,02/01/2026,red", header="id,account,amount,day,team"))
    desk.declare()
    desk.store.replay(Contract.parse(desk.toml.replace("[totals]", 'team = { type = "text" }\n[totals]')), "v2")
    assert [(str(day), team) for day, team in desk.store.records("pay").select("day", "team").rows()] == [
        ("2026-01-02", "red")
    ]


def test_a_batch_that_the_new_types_cannot_read_leaves_the_replay_incomplete(desk):
    desk.send("1,A,5")
    desk.send("2,A,0.25")
    result = desk.store.replay(Contract.parse(desk.toml.replace("scale = 2", "scale = 1")), "v2")
    assert (result.accepted, result.complete, result.current) == (1, False, False)
    assert "file-2.csv" in result.reasons[0]


def test_a_delivery_that_races_a_replay_is_not_left_out_of_the_current_version(desk, location, before_commit):
    old = desk.contract
    desk.send("1,A,1")
    before_commit(desk.store, "Promoted", lambda: Store(location).ingest(old, desk.save("2,A,2")))
    result = desk.store.replay(desk.declare(every="year"), "v2")
    assert (result.complete, result.current, result.accepted) == (True, True, 2)
    assert desk.totals() == {"A": 3}


@pytest.mark.parametrize(
    ("choice", "complete", "total"), [("hold", False, 5), ("new", True, 10), ("duplicate", True, 5)]
)
def test_a_replay_that_makes_keyless_records_equal_needs_a_choice(desk, choice, complete, total):
    desk.send("1,A,5")
    desk.send("2,A,5")
    desk.declare(key=False, policy=f'overlap = "{choice}"')
    result = desk.store.replay(Contract.parse(desk.toml.replace('id = { type = "text" }', "")), "v2")
    assert (result.complete, desk.totals(version="v2")) == (complete, {"A": total})
    assert complete or "overlap" in result.reasons[0]

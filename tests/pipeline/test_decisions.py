from datetime import date

import polars as pl
import pytest

from lab import Contract, LabError, Refused, Store
from lab.store.findings import Control

ACCOUNTS = Contract.parse(
    'name = "accounts"\nmode = "replace"\nkey = ["code"]\n[columns]\ncode = {type = "text"}\nstate = {type = "text"}'
)
OPEN = ', references = { feed = "accounts", column = "code", where = { state = "open" } }'


def set_account(store, state):
    return store.ingest(ACCOUNTS, pl.DataFrame({"code": ["A", "B"], "state": [state, "open"]}))


def failed(store, outcome):
    return store.checks(outcome.batch).filter(pl.col("action").is_in(["hold", "reject"]))["rule"].to_list()


def test_a_release_records_its_actor_and_the_measurements_stay(desk, who):
    desk.declare(policy="records = [10, 50]")
    held = desk.send("1,A,1", "2,A,0")
    assert (held.status, held.withheld, desk.totals()) == ("held", 2, {})
    assert [desk.store.release(held.batch, **who).status for _ in range(2)] == ["applied", "applied"]
    assert desk.store.decisions(held.batch).select("status", "actor").rows() == [
        ("held", None),
        ("applied", "reviewer"),
    ]
    assert desk.store.measurements("pay").filter(column="amount").select("total", "zero_share").rows() == [
        ("1.00", 0.5)
    ]


def test_a_release_judges_identity_again(desk, who):
    desk.declare(policy="records = [2, 50]")
    held = desk.send("1,A,1")
    desk.send("1,A,2", "2,A,2")
    assert desk.store.release(held.batch, **who).status == "rejected"
    assert "only a held batch" in desk.store.release(held.batch, **who).reasons[0]
    assert desk.totals() == {"A": 4}


def test_a_held_batch_is_released_into_the_version_that_is_current_by_then(desk, who):
    desk.declare(policy="records = [2, 50]")
    desk.send("1,A,1", "2,A,2")
    held = desk.send("3,A,4")
    desk.store.replay(desk.declare(every="year"), "v2")
    desk.store.release(held.batch, **who)
    assert desk.store.totals("pay").select("period", "total").rows() == [("2026", 7)]


def test_a_discarded_batch_does_not_come_back_by_itself(desk, who):
    desk.declare(policy="records = [2, 50]")
    held = desk.send("1,A,1")
    assert desk.store.discard(held.batch, **who).status == "discarded"
    desk.declare()
    assert failed(desk.store, desk.send("1,A,1")) == ["retired"]
    with pytest.raises(LabError, match="actor"):
        desk.store.release(held.batch, actor=" ", reason="none")


def test_an_applied_batch_cannot_be_discarded(desk, who):
    with pytest.raises(Refused, match="is already applied"):
        desk.store.discard(desk.send("1,A,1").batch, **who)


@pytest.mark.parametrize(
    ("policy", "status"), [('"25%"', "applied"), ('"24%"', "rejected"), ('0\non_breach = "hold"', "held")]
)
def test_the_tolerance_is_a_count_or_a_share(desk, policy, status):
    desk.declare(policy=f"max_invalid = {policy}")
    assert desk.send("1,A,1", "2,A,1", "3,A,1", "4,A,x").status == status


def test_a_control_file_stays_with_its_batch_until_it_is_corrected(desk):
    held = desk.send("1,A,5", control=Control(records=2))
    assert desk.store.checks(held.batch).filter(action="hold").select("found", "expected").rows() == [("1", "2")]
    assert desk.send("1,A,5").status == "held"
    assert desk.send("1,A,5", control=Control(records=1)).status == "applied"


def test_a_gap_holds_a_batch_until_it_is_filled(desk, who):
    desk.send("1,A,1", control=Control(sequence=1))
    third = desk.send("3,A,4", control=Control(sequence=3))
    assert failed(desk.store, third) == ["sequence"]
    desk.send("2,A,2", control=Control(sequence=2))
    assert desk.store.retry(third.batch, **who).status == "applied"


@pytest.mark.parametrize(
    ("late", "status"), [("", "applied"), ('late = "hold"', "held"), ('late = "reject"', "rejected")]
)
@pytest.mark.parametrize("stated", [lambda n: Control(sequence=n), lambda n: Control(business_date=date(2026, 1, n))])
def test_a_late_earlier_batch_follows_the_contract(desk, late, status, stated):
    desk.declare(policy=late)
    desk.send("2,A,1", control=stated(2))
    assert desk.send("1,A,1", control=stated(1)).status == status


def test_a_reused_supplier_identifier_is_held_unless_it_corrects(desk):
    first = desk.send("1,A,1", control=Control(supplier_id="X7"))
    assert failed(desk.store, desk.send("2,A,2", control=Control(supplier_id="X7"))) == ["supplier_id_reused"]
    assert desk.send("2,A,2", supersedes=first.batch).status == "applied"


def test_an_account_closed_before_a_release_is_caught(desk, who):
    set_account(desk.store, "open")
    desk.declare(account=OPEN, policy="records = [5, 9]")
    held = desk.send("1,A,1", "2,B,1")
    set_account(desk.store, "closed")
    outcome = desk.store.release(held.batch, **who)
    assert (outcome.status, outcome.invalid, outcome.withheld) == ("rejected", 1, 1)
    assert desk.store.problems(held.batch).select("record", "rule", "value").rows() == [(1, "references", "A")]


def test_a_failed_reference_outlasts_another_batchs_withdrawal(desk, who):
    set_account(desk.store, "closed")
    desk.declare(account=OPEN, policy="max_invalid = 2")
    first, second = desk.send("1,B,1"), desk.send("1,B,2", "2,A,1", "3,B,1")
    desk.store.withdraw(first.batch, **who)
    assert desk.store.problems(second.batch).select("record", "rule").rows() == [(1, "conflict"), (2, "references")]


def test_a_reference_to_a_purged_record_names_the_purge(desk, who):
    accounts = Contract.parse('name = "accounts"\nkey = ["code"]\n[columns]\ncode = {type = "text"}')
    batch = desk.store.ingest(accounts, pl.DataFrame({"code": ["A"]})).batch
    desk.declare(account=', references = { feed = "accounts", column = "code" }')
    assert "purged" not in desk.send("1,B,1").reasons[1]
    desk.store.purge("accounts", batches=[batch], **who)
    assert "Records of accounts were purged" in desk.send("1,A,1").reasons[1]


def test_an_account_closed_in_a_race_is_caught(desk, location, before_commit):
    set_account(desk.store, "open")
    desk.declare(account=OPEN)
    fired = before_commit(desk.store, "Admitted", lambda: set_account(Store(location), "closed"))
    assert (desk.send("1,A,1").status, fired[0].status) == ("rejected", "applied")


def test_closing_an_account_does_not_spoil_its_earlier_events(desk):
    set_account(desk.store, "open")
    desk.declare(account=OPEN)
    desk.send("1,A,1")
    set_account(desk.store, "closed")
    assert desk.send("1,A,1", "2,B,2").status == "applied"
    assert desk.store.replay(desk.declare(account=OPEN, every="year"), "v2").accepted == 2


def test_groups_balance_and_stay_together(desk):
    desk.declare(policy="max_invalid = 9", more='[[groups]]\nby = ["account"]\nbalance = "amount"')
    outcome = desk.send("1,A,5", "2,A,-5", "3,B,5", "4,B,-4", "5,C,0", "6,C,x")
    assert (outcome.accepted, outcome.invalid) == (2, 4)
    assert desk.store.problems(outcome.batch).filter(rule="group")["message"].to_list() == [
        "group B cannot be applied, because its amount sums to 1.00.",
        "group B cannot be applied, because its amount sums to 1.00.",
        "group C cannot be applied, because another of its records failed.",
    ]


def test_a_folder_gives_only_files_under_their_final_names(desk):
    (desk.folder / "in").mkdir()
    for number, name in enumerate(("a.csv", "b.csv.part", ".c.csv", "~$d.xlsx")):
        desk.save(f"{number},A,1", name=f"in/{name}")
    assert [outcome.file for outcome in desk.store.ingest_all(desk.contract, desk.folder / "in")] == ["a.csv"]


def test_a_folder_with_control_files_gives_what_they_name_in_their_order(desk):
    inbox = desk.folder / "in"
    inbox.mkdir()
    for number, name in enumerate("abcd"):
        desk.save(f"{number},A,1", name=f"in/{name}.csv")
    (inbox / "a.control.json").write_text('{"sequence": 2}')
    (inbox / "first.control.json").write_text('{"sequence": 1, "file": "b.csv"}')
    (inbox / "c.control.json").write_text('{"seque')
    assert [(o.file, o.status) for o in desk.store.ingest_all(desk.contract, inbox)] == [
        ("b.csv", "applied"),
        ("a.csv", "applied"),
    ]
    for control in inbox.glob("*.json"):
        control.unlink()
    assert desk.store.ingest_all(desk.contract, inbox) == []


def test_scanning_a_folder_again_reopens_nothing(desk, who):
    def scan():
        return [(outcome.file, outcome.status) for outcome in desk.store.ingest_all(desk.contract, desk.folder / "in")]

    (desk.folder / "in").mkdir()
    desk.declare(top='mode = "replace"')
    desk.save("1,A,1", name="in/a.csv")
    desk.save("1,A,2", name="in/b.csv")
    assert (scan(), scan()) == ([("a.csv", "applied"), ("b.csv", "applied")], [("b.csv", "duplicate")])
    desk.save("1,A,3", name="in/b.csv")
    assert scan() == [("b.csv", "applied")]
    desk.save("1,A,2", name="in/b.csv")
    assert scan() == [("b.csv", "held")]
    desk.store.discard(desk.store.batches("pay").filter(status="held")["batch"].item(), **who)
    assert scan() == []

import json
from datetime import datetime
from decimal import Decimal

import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import lab
from lab.cli import main

PAY = """
name = "pay"
key = ["id"]
[columns]
id = { type = "integer" }
account = { type = "text" }
amount = { type = "decimal", scale = 2 }
[totals]
by = ["account"]
sum = "amount"
[policy]
max_invalid = 3
"""
RATES = PAY.replace('"pay"', '"rates"\nmode = "replace"') + 'on_failure = "keep"\n'
WHO = {"actor": "ops", "reason": "wrong file"}


def with_steps(steps, text=PAY):
    return lab.Contract.parse(
        f"{text}[transform]\nsource = '''\ndef transform(records):\n    return records.{steps}'''"
    )


@pytest.fixture
def store(tmp_path):
    return lab.Store(tmp_path / "store")


@pytest.fixture
def deliver(store, tmp_path):
    def deliver(name, *rows, contract=PAY, **options):
        (tmp_path / name).write_text("\n".join(["id,account,amount", *rows, ""]))
        return store.ingest(lab.Contract.parse(contract), tmp_path / name, **options).batch

    return deliver


@pytest.fixture
def first(deliver):
    return deliver("a.csv", "1,A,10.00", "", "2,A,-4.00", "3,B,7.00")


def dispositions(trace, *columns):
    return trace.records.select(columns or ("file", "record", "within", "outcome", "reason")).rows()


def reached(trace):
    return trace.results.select("kind", "name", "output_version", "records").rows()


def test_a_record_is_traced_to_totals_calculations_and_exports_in_every_version(store, first):
    store.calculate("debts", python="def calculate(pay):\n    return pay.filter('owing', pl.col('amount') < 0)")
    store.export("debts")
    store.export("pay", {"account": "B"}, name="other")
    store.export("pay", totals=True)
    store.replay(with_steps("filter('credits', pl.col('amount') > 0)"), "v2")

    debit = store.trace("pay", {"id": 2})
    assert dispositions(debit, "line", "within", "outcome", "reason") == [
        (4, "v1", "accepted", None),
        (4, "v2", "filtered_out", "at step credits"),
    ]
    assert reached(debit) == [
        ("records", "pay", "v1", 1),
        ("total", "pay", "v1", 1),
        ("calculation", "debts@1", "v1", 1),
        ("export", "debts.1", "v1", 1),
        ("export", "pay-totals.1", "v1", 1),
    ]
    assert json.loads(debit.results["values"][1]) == {"account": "A", "total": "6.00", "records": 2}
    credit = store.trace("pay", {"id": 1})
    assert dispositions(credit, "line", "within", "outcome", "reason")[-1] == (
        2,
        "debts@1",
        "filtered_out",
        "at step owing",
    )
    assert reached(store.trace("pay", {"id": 1}, version="v2")) == [
        ("records", "pay", "v2", 1),
        ("total", "pay", "v2", 1),
    ]


def test_a_record_is_found_by_batch_name_bytes_or_digest_and_by_number_or_line(store, first, tmp_path):
    (tmp_path / "a.csv").rename(tmp_path / "moved.csv")
    digest = store.batches("pay")["artifact"][0]
    for subject in (first, "a.csv", tmp_path / "moved.csv", digest, digest[:8]):
        assert (
            dispositions(store.trace(subject, line=4), "record")
            == dispositions(store.trace(subject, record=2), "record")
            == [(2,)]
        )
    whole = store.trace("a.csv", summary=True)
    assert (whole.records, whole.outcomes.select("outcome", "records").rows()) == (None, [("accepted", 3)])
    assert whole.results["records"].to_list() == [3, 2, 1]


def test_a_record_that_reached_nothing_says_why(store, deliver, first):
    second = deliver("b.csv", "2,A,-4", "3,B,70", "4,A,x", "5,C,1", "5,C,1.0", "6,short")
    trace = store.trace(second)
    assert dispositions(trace, "outcome", "original_batch", "original_record") == [
        ("duplicate", first, 2),
        ("conflict", first, 3),
        ("invalid", None, None),
        ("accepted", None, None),
        ("duplicate", second, 4),
        ("invalid", None, None),
    ]
    reasons = trace.records["reason"]
    assert reasons[0] == "repeats record 2 of a.csv"
    assert "amount 7.00 and now has 70.00" in reasons[1]
    assert reasons[2] == store.problems(second).filter(record=3)["message"].item()
    assert dispositions(store.trace("pay", {"id": 4}), "outcome") == [("invalid",)]
    assert store.trace(second, record=[1, 2, 3]).results.is_empty()


def test_a_refused_batch_is_traced_as_it_was_counted(store, deliver, first):
    held = deliver("b.csv", "1,A,10", "3,B,70", "4,A,x", "5,C,1", contract=PAY + "records = [9, 99]")
    deliver("c.csv", "5,C,1")
    assert store.batches("pay").select("duplicates", "conflicts", "invalid", "withheld").row(1) == (1, 1, 1, 1)
    assert dispositions(store.trace(held), "outcome") == [("duplicate",), ("conflict",), ("invalid",), ("withheld",)]
    assert dispositions(store.trace(held, record=4))[0][-1].startswith("its batch was held (")
    store.discard(held, **WHO)
    assert dispositions(store.trace(held, record=4))[0][-1] == "its batch was discarded by ops: wrong file"


def test_a_withdrawn_record_still_names_the_exports_it_left_in(store, deliver, first):
    deliver("b.csv", "3,B,7")
    store.export("pay")
    before = store.commit
    store.withdraw(first, **WHO)
    trace = store.trace(first, record=1)
    assert dispositions(trace)[0][3:] == (
        "withdrawn",
        f"withdrawn by ops: wrong file. As of commit {before} its batch still counted.",
    )
    assert reached(trace) == [("export", "pay.1", "v1", 1)]
    assert dispositions(store.trace("pay", {"id": 3}), "file", "outcome") == [
        ("a.csv", "withdrawn"),
        ("b.csv", "accepted"),
    ]
    assert store.trace(first, record=1, as_of=before - 1).results["kind"].to_list() == ["records", "total"]


def test_pending_unprocessed_and_purged_records_are_told_apart(store, deliver, first, tmp_path):
    deliver("b.csv", "3,B,7", "4,B,1")
    store.replay(with_steps("map('double', amount=pl.col('amount') * 2)"), "v2", limit=1)
    assert dispositions(store.trace("pay", {"account": "A"}, version="v2"), "outcome") == [("accepted",), ("pending",)]
    assert dispositions(store.trace("b.csv", record=2))[1][3:] == ("pending", "not yet replayed into v2")

    (tmp_path / "c.csv").write_text("id,account,amount\n9,Z,1\n")
    store.submit(lab.Contract.parse(PAY), tmp_path / "c.csv")
    assert dispositions(store.trace("c.csv"), "record", "outcome") == [(None, "not yet processed")]
    with pytest.raises(lab.NotFound, match=r"c\.csv has not been read"):
        store.trace("pay", {"id": 9})

    store.purge("pay", batches=[first], **WHO)
    assert dispositions(store.trace("pay", {"id": 3}, version="v1")) == [
        ("a.csv", 3, None, "purged", "purged by ops: wrong file"),
        ("b.csv", 1, "v1", "duplicate", "repeats record 3 of a.csv"),
    ]
    assert "a.csv was purged" in store.trace("pay", {"account": "B"}).caveats[0]
    assert store.trace(first, version="v1").results["records"].to_list() == [3, 2, 1]


def test_a_kept_value_reaches_later_publications_and_a_repeat_reaches_none(store, deliver):
    deliver("mon.csv", "1,A,1", "2,B,2", contract=RATES)
    deliver("again.csv", "2,B,2", "1,A,1", contract=RATES)
    deliver("tue.csv", "1,A,x", "2,B,3", contract=RATES)
    trace = store.trace("rates", {"id": 1})
    assert dispositions(trace, "file", "outcome", "original_record") == [
        ("mon.csv", "accepted", None),
        ("again.csv", "duplicate", 1),
        ("tue.csv", "invalid", None),
    ]
    published = trace.results.filter(kind="publication")
    assert published.select("publication", "status").rows() == [(1, "not current"), (2, "current")]


def test_records_with_no_key_and_no_totals_are_traced(store, deliver):
    bare = 'name = "bare"\n' + PAY[PAY.index("[columns]") : PAY.index("[totals]")] + '[policy]\noverlap = "duplicate"'
    deliver("a.csv", "1,A,1", "2,A,1", contract=bare)
    deliver("b.csv", "2,A,1", "2,A,1", contract=bare)
    trace = store.trace("b.csv")
    assert dispositions(trace, "outcome", "reason") == [("duplicate", "repeats record 2 of a.csv"), ("accepted", None)]
    assert reached(trace) == [("records", "bare", "v1", 1)]


def test_diff_names_the_totals_that_differ_and_the_records_responsible(store, first):
    store.replay(with_steps("map('sign', amount=pl.col('amount').abs(), note=pl.lit('new'))"), "v2")
    found = store.diff("pay", "v1", "v2")
    assert found.totals.rows() == [("A", Decimal(6), Decimal(14), Decimal(8), 2, 2)]
    assert found.records.select("side", "file", "line", "share").rows() == [
        ("old", "a.csv", 4, -4),
        ("new", "a.csv", 4, 4),
    ]
    assert found.caveats == ["Only one side has note, so records were not compared on that."]
    for same in (store.diff("pay", "v1", "v2", {"account": "B"}), store.diff("pay", "v1", "v2", {"id": 1})):
        assert (same.totals.height, same.records.height) == (0, 0)


def test_diff_finds_the_export_that_a_misread_record_should_have_been_in(store, tmp_path):
    text = """
        name = "days"
        file = { date_order = "mdy" }
        columns = { on = { type = "date" }, amount = { type = "integer" } }
        totals = { sum = "amount", period = { column = "on", every = "month" } }
    """
    (tmp_path / "d.csv").write_text("on,amount\n01/02/2026,5\n02/02/2026,7\n03/03/2026,1\n")
    store.ingest(lab.Contract.parse(text), tmp_path / "d.csv")
    for month in "123":
        store.export("days", {"period": f"2026-0{month}"}, totals=True, name=f"m{month}")
    store.calculate("all", python="def calculate(days):\n    return days.aggregate('sum', n=pl.len())")
    store.replay(lab.Contract.parse(text.replace("mdy", "dmy")), "v2", reread=True)

    assert store.trace("days", {"on": "2026-02-01"}).results.filter(kind="export")["name"].to_list() == ["m1.1"]
    found = store.diff("days", "v1", "v2")
    assert found.totals.rows() == [("2026-01", 5, None, -5, 1, 0), ("2026-02", 7, 12, 5, 1, 2)]
    assert found.affected.select("name", "verdict").sort("name").rows() == [
        ("all@1", "may differ"),
        ("m1.1", "differs"),
        ("m2.1", "differs"),
    ]


def test_changes_that_cancel_leave_a_total_and_its_export_alone(store, deliver):
    deliver("a.csv", "1,A,5", "2,A,-5")
    store.export("pay", totals=True)
    store.export("pay")
    store.replay(with_steps("map('flip', amount=-pl.col('amount'))"), "v2")
    found = store.diff("pay", "v1", "v2")
    assert (found.totals.height, found.records.height, found.affected["name"].to_list()) == (0, 4, ["pay.1"])


def test_diff_compares_publications_commits_and_other_types_by_value(store, deliver, first):
    deliver("mon.csv", "1,A,1", "2,B,2", "3,B,3", contract=RATES)
    deliver("tue.csv", "3,B,3", "2,B,2.5", "1,A,1", contract=RATES)
    revised = store.diff("rates", {"publication": 1}, {"publication": 2})
    assert revised.records.select("side", "file", "share").rows() == [("old", "mon.csv", 2), ("new", "tue.csv", 2.5)]

    before = store.commit
    deliver("fixed.csv", "1,A,10", "22,A,-4", "3,B,7", supersedes=first)
    renamed = store.diff("pay", {"as_of": before}, {})
    assert (renamed.totals.height, renamed.records["values"].struct.field("id").to_list()) == (0, [2, 22])

    store.replay(lab.Contract.parse(PAY.replace("scale = 2", "scale = 4").replace("integer", "text")), "v2")
    assert store.diff("pay", "v1", "v2").records.is_empty()
    store.replay(lab.Contract.parse(PAY.replace('by = ["account"]', "")), "v3")
    assert store.diff("pay", "v1", "v3").totals is None


STEPS = [
    "map('same', amount=pl.col('amount'))",
    "filter('some', pl.col('amount') > 0)",
    "map('move', account=pl.when(pl.col('id') % 2 == 0).then(pl.lit('A')))",
    "map('two', n=pl.int_ranges(pl.col('id') % 3)).explode('each', 'n').select('bare', 'account', 'amount')",
]


@settings(max_examples=12, deadline=None, derandomize=True, database=None)
@given(st.lists(st.tuples(st.sampled_from("AB"), st.integers(-2, 2)), max_size=6), st.permutations(STEPS))
def test_the_shares_of_the_records_named_add_up_to_every_change(tmp_path_factory, rows, steps):
    store = lab.Store(tmp_path_factory.mktemp("diff"))
    frame = pl.DataFrame([("A", 1), *rows], schema=["account", "amount"], orient="row").with_row_index("id")
    store.ingest(with_steps(steps[0]), frame)
    store.replay(with_steps(steps[1]), "v2")
    found, net = store.diff("pay", "v1", "v2"), {}
    for side, share, values in found.records.filter("moves_total").select("side", "share", "values").rows():
        sign, (amount, count) = 1 if side == "new" else -1, net.get(values["account"], (0, 0))
        net[values["account"]] = (amount + sign * share, count + sign)
    changes = {account: (change, now - was) for account, _, _, change, was, now in found.totals.rows()}
    assert {account: moved for account, moved in net.items() if any(moved)} == changes


def test_the_commands_print_one_object_and_refuse_clearly(store, first, capsys):
    def run(*words):
        status = main([*words, "--store", str(store.location)])
        return status, "".join(capsys.readouterr())

    store.replay(with_steps("map('sign', amount=pl.col('amount').abs())"), "v2")
    traced = json.loads(run("trace", "pay", "id=3", "--json")[1])
    assert traced["results"][1]["values"] == {"account": "B", "total": "7.00", "records": 1}
    assert json.loads(run("diff", "pay", "v1", "v2", "account=A", "--json")[1])["totals"][0]["change"] == "8.00"
    assert "Records that differ: 2" in run("diff", "pay", "v1", "v2")[1]
    assert "Totals that differ: none" in run("diff", "pay", "v1", "--commits", str(store.commit), f"{datetime.max}")[1]
    assert "accepted" in run("trace", "a.csv", "--line", "2")[1]
    wrong = [("pay",), ("pay", "colour=red"), ("pay", "id=x"), ("pay", "id=" + "9" * 30)]
    assert [run("trace", *words)[0] for words in wrong] + [run("diff", "pay", "v1")[0]] == [2] * 5
    absent = [
        ("trace", "pay", "id=9"),
        ("trace", "a.csv", "--line", "3"),
        ("trace", "z.csv"),
        ("diff", "pay", "v1", "v9"),
    ]
    assert [run(*words)[0] for words in absent] == [1] * 4

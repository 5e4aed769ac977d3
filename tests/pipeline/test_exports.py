import csv
import hashlib
import io
import json
import os
from decimal import Decimal

import polars as pl
import pytest

from lab import Contract, LabError, NotFound, Refused, Store
from lab.cli import main
from lab.pipeline.derived.send import write_csv
from lab.pipeline.results.view import View

SUMS = """
def calculate(pay):
    return pay.filter("credits", pl.col("amount") > 0).aggregate("sum", by="account", value=pl.col("amount").sum())
"""


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def first(desk):
    return desk.send("1,A,10.00", "2,B,-2.50", "3,A,1.25,2026-02-01").batch


def events(export):
    return export.history()["event"].to_list()


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def test_export_states_its_own_count_total_and_hash(store, first, out):
    export = store.export("pay").send(out)
    data = b'"id","account","amount","day"\n"1","A",10.00,"2026-01-15"\n"2","B",-2.50,"2026-01-15"\n'
    data += b'"3","A",1.25,"2026-02-01"\n'
    assert (out / "pay.1.csv").read_bytes() == export.data == data
    assert json.loads((out / "pay.1.control.json").read_text()) == {
        "records": 3,
        "total": "8.75",
        "sha256": hashlib.sha256(data).hexdigest(),
        "sequence": 1,
        "file": "pay.1.csv",
        "supplier_id": "pay.1",
    }
    assert names(out) == ["pay.1.control.json", "pay.1.csv"]
    assert events(export) == ["prepared", "sending", "transmitted"]


@pytest.mark.parametrize("format", ["csv", "parquet"])
def test_another_store_ingests_the_folder_and_gets_the_same_records(store, tmp_path, out, format):
    contract = Contract.parse("""
        name = "kinds"
        key = ["id"]
        timezone = "Europe/Berlin"
        [columns]
        id = { type = "integer" }
        note = { type = "text", required = false }
        at = { type = "timestamp" }
        open = { type = "boolean" }
        share = { type = "float" }
        amount = { type = "decimal", scale = 18 }
        [totals]
        sum = "amount"
    """)
    (tmp_path / "in.csv").write_text(
        'id,note,at,open,share,amount\n1,"a,""b""\nc;é",2026-01-01 00:00:00.25,yes,1e-30,-0.000000000000000001\n'
        "2,,2026-07-01T10:00Z,no,0.1,1234567890.5\n"
    )
    store.ingest(contract, tmp_path / "in.csv")
    store.export("kinds", format=format).send(out)
    recipient = Store(tmp_path / "recipient")
    assert [outcome.status for outcome in recipient.ingest_all(contract, out)] == ["applied"]
    assert recipient.records("kinds").equals(store.records("kinds"))


def test_correction_during_the_capture_is_in_no_part_of_the_export(desk, store, location, first, monkeypatch):
    pieces, fired = View.pieces, []

    def interrupted(view, where):
        if not fired:
            fired.append(Store(location).ingest(desk.contract, desk.save("9,A,99.00"), supersedes=first).status)
        return pieces(view, where)

    monkeypatch.setattr(View, "pieces", interrupted)
    details = store.export("pay")
    summary = store.export("pay", totals=True, as_of=details.pinned)
    assert fired == ["applied"]
    assert (details.control.total, summary.control.total) == ("8.75", "8.75")
    assert store.export("pay").control.total == "99.00"


def test_resend_is_the_same_bytes_and_identity_and_a_fresh_export_is_not(desk, store, first, out, tmp_path):
    sent = store.export("pay").send(out).files
    desk.send("4,B,7.00")
    store.exported("pay.1").send(tmp_path / "again").send(out)
    assert {path.name: path.read_bytes() for path in (tmp_path / "again").iterdir()} == sent
    fresh = store.export("pay")
    assert (fresh.id, fresh.control.sequence, fresh.control.records) == ("pay.2", 2, 4)


def test_held_export_leaves_only_after_a_recorded_release(store, first, out, who):
    export = store.export("pay", volume=(10, 20))
    with pytest.raises(Refused, match="volume is unusual"):
        export.send(out)
    assert not out.exists()
    export.release(**who).release(**who).send(out)
    assert export.history().select("event", "actor").rows()[:2] == [("held", None), ("released", "reviewer")]
    assert events(export)[2:] == ["sending", "transmitted"]


def test_empty_and_all_zero_exports_are_held(desk, store, first):
    desk.send("4,Z,0.00", "5,Z,0.00", "6,A,1.00")
    for account, rule in (("nobody", "empty"), ("Z", "all_zero")):
        export = store.export("pay", {"account": account})
        assert (export.status, export.checks().filter(action="hold")["rule"].to_list()) == ("held", [rule])
        assert export.where == {"account": account}


def test_result_with_a_missing_value_or_a_withdrawn_input_is_held(store, first, who):
    store.calculate("gaps", python=SUMS.replace('"amount").sum()', '"amount").filter(pl.col("amount") > 99).max()'))
    assert "missing in 1 of 1 rows" in store.export("gaps", total="value").reasons[0]
    store.calculate("sums", python=SUMS)
    assert store.export("sums", total="value").status == "prepared"
    store.withdraw(first, **who)
    assert "has since been withdrawn" in store.export("sums").reasons[0]


def test_discarded_export_never_leaves_and_makes_no_gap(store, first, out, who):
    sent = store.export("pay").send(out)
    discarded = store.export("pay", volume=(10, 20)).discard(**who)
    for refused in (lambda: discarded.send(out), lambda: discarded.release(**who), lambda: sent.discard(**who)):
        with pytest.raises(Refused):
            refused()
    assert store.export("pay").control.sequence == 2


def test_discard_that_wins_a_race_stops_the_send(store, location, first, out, who, before_commit):
    export = store.export("pay")
    fired = before_commit(store, "ExportEvent", lambda: Store(location).exported("pay.1").discard(**who))
    with pytest.raises(Refused, match="discarded"):
        export.send(out)
    assert fired and not out.exists()


def test_racing_exports_get_their_own_identities(store, location, first, before_commit):
    fired = before_commit(store, "Exported", lambda: Store(location).export("pay").id)
    export = store.export("pay")
    assert (fired, export.id) == (["pay.1"], "pay.2")
    assert json.loads(export.files["pay.2.control.json"])["sequence"] == 2


def test_interrupted_send_leaves_no_control_file_and_can_be_finished(store, first, out, monkeypatch):
    export, link = store.export("pay"), os.link

    def failing(source, target):
        if target.suffix == ".json":
            raise OSError("connection lost")
        link(source, target)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="connection lost"):
        patch.setattr(os, "link", failing)
        export.send(out)
    assert (names(out), export.status) == (["pay.1.csv"], "sending")
    assert export.send(out).status == "transmitted"
    assert names(out) == ["pay.1.control.json", "pay.1.csv"]


@pytest.mark.parametrize("name", ["pay.1.csv", "pay.1.control.json"])
def test_someone_elses_file_is_never_overwritten(store, first, out, name):
    out.mkdir()
    (out / name).write_text("theirs")
    export = store.export("pay")
    with pytest.raises(Refused, match="other content"):
        export.send(out)
    assert (names(out), (out / name).read_text(), export.status) == ([name], "theirs", "prepared")


def test_file_that_appears_during_the_send_is_not_overwritten(store, first, out, before_commit):
    export = store.export("pay")
    out.mkdir()
    before_commit(store, "ExportEvent", lambda: (out / "pay.1.csv").write_text("theirs"))
    with pytest.raises(Refused, match="other content"):
        export.send(out)
    assert (names(out), (out / "pay.1.csv").read_text()) == (["pay.1.csv"], "theirs")


@pytest.mark.parametrize(
    "wrong", [{"sha256": "0" * 64}, {"records": 2}, {"total": "8.76"}, {"status": "held"}, {"supplier_id": "pay.9"}]
)
def test_answer_that_differs_from_what_left_is_no_acknowledgement(store, first, out, wrong):
    export = store.export("pay").send(out)
    right = {"sha256": export.control.sha256, "records": 3, "total": 8.750}
    answers = [json.dumps(right | wrong).encode(), json.dumps(right).encode()]
    assert export.acknowledge(answers[0]).status == "disputed"
    assert next(iter(wrong)) in export.reasons[0]
    assert export.acknowledge(answers[1]).send(out).status == "acknowledged"
    assert export.evidence == answers


def test_acknowledgement_needs_a_send_and_something_to_compare(store, first, out):
    export = store.export("pay")
    with pytest.raises(Refused, match="is prepared"):
        export.acknowledge(b'{"records": 3}')
    export.send(out)
    with pytest.raises(LabError, match="nothing ties it"):
        export.acknowledge(b"Thanks, 3 rows loaded.")
    assert export.acknowledge(b'{"records": 2}', records=3).status == "disputed"
    assert export.acknowledge(b"Thanks, 3 rows loaded.", records=3).status == "acknowledged"


def test_formulas_stay_text_and_negative_numbers_stay_numbers():
    text = ["=1+1", "+A1", "-2+3", "@SUM(A1)", " \t=1", "'=1", "\uff1d1", "-5", "a;=1", "it's"]
    changed = write_csv(pl.DataFrame({"=name": text, "amount": [Decimal("-2.50")] * len(text)}), data := io.BytesIO())
    header, *rows = csv.reader(io.StringIO(data.getvalue().decode()), quoting=csv.QUOTE_NONNUMERIC)
    assert header == ["'=name", "amount"]
    assert [row[0] for row in rows] == [f"'{cell}" for cell in text[:7]] + text[7:]
    assert ({row[1] for row in rows}, changed) == ({-2.5}, 7)


def test_an_export_says_that_it_changed_text_and_is_not_held_for_that(desk, store):
    desk.send("1,@bob,10.00", "2,B,1.00")
    export = store.export("pay")
    (caveat,) = export.caveats
    assert export.status == "prepared" and "before 1 cell " in caveat and "--format parquet" in repr(export)
    exact = store.export("pay", format="parquet")
    assert exact.caveats == [] and pl.read_parquet(exact.data)["account"][0] == "@bob"


def test_records_are_traced_into_exports_directly_and_through_totals_and_results(desk, store, first):
    other = desk.send("4,B,7.00").batch
    store.calculate("sums", python=SUMS)
    store.export("pay", {"account": "B"})
    store.export("pay", totals=True)
    store.export("sums", {"account": "B"})
    ends = [store.exported(name).reached("pay", first).rows() for name in ("pay.1", "pay-totals.1", "sums.1")]
    assert ends == [[(2, 1)], [(1, 1), (2, 3), (3, 2)], []]
    found = store.trace(other, record=1).results.filter(kind="export").select("name", "row").rows()
    assert found == [("pay.1", 2), ("pay-totals.1", 3), ("sums.1", 1)]


@pytest.mark.embedded
def test_purge_removes_the_bytes_and_keeps_the_history(desk, store, location, out, who):
    batch = desk.send("secret-7,A,1.00").batch
    desk.send("2,B,2.00")
    export = store.export("pay").send(out).acknowledge(b"got secret-7", records=2)
    untouched = store.export("pay", {"account": "B"})
    assert store.purge("pay", batches=[batch], **who).derived == ["pay.1"]
    assert not [path for path in location.rglob("*") if path.is_file() and b"secret-7" in path.read_bytes()]
    with pytest.raises(Refused, match=export.control.sha256):
        export.send(out)
    assert events(export)[-1] == "acknowledged" and b'"B"' in untouched.data
    assert store.trace(batch).results.filter(kind="export").select("name", "records").rows() == [("pay.1", None)]
    retained = store.export("pay")
    assert (retained.status, retained.control.total) == ("prepared", "2.00")
    assert "leaves out 1 record of pay that was purged" in retained.caveats[0]
    assert store.export("pay", totals=True).control.total == "3.00"
    assert store.check().is_empty()


def test_sweep_keeps_what_an_export_retains(store, first, out):
    store.export("pay").send(out).acknowledge(b'{"records": 3}')
    assert store.orphans().is_empty()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"name": "../up"}, "cannot name an export"),
        ({"total": "account"}, "exact total"),
        ({"total": "nope"}, "no column nope"),
        ({"format": "xml"}, "csv or parquet"),
        ({"volume": (5, 1)}, "fewest and the most"),
        ({"output": "x"}, "only a calculation"),
    ],
)
def test_wrong_call_is_refused_and_records_nothing(store, first, settings, message):
    with pytest.raises(LabError, match=message):
        store.export("pay", **settings)
    assert store.exports().is_empty()


def test_unknown_source_is_not_found(store, first):
    with pytest.raises(NotFound, match="this store has pay"):
        store.export("nope")


def test_commands_carry_an_export_to_another_store_and_its_answer_back(desk, location, first, tmp_path, capsysbinary):
    def lab(*words, at=location):
        return main([*map(str, words), "--store", str(at)]), capsysbinary.readouterr().out

    out, recipient, contract, answer = (tmp_path / name for name in ("out", "recipient", "pay.toml", "answer"))
    contract.write_text(desk.toml)
    assert lab("export", "pay", "--volume", 5, 9, "--to", out)[0] == 1
    assert lab("release-export", "pay.1", "--actor", "a", "--reason", "quiet day")[0] == 0
    assert lab("send", "pay.1", out)[0] == 0
    assert lab("export", "pay", "account=A", "--to", out)[0] == 0
    assert lab("ingest", contract, out, at=recipient)[0] == 0
    answer.write_bytes(lab("batches", "pay", "--json", at=recipient)[1])
    assert json.loads(lab("acknowledge", "pay.1", answer, "--json")[1])["status"] == "acknowledged"
    assert lab("exports", "pay.1", "--data")[1] == (out / "pay.1.csv").read_bytes()
    assert lab("exports", "pay.1", "--evidence")[1] == answer.read_bytes()
    assert lab("exports", "pay.2", "--evidence")[0] == 1
    listed = [json.loads(line)["status"] for line in lab("exports", "--json")[1].splitlines()]
    assert listed == ["acknowledged", "transmitted"]

import hashlib
import json
from decimal import Decimal

import polars as pl
import pytest

from lab import Contract, LabError, NotFound, Store
from lab.cli import main


def test_an_explanation_names_bytes_record_line_and_attempt(desk):
    file = desk.save(
        '1,B,9,2026-01-02,"two\nlines"', "2,A,4,2026-01-03,", "3,A,1,2026-02-03,", header="id,account,amount,day,note"
    )
    batch = desk.store.ingest(desk.contract, file).batch
    answer = desk.store.explain("pay", {"account": "A", "period": "2026-01"}, raw=True, prove=True)
    artifact = hashlib.sha256(file.read_bytes()).hexdigest()
    assert (answer.total, answer.count, answer.artifacts, answer.proved) == (4, 1, [artifact], True)
    assert answer.records.drop("values", "raw").rows() == [(artifact, "file-1.csv", 2, 4, batch, f"{batch}-1")]
    assert answer.records["raw"][0].rstrip() == b"2,A,4,2026-01-03,"


def test_any_column_selects_by_its_typed_value(desk):
    desk.send("1,A,5", "2,A,5.5")
    assert desk.store.explain("pay", {"amount": "5.500"}).total == Decimal("5.5")
    assert desk.store.records("pay", {"amount": "5.501"}).is_empty()
    with pytest.raises(NotFound):
        desk.store.explain("pay", {"account": "A", "period": "2026-02"})
    with pytest.raises(LabError, match="no column colour"):
        desk.store.explain("pay", {"colour": "red"})
    with pytest.raises(LabError, match="'five' is not one"):
        desk.store.records("pay", {"amount": "five"})


def test_a_missing_value_is_never_shown_as_zero(desk):
    desk.declare(account=", required = false")
    desk.contract = Contract.parse(desk.toml.replace("scale = 2", "scale = 2, required = false"))
    desk.send("1,A,", "2,,3")
    assert desk.store.totals("pay").rows() == [("A", "2026-01", None, 1), (None, "2026-01", 3, 1)]
    assert desk.store.explain("pay", {"account": ""}).total == 3
    assert desk.store.explain("pay", {"account": "A"}, prove=True).total is None


def test_a_view_is_unmoved_by_later_commits(desk, who):
    first = desk.send("1,A,1")
    view = desk.store.view("pay")
    desk.send("2,A,2")
    desk.store.withdraw(first.batch, **who)
    assert (view.totals()["total"].item(), view.records()["id"].to_list()) == (1, ["1"])


def test_sql_views_agree_with_the_api(desk):
    desk.send("2,O'Neil,1", "1,A,2", "1,A,2")
    desk.send("1,A,2", "3,A,4")
    desk.store.replay(
        desk.declare(more='[transform]\nsource = \'transform = lambda r: r.map("x", amount=pl.col("amount") * 2)\''),
        "v2",
    )
    sql = desk.store.sql
    assert (
        sql("SELECT id, file, record FROM lineage WHERE output_version = 'v1' ORDER BY file, record").rows()
        == desk.origins()
    )
    assert sql("SELECT output_version, count(*) FROM receipts GROUP BY 1 ORDER BY 1").rows() == [("v1", 3), ("v2", 3)]
    assert sql("SELECT sum(amount) FROM records").item() == sql("SELECT sum(total) FROM totals").item() == 14
    assert sql("SELECT amount FROM pay.records WHERE account = ?", ["O'Neil"], version="v1").item() == 1
    assert sql("SELECT status FROM batches")["status"].to_list() == ["applied", "applied"]
    with pytest.raises(LabError, match="query failed"):
        sql("SELECT nothing FROM records")


def test_sql_tells_apart_batches_whose_segments_are_the_same_file(desk, who):
    desk.declare(key=False, policy='overlap = "new"')
    for note in "xy":
        desk.store.ingest(desk.contract, desk.save(f"1,A,5,2026-01-15,{note}", header="id,account,amount,day,note"))
    assert desk.store.sql("SELECT file FROM lineage ORDER BY 1")["file"].to_list() == ["file-1.csv", "file-2.csv"]


@pytest.mark.embedded
def test_a_store_may_have_any_folder_name(desk, tmp_path):
    desk.store = Store(tmp_path / "it's [a]=b *" / "store")
    desk.send("1,A,5")
    assert desk.store.sql("SELECT amount FROM records").item() == 5


def test_text_from_a_file_stays_text_in_a_notebook(desk):
    desk.send("<b>,A,1")
    assert "<b>" not in desk.send("<b>,A,2")._repr_html_() + desk.store.explain("pay", {})._repr_html_()


def test_commands_print_json_lines_and_exit_as_documented(desk, location, capsys):
    contract = desk.folder / "pay.toml"
    contract.write_text(desk.toml)

    def lab(*words):
        status = main([*map(str, words), "--store", str(location), "--json"])
        return status, [json.loads(line) for line in capsys.readouterr().out.splitlines()]

    status, (bad, good) = lab("ingest", contract, desk.save("1,A,x"), desk.save("2,A,0.10"))
    assert (status, bad["status"], good["status"]) == (1, "rejected", "applied")
    assert lab("totals", "pay") == (0, [{"account": "A", "period": "2026-01", "total": "0.10", "records": 1}])
    assert lab("problems", bad["batch"])[1][0]["value"] == "x"
    assert lab("explain", "pay", "account=A")[1][0]["records"][0]["line"] == 2
    assert "records" not in lab("explain", "pay", "account=A", "--summary")[1][0]
    assert lab("sql", "SELECT amount FROM records") == (0, [{"amount": "0.10"}])
    assert lab("records", "pay", "id=9") == lab("explain", "pay", "account=Z") == (1, [])
    assert lab("records", "pay", "id") == lab("ingest", contract, "absent.csv") == (2, [])
    assert lab("check") == (0, [])


@pytest.mark.parametrize("value", ["1e-50", "1e40", "1.504"])
def test_a_number_that_a_column_cannot_hold_matches_nothing(desk, value):
    desk.send("1,A,1.50")
    assert desk.store.records("pay", {"amount": value}).is_empty()
    assert desk.store.records("pay", {"amount": "1.5" + "0" * 50}).height == 1


def test_sql_tells_a_feeds_columns_from_those_of_its_own_reader(store):
    columns = 'file_index = {type = "integer"}\nFile_Row_Number = {type = "integer"}'
    store.ingest(
        Contract.parse(f'name = "odd"\n[columns]\n{columns}'), pl.DataFrame({"file_index": [7], "File_Row_Number": [9]})
    )
    assert store.sql("SELECT file_index, file_row_number, _record FROM records").rows() == [(7, 9, 1)]

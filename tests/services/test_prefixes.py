import json
import secrets

import pytest
import xlsxwriter

from lab import Contract, LabError, Store
from lab.cli import main

CONTRACT = """
name = "pay"
key = ["id"]
[columns]
id = { type = "integer" }
amount = { type = "integer" }
"""
PAY = Contract.parse(CONTRACT)


class Supplier:
    def __init__(self, services, kind):
        from obstore.store import from_url

        services.server(kind)
        self.url = f"{kind}://lab/in-{secrets.token_hex(4)}"
        self._bucket = from_url(self.url)

    def put(self, name, *ids, content=None):
        self._bucket.put(name, content or ("id,amount\n" + "".join(f"{n},{n}\n" for n in ids)).encode())


@pytest.fixture
def supplier(services, kind):
    return Supplier(services, kind)


@pytest.fixture(params=["alone", "dask"])
def scheduler(request):
    return request.getfixturevalue("client") if request.param == "dask" else None


def told(outcomes):
    return [(outcome.file, outcome.accepted) for outcome in outcomes]


def test_a_prefix_gives_its_finished_files_in_order(services, kind, supplier, scheduler):
    for number, name in enumerate(["b 100% #2 März.csv", "a.csv", "c.csv.part", ".hidden", "below/d.csv"]):
        supplier.put(name, number, 10)
    store = Store(services.location(kind))
    outcomes = store.ingest_all(PAY, supplier.url, scheduler=scheduler)
    assert told(outcomes) == [("a.csv", 2), ("b 100% #2 März.csv", 1)]
    assert store.explain("pay", {"id": 0}, raw=True).records["raw"].to_list() == [b"0,0"]
    assert store.check().is_empty()


def test_control_files_choose_and_order_the_objects(supplier, tmp_path, caplog):
    for number, name in enumerate("abcd"):
        supplier.put(f"{name}.csv", number)
    for name, control in {"a": b'{"sequence": 2}', "b": b'{"sequence": 1}', "c": b"{"}.items():
        supplier.put(f"{name}.ctl", content=control)
    assert told(Store(tmp_path / "store").ingest_all(PAY, supplier.url + "/")) == [("b.csv", 1), ("a.csv", 1)]
    assert f"{supplier.url}/c.ctl is not JSON" in caplog.text and "d.csv has no control file" in caplog.text


def test_an_object_that_changes_after_it_was_listed_stops_no_other(services, supplier, scheduler, caplog):
    for number, name in enumerate("abc"):
        supplier.put(f"{name}.csv", number)
    store = Store(services.location("s3"))
    found = store.deliveries(PAY, [supplier.url])
    supplier.put("b.csv", 1, 5)
    assert told(store.ingesting(PAY, found, scheduler=scheduler)) == [("a.csv", 1), ("c.csv", 1)]
    assert "b.csv changed after it was listed" in caplog.text


def test_a_growing_file_in_a_folder_stops_no_other_over_dask(services, client, tmp_path, monkeypatch, caplog):
    import shutil

    def copy_while_growing(source, target, copy=shutil.copyfile):
        copy(source, target)
        if source.name == "2.csv":
            source.write_text("id,amount\n2,2\n4,4\n")

    for number in (1, 2, 3):
        (tmp_path / f"{number}.csv").write_text(f"id,amount\n{number},{number}\n")
    monkeypatch.setattr(shutil, "copyfile", copy_while_growing)
    outcomes = Store(services.location("s3")).ingest_all(PAY, tmp_path, scheduler=client)
    assert told(outcomes) == [("1.csv", 1), ("3.csv", 1)]
    assert "2.csv changed while it was being read" in caplog.text


def test_each_sheet_of_a_workbook_is_a_batch(services, supplier, scheduler, tmp_path):
    with xlsxwriter.Workbook(tmp_path / "book.xlsx") as book:
        for name, ids in {"March": [1, 2], "April": [2, 3]}.items():
            sheet = book.add_worksheet(name)
            for number, row in enumerate([("id", "amount"), *((n, n) for n in ids)]):
                sheet.write_row(number, 0, row)
    supplier.put("book.xlsx", content=(tmp_path / "book.xlsx").read_bytes())
    contract = Contract.parse(CONTRACT + '[file]\nsheet = "*"')
    outcomes = Store(services.location("s3")).ingest_all(contract, supplier.url, scheduler=scheduler)
    assert told(outcomes) == [("book.xlsx#March", 2), ("book.xlsx#April", 1)]


def test_over_dask_the_caller_neither_fetches_nor_compares_a_delivery(services, supplier, client, monkeypatch):
    for number in range(6):
        supplier.put(f"{number}.csv", *range(2 * number + 1))
    monkeypatch.delattr("lab.cluster.prefixes.ListedObject.fetch")
    monkeypatch.delattr("lab.pipeline.settling.settle.Settler.settle")
    monkeypatch.delattr("lab.pipeline.settling.signs.cut_short")
    outcomes = Store(services.location("s3")).ingest_all(PAY, supplier.url, scheduler=client)
    assert [(each.accepted, each.duplicates) for each in outcomes] == [(1, 0), (2, 1), (2, 3), (2, 5), (2, 7), (2, 9)]


def test_a_purged_object_that_is_still_there_is_not_retained_again(services, supplier, scheduler):
    supplier.put("a.csv", 1)
    store = Store(services.location("s3"))
    (first,) = store.ingest_all(PAY, supplier.url, scheduler=scheduler)
    store.purge("pay", batches=[first.batch], actor="reviewer", reason="asked for")
    supplier.put("again.csv", 1)
    assert told(store.ingest_all(PAY, supplier.url, scheduler=scheduler)) == [("a.csv", 0), ("again.csv", 0)]
    assert store.orphans().is_empty()


def test_the_commands_take_one_object_or_a_prefix(supplier, tmp_path, capsys):
    supplier.put("a.csv", 1)
    supplier.put("b.csv", 2)
    (contract := tmp_path / "pay.toml").write_text(CONTRACT)
    where = ["--store", str(tmp_path / "store"), "--json"]
    assert main(["ingest", str(contract), f"{supplier.url}/a.csv", *where]) == 0
    assert json.loads(capsys.readouterr().out)["accepted"] == 1
    assert main(["submit", str(contract), supplier.url, *where]) == main(["worker", "--once", *where]) == 0
    assert Store(tmp_path / "store").records("pay")["id"].to_list() == [1, 2]


def test_a_misspelt_place_is_refused_and_an_empty_prefix_is_not(supplier, kind, tmp_path):
    store = Store(tmp_path / "store")
    assert store.ingest_all(PAY, supplier.url + "/") == []
    for url, said in {supplier.url: "nothing at", f"{kind}://absent/in/": "absent", "gs://lab/in": "s3://"}.items():
        with pytest.raises(LabError, match=said):
            store.ingest_all(PAY, url)

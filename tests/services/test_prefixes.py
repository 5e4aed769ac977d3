import json
import secrets
from urllib.request import Request, urlopen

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
        self._services, self._kind = services, kind
        self.url = f"{kind}://lab/in-{secrets.token_hex(4)}"
        self._bucket = from_url(self.url)

    def put(self, name, *ids, content=None):
        rows = "id,amount\n" + "".join(f"{n},{n}\n" for n in ids)
        self._bucket.put(name, rows.encode() if content is None else content)

    def put_as_is(self, name, content, *, archived=False):
        """Over HTTP, since obstore would refuse the key or has no word for the tier."""
        path, port = self.url.partition("://")[2] + name, self._services.ports[self._kind]
        url, headers = f"http://127.0.0.1:{port}/{path}", {"x-amz-storage-class": "GLACIER" if archived else "STANDARD"}
        if self._kind == "az":
            url = f"http://127.0.0.1:{port}/lab/{path}?{self._services.signature('wc')}"
            headers = {"x-ms-blob-type": "BlockBlob", "x-ms-access-tier": "Archive" if archived else "Hot"}
        urlopen(Request(url, content, headers | {"content-type": "text/csv"}, method="PUT")).close()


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


def test_an_object_is_taken_in_place_of_a_prefix_of_its_name_unless_it_only_marks_that(supplier, tmp_path):
    store = Store(tmp_path / "store")
    supplier.put("march", 1)
    supplier.put("march/other.csv", 2, 3)
    assert told(store.ingest_all(PAY, f"{supplier.url}/march")) == [("march", 1)]
    assert told(store.ingest_all(PAY, f"{supplier.url}/march/")) == [("other.csv", 2)]
    supplier.put("march", content=b"")
    assert told(store.ingest_all(PAY, f"{supplier.url}/march")) == [("other.csv", 0)]


@pytest.mark.parametrize("controlled", [False, True])
def test_a_marker_or_an_archived_object_stops_no_other(services, supplier, scheduler, caplog, controlled):
    supplier.put("_SUCCESS", content=b"")
    supplier.put_as_is("/a.csv", b"id,amount\n1,1\n", archived=True)
    supplier.put("b.csv", 2)
    for name in "ab" * controlled:
        supplier.put(f"{name}.ctl", content=b'{"records": 1}')
    store = Store(services.location("s3"))
    assert told(store.ingest_all(PAY, supplier.url, scheduler=scheduler)) == [("b.csv", 1)]
    assert "a.csv is archived" in caplog.text and "_SUCCESS" not in caplog.text
    with pytest.raises(LabError, match=r"a\.csv is archived"):
        store.ingest(PAY, f"{supplier.url}/a.csv")


def test_a_key_that_cannot_be_listed_is_named_and_on_s3_stops_no_other(supplier, kind, tmp_path, caplog):
    supplier.put_as_is("//a.csv", b"id,amount\n1,1\n")
    supplier.put("b.csv", 2)
    supplier.put("below/c.csv", 3)
    store = Store(tmp_path / "store")
    if kind == "s3":
        assert told(store.ingest_all(PAY, supplier.url)) == [("b.csv", 1)]
        assert supplier.url.rpartition("/")[2] + "//" in caplog.text
    else:
        with pytest.raises(LabError, match=r"//a\.csv.*name each object"):
            store.ingest_all(PAY, supplier.url)
        assert store.ingest(PAY, f"{supplier.url}/b.csv").accepted == 1
    with pytest.raises(LabError, match="Copy it to a plain name"):
        store.ingest(PAY, f"{supplier.url}//a.csv")


def test_an_endpoint_without_encryption_names_the_setting_that_allows_it(supplier, kind, tmp_path, monkeypatch):
    monkeypatch.delenv(setting := {"s3": "AWS_ALLOW_HTTP", "az": "AZURE_ALLOW_HTTP"}[kind])
    with pytest.raises(LabError, match=f"set {setting}=true"):
        Store(tmp_path / "store").ingest_all(PAY, supplier.url)

"""Each archive here was written by the release that introduced its format. Never write one again."""

import json
import shutil
from pathlib import Path

import polars as pl
import pytest

from lab import Store
from lab.cli import main
from lab.evidence.verify import verify

HERE = Path(__file__).parent


def text(frame):
    return frame.cast(pl.String).rows()


def test_a_store_of_format_1_opens_whole_and_takes_more(tmp_path):
    shutil.unpack_archive(HERE / "store-1.zip", tmp_path)
    store = Store(tmp_path, create=False)
    assert store.check().is_empty()
    assert store.totals("pay").rows() == [("A", 62, 5), ("B", 2, 1)]
    assert store.totals("pay", version="v1", as_of=9).rows() == [("A", 87, 4)]
    assert store.explain("pay", {"account": "B"}, prove=True).records["file"].to_list() == ["q.csv"]
    assert store.receipts("rates").select("id", "file").rows() == [("y", "p2.csv"), ("x", "p1.csv")]
    assert store.calculation("sum").result.rows() == [("A", 5)]
    assert store.exported("rates.1").data == b'"id","account","amount"\n"y","A",4.00\n"x","A",1.00\n'
    assert store.release("582bbb076ff52cde", actor="reviewer", reason="checked").accepted == 1

    # The first key was purged and the second is in an index, so both stored hashes must still mean the same.
    rows = pl.DataFrame({"id": ["a", "g", "new"], "account": ["A"] * 3, "amount": ["2", "16", "1"]})
    again = store.ingest(store.contract("pay"), rows)
    assert (again.accepted, again.duplicates) == (1, 2)


def test_what_counts_by_the_first_releases_rules_stays_until_it_is_mended(tmp_path):
    shutil.unpack_archive(HERE / "store-1-corrected.zip", tmp_path)
    store = Store(tmp_path, create=False)

    def totals():
        return {feed: store.totals(feed)["total"].item() for feed in store.feeds()}

    assert totals() == {"copies": 165, "conflicts": 1002, "rates": 2, "sound": 6}
    assert store.check().is_empty()
    copy, conflict, publication = "0dcf6a351f1dbd4d", "41ccac8604002bf9", "d32551b1fd166030"
    for batch in (copy, publication):
        store.withdraw(batch, actor="reviewer", reason="a copy")
    store.ingest(store.contract("conflicts"), pl.DataFrame({"id": ["1", "2"], "amount": [110, 1]}), supersedes=conflict)
    assert totals() == {"copies": 15, "conflicts": 113, "rates": 1, "sound": 6}
    assert store.check().is_empty()


@pytest.mark.parametrize("format", [1, 2])
def test_an_earlier_pack_verifies(tmp_path, format):
    shutil.unpack_archive(HERE / f"pack-{format}.zip", tmp_path)
    result = verify(tmp_path)
    assert (result.problems, result.manifest.status) == ([], "complete")


def test_a_store_of_format_2_opens_whole_and_takes_more(tmp_path):
    """It has merged files, a correction, a withdrawal, a purge, calculations in SQL and in steps, and exports."""
    shutil.unpack_archive(HERE / "store-2.zip", tmp_path)
    store = Store(tmp_path, create=False)

    assert store.check().is_empty()
    assert text(store.totals("pay")) == [
        ("A", "2026-01", "26.00", "6"),
        ("B", "2026-01", "240.00", "6"),
        ("C", "2026-02", "7.00", "1"),
    ]
    assert text(store.totals("pay", as_of=12)["account", "total"]) == [("A", "6.75"), ("B", "60.00")]
    assert text(store.totals("bank")) == [("97.00", "4")]
    assert text(store.records("fx", {"account": "B"}, publication=1)) == [("B", "0.5000")]
    assert store.explain("pay", {"account": "C"}, prove=True).records["file"].to_list() == ["mixed.csv"]
    assert store.trace("pay", {"id": "a5"}).records["outcome"].to_list() == ["accepted", "duplicate"]
    assert text(store.calculation("final").result) == [("261.75",)]
    assert text(store.calculation("rounded").result) == [("39.88",)]  # each row was rounded, and a run never changes
    assert text(store.calculation("months").result) == [("1", "24.75"), ("2", "237.00")]  # UTC's
    for name in ("spent", "steps"):
        answer = store.calculation(name).explain({"payee": "Tea"}, prove=True)
        assert answer.proved and answer.records["line"].to_list() == [3, 4]
    assert store.calculation("final").explain({}, prove=True).proved
    assert store.exported("final.1").data == b'"paid"\n261.75\n'

    # The first key was purged, the second is in a merged file, and the third was withdrawn.
    rows = {"id": ["a1", "a2", "a4"], "account": ["A"] * 3, "amount": ["1.25", "2.25", "4.25"]}
    times = pl.Series("at", [f"2026-01-0{day} 10:00" for day in (1, 2, 4)])
    again = store.ingest(store.contract("pay"), pl.DataFrame(rows).with_columns(times))
    assert (again.accepted, again.duplicates) == (1, 2)


def test_a_store_of_format_3_opens_whole_and_takes_more(tmp_path):
    """It has changes with a purge, windows, and calculations in a time zone that are behind their feed."""
    shutil.unpack_archive(HERE / "store-3.zip", tmp_path)
    store = Store(tmp_path, create=False)
    assert store.check().is_empty()
    assert text(store.totals("orders")) == [("1070.00", "3")]
    assert store.explain("bank", {"payee": "Tea"}, prove=True).records["file"].to_list() == ["week2.csv"] * 3
    assert text(store.calculation("months").result) == [("1", "11.01")]
    assert store.calculations()["behind"].to_list() == [True, True]
    assert store.exported("whole.1").data == b'"paid"\n11.01\n'

    # A later revision of the first key was purged, and a later one deleted the second.
    late = pl.DataFrame({"id": [9, 2, 4], "revision": [3, 1, 1], "op": ["U", "I", "I"], "amount": [7, 99, 1]})
    store.ingest(store.contract("orders"), late)
    assert text(store.totals("orders")) == [("1071.00", "4")]
    store.withdraw("d9c23eff93c74d43", actor="reviewer", reason="another account's")
    assert text(store.totals("bank")) == [("Rent", "500.00", "1"), ("Tea", "3.00", "2")]


@pytest.mark.parametrize(
    ("format", "name", "rows"),
    [
        (1, "total", [{"total": "7.00", "records": "1"}]),
        (1, "keyless", [{"total": "97.00", "records": "4"}]),
        (1, "query", [{"payee": "Tea", "paid": "2.00"}]),
        (1, "steps", [{"payee": "Tea", "paid": "2.00"}]),
        (1, "chain", [{"paid": "261.75"}]),
        (2, "total", [{"total": "11.01", "records": "2"}]),
        (2, "changes", [{"total": "1070.00", "records": "3"}]),
        (2, "window", [{"total": "7.50", "records": "3"}]),
        (2, "chain", [{"paid": "11.01"}]),
    ],
)
def test_a_value_pack_verifies(tmp_path, capsys, format, name, rows):
    shutil.unpack_archive(HERE / f"value-packs-{format}.zip", tmp_path)
    assert main(["verify", str(tmp_path / name), "--run-code", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["rows"] == rows

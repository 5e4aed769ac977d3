"""Each archive here was written by the release that introduced its format. Never write one again."""

import shutil
from pathlib import Path

import polars as pl

from lab import Store
from lab.evidence.verify import verify

HERE = Path(__file__).parent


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


def test_a_pack_of_format_1_verifies(tmp_path):
    shutil.unpack_archive(HERE / "pack-1.zip", tmp_path)
    result = verify(tmp_path)
    assert (result.problems, result.manifest.status) == ([], "complete")

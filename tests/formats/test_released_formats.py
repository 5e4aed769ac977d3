"""Each archive here was written by the release that introduced its format. Never write one again."""

import re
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


def test_check_points_out_what_counts_by_the_old_rules_and_its_advice_mends_it(tmp_path, caplog):
    shutil.unpack_archive(HERE / "store-1-corrected.zip", tmp_path)
    store = Store(tmp_path, create=False)

    def totals():
        return {feed: store.totals(feed)["total"].item() for feed in store.feeds()}

    assert totals() == {"copies": 165, "conflicts": 1002, "rates": 2, "sound": 6}
    assert store.check().is_empty()
    copy, conflict, publication = (re.search(r"(?:withdraw|--supersedes) (\w+)", said)[1] for said in caplog.messages)
    for batch in (copy, publication):
        store.withdraw(batch, actor="reviewer", reason="a copy")
    store.ingest(store.contract("conflicts"), pl.DataFrame({"id": ["1", "2"], "amount": [110, 1]}), supersedes=conflict)
    caplog.clear()
    assert totals() == {"copies": 15, "conflicts": 113, "rates": 1, "sound": 6}
    assert store.check().is_empty() and caplog.messages == []


def test_a_pack_of_format_1_verifies(tmp_path):
    shutil.unpack_archive(HERE / "pack-1.zip", tmp_path)
    result = verify(tmp_path)
    assert (result.problems, result.manifest.status) == ([], "complete")
